//! Findings from the traces of many hosts: each trace's own, weighed by what the others saw.

use std::collections::BTreeSet;

use commprobe_cluster::combine;
use commprobe_report::{Cluster, Holder, Report};
use commprobe_text::units::time;

use super::case::Case;
use super::{Diagnosed, Verdict, by_cost, find, standstill, victims};
use crate::wording::{plain, ranks};
use crate::{Finding, FindingKind, When};

pub fn diagnose_cluster(reports: Vec<Report>, cluster: Cluster) -> Diagnosed {
    let each = (0..reports.len()).flat_map(|trace| {
        find(&Case::among(&reports, trace)).into_iter().map(move |finding| (trace, finding))
    });
    let mut found = Vec::from_iter(each);
    found.sort_by_key(|(_, finding)| by_cost(finding));
    keep_first_hang(&reports, &mut found);
    let remark = standstill::judge(&reports, &mut found);
    // Each rank's trace tells of its whole host.
    let mut told = BTreeSet::new();
    found.retain(|(_, it)| {
        it.pid.is_some() || told.insert((it.cause, it.host.clone(), it.device.clone()))
    });
    found.iter_mut().for_each(|(_, finding)| tell_of_path(finding, &cluster.critical_path));
    victims::name(&reports, &mut found);
    let findings = Vec::from_iter(
        found.into_iter().map(|(trace, finding)| say_where(Finding { trace, ..finding })),
    );
    let report = combine(reports, cluster);
    let mut verdict = Verdict::of(&Case::new(&report), &findings);
    verdict.remarks.extend(remark);
    Diagnosed { report, findings, verdict }
}

/// A command names a pid, and the reader may be on any host.
fn say_where(mut finding: Finding) -> Finding {
    if let Some(step) = finding
        .fix
        .0
        .first_mut()
        .filter(|step| step.when == When::Now && step.action.command.is_some())
    {
        step.action.host = finding.host.as_deref().map(plain);
    }
    finding
}

/// When a rank dies or stops, every host stands still, and each trace has something to say of it.
fn keep_first_hang(reports: &[Report], found: &mut Vec<(usize, Finding)>) {
    let certainty = |(trace, finding): &(usize, Finding)| {
        let member = finding.pid.and_then(|pid| reports[*trace].evidence.members.get(&pid));
        let rank = member.map_or(0, |member| {
            if member.is_stopped() || member.ending.is_some() {
                3
            } else {
                1 + u8::from(member.unclaimed > 0)
            }
        });
        (finding.cause == FindingKind::StalledRank).then_some(rank)
    };
    let Some(best) = found.iter().filter_map(certainty).max() else { return };
    let mut is_named = false;
    found.retain(|one| match certainty(one) {
        Some(3) => true,
        Some(own) => own == best && !std::mem::replace(&mut is_named, true),
        None => best == 0 || one.1.cause != FindingKind::LateRank,
    });
}

fn tell_of_path(finding: &mut Finding, holders: &[Holder]) {
    let is_on_cpu_time = finding.cause != FindingKind::SlowLink && !finding.cause.is_standstill();
    let holder = holders.iter().find(|Holder { party, .. }| {
        (Some(&party.host), Some(party.pid)) == (finding.host.as_ref(), finding.pid)
    });
    let Some(holder) = holder.filter(|it| it.culprit == finding.culprit && is_on_cpu_time) else {
        return;
    };
    if finding.cause == FindingKind::LateRank && !holder.or_ranks.is_empty() {
        let others = ranks(&holder.or_ranks).to_lowercase();
        let doubt = format!(" It may itself have waited over NVLink, for {others}.");
        finding.evidence += &doubt;
        finding.gist += &doubt;
    } else if finding.cause != FindingKind::LateRank && finding.cost_ns.is_some() {
        let held = time(holder.held_ns);
        finding.evidence += &format!(" The critical path across hosts stood at it for {held}.");
    }
}
