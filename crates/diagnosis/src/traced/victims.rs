//! The ranks that waited for a finding's rank, in one trace or across many.

use std::collections::BTreeSet;

use commprobe_report::{Member, Report};
use commprobe_trace::Pid;

use crate::wording::ranks;
use crate::{Finding, Severity};

/// A rank whose own warnings are known to cost less than this part of another's is that one's victim.
const MINOR_PART: u64 = 2;
/// Naming a thousand victims for each of a thousand findings would help nobody.
const FINDINGS_WITH_VICTIMS: usize = 32;

/// A trace's place among the reports, and a pid.
type Process = (usize, Pid);

/// Each finding comes with the place of its trace, the costliest first.
pub fn name(reports: &[Report], found: &mut [(usize, Finding)]) {
    for at in 0..found.len().min(FINDINGS_WITH_VICTIMS) {
        let (trace, finding) = &found[at];
        let Some((pid, cost_ns)) = finding.pid.zip(finding.cost_ns) else { continue };
        if finding.price.as_ref().is_some_and(|price| !price.victims.is_empty()) {
            continue;
        }
        let to_blame =
            warned(found, |other| other.cost_ns.is_none_or(|ns| ns >= cost_ns / MINOR_PART));
        let mut waiting = &connected(reports, (*trace, pid)) - &to_blame;
        let rank_of = |process: &Process| member(reports, *process)?.rank;
        waiting.retain(|process| rank_of(process).is_some_and(|it| Some(it) != finding.rank));
        let only = if waiting.is_disjoint(&warned(found, |_| true)) { " only" } else { "" };
        let victims = Vec::from_iter(BTreeSet::from_iter(waiting.iter().filter_map(rank_of)));
        let finding = &mut found[at].1;
        if !victims.is_empty() {
            finding.evidence += &format!(" {}{only} waited for it.", ranks(&victims));
        }
        finding.price.get_or_insert_default().victims = victims;
    }
}

fn member(reports: &[Report], (trace, pid): Process) -> Option<&Member> {
    reports.get(trace)?.evidence.members.get(&pid)
}

/// The processes that connections lead to from this one, near or far.
fn connected(reports: &[Report], from: Process) -> BTreeSet<Process> {
    let (mut reached, mut pending) = (BTreeSet::from([from]), vec![from]);
    while let Some(next) = pending.pop() {
        let peers = member(reports, next).into_iter().flat_map(|member| {
            member.peers.iter().map(|pid| (next.0, *pid)).chain(member.remote_peers.clone())
        });
        pending.extend(peers.filter(|peer| reached.insert(*peer)));
    }
    reached.remove(&from);
    reached
}

/// The processes that a warning names, of those warnings that count.
fn warned(found: &[(usize, Finding)], counts: impl Fn(&Finding) -> bool) -> BTreeSet<Process> {
    let warnings = found.iter().filter(|(_, it)| it.severity >= Severity::Warning && counts(it));
    let each = warnings.flat_map(|(trace, finding)| {
        let pids = finding.affected.iter().map(|one| one.pid).chain([finding.pid]);
        pids.flatten().map(|pid| (*trace, pid))
    });
    each.collect()
}
