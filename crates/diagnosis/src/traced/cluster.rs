//! Findings from the traces of many hosts: each trace's own, weighed by what the others saw.

use std::collections::BTreeSet;

use commprobe_analysis::report::{Cluster, Holder, Report};
use commprobe_cluster::combine;
use commprobe_text::units::time;

use super::case::{Case, ranks};
use super::{Diagnosed, by_cost, find, verdict};
use crate::wording::plain;
use crate::{Cause, Finding, Severity};

/// A rank whose own findings cost less than this part of another's is that one's victim.
const MINOR_PART: u64 = 2;
/// Naming a thousand victims for each of a thousand findings would help nobody.
const FINDINGS_WITH_VICTIMS: usize = 32;

/// A trace's place among the reports, and a pid.
type Process = (usize, u32);

pub fn diagnose_cluster(reports: Vec<Report>, cluster: Cluster) -> Diagnosed {
    let each = reports.iter().enumerate().flat_map(|(trace, report)| {
        find(&Case::new(report)).into_iter().map(move |finding| (trace, finding))
    });
    let mut found = Vec::from_iter(each);
    found.sort_by_key(|(_, finding)| by_cost(finding));
    keep_first_hang(&reports, &mut found);
    // Each rank's trace tells of its whole host.
    let mut told = BTreeSet::new();
    found.retain(|(_, it)| {
        it.pid.is_some() || told.insert((it.cause, it.host.clone(), it.device.clone()))
    });
    for at in 0..found.len().min(FINDINGS_WITH_VICTIMS) {
        let victims = victims(&reports, &found, at);
        let finding = &mut found[at].1;
        tell_of_path(finding, &cluster.critical_path);
        if !victims.is_empty() {
            finding.evidence += &format!(" {} waited for it.", ranks(&victims));
        }
        finding.price.get_or_insert_default().victims = victims;
    }
    let findings = Vec::from_iter(found.into_iter().map(|(_, finding)| say_where(finding)));
    let report = combine(reports, cluster);
    let verdict = verdict(&Case::new(&report), &findings);
    Diagnosed { report, findings, verdict }
}

/// A command names a pid, and the reader may be on any host.
fn say_where(mut finding: Finding) -> Finding {
    let end = finding.fix.find('\n').unwrap_or(finding.fix.len());
    if let Some(host) = finding.host.as_ref().filter(|_| finding.fix[..end].contains('`')) {
        finding.fix.insert_str(end, &format!(" (on {})", plain(host)));
    }
    finding
}

pub fn is_partly_unseen(report: &Report) -> bool {
    let Some(cluster) = &report.cluster else { return false };
    let sees_scheduler = report.capture.sees_scheduler();
    let tells_of_a_gap =
        |kind| ["missing-hosts", "unreadable", "unseen", "no-posts"].contains(&kind);
    report.notices.iter().any(|notice| tells_of_a_gap(notice.kind))
        || cluster.traces.iter().any(|trace| trace.capture.sees_scheduler() != sees_scheduler)
}

/// When a rank dies or stops, every host stands still, and each trace has something to say of it.
fn keep_first_hang(reports: &[Report], found: &mut Vec<(usize, Finding)>) {
    let certainty = |(trace, finding): &(usize, Finding)| {
        let member = finding.pid.and_then(|pid| reports[*trace].evidence.members.get(&pid));
        let rank = member.map_or(0, |member| {
            let is_stopped = member.standings.iter().any(|it| matches!(it.state, 'T' | 't'));
            if is_stopped || member.ending.is_some() {
                3
            } else {
                1 + u8::from(member.unclaimed > 0)
            }
        });
        (finding.cause == Cause::StalledRank).then_some(rank)
    };
    let Some(best) = found.iter().filter_map(certainty).max() else { return };
    let mut is_named = false;
    found.retain(|one| match certainty(one) {
        Some(3) => true,
        Some(own) => own == best && !std::mem::replace(&mut is_named, true),
        None => best == 0 || one.1.cause != Cause::LateRank,
    });
}

fn tell_of_path(finding: &mut Finding, holders: &[Holder]) {
    let is_on_cpu_time = !matches!(finding.cause, Cause::SlowLink | Cause::StalledRank);
    let holder = holders.iter().find(|Holder { party, .. }| {
        (Some(&party.host), Some(party.pid)) == (finding.host.as_ref(), finding.pid)
    });
    let Some(holder) = holder.filter(|it| it.culprit == finding.culprit && is_on_cpu_time) else {
        return;
    };
    if finding.cause == Cause::LateRank && !holder.or_ranks.is_empty() {
        let others = ranks(&holder.or_ranks).to_lowercase();
        finding.evidence += &format!(" It may itself have waited over NVLink, for {others}.");
    } else if finding.cause != Cause::LateRank && finding.cost_ns.is_some() {
        let held = time(holder.held_ns);
        finding.evidence += &format!(" The critical path across hosts stood at it for {held}.");
    }
}

/// The ranks that connections lead to from the finding's, and that are not to blame themselves.
fn victims(reports: &[Report], found: &[(usize, Finding)], at: usize) -> Vec<u32> {
    let (trace, finding) = &found[at];
    let Some((pid, cost_ns)) = finding.pid.zip(finding.cost_ns) else { return Vec::new() };
    let member = |(trace, pid): Process| reports.get(trace)?.evidence.members.get(&pid);
    let (mut reached, mut pending) = (BTreeSet::from([(*trace, pid)]), vec![(*trace, pid)]);
    while let Some(next) = pending.pop() {
        let peers = member(next).into_iter().flat_map(|member| {
            member.peers.iter().map(|pid| (next.0, *pid)).chain(member.remote_peers.clone())
        });
        pending.extend(peers.filter(|peer| reached.insert(*peer)));
    }
    for (trace, other) in found {
        if other.severity >= Severity::Warning && other.cost_ns >= Some(cost_ns / MINOR_PART) {
            let pids = other.affected.iter().map(|one| one.pid).chain([other.pid]).flatten();
            pids.for_each(|pid| _ = reached.remove(&(*trace, pid)));
        }
    }
    let ranks = reached.into_iter().filter_map(|process| member(process)?.rank);
    Vec::from_iter(BTreeSet::from_iter(ranks.filter(|rank| Some(*rank) != finding.rank)))
}
