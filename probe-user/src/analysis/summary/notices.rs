//! What the trace could not see. An unseen data path must never read as a healthy one.

use crate::analysis::Analyser;
use crate::analysis::report::{Notice, Report, Windows};
use crate::trace::Probe;

const FAILURES_LISTED: usize = 8;

pub fn all(analyser: &Analyser, report: &Report, damage: Option<&str>) -> Vec<Notice> {
    let mut notices = Vec::new();
    let mut add = |kind, text: String| notices.push(Notice { kind, text });
    if report.capture.truncated {
        let why = damage.unwrap_or("the recorder did not finish it");
        add("truncated", format!("The trace is incomplete: {why}. This covers the part before."));
    }
    if report.capture.lost_events > 0 {
        let text = "Events were lost, so counts are lower bounds, and steps near a loss have no α.";
        add("lost-events", text.to_owned());
    }
    match &report.capture.windows {
        Some(Windows { count: 0, .. }) => {
            add("windows", "The trace ended before the first uprobe window, so the job's data path is unseen. Record for longer.".to_owned());
        }
        Some(Windows { count, budget_percent, coverage_percent }) => add(
            "windows",
            format!(
                "To stay within their budget of {budget_percent} %, uprobes saw {coverage_percent} % of the time, in {count} window{}. \
                 Steps and bytes are those of the windows. --budget 100% traces every call.",
                if *count == 1 { "" } else { "s" },
            ),
        ),
        None => {}
    }
    if let Some(steps) = unnamed_steps(analyser) {
        add(
            "hidden-collectives",
            format!(
                "{steps} steps are counted but belong to no collective that NCCL's profiler showed. It hides collectives \
                 that were captured in a CUDA graph, or enqueued, before the recording began."
            ),
        );
    }
    analyser.capture.caveats.iter().for_each(|text| add("caveat", text.clone()));
    let had_no_window = report.capture.windows.as_ref().is_some_and(|windows| windows.count == 0);
    if report.hops.is_empty() && !report.capture.truncated && !had_no_window {
        let (kind, text) = why_no_hop(analyser);
        add(kind, text);
    }
    let qps = analyser.pairing.queues().qps.iter();
    for (qp, failure) in qps.filter_map(|qp| Some((&qp.info, qp.failure?))).take(FAILURES_LISTED) {
        let (number, pid, status, count) = (qp.number, qp.pid, failure.status, failure.count);
        add(
            "completion-error",
            format!(
                "Queue pair {number} of pid {pid} had {count} failed completions, the first with status {status}."
            ),
        );
    }
    notices
}

fn unnamed_steps(analyser: &Analyser) -> Option<u64> {
    let steps = analyser.hops.all.iter().map(|hop| hop.totals.steps - hop.totals.named_steps).sum();
    (steps > 0 && analyser.capture.is_on(Probe::Plugin.name())).then_some(steps)
}

fn why_no_hop(analyser: &Analyser) -> (&'static str, String) {
    let capture = &analyser.capture;
    let connections = analyser.pairing.queues().qps.len();
    if capture.exited_at_once {
        let text = "The command exited at once, without a transfer. To trace a job that it left running, use -p.";
        ("exited-at-once", text.to_owned())
    } else if connections > 0 {
        let text = format!(
            "The job has {connections} queue pairs, but no transfer went through the verbs \
             provider. Either it was idle, or it bypasses the provider (UCX direct verbs, EFA \
             direct, doorbells rung by the GPU). Its data path is unseen."
        );
        ("no-posts", text)
    } else if capture.watched_verbs() {
        let text = "No network hop: the job used no RDMA connection while it was traced. Traffic \
                    over NVLink, shared memory or TCP does not pass through verbs, and is unseen.";
        let direct = " It has an RDMA device open, so it may also drive the NIC directly, as UCX and GPU-rung doorbells can.";
        (
            "no-network-hop",
            format!("{text}{}", if analyser.names.has_rdma_device_open() { direct } else { "" }),
        )
    } else {
        let text = "The job's data path is unseen, because its verbs calls were not traced. The \
                    sources below say why.";
        ("unseen", text.to_owned())
    }
}
