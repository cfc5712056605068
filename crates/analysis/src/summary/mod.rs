//! Reads the analyser's state out into a [`Report`].

mod calls;
mod evidence;
mod hops;
mod nccl;
mod notices;
mod placement;
mod steps;
mod threads;
mod workers;

use std::collections::BTreeMap;

use commprobe_report::{Capture, Cause, Culprit, Report, SourceState, Windows};
use commprobe_trace::Source;

pub use self::hops::name as end_name;
use self::placement::Localities;
pub use self::steps::{StepNames, step};
use super::Analyser;
use super::threads::Culprits;

const CULPRITS_SHOWN: usize = 8;

impl Analyser {
    /// Of all that has been fed. `damage` is why the trace could not be read to its end.
    pub fn report(&self, damage: Option<&str>) -> Report {
        report(self, damage)
    }
}

fn report(analyser: &Analyser, damage: Option<&str>) -> Report {
    let capture = &analyser.capture;
    let sum = |pick: fn(&(u64, u64)) -> u64| {
        capture.losses.values().map(pick).fold(0, u64::saturating_add)
    };
    let duration_ns = capture.duration();
    let localities = Localities::judge(analyser);
    let judged = analyser.calls.matcher.judged();
    let sources = capture.sources.iter().cloned();
    let sources =
        sources.map(|Source { name, state, detail, .. }| SourceState { name, state, detail });
    let mut report = Report {
        capture: Capture {
            subject: capture.start.subject.clone(),
            host: capture.start.host.clone(),
            kernel: capture.start.kernel.clone(),
            started_unix_ns: capture.started_unix_ns,
            duration_ns,
            lost_events: sum(|losses| losses.0),
            unrecorded: capture.omissions.clone(),
            late_events: sum(|losses| losses.1),
            truncated: capture.ended.is_none() || damage.is_some(),
            overhead_percent: threads::overhead_percent(analyser)
                .into_iter()
                .chain(calls::overhead_percent(analyser))
                .reduce(|a, b| a + b),
            sources: sources.collect(),
            stack_samples: analyser.samples.totals,
            windows: capture.windows.map(|windows| Windows {
                count: windows.count,
                budget_percent: windows.budget_percent,
                coverage_percent: (windows.open_ns as f64 / duration_ns.max(1) as f64 * 10_000.0)
                    .round()
                    / 100.0,
            }),
        },
        notices: Vec::new(),
        proxy_time: threads::proxy_time(analyser),
        ports: hops::ports(analyser),
        hops: hops::all(analyser, &localities),
        collectives: nccl::collectives(analyser),
        calls: calls::totals(analyser),
        ranks: calls::ranks(analyser, &judged),
        threads: threads::all(analyser, &localities),
        placement: placement::all(analyser, &localities),
        slowest_steps: analyser.hops.slowest.iter().map(|slow| step(analyser, slow)).collect(),
        cluster: None,
        evidence: evidence::gather(analyser, &judged),
    };
    report.notices = notices::all(analyser, &report, damage);
    report
}

fn by_cause(ns: [u64; Cause::COUNT]) -> BTreeMap<Cause, u64> {
    Cause::ALL.into_iter().zip(ns).collect()
}

fn worst_culprits(analyser: &Analyser, culprits: &Culprits) -> Vec<Culprit> {
    let mut worst: Vec<_> = culprits.0.iter().collect();
    worst.sort_by_key(|(key, tally)| (std::cmp::Reverse(tally.total_ns), **key));
    let entries = worst.into_iter().take(CULPRITS_SHOWN).map(|((id, cause), tally)| {
        let culprit = analyser.names.culprit(*id);
        let (name, pid) = (culprit.name.clone(), culprit.pid);
        Culprit { name, pid, cause: *cause, count: tally.count, total_ns: tally.total_ns }
    });
    entries.collect()
}
