//! `stalled-rank`: a rank that died, was stopped, or no longer answers.

use commprobe_report::Member;
use commprobe_text::units::{counted, time};
use commprobe_trace::{Pid, ThreadState};
use nix::sys::signal::Signal;

use super::case::{Case, Cost, moment, role_name, step_name};
use super::launch::time_out;
use crate::wording::{listed, plain};
use crate::{Action, Finding, FindingKind, Severity};

/// A stop that has lasted this long is no pause.
const STOPPED_NS: u64 = 100_000_000;
/// Without a stop or a death, it takes this much silence to call a job hung.
const SILENT_NS: u64 = 500_000_000;

pub fn find(case: &Case) -> Vec<Finding> {
    let members = || case.evidence.members.iter().map(|(pid, member)| (*pid, member));
    let first_death = members()
        .filter_map(|(pid, member)| Some((member.ending?.0, died(case, pid, member)?)))
        .min_by_key(|pair| pair.0);
    let stops = members().filter_map(|(pid, member)| stopped(case, pid, member));
    let certain: Vec<_> = first_death.map(|pair| pair.1).into_iter().chain(stops).collect();
    if !certain.is_empty() || !case.evidence.failures.is_empty() {
        return certain;
    }
    // Those downstream stopped answering later.
    let unresponsive = members()
        .filter_map(|(pid, member)| unresponsive(case, pid, member))
        .max_by_key(|finding| finding.cost_ns);
    unresponsive
        .or_else(|| members().find_map(|(pid, member)| waiting_on_another_host(case, pid, member)))
        .into_iter()
        .collect()
}

fn left_since(case: &Case, since: u64) -> u64 {
    case.duration().saturating_sub(since)
}

/// Adds its last step, what is outstanding, and the time that the job has stood since.
fn described(case: &Case, pid: Pid, severity: Severity, since: u64, what: String) -> Finding {
    let member = case.member(pid);
    let last = member.last_step.as_ref().map_or("None of its steps was seen.".to_owned(), |step| {
        let collective = step.nccl.as_ref().and_then(|nccl| {
            Some(format!(", in {} #{}", plain(nccl.function.as_ref()?), nccl.sequence?))
        });
        format!("Its last step was {}{}.", step_name(step), collective.unwrap_or_default())
    });
    let outstanding = [
        (member.unclaimed, "sent to it and not taken"),
        (member.unacknowledged, "of its own not completed"),
    ];
    let outstanding: Vec<_> = outstanding
        .iter()
        .filter(|pair| pair.0 > 0)
        .map(|(count, how)| format!("{} {how}", counted(*count, "transfer")))
        .collect();
    let outstanding = match outstanding.is_empty() {
        true => {
            member.last_step.as_ref().map(|_| "No transfer was seen to be outstanding.".to_owned())
        }
        false => Some(format!("Outstanding: {}.", outstanding.join(", and "))),
    };
    let evidence =
        format!("{} on {} {what}", case.process_name(pid), plain(&case.report.capture.host));
    let cost = Cost::between(0, left_since(case, since), case.duration());
    case.finding(FindingKind::StalledRank, severity, Some(pid), evidence)
        .say(last)
        .say_if(outstanding)
        .priced(cost)
}

fn died(case: &Case, pid: Pid, member: &Member) -> Option<Finding> {
    let (at, status) =
        member.ending.filter(|_| member.rank.is_some() || member.last_transfer.is_some())?;
    if case
        .evidence
        .failures
        .iter()
        .any(|failure| failure.near.pid == Some(pid) && failure.at <= at)
    {
        return None;
    }
    let outlives = |other: &Member, ns| {
        other.ending.map_or(case.duration(), |ending| ending.0) > at.saturating_add(ns)
    };
    let is_awaited = |peer: &Pid| {
        outlives(case.member(*peer), SILENT_NS)
            && case.evidence.is_polling(*peer)
            && case.member(*peer).last_transfer < Some(at.saturating_add(STOPPED_NS))
    };
    let signal = Signal::try_from((status & 0x7f) as i32).ok();
    let is_fault = match signal {
        None if status == 0 => {
            member.unclaimed > 0
                && (member.has_polling_remote_peer || member.peers.iter().any(is_awaited))
        }
        // These also end a whole job on purpose.
        None | Some(Signal::SIGINT | Signal::SIGTERM | Signal::SIGHUP | Signal::SIGPIPE) => {
            case.evidence.members.values().any(|other| outlives(other, SILENT_NS))
        }
        Some(_) => true,
    };
    let how = signal.map_or_else(
        || format!("exited with code {}", status >> 8 & 0xff),
        |signal| format!("was killed by {signal}"),
    );
    let now = match signal {
        Some(Signal::SIGKILL) => Action::run("sudo dmesg | grep -i 'out of memory'")
            .introduced_by("restart the job. ")
            .followed_by(" shows whether memory ran out"),
        _ => "restart the job, after reading that rank's own output".into(),
    };
    is_fault.then(|| {
        described(case, pid, Severity::Critical, at, format!("{how} at {}.", moment(at)))
            .fixed(now, time_out(case))
    })
}

fn stopped(case: &Case, pid: Pid, member: &Member) -> Option<Finding> {
    let state = member
        .thread_states
        .iter()
        .map(|thread_state| thread_state.state)
        .find(|state| matches!(state, 'T' | 't'))?;
    let since =
        if case.sees_scheduler { member.idle_since? } else { member.last_transfer.unwrap_or(0) };
    let (by, now) = match state {
        'T' => ("a signal", Action::run(format!("kill -CONT {pid}"))),
        _ => (
            "a debugger",
            Action::run(format!("grep TracerPid /proc/{pid}/status"))
                .introduced_by("detach the debugger, which ")
                .followed_by(" names"),
        ),
    };
    let what = format!("is stopped by {by}, and has not run {}.", since_words(member, since));
    (left_since(case, since) >= STOPPED_NS)
        .then(|| described(case, pid, Severity::Critical, since, what).fixed(now, time_out(case)))
}

fn since_words(member: &Member, since: u64) -> String {
    if member.has_run {
        format!("since {}", moment(since))
    } else {
        "since before the trace".to_owned()
    }
}

fn doing(thread_state: &ThreadState) -> String {
    let inside = thread_state
        .waits_in
        .as_ref()
        .map(|function| format!(" in {}", plain(function)))
        .unwrap_or_default();
    match thread_state.state {
        'R' => "running".to_owned(),
        'D' => format!("blocked in the kernel{inside}"),
        _ => format!("asleep{inside}"),
    }
}

fn threads_doing(case: &Case, pid: Pid) -> Option<String> {
    let worker = case
        .workers_of(pid)
        .first()
        .map(|worker| (role_name(worker.role), worker.tid))
        .filter(|pair| pair.1 != pid.main_thread());
    let parts =
        worker.into_iter().chain([("main thread", pid.main_thread())]).filter_map(|(kind, tid)| {
            let thread_state = case
                .member(pid)
                .thread_states
                .iter()
                .find(|thread_state| thread_state.tid == tid)?;
            Some(format!("{kind} (tid {tid}) is {}", doing(thread_state)))
        });
    parts
        .reduce(|first, second| format!("{first}, and its {second}"))
        .map(|parts| format!("Its {parts}."))
}

fn unresponsive(case: &Case, pid: Pid, member: &Member) -> Option<Finding> {
    let mut others = case.evidence.members.keys().filter(|other| **other != pid);
    let is_long = |since: &u64| {
        left_since(case, *since) >= SILENT_NS.max(member.late.longest_ns.saturating_mul(4))
    };
    let last_transfer = member.last_transfer.unwrap_or(0);
    let owed =
        member.owing_since.or((member.unclaimed > 0).then_some(last_transfer)).filter(|_| {
            member.has_polling_remote_peer
                || member.peers.iter().any(|peer| case.evidence.is_polling(*peer))
        });
    // Without its calls, a proxy that sleeps while every other rank's polls in vain says the same.
    let all_wait = case.evidence.members.len() > 1
        && others.all(|other| {
            case.evidence.is_polling(*other)
                && is_long(&case.member(*other).last_transfer.unwrap_or(0))
        });
    let proxy_asleep =
        case.workers_of(pid).first().map_or(member.idle_since, |worker| worker.asleep_since);
    let asleep = proxy_asleep.filter(|_| all_wait && member.rank.is_some());
    let (since, severity) = owed
        .map(|since| (since.max(last_transfer), Severity::Critical))
        .or(asleep.map(|since| (since, Severity::Warning)))?;
    let what =
        format!("has not answered {}, while the others keep polling.", since_words(member, since));
    let now = Action::run(format!("py-spy dump -p {pid}"))
        .introduced_by("see where it stands: ")
        .followed_by(format!(", or `gdb -p {pid} -batch -ex 'thread apply all bt'`"));
    (member.ending.is_none() && is_long(&since)).then(|| {
        described(case, pid, severity, since, what)
            .say_if(threads_doing(case, pid))
            .fixed(now, time_out(case))
    })
}

/// The rank at fault is not in this trace, so none is named.
fn waiting_on_another_host(case: &Case, pid: Pid, member: &Member) -> Option<Finding> {
    let since = case.evidence.members.values().filter_map(|member| member.last_transfer).max()?;
    let is_seen = case.workers_of(pid).first()?.calls_are_seen && member.last_transfer.is_some();
    let silent_ns = left_since(case, since);
    if !is_seen
        || !member.has_untraced_peer
        || !case.evidence.is_polling(pid)
        || silent_ns < SILENT_NS.max(case.duration() / 2)
    {
        return None;
    }
    let (severity, whom) = match Vec::from_iter(&member.awaited)[..] {
        [] => {
            (Severity::Info, "It waits for its GPU, or for a rank that was not traced.".to_owned())
        }
        ref addresses => (Severity::Warning, format!("It waits for {}.", listed(addresses))),
    };
    let what = format!(
        "keeps polling, and nothing on this host has moved for {}. {whom}",
        time(silent_ns)
    );
    let finding = described(case, pid, severity, since, what).fixed(
        "trace the job's other hosts, where `commprobe trace collective --all` names the rank",
        time_out(case),
    );
    Some(Finding { rank: None, pid: None, tid: None, ..finding })
}
