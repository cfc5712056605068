//! What the trace could not see. An unseen data path must never read as a healthy one.

use commprobe_report::{Notice, NoticeKind, Report, Windows};
use commprobe_text::units::{counted, percent};
use commprobe_trace::{PathKind, Probe};

use crate::Analyser;
use crate::nccl::Kind;

const FAILURES_LISTED: usize = 8;
const STEPS_FOR_P99: u64 = 100;

pub fn all(analyser: &Analyser, report: &Report, damage: Option<&str>) -> Vec<Notice> {
    let mut notices = Vec::new();
    let mut add = |kind, text: String| notices.push(Notice { kind, text });
    if report.capture.truncated {
        let why = damage.unwrap_or("the recorder did not finish it");
        add(
            NoticeKind::Truncated,
            format!("The trace is incomplete: {why}. This covers the part before."),
        );
    }
    if report.capture.lost_events > 0 {
        let text = "Events were lost, so counts are lower bounds, and steps near a loss have no α.";
        add(NoticeKind::LostEvents, text.to_owned());
    }
    match &report.capture.windows {
        Some(Windows { count: 0, .. }) => {
            add(NoticeKind::Windows, "The trace ended before the first uprobe window, so the job's data path is unseen. Record for longer, or with --inject.".to_owned());
        }
        Some(windows) => add(NoticeKind::Windows, of_windows(windows, analyser)),
        None => {}
    }
    if let summed @ 1.. = report.hops.iter().map(|hop| hop.summed_steps).sum() {
        let text = format!(
            "The job outran the recorder, so {} of its steps were summed and not timed. They count towards each hop's \
             steps and a sender's bytes. All other figures are from the rest.",
            percent(summed, report.steps())
        );
        add(NoticeKind::Summed, text);
    }
    if analyser.calls.is_sampled {
        let text = "The job makes so many calls that their probes were on for only a part of the time, to stay \
                    within the budget. Counts are those of that part. `--budget 100%` traces every call.";
        add(NoticeKind::SampledCalls, text.to_owned());
    }
    if analyser.pairing.is_tcp_sampled {
        let text = "The job sends so often that the probes on TCP were on for only a part of the time. Steps \
                    and bytes are those of that part. `--budget 100%` traces every send.";
        add(NoticeKind::SampledCalls, text.to_owned());
    }
    let hidden = hidden_collectives(analyser);
    hidden.iter().for_each(|text| add(NoticeKind::HiddenCollectives, text.clone()));
    analyser.capture.caveats.iter().for_each(|text| add(NoticeKind::Caveat, text.clone()));
    if let count @ 1.. = analyser.threads.left_out {
        add(
            NoticeKind::Caveat,
            format!(
                "The {count} least busy threads are left out of the threads' figures. Their steps count."
            ),
        );
    }
    let had_no_window = report.capture.windows.as_ref().is_some_and(|windows| windows.count == 0);
    if !report.has_proxy_steps() && !report.capture.truncated && !had_no_window && hidden.is_empty()
    {
        let (kind, text) = why_no_hop(analyser);
        if report.hops.is_empty() || kind != NoticeKind::NoNetworkHop {
            add(kind, text);
        }
    }
    let qps = analyser.pairing.queues().qps.iter();
    for (qp, failure) in qps.filter_map(|qp| Some((&qp.info, qp.failure?))).take(FAILURES_LISTED) {
        let what = match (failure.poll, failure.count) {
            (Some((status, _)), count) => {
                format!("had {count} failed completions, the first with status {status}")
            }
            (None, _) => "was found in the error state".to_owned(),
        };
        let text = format!("Queue pair {} of pid {} {what}.", qp.number, qp.pid);
        add(NoticeKind::CompletionError, text);
    }
    notices
}

/// How much the windows saw, and how far that bears out the hops' percentiles.
fn of_windows(windows: &Windows, analyser: &Analyser) -> String {
    let Windows { count, budget_percent, coverage_percent } = *windows;
    let queues = analyser.pairing.queues();
    let sampled = analyser.hops.all.iter().filter(|hop| queues[hop.qp].info.probe == Probe::Uprobe);
    let timed = Vec::from_iter(sampled.map(|hop| hop.totals.alpha.count));
    let short = timed.iter().filter(|steps| **steps < STEPS_FOR_P99).count();
    let advice = "--inject sees every step at next to no cost, and `--budget 100%` at a high one.";
    let sureness = match timed.iter().min() {
        None => advice.to_owned(),
        Some(fewest) if short == 0 => format!(
            "Each hop has {fewest} timed steps or more, which is enough for its p99. `--budget 100%` traces every call."
        ),
        Some(fewest) => format!(
            "That leaves {short} of {} with under {STEPS_FOR_P99} timed steps, and one with {fewest}, so the p99 there is \
             only the slowest step that was seen. {advice}",
            counted(timed.len() as u64, "hop"),
        ),
    };
    let kept = if coverage_percent <= budget_percent { "within" } else { "over" };
    format!(
        "Uprobes saw {coverage_percent} % of the time, in {}, {kept} their budget of {budget_percent} %. \
         Steps and bytes are those of the windows. {sureness}",
        counted(count, "window"),
    )
}

fn hidden_collectives(analyser: &Analyser) -> Vec<String> {
    let (queues, kinds) = (analyser.pairing.queues(), &analyser.nccl.kinds);
    let hops =
        Vec::from_iter(analyser.hops.all.iter().filter(|hop| !queues[hop.qp].is_kernel_tcp()));
    let unnamed: u64 = hops.iter().map(|hop| hop.totals.steps - hop.totals.named_steps).sum();
    let saw_all =
        analyser.capture.is_on(Probe::Plugin.name()) && analyser.capture.summed.is_empty();
    let unnamed = if saw_all { unnamed } else { 0 };
    let calls = |is_it: &dyn Fn(&Kind) -> bool| {
        kinds.iter().filter(|kind| is_it(kind)).map(|kind| kind.calls).sum::<u64>()
    };
    let broadcasts = match calls(&|kind| kind.description.function.as_deref() == Some("Broadcast"))
    {
        0 => calls(&|kind| kind.is_broadcast_call() && (kind.spans_hosts || !hops.is_empty())),
        _ => 0,
    };
    let stepless = calls(&|kind| {
        let is_suspect = kind.is_replayed || kind.spans_hosts && hops.is_empty();
        is_suspect && kind.totals.steps == 0 && !kind.is_broadcast_call()
    });
    let of_graphs = match (unnamed, stepless) {
        (0, 0) => None,
        (0, _) => Some(format!(
            "NCCL's profiler showed no step of {stepless} collectives. It hides the steps of those that were captured in \
             a CUDA graph before the recording began, so their traffic may be unseen. Start the job under commprobe to see it."
        )),
        _ if broadcasts > 0 => None,
        _ => Some(format!(
            "{unnamed} steps are counted but belong to no collective that NCCL's profiler showed. It hides collectives \
             that were captured in a CUDA graph, or enqueued, before the recording began."
        )),
    };
    let fate = match unnamed {
        0 => "any steps that they made are unseen".to_owned(),
        _ => format!("{unnamed} steps are counted but belong to no collective"),
    };
    let of_broadcasts = (broadcasts > 0).then(|| {
        format!(
            "This NCCL hides its {broadcasts} broadcasts from every profiler, so {fate}. With NCCL_ALLGATHERV_ENABLE=0 \
             it shows them, and no longer fuses broadcasts from several roots."
        )
    });
    of_graphs.into_iter().chain(of_broadcasts).collect()
}

fn why_no_hop(analyser: &Analyser) -> (NoticeKind, String) {
    let capture = &analyser.capture;
    let ends = Vec::from_iter(analyser.pairing.queues().of_proxies());
    let connections = ends.iter().filter(|end| end.info.kind() != PathKind::NcclNet).count();
    let unseen = || {
        let text = "The job's data path is unseen, because its verbs calls were not traced. The \
                    sources say why.";
        (NoticeKind::Unseen, text.to_owned())
    };
    if capture.exited_at_once {
        let text = "The command exited at once, without a transfer. To trace a job that it left running, use -p.";
        (NoticeKind::ExitedAtOnce, text.to_owned())
    } else if capture.has_failed_probe() {
        unseen()
    } else if capture.saw_calls_between_windows {
        let text =
            "The job does transfer, but no step fell into a window, so its data path is unseen.";
        (NoticeKind::Unseen, text.to_owned())
    } else if connections > 0 && capture.windows.is_some() {
        let text = format!(
            "The job has {connections} queue pairs, and the uprobes met no transfer on them. It may \
             transfer seldom, or bypass the verbs provider (UCX direct verbs, EFA direct, doorbells \
             rung by the GPU). Its data path is unseen."
        );
        (NoticeKind::NoPosts, text)
    } else if connections > 0 {
        let text = format!(
            "The job has {connections} queue pairs, but no transfer went through the verbs \
             provider. Either it was idle, or it bypasses the provider (UCX direct verbs, EFA \
             direct, doorbells rung by the GPU). Its data path is unseen."
        );
        (NoticeKind::NoPosts, text)
    } else if !ends.is_empty() {
        (
            NoticeKind::NoPosts,
            "NCCL asked its transport for data, and none came while the job was traced.".to_owned(),
        )
    } else if capture.watched_verbs() {
        let text = "No network hop: the job used no RDMA connection while it was traced. Traffic \
                    over NVLink, shared memory or TCP does not pass through verbs, and is unseen.";
        let text = if analyser.calls.kinds.is_empty() {
            text
        } else {
            "No steps: the job used no RDMA or TCP connection. Its calls are seen, and its single transfers are not."
        };
        let direct = " It has an RDMA device open, so it may also drive the NIC directly, as UCX and GPU-rung doorbells can.";
        (
            NoticeKind::NoNetworkHop,
            format!("{text}{}", if analyser.names.has_rdma_device_open() { direct } else { "" }),
        )
    } else {
        unseen()
    }
}
