//! The process that directs a benchmark: it seats the ranks, connects them, and sums up what they
//! measure.

pub mod pairs;
mod phases;
mod placement;
pub mod results;
pub mod sweep;

use std::collections::BTreeMap;
use std::time::Duration;

use anyhow::{Result, anyhow, bail};

use self::placement::{Roster, Transports};
use super::plan::{Length, Plan};
use super::rendezvous::protocol::{Measured, Member, Offer, Order, Reply, Seat, Session};
use super::rendezvous::{Hub, Peer};
use super::schedule::Schedule;
use super::transport::GpuPath;

/// More than these would only add to the work of the ledger.
const MAX_RANKS_WITH_MARKS: usize = 64;
const MAX_WAITS_LISTED: usize = 4;

pub struct Coordinator<'a> {
    hub: Hub,
    plan: &'a Plan,
}

/// The ranks of one session, by position. After a failure it takes no further order but to close.
struct Team {
    sessions: Vec<Session>,
    failure: Option<anyhow::Error>,
}

impl Team {
    fn of(
        schedule: Schedule,
        members: &[Member],
        transports: Transports,
        seats: Vec<Seat>,
    ) -> Self {
        let Transports { within_host, between_hosts, .. } = transports;
        let session = |(position, seat)| Session {
            schedule,
            position,
            members: members.to_vec(),
            within_host,
            between_hosts,
            seat,
        };
        Self { sessions: seats.into_iter().enumerate().map(session).collect(), failure: None }
    }

    fn ranks(&self) -> impl Iterator<Item = u32> {
        self.sessions.iter().map(|session| session.members[session.position].rank)
    }
}

/// Runs `work` with the ranks, and then sends them home.
pub fn conduct<T>(
    peers: Vec<Peer>,
    plan: &Plan,
    work: impl FnOnce(&mut Coordinator) -> Result<T>,
) -> Result<T> {
    let longest_pause =
        plan.compute + plan.delays.iter().map(|delay| delay.length).sum::<Duration>();
    let mut coordinator = Coordinator { hub: Hub::new(peers, plan.timeout, longest_pause), plan };
    let result = work(&mut coordinator);
    coordinator.hub.close(result.as_ref().err());
    result
}

impl Coordinator<'_> {
    fn survey(&mut self) -> Result<Roster> {
        let ranks = 0..self.hub.peers.len() as u32;
        let orders = ranks.clone().map(|rank| (rank, Order::Survey(self.plan.clone().into())));
        let mut facts = Vec::new();
        for (rank, reply) in self.hub.ask(vec![orders.collect()])? {
            match reply {
                Ok(Reply::Facts(found)) => {
                    self.hub.peers[rank as usize].host = Some(found.host.clone());
                    facts.push(*found);
                }
                Ok(_) => bail!("{} answered out of turn", self.hub.name(rank)),
                Err(failure) => bail!("{}: {}", self.hub.name(rank), failure.why),
            }
        }
        Ok(Roster::new(facts, ranks.map(|rank| self.hub.address(rank)).collect()))
    }

    /// Gives each team's replies by position. A team that fails gives none.
    fn ask(
        &mut self,
        teams: &mut [Team],
        mut order: impl FnMut(usize, &Session) -> Order,
    ) -> Result<Vec<Vec<Reply>>> {
        let orders = teams.iter().enumerate().filter(|(_, team)| team.failure.is_none());
        let orders = orders.map(|(index, team)| {
            team.ranks().zip(team.sessions.iter().map(|session| order(index, session))).collect()
        });
        let mut replies = self.hub.ask(orders.collect())?;
        let sort_out = |team: &mut Team| {
            let (mut answers, mut causes, mut waits) = (Vec::new(), Vec::new(), Vec::new());
            for (rank, reply) in team.ranks().filter_map(|rank| replies.remove_entry(&rank)) {
                match reply {
                    Ok(reply) => answers.push(reply),
                    Err(failure) => if failure.is_victim { &mut waits } else { &mut causes }
                        .push(format!("{}: {}", self.hub.name(rank), failure.why)),
                }
            }
            waits.truncate(MAX_WAITS_LISTED);
            let stuck = (!waits.is_empty()).then(|| {
                let limit = humantime::format_duration(self.plan.timeout);
                format!("no data moved for {limit}, though all ranks answer ({})", waits.join("; "))
            });
            if let Some(why) = causes.into_iter().next().or(stuck) {
                team.failure = Some(anyhow!(why));
                answers.clear();
            }
            answers
        };
        Ok(teams.iter_mut().map(sort_out).collect())
    }

    /// Gives the least direct path that a GPU's data takes.
    fn connect(&mut self, teams: &mut [Team]) -> Result<Option<GpuPath>> {
        let opened = self.ask(teams, |_, session| Order::Open(session.clone().into()))?;
        let mut letters = BTreeMap::<_, Vec<Offer>>::new();
        for (team, replies) in opened.into_iter().enumerate() {
            for reply in replies {
                let Reply::Offers(offers) = reply else { bail!("a rank answered out of turn") };
                for offer in offers {
                    letters.entry((team, offer.addressee.position())).or_default().push(offer);
                }
            }
        }
        let connected = self.ask(teams, |team, session| {
            Order::Connect(letters.remove(&(team, session.position)).unwrap_or_default())
        })?;
        let path = |reply| if let Reply::Connected(path) = reply { path } else { None };
        Ok(connected.into_iter().flatten().filter_map(path).max())
    }

    fn run(
        &mut self,
        teams: &mut [Team],
        elements: usize,
        length: Length,
    ) -> Result<Vec<Vec<Measured>>> {
        let is_marking = self.plan.is_marking;
        let replies = self.ask(teams, |_, session| {
            let wants_marks = is_marking && session.position < MAX_RANKS_WITH_MARKS;
            Order::Run { elements, length, wants_marks }
        })?;
        let measured = |reply| if let Reply::Measured(own) = reply { Some(*own) } else { None };
        Ok(replies
            .into_iter()
            .map(|team| team.into_iter().filter_map(measured).collect())
            .collect())
    }

    fn close(&mut self, teams: &[Team]) -> Result<()> {
        let orders =
            teams.iter().map(|team| team.ranks().map(|rank| (rank, Order::Close)).collect());
        self.hub.ask(orders.collect()).map(drop)
    }
}

/// The time of an iteration below which `share` of all lie, in nanoseconds.
fn quantile(measured: &[Measured], share: f64) -> Option<u64> {
    let mut times: Vec<_> = measured.iter().flat_map(|rank| &rank.times).collect();
    times.sort_unstable();
    let mut left = (times.iter().map(|(_, count)| *count as f64).sum::<f64>() * share).ceil();
    let reaches = |(_, count): &&(u64, u64)| {
        left -= *count as f64;
        left <= 0.0
    };
    times.into_iter().find(reaches).map(|(ns, _)| *ns)
}
