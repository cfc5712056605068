//! What the trace could not see. An unseen data path must never read as a healthy one.

use crate::analysis::Analyser;
use crate::analysis::report::{Notice, Report};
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
    analyser.capture.caveats.iter().for_each(|text| add("caveat", text.clone()));
    if report.hops.is_empty() && !report.capture.truncated {
        let (kind, text) = why_no_hop(analyser);
        add(kind, text);
    }
    let qps = analyser.pairing.queues().qps.iter();
    for (qp, (status, count)) in
        qps.filter_map(|qp| Some((&qp.info, qp.errors?))).take(FAILURES_LISTED)
    {
        let (number, pid) = (qp.number, qp.pid);
        add(
            "completion-error",
            format!(
                "Queue pair {number} of pid {pid} had {count} failed completions, the first with status {status}."
            ),
        );
    }
    notices
}

fn why_no_hop(analyser: &Analyser) -> (&'static str, String) {
    let capture = &analyser.capture;
    let connections = analyser.pairing.queues().qps.len();
    if connections > 0 {
        let text = format!(
            "The job has {connections} queue pairs, but no transfer went through the verbs \
             provider. Either it was idle, or it bypasses the provider (UCX direct verbs, EFA \
             direct, doorbells rung by the GPU). Its data path is unseen."
        );
        ("no-posts", text)
    } else if capture.is_on(Probe::Uprobe.name()) {
        let text = "No network hop: the job used no RDMA connection while it was traced. Traffic \
                    over NVLink, shared memory or TCP does not pass through verbs, and is unseen.";
        ("no-network-hop", text.to_owned())
    } else {
        let text = "The job's data path is unseen, because its verbs calls were not traced. The \
                    sources below say why.";
        ("unseen", text.to_owned())
    }
}
