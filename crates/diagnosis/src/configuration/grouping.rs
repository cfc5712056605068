//! Makes one finding of the same thing on many devices, ranks and hosts.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use commprobe_channels::Scenario;
use commprobe_topology::natural_order;

use super::pricing;
use super::symptom::Symptom;
use crate::wording::{listed, plain};
use crate::{Finding, Subject};

const MAX_CLAUSES: usize = 4;
/// Each price takes two searches.
const MAX_PRICED: usize = 12;

pub fn findings(symptoms: Vec<Symptom>, scenario: Option<&Scenario>) -> Vec<Finding> {
    let mut groups: BTreeMap<_, Vec<&Symptom>> = BTreeMap::new();
    for symptom in &symptoms {
        let fix = symptom.fix_with("").to_string();
        let key = (
            Reverse((symptom.severity, symptom.is_first_failure)),
            symptom.cause,
            &symptom.evidence,
            fix,
        );
        groups.entry(key).or_default().push(symptom);
    }
    let mut searches = 0..MAX_PRICED;
    let each = groups.values().filter_map(|alike| {
        let (mut finding, remedies) =
            (finding(alike)?, Vec::from_iter(alike.iter().flat_map(|it| &it.remedy)));
        let scenario = scenario.filter(|_| !remedies.is_empty() && searches.next().is_some());
        if let Some((bandwidth, sentence)) = scenario.and_then(|it| pricing::price(it, &remedies)) {
            (finding.bandwidth, finding.evidence) =
                (Some(bandwidth), format!("{} {sentence}", finding.evidence));
        }
        Some(finding)
    });
    each.collect()
}

fn finding(alike: &[&Symptom]) -> Option<Finding> {
    let first = alike.first()?;
    let mut affected: Vec<_> = alike.iter().map(|symptom| symptom.subject.clone()).collect();
    affected.sort_by_cached_key(|subject| {
        let [host, device] = [&subject.host, &subject.device];
        (host.as_deref().map(natural_order), device.as_deref().map(natural_order), subject.clone())
    });
    affected.dedup();
    let operands: BTreeSet<_> =
        alike.iter().flat_map(|one| &one.operands).map(String::as_str).collect();
    let fix = first.fix_with(&Vec::from_iter(operands).join(" "));
    let evidence = match who(&affected).as_str() {
        "" => first.evidence.clone(),
        who => format!("{who}: {}", first.evidence),
    };
    Some(Finding {
        bandwidth: first.bandwidth,
        host: shared(&affected, |subject| subject.host.clone()),
        rank: shared(&affected, |subject| subject.rank),
        pid: shared(&affected, |subject| subject.pid),
        device: shared(&affected, |subject| subject.device.clone()),
        risk: first.risk.map(str::to_owned),
        affected,
        fix,
        ..Finding::new(first.cause, first.severity, evidence)
    })
}

fn shared<T: PartialEq>(all: &[Subject], field: impl Fn(&Subject) -> Option<T>) -> Option<T> {
    let first = field(all.first()?)?;
    all.iter().all(|subject| field(subject).as_ref() == Some(&first)).then_some(first)
}

/// "GPU4, GPU5 (CPUs 32-39) on node01, node02; GPU1 (CPU 3) on node03".
fn who(affected: &[Subject]) -> String {
    let mut clauses: Vec<(String, Vec<&str>)> = Vec::new();
    let mut positions = BTreeMap::new();
    for on_host in affected.chunk_by(|a, b| a.host == b.host) {
        let position = *positions.entry(on_one_host(on_host)).or_insert_with_key(|names| {
            clauses.push((names.clone(), Vec::new()));
            clauses.len() - 1
        });
        clauses[position].1.extend(on_host[0].host.as_deref());
    }
    let (shown, rest) = clauses.split_at(clauses.len().min(MAX_CLAUSES));
    let shown = shown.iter().map(|(names, hosts)| match (names.as_str(), listed(hosts)) {
        ("", hosts) => hosts,
        (names, hosts) if hosts.is_empty() => names.to_owned(),
        (names, hosts) => format!("{names} on {hosts}"),
    });
    let more: usize = rest.iter().map(|clause| clause.1.len()).sum();
    let more = (more > 0).then(|| format!("others on {more} more of the hosts"));
    shown.chain(more).collect::<Vec<_>>().join("; ")
}

fn on_one_host(subjects: &[Subject]) -> String {
    let runs = subjects.chunk_by(|a, b| a.detail == b.detail).filter_map(|run| {
        let mut names: Vec<_> = run.iter().filter_map(name).collect();
        names.dedup();
        let detail = run[0].detail.as_ref().map(|detail| format!(" ({})", plain(detail)));
        (!names.is_empty()).then(|| listed(&names) + &detail.unwrap_or_default())
    });
    listed(&runs.collect::<Vec<_>>())
}

fn name(subject: &Subject) -> Option<String> {
    let rank = || subject.rank.map(|rank| format!("rank {rank}"));
    subject.device.clone().or_else(rank).or_else(|| subject.pid.map(|pid| format!("pid {pid}")))
}
