//! Tests every NIC between each pair of hosts, rail by rail and in both directions.

#[cfg(test)]
mod tests;
mod verdict;

use std::sync::atomic::Ordering::Relaxed;

use anyhow::{Result, ensure};

pub use self::verdict::{Endpoint, Pairs, Test};
use super::placement::{Roster, Transports};
use super::sweep::SLOT_BYTES;
use super::{Coordinator, Team, quantile};
use crate::fifo::ELEMENT_BYTES;
use crate::plan::{Length, Overrides, Plan, Proxy, Transport};
use crate::rendezvous::protocol::{Measured, Member};
use crate::schedule::{Pattern, Schedule};
use crate::signals::SIGNALS;

/// Rounds in which every host meets at most one other, until all have met.
fn rounds(hosts: usize) -> impl Iterator<Item = Vec<[usize; 2]>> {
    let odd = hosts - 1 + hosts % 2;
    (0..odd).map(move |round| {
        let circle = (1..=odd / 2)
            .map(move |distance| [(round + distance) % odd, (round + odd - distance) % odd]);
        circle.chain((odd < hosts).then_some([round, odd])).collect()
    })
}

/// Leaves what it has measured in `pairs`, even if it then fails.
pub fn run(
    coordinator: &mut Coordinator,
    pairs: &mut Pairs,
    progress: impl Fn(&str),
) -> Result<()> {
    let (plan, roster) = (coordinator.plan, coordinator.survey()?);
    ensure!(
        roster.hosts.len() > 1,
        "--pairs needs several hosts: start a rank on each with srun, mpirun or torchrun"
    );
    let members: Vec<_> = roster
        .hosts
        .iter()
        .enumerate()
        .map(|(host, ranks)| Member { rank: ranks[0], host })
        .collect();
    // A host that has lost all its NICs must not turn the test into one of TCP.
    let any_has_rdma = members.iter().any(|member| !roster.of(member.rank).rdma_nics.is_empty());
    let mut transports = roster.transports(plan, &members)?;
    if any_has_rdma && plan.transport.is_none() && plan.overrides.nics.is_empty() {
        (transports.between_hosts, transports.network) = (Transport::Verbs, Some(Transport::Verbs));
    }
    let nics = rails(&roster, &members, plan, transports.between_hosts);
    let most = nics.iter().map(|own| own.iter().flatten().count()).max().unwrap_or(0);
    ensure!(
        most > 0,
        "no host has a working NIC for {}: name some with --nic",
        transports.between_hosts.name()
    );
    let counts = members
        .iter()
        .zip(&nics)
        .map(|(member, own)| (roster.of(member.rank).host.clone(), own.iter().flatten().count()));
    pairs.short_of_nics = counts.filter(|(_, count)| *count < most).collect();
    (pairs.schema, pairs.transport, pairs.hosts) =
        (1, Some(transports.between_hosts), members.len());
    pairs.size = plan.sizes.last().copied().unwrap_or(0);

    let turns = rounds(members.len()).flat_map(|round| {
        let back: Vec<_> = round.iter().map(|[one, other]| [*other, *one]).collect();
        [round, back]
    });
    let turns: Vec<_> =
        turns.flat_map(|turn| (0..nics[0].len()).map(move |rail| (turn.clone(), rail))).collect();
    let mut measure = || {
        for (index, (turn, rail)) in turns.iter().enumerate() {
            ensure!(
                !SIGNALS.is_interrupted.load(Relaxed),
                "interrupted before every pair was tested"
            );
            progress(&format!("round {} of {}", index + 1, turns.len()));
            let ends = |hosts: &[usize; 2]| {
                let [from, to] =
                    hosts.map(|host| Some((members[host], nics[host][*rail].as_deref()?)));
                Some([from?, to?])
            };
            let links: Vec<_> = turn.iter().filter_map(ends).collect();
            pairs.tests.extend(test(coordinator, &roster, &links, transports, pairs.size)?);
        }
        Ok(())
    };
    let measured = measure();
    pairs.is_complete = measured.is_ok();
    pairs.judge();
    measured
}

/// Each host's NIC on each rail. NICs pair by name where the hosts are alike, so that a missing one
/// does not shift the others, and else in order.
fn rails(
    roster: &Roster,
    members: &[Member],
    plan: &Plan,
    transport: Transport,
) -> Vec<Vec<Option<String>>> {
    let named = &plan.overrides.nics;
    let of_host = |member: &Member| {
        let all = roster.of(member.rank).nics(transport).iter();
        let wanted =
            all.filter(
                |nic| if named.is_empty() { !nic.is_excluded } else { named.contains(&nic.name) },
            );
        wanted.map(|nic| nic.name.clone()).collect::<Vec<_>>()
    };
    let hosts: Vec<_> = members.iter().map(of_host).collect();
    let fullest = hosts.iter().max_by_key(|names| names.len()).cloned().unwrap_or_default();
    let are_alike = hosts.iter().flatten().all(|name| fullest.contains(name));
    let on_rails = |own: &Vec<String>| {
        let rails = fullest.iter().enumerate();
        rails
            .map(|(rail, name)| {
                if are_alike { own.iter().find(|own| *own == name) } else { own.get(rail) }.cloned()
            })
            .collect()
    };
    hosts.iter().map(on_rails).collect()
}

fn test(
    coordinator: &mut Coordinator,
    roster: &Roster,
    links: &[[(Member, &str); 2]],
    transports: Transports,
    size: u64,
) -> Result<Vec<Test>> {
    let plan = coordinator.plan;
    let slot_elements =
        plan.slot_bytes.unwrap_or(SLOT_BYTES).min(size).max(64) as usize / ELEMENT_BYTES;
    let channels = plan.channels.unwrap_or(1) as usize;
    let schedule =
        Schedule { pattern: Pattern::Stream, ranks: 2, group: 1, channels, slot_elements };
    let mut teams = Vec::new();
    for link in links {
        let mut seats = Vec::new();
        for (member, nic) in link {
            let proxy = plan.overrides.proxy.or(Some(Proxy::Inline));
            let overrides =
                Overrides { nics: vec![nic.to_string()], proxy, ..plan.overrides.clone() };
            seats.extend(roster.seats(&[member.rank], &overrides, plan, transports.network)?);
        }
        teams.push(Team::of(schedule, &link.map(|(member, _)| member), transports, seats));
    }
    coordinator.connect(&mut teams)?;
    let brief =
        Length { duration: plan.length.duration.map(|duration| duration / 4), ..plan.length };
    let small = coordinator.run(&mut teams, 2, brief)?;
    let large = coordinator.run(&mut teams, size as usize / ELEMENT_BYTES, plan.length)?;
    coordinator.close(&teams)?;
    let median_ns = |both: &[Measured]| quantile(both.get(..1)?, 0.5).map(|ns| ns as f64);
    let summarise = |(index, team): (usize, Team)| {
        let (link, small, large) = (links[index], &small[index], &large[index]);
        let [from, to] = link.map(|(member, nic)| Endpoint {
            host: roster.of(member.rank).host.clone(),
            nic: nic.to_owned(),
        });
        let wrong: u64 = small.iter().chain(large).map(|rank| rank.wrong).sum();
        let error = team.failure.map(|error| format!("{error:#}"));
        Test {
            from,
            to,
            latency_us: median_ns(small).map(|ns| ns / 2e3),
            gb_s: median_ns(large).map(|ns| size as f64 / ns),
            error: error.or((wrong > 0).then(|| format!("{wrong} elements came out wrong"))),
            is_slow: false,
        }
    };
    Ok(teams.into_iter().enumerate().map(summarise).collect())
}
