//! What a trace says of its job as a whole.

use std::fmt;

use commprobe_report::{Cause, NoticeKind, Report};
use commprobe_text::units::{percent, time};
use commprobe_trace::Backend;

use super::case::{Case, LISTED_SHARE, WARNING_SHARE};
use crate::Finding;

/// A job in which a rank waits for more of the time than this is not called healthy.
const UNEXPLAINED_SHARE: f64 = 0.25;

#[derive(Debug)]
pub struct Verdict {
    pub outcome: Outcome,
    /// The most that commprobe itself took from one thread.
    pub tracer_interference_ns: Option<u64>,
    /// What the trace leaves out, and could have shown another cause.
    pub unseen: Vec<&'static str>,
    /// What took time, and is no fault of the job's.
    pub remarks: Vec<String>,
}

#[derive(Debug, PartialEq)]
pub enum Outcome {
    Healthy {
        why: String,
    },
    /// There is no finding, and too little was seen to call the job healthy.
    CannotTell {
        unseen: Vec<&'static str>,
    },
    Findings {
        count: usize,
        is_by_severity: bool,
    },
}

impl Outcome {
    pub fn is_healthy(&self) -> Option<bool> {
        match self {
            Self::Healthy { .. } => Some(true),
            Self::CannotTell { .. } => None,
            Self::Findings { .. } => Some(false),
        }
    }
}

impl fmt::Display for Outcome {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Healthy { why } => write!(out, "Healthy: {why}"),
            Self::CannotTell { unseen } => {
                write!(
                    out,
                    "Cannot tell: there is no finding, but the trace leaves out {}.",
                    unseen.join(" and ")
                )
            }
            Self::Findings { count: 1, .. } => write!(out, "1 finding:"),
            Self::Findings { count, is_by_severity } => {
                let first = if *is_by_severity { "gravest" } else { "costliest" };
                write!(out, "{count} findings, the {first} first:")
            }
        }
    }
}

/// The most that one worker lost to this cause, and for how long that worker was traced.
fn worst(case: &Case, cause: Cause) -> Option<(u64, u64)> {
    let lost = case.evidence.workers.iter().map(|worker| {
        let interferences =
            worker.interferences.iter().filter(|interference| interference.cause == cause);
        (
            interferences.map(|interference| interference.cost_ns).fold(0, u64::saturating_add),
            worker.span_ns,
        )
    });
    lost.max().filter(|_| case.sees_scheduler)
}

fn is_partly_unseen(report: &Report) -> bool {
    let Some(cluster) = &report.cluster else { return false };
    let sees_scheduler = report.capture.sees_scheduler();
    let tells_of_a_gap = |kind| {
        [NoticeKind::MissingHosts, NoticeKind::Unreadable, NoticeKind::Unseen, NoticeKind::NoPosts]
            .contains(&kind)
    };
    report.notices.iter().any(|notice| tells_of_a_gap(notice.kind))
        || cluster.traces.iter().any(|trace| trace.capture.sees_scheduler() != sees_scheduler)
}

impl Verdict {
    pub(super) fn of(case: &Case, findings: &[Finding]) -> Self {
        let at_least = |cause, share: f64| {
            worst(case, cause).filter(|(ns, span)| *ns as f64 >= *span as f64 * share)
        };
        let shown = |(ns, span)| format!("{} ({})", time(ns), percent(ns, span));
        let tracer = at_least(Cause::Tracer, LISTED_SHARE).map(|lost| {
        format!("commprobe itself kept a thread off its CPU for {}, on top of the tracer cost. To avoid that, run it on a CPU that the job does not use, with taskset.", shown(lost))
    });
        let unexplained = at_least(Cause::Unexplained, WARNING_SHARE).map(|lost| {
        format!("A thread stood still for {} with no cause in sight, as under a hypervisor or firmware.", shown(lost))
    });
        let report = case.report;
        let has_network =
            !report.notices.iter().any(|notice| notice.kind == NoticeKind::NoNetworkHop);
        let calls = &case.evidence.calls;
        let (has_no_steps, shows_all) = (!report.has_proxy_steps(), calls.has_all_ranks);
        let unjudged_ns = report.ranks.iter().map(|rank| rank.unjudged_ns).max().unwrap_or(0);
        let waited_ns = calls.most_waited_ns.saturating_add(unjudged_ns);
        let has_long_waits = waited_ns as f64 > calls.span_ns as f64 * UNEXPLAINED_SHARE;
        let lacks_plugin = report.collectives.is_empty()
            && report.calls.iter().any(|totals| totals.backend == Backend::Nccl);
        let unseen = [
            (shows_all && has_long_waits)
                .then_some("why the ranks wait for one another as long as they do"),
            (has_no_steps && lacks_plugin).then_some(
                "when NCCL's kernels began: start the job after eval \"$(commprobe env)\", with NCCL 2.27 or later",
            ),
            (has_no_steps && !shows_all && !lacks_plugin && !report.calls.is_empty())
                .then_some("the calls of some ranks: trace all of them, for longer"),
            (case.timed_share() < 0.5 && !(has_no_steps && lacks_plugin)).then_some(
                "when most of NCCL's collectives began: 100 a second are timed, and a graph's only in a job that commprobe launched",
            ),
            (!case.sees_scheduler).then_some("the scheduler"),
            (has_no_steps && report.calls.is_empty() && has_network)
                .then_some("the job's data path"),
            (has_no_steps && report.calls.is_empty() && !has_network)
                .then_some("any traffic outside verbs"),
            (report.capture.truncated || report.capture.has_losses())
                .then_some("some of the job's events"),
            is_partly_unseen(report).then_some("some of the job's hosts"),
        ];
        let unseen: Vec<_> = unseen.into_iter().flatten().collect();
        let outcome = match (findings.len(), unseen.is_empty()) {
            (0, true) => {
                let late = if has_no_steps { "no rank stands out as late, and " } else { "" };
                let but = if tracer.is_some() { " but commprobe itself" } else { "" };
                let known = if unexplained.is_some() { " in sight" } else { "" };
                let share = LISTED_SHARE * 100.0;
                Outcome::Healthy {
                    why: format!(
                        "{late}no cause{known}{but} held the job up for {share:.0} % of its time."
                    ),
                }
            }
            (0, false) => Outcome::CannotTell { unseen: unseen.clone() },
            (count, _) => Outcome::Findings { count, is_by_severity: false },
        };
        let tracer_interference_ns = worst(case, Cause::Tracer).map(|lost| lost.0);
        Self {
            outcome,
            tracer_interference_ns,
            unseen,
            remarks: tracer.into_iter().chain(unexplained).collect(),
        }
    }
}
