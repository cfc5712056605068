//! What kept a thread off its CPU: other tasks, a narrow mask, interrupts, wake-ups and moves.

use std::collections::{BTreeMap, BTreeSet};

use commprobe_analysis::TICK;
use commprobe_report::{Cause, Hop, Interference, Role, Worker};
use commprobe_text::units::{count, percent, time};
use commprobe_trace::SOFT_IRQ_PREFIX;

use super::case::{Case, Cost, WARNING_SHARE, its, moment, times};
use crate::wording::{cpus, listed, plain};
use crate::{Action, Finding, FindingKind, Severity};

/// Kernel threads that do an interrupt's work.
const IRQ_THREADS: [&str; 2] = ["ksoftirqd/", "irq/"];
/// More soft interrupts than this for each hard one were not raised by those.
const SOFT_PER_HARD: u64 = 4;
/// Even a CPU that is ready takes about this long to run a thread that was woken.
const PROMPT_WAKEUP_NS: u64 = 4000;

/// A move also costs cold caches, which no event shows. One this often is listed whatever it waited.
const RESTLESS_NS: u64 = 5_000_000;
const RESTLESS_MOVES: u64 = 100;

pub fn find(case: &Case) -> Vec<Finding> {
    let (mut findings, mut narrow) = (Vec::new(), BTreeSet::new());
    for worker in case.evidence.members.keys().flat_map(|pid| case.workers_of(*pid)) {
        let mut by_cause: BTreeMap<_, Vec<&Interference>> = BTreeMap::new();
        for (cause, interference) in worker
            .interferences
            .iter()
            .filter_map(|interference| Some((cause_of(case, worker, interference)?, interference)))
        {
            by_cause.entry(cause).or_default().push(interference);
        }
        by_cause
            .entry(FindingKind::IrqInterference)
            .and_modify(|interferences| put_soft_irq_first(interferences));
        let own = by_cause
            .iter()
            .filter_map(|(cause, interferences)| finding(case, worker, *cause, interferences));
        // Threads that share too few CPUs all lose time to one another, which is one fault.
        findings.extend(own.filter(|finding| {
            finding.cause != FindingKind::NarrowBinding || narrow.insert(worker.pid)
        }));
        findings.extend(shared_core(case, worker));
    }
    findings
}

/// ksoftirqd only finishes what a soft interrupt began, and that one's name says more.
fn put_soft_irq_first(interferences: &mut [&Interference]) {
    let is_named = |interference: &Interference, prefix| {
        interference.name.as_ref().is_some_and(|name| name.starts_with(prefix))
    };
    if interferences.first().is_some_and(|first| is_named(first, IRQ_THREADS[0]))
        && let Some(soft) =
            interferences.iter().position(|interference| is_named(interference, SOFT_IRQ_PREFIX))
    {
        interferences[..=soft].rotate_right(1);
    }
}

/// Whether its process has more busy threads than CPUs, on a host that has more.
fn is_confined(case: &Case, worker: &Worker) -> bool {
    let Some(allowed) = &worker.allowed else { return false };
    let busy = case.member(worker.pid).busy_threads.iter();
    let inside = busy.filter(|(_, mask)| mask.as_ref().is_some_and(|mask| mask.is_subset(allowed)));
    let host_cpus: usize = case.evidence.nodes.values().map(|cpus| cpus.len()).sum();
    allowed.len() < host_cpus && (allowed.len() == 1 || inside.count() > allowed.len())
}

/// A socket's own sends run the network's soft interrupts too, and those follow the thread to any
/// CPU. Others' traffic comes with hard interrupts.
fn is_own_traffic(case: &Case, worker: &Worker, soft: &Interference) -> bool {
    let is_hard = |interference: &&Interference| {
        let name = interference.name.as_deref().unwrap_or_default();
        interference.cause == Cause::Irq && name != TICK && !name.starts_with(SOFT_IRQ_PREFIX)
    };
    let hard: u64 =
        worker.interferences.iter().filter(is_hard).map(|interference| interference.count).sum();
    soft.name
        .as_ref()
        .and_then(|name| name.strip_prefix(SOFT_IRQ_PREFIX)?.strip_prefix("NET_"))
        .is_some()
        && hard < soft.count / SOFT_PER_HARD
        && case.report.hops.iter().all(Hop::is_outside_verbs)
}

fn cause_of(case: &Case, worker: &Worker, interference: &Interference) -> Option<FindingKind> {
    let name = interference.name.as_deref().unwrap_or_default();
    Some(match interference.cause {
        Cause::Preempted if IRQ_THREADS.iter().any(|prefix| name.starts_with(prefix)) => {
            FindingKind::IrqInterference
        }
        Cause::Preempted
            if interference.pids.first() == Some(&worker.pid) && is_confined(case, worker) =>
        {
            FindingKind::NarrowBinding
        }
        Cause::Preempted => FindingKind::CpuContention,
        // Every running thread pays for the timer's tick.
        Cause::Irq
            if name == TICK
                && (interference.cost_ns as f64) < worker.span_ns as f64 * WARNING_SHARE =>
        {
            return None;
        }
        Cause::Irq if is_own_traffic(case, worker, interference) => return None,
        Cause::Irq => FindingKind::IrqInterference,
        Cause::Wakeup if interference.cost_ns / interference.count.max(1) < PROMPT_WAKEUP_NS => {
            return None;
        }
        Cause::Wakeup => FindingKind::WakeupLatency,
        Cause::Migration => FindingKind::Migration,
        Cause::Running | Cause::Throttled | Cause::Tracer | Cause::Unexplained => return None,
    })
}

fn culprit_name(interference: &Interference) -> String {
    let name =
        interference.name.as_deref().map_or("tasks that were not recorded".to_owned(), plain);
    match interference.pids[..] {
        [] => name,
        [pid] => format!("{name} (pid {pid})"),
        [pid, ref more @ ..] => format!("{name} (pid {pid} and {} more)", more.len()),
    }
}

/// While a rank waits for a late one, its threads hand their CPU to one another at no cost.
fn idle_ns(case: &Case, worker: &Worker, interferences: &[&Interference]) -> u64 {
    let own = interferences.iter().filter(|it| it.pids.first() == Some(&worker.pid));
    let ranks = case.report.ranks.iter().filter(|rank| rank.pid == worker.pid);
    let waited_ns = ranks.map(|rank| rank.waited_ns).min().flatten().unwrap_or(0);
    own.map(|it| it.yielded_ns).fold(0, u64::saturating_add).min(waited_ns)
}

fn finding(
    case: &Case,
    worker: &Worker,
    cause: FindingKind,
    interferences: &[&Interference],
) -> Option<Finding> {
    let sum = |pick: fn(&Interference) -> u64| {
        interferences.iter().map(|interference| pick(interference)).fold(0, u64::saturating_add)
    };
    let cost = Cost::between(
        sum(|interference| interference.at_least_ns),
        sum(|interference| interference.cost_ns).saturating_sub(idle_ns(
            case,
            worker,
            interferences,
        )),
        worker.span_ns,
    );
    let (first, others) = interferences.split_first()?;
    let moves = case.thread(worker.tid).and_then(|thread| thread.migrations).unwrap_or(0);
    let is_restless = cause == FindingKind::Migration
        && moves >= (worker.span_ns / RESTLESS_NS).max(RESTLESS_MOVES);
    let severity = cost.severity().or(is_restless.then_some(Severity::Info))?;
    let cpu = first.cpu.map_or("its CPU".to_owned(), |cpu| format!("CPU {cpu}"));
    let longest = format!("for up to {} (at {})", time(first.longest_ns), moment(first.longest_at));
    let (who, how_often) = (culprit_name(first), times(first.count));
    let (what, gist) = match cause {
        FindingKind::NarrowBinding => {
            let cpus = cpus(worker.allowed.as_ref()?);
            let name = first.name.as_deref().map_or("another".to_owned(), plain);
            let what = format!(
                "may run only on {cpus}, and had to make way for its process's own thread {name} {how_often}, {longest}."
            );
            (
                what,
                format!(
                    "is bound to {cpus}, where it takes turns with the process's own thread {name}."
                ),
            )
        }
        FindingKind::IrqInterference => (
            format!("was interrupted on {cpu} by {who} {how_often}, {longest}."),
            format!("was interrupted on {cpu} by {who} {how_often}."),
        ),
        FindingKind::WakeupLatency => {
            let mean = time(first.cost_ns / first.count.max(1));
            (
                format!("was woken {how_often}, and took {mean} on average to run, {longest}."),
                format!("sleeps, and its idle CPU took {mean} to wake it, {how_often}."),
            )
        }
        FindingKind::Migration => {
            let thread = case.thread(worker.tid);
            let crossings = thread
                .and_then(|thread| thread.cross_node_migrations)
                .filter(|crossings| *crossings > 0);
            let crossings = crossings
                .map(|crossings| format!(" ({} between nodes)", count(crossings)))
                .unwrap_or_default();
            let moved = format!("was moved to another CPU {}{crossings}", times(moves));
            (format!("{moved}, and waited {longest}."), moved + ".")
        }
        _ => (
            format!("lost {cpu} to {who} {how_often}, {longest}."),
            format!("lost {cpu} to {who} {how_often}, for up to {}.", time(first.longest_ns)),
        ),
    };
    let has_culprit = !matches!(cause, FindingKind::WakeupLatency | FindingKind::Migration);
    let notable = others.iter().filter(|other| has_culprit && other.cost_ns >= cost.ns / 10);
    let notable: Vec<_> = notable
        .map(|other| format!("{} took {}", culprit_name(other), time(other.cost_ns)))
        .collect();
    let steps = case.steps_of(worker.pid, |step| {
        step.cause == first.cause && (!has_culprit || step.entry.culprit == first.name)
    });
    let finding = Finding {
        culprit: first.name.clone().filter(|_| has_culprit),
        ..case.on_worker(cause, severity, worker, &what)
    };
    let finding =
        finding.say_if((!notable.is_empty()).then(|| format!("Besides, {}.", listed(&notable))));
    let finding = finding.in_short(format!("{} {gist}", its(worker))).priced(cost).citing(steps);
    Some(match cause {
        FindingKind::WakeupLatency => awake(case, finding),
        FindingKind::IrqInterference if first.cause == Cause::Irq && !first.is_devices_irq() => {
            quieter(case, finding, first)
        }
        _ => finding,
    })
}

fn quieter(case: &Case, finding: Finding, irq: &Interference) -> Finding {
    let at_launch = match (irq.name.as_deref(), irq.cpu) {
        (Some(TICK), _) if case.evidence.is_virtual => "the timer's tick is slow in this virtual machine. Its hypervisor's owner can give it CPUs of its own".to_owned(),
        (Some(TICK), Some(cpu)) => format!("the host's administrator can stop the timer's tick on that CPU, by booting with `nohz_full={cpu}`"),
        (Some(name), _) if name.starts_with(SOFT_IRQ_PREFIX) => "the host's administrator can move the kernel's timers and callbacks away, with `nohz_full=`".to_owned(),
        _ => "have the process's other threads map and free memory less often, which is what mostly sends these".to_owned(),
    };
    finding.fixed("none: this interrupt follows the thread to any CPU", at_launch)
}

fn awake(case: &Case, finding: Finding) -> Finding {
    if case.evidence.is_virtual {
        let now = "none in this virtual machine, whose hypervisor wakes its CPUs";
        return finding.fixed(now, "its administrator can boot it with `cpuidle_haltpoll.force=Y`");
    }
    let risk = Some("Idle CPUs then use more power.".to_owned());
    Finding { risk, ..finding }.fixed(
        Action::run("sudo cpupower idle-set -D 2"),
        "the host's administrator can boot it with `intel_idle.max_cstate=1 processor.max_cstate=1`",
    )
}

/// Two threads on one core slow each other without any stall, so there is no price.
fn shared_core(case: &Case, worker: &Worker) -> Option<Finding> {
    let sibling = worker.sibling.as_ref().filter(|sibling| {
        worker.role == Role::Proxy && sibling.together_ns >= worker.span_ns / 2
    })?;
    let ([own, other], share) = (sibling.cpus, percent(sibling.together_ns, worker.span_ns));
    let name = plain(sibling.name.as_deref().unwrap_or("another thread"));
    let pid = sibling.pid.map(|pid| format!(" (pid {pid})")).unwrap_or_default();
    let what = format!(
        "ran on CPU {own} while {name}{pid} ran on its SMT sibling, CPU {other}, for at least {share} of the time. The cost cannot be measured."
    );
    let finding = Finding {
        culprit: sibling.name.clone(),
        ..case.on_worker(FindingKind::CpuContention, Severity::Info, worker, &what)
    };
    Some(finding.in_short(format!(
        "{} shares its core with {name}{pid}, on CPUs {own} and {other}.",
        its(worker)
    )))
}
