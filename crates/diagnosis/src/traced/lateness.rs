//! `late-rank`: others waited for a rank that had its inputs and its CPU.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use commprobe_report::{Cause, Delays, LateRank, Pattern};
use commprobe_text::units::{count, time};
use commprobe_topology::BusId;
use commprobe_trace::Pid;

use super::case::{Case, Cost, LISTED_SHARE, moment, times};
use super::lateness_reason::{self, Explanation};
use crate::wording::{plain, ranks};
use crate::{Action, Finding, FindingKind, Fix, FixStep, Reason, Severity, Subject, When};

/// On a host whose CPUs keep standing still, this part of the time is put down to that.
const UNSTEADY_PART: u64 = 4;
/// A GPU runs one process at a time, for a little less than this.
const GPU_TURN_NS: u64 = 3_000_000;

/// By the ranks' calls, and for those whose calls were not matched, by their steps.
pub fn find(case: &Case) -> Option<Finding> {
    by_calls(case).or_else(|| by_steps(case))
}

/// Only marks can tell a CPU that the hypervisor took from one that is working.
fn stolen_ns(case: &Case) -> u64 {
    let unaccounted_ns =
        if case.evidence.is_unsteady { case.duration() / UNSTEADY_PART } else { 0 };
    case.evidence.stolen_ns.max(unaccounted_ns)
}

fn by_calls(case: &Case) -> Option<Finding> {
    let calls = &case.evidence.calls;
    let mut all = Vec::from_iter(calls.late.iter().filter(|late| !awaits_its_turn(case, late)));
    all.sort_by_key(|late| Reverse(late.delays.total_ns));
    let &LateRank { pid, rank, pattern, delays, collectives, is_gpu, ref waiters, .. } =
        *all.first()?;
    let total_ns = all.iter().map(|late| late.delays.total_ns).fold(0, u64::saturating_add);
    // The collectives that were timed stand for the others.
    let called = case.report.ranks.iter().filter(|it| it.pid == pid).map(|it| it.calls).max();
    let scale = (1.0 / case.timed_share())
        .min(called.unwrap_or(0) as f64 / collectives as f64)
        .min(case.duration() as f64 / calls.span_ns as f64);
    let [total_ns, span_ns] =
        [total_ns, calls.span_ns].map(|ns| (ns as f64 * scale.max(1.0)) as u64);
    let (cost, stolen_ns) = (Cost::estimate(total_ns, span_ns), stolen_ns(case));
    // A hypervisor takes from all ranks, at random. That makes pauses, and no rank steadily last.
    let by_chance_ns = match (pattern, all.len()) {
        (Pattern::Steady, 1) => 0,
        (_, 1) => stolen_ns / 2,
        _ => stolen_ns,
    };
    let severity = cost.severity().filter(|_| total_ns > by_chance_ns)?;
    let may_be_stolen = stolen_ns >= total_ns;
    let severity = if may_be_stolen { Severity::Info } else { severity };
    let evidence = format!(
        "{} on {} came {} to {} of {} collectives, by {} on average and up to {} (at {}).",
        rank.map_or_else(|| case.process_name(pid), |rank| format!("rank {rank}")),
        plain(&case.report.capture.host),
        if pattern == Pattern::Steady { "last" } else { "late" },
        count(delays.count),
        count(collectives),
        time(delays.total_ns / delays.count.max(1)),
        time(delays.longest_ns),
        moment(delays.longest_at),
    );
    let gist = format!(
        "It comes {} to {} of {} collectives, by {} on average.",
        if pattern == Pattern::Steady { "last" } else { "late" },
        count(delays.count),
        count(collectives),
        time(delays.total_ns / delays.count.max(1)),
    );
    let explanation = lateness_reason::explain(case, &all);
    let is_sampled = explanation.is_some();
    let Explanation { reason, place, sentences, stacks, profiles } =
        explanation.unwrap_or_default();
    let mut finding = Finding {
        rank,
        tid: None,
        reason: is_gpu.then_some(Reason::Gpu).or(reason),
        stacks,
        profiles,
        affected: all.iter().map(|late| subject(case, late.pid, late.rank, late.delays)).collect(),
        ..case.finding(FindingKind::LateRank, severity, Some(pid), evidence)
    };
    let late = BTreeSet::from_iter(all.iter().filter_map(|late| late.rank));
    let victims = Vec::from_iter(waiters - &late);
    let waited = (!victims.is_empty()).then(|| format!("{} waited for it.", ranks(&victims)));
    finding.price.get_or_insert_default().victims = victims;
    let on_gpu =
        is_gpu.then(|| "Its host had enqueued them in time, so its GPU was late.".to_owned());
    let sentences = sentences.into_iter().chain(on_gpu).chain(throttled_gpu(case, pid));
    let mut finding = advised(case, sentences.fold(finding.in_short(gist), Finding::stress), pid);
    if let Some(advice) = reason.and_then(|it| lateness_reason::advice(it, place.as_ref())) {
        finding.fix = Fix(vec![FixStep { when: When::Repair, action: advice.into() }]);
    } else if let Some(look) =
        finding.fix.0.first_mut().filter(|it| it.when == When::Now && is_sampled && !is_gpu)
    {
        look.action =
            "trace all its ranks for longer, since nothing stands out in their stacks yet".into();
    }
    let doubt =
        may_be_stolen.then_some("A hypervisor took as much from a CPU, so that may be why.");
    Some(doubt.into_iter().fold(finding.say_if(waited), Finding::stress).priced(cost))
}

fn by_steps(case: &Case) -> Option<Finding> {
    let unjudged =
        case.evidence.members.iter().filter(|(pid, _)| !case.evidence.calls.judged.contains(pid));
    let mut all = Vec::from_iter(unjudged.map(|(pid, member)| {
        let total_ns = member.late.total_ns.saturating_sub(stolen_ns(case));
        (*pid, Delays { total_ns, ..member.late })
    }));
    all.retain(|(_, delays)| delays.total_ns as f64 >= case.duration() as f64 * LISTED_SHARE / 4.0);
    all.sort_by_key(|(_, delays)| Reverse(delays.total_ns));
    let &(pid, Delays { count, total_ns: most, longest_ns, longest_at }) = all.first()?;
    all.retain(|(_, delays)| delays.total_ns >= most / 4);
    // Only one rank at a time can be the one that all others wait for.
    let total_ns = all.iter().map(|(_, delays)| delays.total_ns).fold(0, u64::saturating_add);
    let cost = Cost::between(0, total_ns.min(case.duration()), case.duration());
    // Where no peer was traced, it may be a pipeline's stage at its work.
    let member = case.member(pid);
    let is_confirmed = !member.peers.is_empty() || member.is_on_a_path;
    let severity =
        cost.severity()?.min(if is_confirmed { Severity::Critical } else { Severity::Info });
    let how = match case.sees_scheduler {
        true => {
            "Its proxy did not wait for a CPU, so its GPU or its main thread was late, or it was paused"
        }
        false => {
            "Its GPU or its main thread was late, or its proxy had no CPU, which a trace as root shows"
        }
    };
    let host = member.is_on_a_path.then(|| format!(" on {}", plain(&case.report.capture.host)));
    let evidence = format!(
        "{}{} kept the job waiting {}, for up to {} (at {}). {how}.",
        case.process_name(pid),
        host.unwrap_or_default(),
        times(count),
        time(longest_ns),
        moment(longest_at)
    );
    let mut finding = case.finding(FindingKind::LateRank, severity, Some(pid), evidence);
    finding.affected.extend(
        all.iter().map(|(pid, delays)| subject(case, *pid, case.member(*pid).rank, *delays)),
    );
    let stalled = Some(member.main_thread_stalled_ns).filter(|ns| {
        case.workers_of(pid).iter().all(|worker| worker.tid != pid.main_thread()) && *ns > most / 2
    });
    let stalled = stalled.map(|ns| format!("Its main thread waited {} for a CPU.", time(ns)));
    let steps = case.steps_of(pid, |step| {
        matches!(step.cause, Cause::Running | Cause::Wakeup)
            && step.entry.alpha_ns >= Some(longest_ns / 4)
    });
    let gist =
        format!("It kept the job waiting {}, for up to {}. {how}.", times(count), time(longest_ns));
    let more = throttled_gpu(case, pid)
        .or(stalled)
        .into_iter()
        .chain((!is_confirmed).then(|| candidates(case, pid)));
    let finding = more.fold(advised(case, finding.in_short(gist), pid), Finding::stress);
    Some(finding.priced(cost).citing(steps))
}

fn subject(case: &Case, pid: Pid, rank: Option<u32>, delays: Delays) -> Subject {
    let (host, detail) = (Some(case.report.capture.host.clone()), Some(time(delays.total_ns)));
    Subject { host, rank, pid: Some(pid), device: None, detail }
}

fn advised(case: &Case, finding: Finding, pid: Pid) -> Finding {
    let in_turn =
        Vec::from_iter(BTreeSet::from_iter(finding.affected.iter().filter_map(|one| one.rank)));
    let look = Action::run(format!("py-spy record --idle --nonblocking -d 10 -p {pid}"))
        .introduced_by("if it runs Python, see what it does meanwhile: ");
    if in_turn.len() > 1 {
        finding.stress(format!("{} pause in turn.", ranks(&in_turn))).fixed(
            look,
            "make the ranks pause at the same step. For garbage collection, call `gc.disable()`, and `gc.collect()` every so many steps",
        ).only_at_launch_if_ended(case)
    } else if finding.reason == Some(Reason::Gpu) {
        finding.fixed(
            Action::run("nvidia-smi -q -d PERFORMANCE")
                .introduced_by("see whether its GPU is held down: "),
            "even out the GPUs' work, or leave out one that is slower than the rest",
        )
    } else {
        finding
            .fixed(look, "even out the ranks' work and data loading")
            .only_at_launch_if_ended(case)
    }
}

fn gpu_of(case: &Case, pid: Pid) -> Option<BusId> {
    case.report.placement.processes.iter().find(|process| process.pid == pid)?.gpu.as_ref()?.bus_id
}

/// Its kernels only waited for other ranks to let go of the same GPU.
fn awaits_its_turn(case: &Case, late: &LateRank) -> bool {
    let own = gpu_of(case, late.pid).filter(|_| late.is_gpu);
    let others = case.report.ranks.iter().filter(|rank| rank.pid != late.pid);
    let sharers = others.filter(|rank| own.is_some() && gpu_of(case, rank.pid) == own).count();
    late.delays.total_ns / late.delays.count.max(1) < sharers as u64 * GPU_TURN_NS
}

fn throttled_gpu(case: &Case, pid: Pid) -> Option<String> {
    let (placement, gpu) = (&case.report.placement, gpu_of(case, pid)?);
    let reasons =
        placement.gpus.iter().find(|clocks| clocks.bus_id == gpu)?.throttled_ns.as_ref()?;
    let (reason, ns) = reasons
        .iter()
        .filter(|(reason, ns)| **reason != "idle" && **ns > 0)
        .max_by_key(|pair| *pair.1)?;
    Some(format!("Its GPU's clocks were held down ({reason}) for about {}.", time(*ns)))
}

/// The chain leaves what can be seen.
fn candidates(case: &Case, pid: Pid) -> String {
    let others = case
        .evidence
        .members
        .iter()
        .filter(|member| *member.0 != pid)
        .filter_map(|member| member.1.rank);
    let others: Vec<_> = others.collect::<std::collections::BTreeSet<_>>().into_iter().collect();
    let here = if others.is_empty() {
        String::new()
    } else {
        format!(", or for one on this host over NVLink ({})", ranks(&others).to_lowercase())
    };
    format!("No peer was traced, so it may itself have waited for its receiver{here}.")
}
