//! Findings from a trace. `docs/diagnosis.md` gives the rules.

mod case;
mod cluster;
mod failures;
mod hangs;
mod lateness;
mod launch;
mod links;
mod numa;
mod stalls;
#[cfg(test)]
mod tests;
mod throttling;

use std::cmp::Reverse;

use commprobe_analysis::Cause;
use commprobe_analysis::report::Report;
use commprobe_text::units::{percent, time};
use serde::Serialize;

use self::case::{Case, LISTED_SHARE, WARNING_SHARE};
pub use self::cluster::diagnose_cluster;
use super::{Finding, Severity};

const BY_COST: &str = "the costliest first";

/// A report with its diagnosis, which every view renders.
#[derive(Debug, Serialize)]
pub struct Diagnosed {
    #[serde(flatten)]
    pub report: Report,
    /// The costliest first, and then those without a price.
    pub findings: Vec<Finding>,
    pub verdict: Verdict,
}

#[derive(Debug, Serialize)]
pub struct Verdict {
    /// Unknown if there is no finding, and too little was seen to say so.
    pub healthy: Option<bool>,
    pub text: String,
    /// The most that commprobe itself took from one thread.
    pub tracer_interference_ns: Option<u64>,
    /// What took time, and is no fault of the job's.
    pub remarks: Vec<String>,
}

pub fn diagnose(report: Report) -> Diagnosed {
    let case = Case::new(&report);
    let mut findings = find(&case);
    findings.sort_by_key(by_cost);
    case.name_victims(&mut findings);
    let verdict = verdict(&case, &findings);
    Diagnosed { report, findings, verdict }
}

fn find(case: &Case) -> Vec<Finding> {
    let hangs = hangs::find(case);
    // The wait for a rank that never comes back is no lateness.
    let late = if hangs.is_empty() { lateness::find(case) } else { None };
    [
        hangs,
        late.into_iter().collect(),
        failures::find(case),
        stalls::find(case),
        throttling::find(case),
        numa::find(case),
        links::find(case),
    ]
    .concat()
}

fn by_cost(finding: &Finding) -> impl Ord + use<> {
    (Reverse((finding.cost_ns, finding.severity)), finding.rank, finding.tid)
}

impl Diagnosed {
    /// For a view that leads with one finding: a warning without a price goes before a priced trifle.
    pub fn gravest_first(mut self) -> Self {
        self.findings.sort_by_key(|finding| Reverse(finding.severity));
        self.verdict.text = self.verdict.text.replace(BY_COST, "the gravest first");
        self
    }

    pub fn reaches(&self, severity: Severity) -> bool {
        self.findings.iter().any(|finding| finding.severity >= severity)
    }
}

/// The most that one worker lost to this cause, and for how long that worker was traced.
fn worst(case: &Case, cause: Cause) -> Option<(u64, u64)> {
    let lost = case.evidence.workers.iter().map(|worker| {
        let takers = worker.takers.iter().filter(|taker| taker.cause == cause);
        (takers.map(|taker| taker.cost_ns).fold(0, u64::saturating_add), worker.span_ns)
    });
    lost.max().filter(|_| case.sees_scheduler)
}

fn verdict(case: &Case, findings: &[Finding]) -> Verdict {
    let at_least = |cause, share: f64| {
        worst(case, cause).filter(|(ns, span)| *ns as f64 >= *span as f64 * share)
    };
    let shown = |(ns, span)| format!("{} ({})", time(ns), percent(ns, span));
    let tracer = at_least(Cause::Tracer, LISTED_SHARE).map(|lost| {
        format!("commprobe itself kept a thread off its CPU for {}. To avoid that, run it on a CPU that the job does not use, with taskset.", shown(lost))
    });
    let unexplained = at_least(Cause::Unexplained, WARNING_SHARE).map(|lost| {
        format!("A thread stood still for {} with no cause in sight, as under a hypervisor or firmware.", shown(lost))
    });
    let report = case.report;
    let has_network = !report.notices.iter().any(|notice| notice.kind == "no-network-hop");
    let unseen = [
        (!case.sees_scheduler).then_some("the scheduler"),
        (report.hops.is_empty() && has_network).then_some("the job's data path"),
        (report.hops.is_empty() && !has_network).then_some("any traffic outside verbs"),
        (report.capture.truncated || report.capture.has_losses()).then_some("part of the trace"),
        cluster::is_partly_unseen(report).then_some("some of the job's hosts"),
    ];
    let unseen: Vec<_> = unseen.into_iter().flatten().collect();
    let (healthy, text) = match (findings.len(), unseen.is_empty()) {
        (0, true) => (
            Some(true),
            format!("Healthy: no cause took {:.0} % of a proxy's time.", LISTED_SHARE * 100.0),
        ),
        (0, false) => (
            None,
            format!("No finding in what was seen, which leaves out {}.", unseen.join(" and ")),
        ),
        (1, _) => (Some(false), "1 finding:".to_owned()),
        (count, _) => (Some(false), format!("{count} findings, {BY_COST}:")),
    };
    let tracer_interference_ns = worst(case, Cause::Tracer).map(|lost| lost.0);
    Verdict {
        healthy,
        text,
        tracer_interference_ns,
        remarks: tracer.into_iter().chain(unexplained).collect(),
    }
}
