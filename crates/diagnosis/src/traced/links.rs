//! `slow-link`: time that went by in the network, while both ends were ready.

use std::collections::{BTreeMap, BTreeSet};

use commprobe_report::{Basis, Cause, CounterKind, Hop, Phase, PortLoad};
use commprobe_text::units::{count, rate, time};
use commprobe_trace::Backend;

use super::case::{Case, Cost};
use crate::wording::{listed, plain, word};
use crate::{Action, Finding, FindingKind};

const MAX_HOPS: usize = 512;
/// A healthy link reaches 90 % of its rate, and one that trained lower half at most.
const LOW_RATE: f64 = 0.7;
const FEWEST_STEPS: u64 = 20;
/// A flight is slow if it takes this many times the usual one, and this much longer. A path over
/// several switches can take twice as long as one under a single leaf.
const SLOWER: u64 = 4;
const LONGER_NS: u64 = 5000;

pub fn find(case: &Case) -> Vec<Finding> {
    // Where a CPU moves the data, the time that it takes says nothing of a link.
    let is_software = |hop: &Hop| {
        let device = hop.sender.device.as_ref();
        hop.is_outside_verbs()
            || device.is_some_and(|name| case.evidence.software_devices.contains(name))
    };
    let mut hops: Vec<_> = case.report.hops.iter().filter(|hop| !is_software(hop)).collect();
    // Each is held against all the others.
    hops.sort_by_key(|hop| std::cmp::Reverse(hop.steps));
    hops.truncate(MAX_HOPS);
    let flights = hops.iter().filter_map(|hop| {
        let (cost, what) = slow_flight(case, hop, &hops)?;
        Some((*hop, cost, format!("to {}, {what}", case.end_name(&hop.receiver))))
    });
    let rates = case.evidence.ports.iter().filter_map(|port| low_rate(case, port, &hops));
    let mut worst: BTreeMap<_, (&Hop, Cost, String)> = BTreeMap::new();
    for (hop, cost, what) in flights.chain(rates) {
        if worst.get(&link(hop)).is_none_or(|known| known.1.ns < cost.ns) {
            worst.insert(link(hop), (hop, cost, what));
        }
    }
    worst.into_values().filter_map(|(hop, cost, what)| finding(case, hop, cost, &what)).collect()
}

/// What the channels between two ends have in common.
fn link(hop: &Hop) -> impl Ord {
    (hop.sender.pid, &hop.sender.device, hop.receiver.pid, &hop.receiver.address)
}

/// The share of the trace in which its steps were counted.
fn counted_share(case: &Case, hop: &Hop) -> f64 {
    let windows = case.report.capture.windows.as_ref().filter(|_| hop.perturbed_steps > 0);
    windows.map_or(1.0, |windows| windows.coverage_percent.max(0.01) / 100.0)
}

/// What was timed stands for the whole trace.
fn over_whole_trace(case: &Case, hop: &Hop, ns: u64) -> Cost {
    // Around summing, some steps are recorded and yet not timed.
    let timed = if hop.summed_steps > 0 { hop.timed_steps } else { hop.steps };
    match counted_share(case, hop) * timed.max(1) as f64 / hop.steps.max(1) as f64 {
        1.0.. => Cost::between(0, ns.min(case.duration()), case.duration()),
        share => Cost::estimate((ns as f64 / share) as u64, case.duration()),
    }
}

fn slow_flight(case: &Case, hop: &Hop, all: &[&Hop]) -> Option<(Cost, String)> {
    let flight = |hop: &Hop| {
        hop.alpha_ns
            .phase_spread
            .get(&Phase::Flight)
            .filter(|spread| spread.steps >= FEWEST_STEPS)
            .and_then(|spread| Some((spread.steps, spread.p50?)))
    };
    let is_alike = |other: &&&Hop| {
        other.basis == hop.basis
            && other.sender.device.is_some() == hop.sender.device.is_some()
            && (other.perturbed_steps > 0) == (hop.perturbed_steps > 0)
    };
    let mut medians: Vec<_> =
        all.iter().filter(is_alike).filter_map(|other| Some(flight(other)?.1)).collect();
    medians.sort_unstable();
    let (steps, own_median) = flight(hop)?;
    let of_the_job = case.evidence.usual_flights[usize::from(hop.perturbed_steps > 0)];
    let of_the_job = of_the_job.filter(|_| hop.basis == Basis::SenderAck);
    let usual =
        own_median.min(of_the_job.unwrap_or(*medians.get(medians.len().checked_sub(1)? / 2)?));
    let mean = hop.alpha_ns.phases.get(&Phase::Flight)? / steps;
    let against = if usual < own_median { "other hops'" } else { "its own usual" };
    let what = format!("flight took {} on average, against {against} {}", time(mean), time(usual));
    (mean >= usual.saturating_mul(SLOWER).max(usual.saturating_add(LONGER_NS)))
        .then(|| (over_whole_trace(case, hop, (mean - usual).saturating_mul(steps)), what))
}

/// Gives the port's busiest hop to stand for it.
fn low_rate<'a>(case: &Case, port: &PortLoad, all: &[&'a Hop]) -> Option<(&'a Hop, Cost, String)> {
    let sent_by = |port: &PortLoad| {
        let own =
            all.iter().copied().filter(|hop| hop.sender.device.as_ref() == Some(&port.device));
        Vec::from_iter(own)
    };
    let own = sent_by(port);
    let hop =
        *own.iter().max_by_key(|hop| hop.bytes).filter(|_| port.large_steps >= FEWEST_STEPS)?;
    let (expected, against) = match port.nominal_bytes_per_second {
        Some(nominal) => (nominal as f64, "its nominal"),
        None => {
            let others = case.evidence.ports.iter().filter(|other| other.device != port.device);
            let sent = others.filter_map(|other| {
                let each = sent_by(other).into_iter();
                each.map(|hop| hop.bytes as f64 / counted_share(case, hop)).reduce(|a, b| a + b)
            });
            (
                sent.reduce(f64::max)? * 1e9 / case.duration().max(1) as f64,
                "another port's throughput of",
            )
        }
    };
    let peers: BTreeSet<_> =
        own.iter().map(|hop| (hop.receiver.pid, &hop.receiver.address)).collect();
    let peer = match peers.len() {
        1 => case.end_name(&hop.receiver),
        count => format!("its {count} peers"),
    };
    let reached = port.bytes as f64 * 1e9 / port.busy_ns.max(1) as f64;
    let what = format!(
        "to {peer}, the port sent at {} while it had data, against {against} {}",
        rate(reached),
        rate(expected)
    );
    let lost_ns = (port.busy_ns as f64 * (1.0 - reached / expected)) as u64;
    (reached < expected * LOW_RATE).then(|| (hop, over_whole_trace(case, hop, lost_ns), what))
}

fn finding(case: &Case, hop: &Hop, cost: Cost, what: &str) -> Option<Finding> {
    let evidence = format!("from {} {what}.", case.end_name(&hop.sender));
    let ports = case
        .report
        .placement
        .nic_counters
        .iter()
        .filter(|port| Some(&port.device) == hop.sender.device.as_ref());
    let changed =
        ports.flat_map(|port| &port.changed).filter(|counter| counter.kind != CounterKind::Traffic);
    let changed: Vec<_> = changed
        .map(|counter| {
            format!(
                "{} by {}",
                plain(&counter.name),
                count(counter.after.saturating_sub(counter.before))
            )
        })
        .collect();
    let steps = case
        .evidence
        .slow_steps
        .iter()
        .filter(|step| step.entry.hop == hop.id && step.cause == Cause::Running);
    let finding = Finding {
        device: hop.sender.device.clone(),
        ..case.finding(FindingKind::SlowLink, cost.severity()?, hop.sender.pid, evidence)
    };
    let finding = finding.say_if(
        (!changed.is_empty()).then(|| format!("The port's counters rose: {}.", listed(&changed))),
    );
    let now = Action::run("commprobe doctor")
        .introduced_by("check both ends' links and counters with ")
        .followed_by(", and look for other traffic on that port");
    let at_launch = match hop.sender.device.as_deref().filter(|_| case.uses(Backend::Nccl)) {
        Some(device) => {
            Action::run(format!("NCCL_IB_HCA={} COMMAND", word(&format!("^={device}"))))
                .followed_by(", which leaves that port out until it is mended")
        }
        None => {
            "use another port or host, until the fabric's administrator has mended this one".into()
        }
    };
    let finding = finding.in_short(format!("Its link is slow: {what}."));
    Some(finding.priced(cost).citing(steps.map(|step| &step.entry)).fixed(now, at_launch))
}
