//! `late-rank`: others waited for a rank that had its inputs and its CPU.

use std::cmp::Reverse;

use commprobe_analysis::Cause;
use commprobe_analysis::report::Delays;
use commprobe_text::units::time;
use commprobe_trace::Pid;

use super::case::{Case, Cost, LISTED_SHARE, moment, ranks, times};
use crate::wording::plain;
use crate::{Action, Finding, FindingKind, Severity, Subject};

/// On a host whose CPUs keep standing still, this part of the time is put down to that.
const UNSTEADY_PART: u64 = 4;

struct Late {
    pid: Pid,
    delays: Delays,
    /// Its proxy slept, and did not merely have nothing to send.
    slept: bool,
}

fn late(case: &Case, pid: Pid) -> Option<Late> {
    let mut answers = case.member(pid).late;
    // Only marks can tell a CPU that the hypervisor took from one that is working.
    let unaccounted_ns =
        if case.evidence.is_unsteady { case.duration() / UNSTEADY_PART } else { 0 };
    answers.total_ns = answers.total_ns.saturating_sub(case.evidence.stolen_ns.max(unaccounted_ns));
    let sleeps = case
        .workers_of(pid)
        .iter()
        .map(|worker| worker.lone_sleeps)
        .max_by_key(|sleeps| sleeps.total_ns)
        .unwrap_or_default();
    let delays = if sleeps.total_ns > answers.total_ns { sleeps } else { answers };
    let is_notable = delays.total_ns as f64 >= case.duration() as f64 * LISTED_SHARE / 4.0;
    is_notable.then_some(Late { pid, delays, slept: sleeps.total_ns > answers.total_ns / 2 })
}

pub fn find(case: &Case) -> Option<Finding> {
    let mut all: Vec<_> = case.evidence.members.keys().filter_map(|pid| late(case, *pid)).collect();
    all.sort_by_key(|late| Reverse(late.delays.total_ns));
    let most = all.first()?.delays.total_ns;
    all.retain(|late| late.delays.total_ns >= most / 4);
    let (worst, member) = (all.first()?, case.member(all.first()?.pid));
    // Only one rank at a time can be the one that all others wait for.
    let total_ns = all
        .iter()
        .map(|late| late.delays.total_ns)
        .fold(0, u64::saturating_add)
        .min(case.duration());
    let cost = Cost::between(0, total_ns, case.duration());
    // Where no peer was traced, it may be a pipeline's stage at its work.
    let is_confirmed = worst.slept || !member.peers.is_empty() || member.is_on_a_path;
    let severity =
        cost.severity()?.min(if is_confirmed { Severity::Critical } else { Severity::Info });

    let Delays { count, longest_ns, longest_at, .. } = worst.delays;
    let how = if worst.slept {
        "Its proxy was asleep or stopped, while the other ranks' kept polling"
    } else if !case.sees_scheduler {
        "Its GPU or its main thread was late, or its proxy had no CPU, which a trace as root shows"
    } else {
        "Its proxy had its CPU, so its GPU or its main thread was late"
    };
    let host = member.is_on_a_path.then(|| format!(" on {}", plain(&case.report.capture.host)));
    let evidence = format!(
        "{}{} kept the job waiting {}, for up to {} (at {}). {how}.",
        case.process_name(worst.pid),
        host.unwrap_or_default(),
        times(count),
        time(longest_ns),
        moment(longest_at)
    );
    let mut finding = case.finding(FindingKind::LateRank, severity, Some(worst.pid), evidence);
    let subject = |late: &Late| Subject {
        host: finding.host.clone(),
        rank: case.member(late.pid).rank,
        pid: Some(late.pid),
        device: None,
        detail: Some(time(late.delays.total_ns)),
    };
    finding.affected = all.iter().map(subject).collect();
    let mut in_turn: Vec<_> = finding.affected.iter().filter_map(|one| one.rank).collect();
    in_turn.sort_unstable();
    let rotates = in_turn.len() > 1;
    let finding =
        finding
            .say_if(rotates.then(|| {
                format!("{} pause in turn, as under garbage collection.", ranks(&in_turn))
            }))
            .say_if(slowed_by(case, worst))
            .say_if((!is_confirmed).then(|| candidates(case, worst.pid)));
    let steps = case.steps_of(worst.pid, |step| {
        matches!(step.cause, Cause::Running | Cause::Wakeup)
            && step.entry.alpha_ns >= Some(longest_ns / 4)
    });
    let (now, at_launch) = match rotates {
        true => (
            Action::run(format!("py-spy record --idle -d 10 -p {}", worst.pid))
                .introduced_by("see where it pauses: "),
            "collect garbage on all ranks at once: call `gc.disable()`, and `gc.collect()` every so many steps",
        ),
        false => (
            Action::run(format!("py-spy dump -p {}", worst.pid))
                .introduced_by("see what it is doing: ")
                .followed_by(" and `nvidia-smi -q -d PERFORMANCE`"),
            "even out the ranks' work and data loading, or leave out a GPU that is slower than the rest",
        ),
    };
    Some(finding.priced(cost).citing(steps).fixed(now, at_launch))
}

fn slowed_by(case: &Case, late: &Late) -> Option<String> {
    let placement = &case.report.placement;
    let gpu = placement
        .processes
        .iter()
        .find(|process| process.pid == late.pid)
        .and_then(|process| process.gpu.as_ref()?.bus_id);
    let clocks = placement
        .gpus
        .iter()
        .find(|clocks| Some(clocks.bus_id) == gpu)
        .and_then(|clocks| clocks.throttled_ns.as_ref());
    let throttled = clocks
        .and_then(|reasons| reasons.iter().max_by_key(|pair| *pair.1))
        .filter(|pair| *pair.1 > 0);
    let throttled = throttled.map(|(reason, ns)| {
        format!("Its GPU's clocks were held down ({reason}) for about {}.", time(*ns))
    });
    let stalled = Some(case.member(late.pid).main_thread_stalled_ns).filter(|ns| {
        !late.slept
            && case.workers_of(late.pid).iter().all(|worker| worker.tid != late.pid.main_thread())
            && *ns > late.delays.total_ns / 2
    });
    throttled.or(stalled.map(|ns| format!("Its main thread waited {} for a CPU.", time(ns))))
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
