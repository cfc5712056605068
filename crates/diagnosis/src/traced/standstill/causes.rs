//! Tells the kinds of hang apart.

use std::collections::BTreeMap;

use commprobe_text::units::bytes;
use commprobe_trace::{Backend, Socket};

use super::parties::Party;
use super::{Standstill, named};
use crate::FindingKind::{CallMismatch, StalledRank};
use crate::Severity::{Critical, Info, Warning};
use crate::wording::{listed, plain, ranks};
use crate::{Finding, Reason, Subject};

/// With TCP's back-off, that takes more than half a second.
const TIMEOUTS: u32 = 2;
const RESTART: &str = "restart the job";

type Found = Option<(usize, Finding)>;

fn has_or_have(parties: &[&Party]) -> &'static str {
    if parties.len() == 1 { "has" } else { "have" }
}

fn at(party: &Party) -> String {
    party.place().map(|place| format!(" in {place}")).unwrap_or_default()
}

/// The parties by what `key` gives, unless it gives nothing for one.
fn split<'a, K: Ord>(
    parties: &'a [Party<'a>],
    key: impl Fn(&Party) -> Option<K>,
) -> Option<BTreeMap<K, Vec<&'a Party<'a>>>> {
    let mut all = BTreeMap::<_, Vec<_>>::new();
    for party in parties {
        all.entry(key(party)?).or_default().push(party);
    }
    Some(all)
}

impl<'a> Standstill<'a> {
    pub(super) fn cause(&self) -> Found {
        (self.gone())
            .or_else(|| self.different_counts())
            .or_else(|| self.stuck_hop())
            .or_else(|| self.absent())
            .or_else(|| self.different_calls())
            .or_else(|| self.different_sizes())
            .or_else(|| self.unexplained())
    }

    /// Nothing can have been called unseen.
    fn is_sure(&self) -> bool {
        self.waiting().all(|party| party.is_counted || party.is_frozen)
    }

    /// Such as "ranks 0 and 2 have waited in MPI_Allreduce for 2 s".
    fn waited(&self, waiting: &[&Party]) -> String {
        let mut calls = Vec::from_iter(waiting.iter().filter_map(|it| it.inside.as_ref()));
        calls.sort();
        calls.dedup();
        let place = match calls[..] {
            [only] if only.backend == Backend::Nccl => "NCCL".to_owned(),
            _ => listed(&Vec::from_iter(calls.iter().map(|it| &it.name))),
        };
        format!(
            "{} {} waited in {place} for {}",
            named(waiting),
            has_or_have(waiting),
            self.duration()
        )
    }

    fn gone(&self) -> Found {
        let witness = self.waiting().find(|party| !party.sampled.peers.gone.is_empty())?;
        let (gone, host) = (&witness.sampled.peers.gone, &self.job[witness.trace].capture.host);
        let who = match gone.iter().copied().collect::<Option<Vec<_>>>() {
            Some(numbers) => ranks(&numbers).to_lowercase(),
            None => format!("{} of the ranks", gone.len()),
        };
        let waited = self.waited(&Vec::from_iter(self.waiting()));
        let evidence = format!(
            "{who} on {} died, or ended early: it no longer runs, and {waited}.",
            plain(host)
        );
        let now = "restart the job, after reading that rank's own output and `sudo dmesg`";
        let (_, finding) = self.finding(
            (StalledRank, if self.is_sure() { Critical } else { Warning }),
            &[],
            evidence,
            now,
        );
        let subject = |rank: &Option<u32>| Subject {
            host: Some(host.clone()),
            rank: *rank,
            ..Subject::default()
        };
        let (rank, affected) =
            (gone[0].filter(|_| gone.len() == 1), gone.iter().map(subject).collect());
        Some((witness.trace, Finding { host: Some(host.clone()), rank, affected, ..finding }))
    }

    /// The groups that most ranks are not in are blamed. `what` says what each has called.
    fn mismatch(&self, mut groups: Vec<(String, Vec<&'a Party<'a>>)>, what: &str) -> Found {
        groups.sort_by_key(|(_, parties)| parties.len());
        let [.., (_, second), (_, largest)] = &groups[..] else { return None };
        let odd = &groups[..groups.len() - usize::from(second.len() < largest.len())];
        let culprits = Vec::from_iter(odd.iter().flat_map(|(_, parties)| parties).copied());
        let each = groups
            .iter()
            .take(4)
            .map(|(call, parties)| format!("{} {call}{}", self.located(parties), at(parties[0])));
        let evidence = format!(
            "the ranks have waited in {what} for {}: {}.",
            self.duration(),
            Vec::from_iter(each).join(", and ")
        );
        let now = "restart the job, with every rank making the same calls in the same order, and with the same sizes";
        Some(self.finding((CallMismatch, Critical), &culprits, evidence, now))
    }

    fn different_counts(&self) -> Found {
        let groups = self.standings.mismatch().or_else(|| {
            // Each of two ranks waits in a communicator in which the other is behind.
            let awaits = |one: &Party, other: &Party| {
                self.standings.ahead_of(other).any(|it| std::ptr::eq(it, one))
            };
            let (one, other) = self.waiting().take(64).find_map(|one| {
                Some((
                    one,
                    self.standings
                        .ahead_of(one)
                        .find(|other| other.inside.is_some() && awaits(one, other))?,
                ))
            })?;
            let is_like = |it: &Party, model: &Party| {
                self.standings.ahead_of(it).any(|ahead| std::ptr::eq(ahead, model))
            };
            Some(
                [other, one]
                    .map(|model| Vec::from_iter(self.waiting().filter(|it| is_like(it, model))))
                    .into(),
            )
        })?;
        self.mismatch(
            groups.into_iter().map(|parties| ("waiting".to_owned(), parties)).collect(),
            "different collectives",
        )
    }

    fn different_calls(&self) -> Found {
        let groups = split(self.parties, |party| party.inside.clone())?;
        let collectives = groups.keys().filter(|it| it.operation.is_collective()).count();
        // Ranks in different calls may be of different communicators, and all wait for one that is unseen.
        let is_deadlock = self.has_all_ranks() && (self.is_sure() || collectives > 1);
        (is_deadlock && groups.keys().all(|it| it.backend != Backend::Nccl)).then_some(())?;
        self.mismatch(
            groups
                .into_iter()
                .map(|(call, parties)| (format!("called {}", plain(&call.name)), parties))
                .collect(),
            "different calls",
        )
    }

    fn different_sizes(&self) -> Found {
        let calls = split(self.parties, |it| Some((it.inside.clone()?, it.sampled.last_call?.0)))?;
        let is_one =
            calls.len() == 1 && calls.keys().all(|(_, operation)| operation.synchronises());
        let is_level =
            self.parties.iter().all(|party| self.standings.ahead_of(party).next().is_none());
        let is_whole = self.parties.iter().all(|party| party.communicators.len() <= 1);
        (is_one && is_level && is_whole && self.has_all_ranks()).then_some(())?;
        let groups = split(self.parties, |party| party.sampled.last_call)?.into_iter();
        let groups = groups.map(|((operation, size), parties)| {
            (format!("called {operation} of {}", bytes(size)), parties)
        });
        self.mismatch(groups.collect(), "calls of different sizes")
    }

    fn absent(&self) -> Found {
        let outside = self.parties.iter().filter(|party| party.inside.is_none());
        let is_awaited =
            |party: &&Party| self.standings.ahead_of(party).any(|it| it.inside.is_some());
        let behind = Vec::from_iter(outside.clone().filter(is_awaited));
        let culprits = if behind.is_empty() { Vec::from_iter(outside) } else { behind.clone() };
        let (waiting, first) = (Vec::from_iter(self.waiting()), culprits.first()?);
        // A few ranks that have finished early wait for the many, and a master for its workers.
        let is_awaited_by_most =
            culprits.len() <= waiting.len() && waiting.iter().any(|it| it.is_in_collective());
        let is_frozen = culprits.iter().all(|party| party.is_frozen);
        (is_frozen
            || is_awaited_by_most && (self.is_sure() || culprits.iter().all(|it| it.is_counted)))
        .then_some(())?;
        let is_at_work = !is_frozen
            && matches!(first.reason(), Some(Reason::Compute | Reason::Io | Reason::Gc) | None);
        let severity = if is_awaited_by_most && !is_at_work { Critical } else { Warning };
        let doing =
            first.reason().map_or("is".to_owned(), |reason| format!("is {}", reason.doing()));
        let doing = Some(format!("{doing}{}", at(first))).filter(|words| words != "is");
        let who = if culprits.len() == 1 { "it".to_owned() } else { named(&culprits[..1]) };
        let evidence = format!(
            "{} {} not entered a call that others wait in{}. Meanwhile {}.",
            self.located(&culprits),
            has_or_have(&culprits),
            doing.map(|doing| format!(": {who} {doing}")).unwrap_or_default(),
            self.waited(&waiting),
        );
        let now = "unless it is meant to take this long, restart the job. A branch that only some ranks take is the usual cause";
        Some(self.finding((StalledRank, severity), &culprits, evidence, now))
    }

    fn stuck_hop(&self) -> Found {
        let sockets = || {
            self.parties
                .iter()
                .flat_map(|party| party.sampled.peers.sockets.iter().map(move |it| (party, it)))
        };
        let key = |party: &Party, Socket { local, .. }: &Socket, ends| {
            (local.ip().is_loopback().then_some(&self.job[party.trace].capture.host), ends)
        };
        let owners = BTreeMap::from_iter(
            sockets().map(|(party, it)| (key(party, it, [it.local, it.peer]), party)),
        );
        let stuck =
            sockets().filter(|(_, it)| it.timeouts >= TIMEOUTS && it.unacknowledged_bytes > 0);
        let hops = stuck.filter_map(|(party, it)| {
            Some(([party, *owners.get(&key(party, it, [it.peer, it.local]))?], it))
        });
        let hops = Vec::from_iter(hops);
        let ([sender, receiver], socket) = *hops.first()?;
        let is_in_all = |party: &&Party| {
            hops.iter().all(|(ends, _)| ends.iter().any(|end| std::ptr::eq(*end, *party)))
        };
        let mut culprits = Vec::from_iter([receiver, sender].into_iter().filter(is_in_all));
        if hops.iter().all(|([_, other], _)| std::ptr::eq(*other, receiver)) {
            culprits.truncate(1);
        }
        let cut_off = match culprits[..] {
            [_] => format!("{} is cut off", self.located(&culprits)),
            [_, _] => format!("the hop between {} is cut off", named(&culprits)),
            _ => "the network loses the ranks' data".to_owned(),
        };
        let evidence = format!(
            "{cut_off}: {} has sent {} to {} {} times, and {} has not answered. Meanwhile {}.",
            named(&[sender]),
            bytes(socket.unacknowledged_bytes.into()),
            named(&[receiver]),
            socket.timeouts.saturating_add(1),
            socket.peer,
            self.waited(&Vec::from_iter(self.waiting())),
        );
        let now = "check the link, the firewall and the MTU between those ranks' hosts. The job may go on once they are mended";
        let (trace, finding) = self.finding((StalledRank, Critical), &culprits, evidence, now);
        Some((trace, Finding { reason: None, ..finding }))
    }

    fn unexplained(&self) -> Found {
        let is_in_call = |it: &Party| {
            it.is_in_collective()
                && it.inside.as_ref().is_some_and(|it| it.backend != Backend::Nccl)
        };
        (self.is_sure() && self.parties.iter().all(is_in_call)).then_some(())?;
        let (why, now) = match self.has_all_ranks() {
            true => (
                "All have entered, so the call is very long, or its sizes or communicators differ",
                RESTART,
            ),
            false => (
                "Not all the job's ranks were traced",
                "trace all the job's ranks, and report on the traces together",
            ),
        };
        let evidence = format!("{}. {why}.", self.waited(&Vec::from_iter(self.waiting())));
        Some(self.finding((StalledRank, Info), &[], evidence, now))
    }
}
