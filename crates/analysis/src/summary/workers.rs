//! The threads on which the job waits, and what took their time.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use commprobe_report::{Cause, Interference, Role, Sibling, Tally, Throttling, Worker, add};
use commprobe_topology::cpu_list::CpuSet;
use commprobe_trace::{Pid, Probe};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::Analyser;
use crate::threads::Thread;
use crate::threads::intervals::Union;
use crate::threads::losses::Loss;

/// Of a process whose proxy is not known, this many of the busiest threads stand in for it.
const STAND_INS: usize = 4;
const MAX_WORKERS: usize = 1024;

fn wanted_ns(thread: &Thread) -> u64 {
    thread.on_cpu_ns.saturating_add(thread.stalls.total_ns)
}

pub fn is_busy(analyser: &Analyser, thread: &Thread) -> bool {
    wanted_ns(thread) > analyser.capture.duration() / 5
}

/// The processes of which every verbs call was seen.
fn fully_seen(analyser: &Analyser) -> FxHashSet<Pid> {
    let qps = analyser.pairing.queues().of_proxies();
    let seen =
        qps.filter(|qp| analyser.capture.windows.is_none() || qp.info.probe != Probe::Uprobe);
    seen.map(|qp| qp.info.pid).filter(|pid| !analyser.capture.summed.contains(pid)).collect()
}

/// The proxies and compute threads, or where those cannot be known, the busiest threads.
pub fn pick(analyser: &Analyser) -> Vec<&Thread> {
    let (mut picked, mut others): (Vec<_>, Vec<_>) = analyser
        .threads
        .iter()
        .filter(|thread| thread.pid.is_some())
        .partition(|thread| thread.role != Role::Other);
    let known: FxHashSet<_> = picked.iter().map(|thread| thread.pid).collect();
    let connected: FxHashSet<_> =
        analyser.pairing.queues().of_proxies().map(|qp| Some(qp.info.pid)).collect();
    let may_hide_proxy =
        |pid| !known.contains(&pid) && (connected.is_empty() || connected.contains(&pid));
    others.retain(|thread| is_busy(analyser, thread) && may_hide_proxy(thread.pid));
    others.sort_by_key(|thread| (Reverse(wanted_ns(thread)), thread.tid));
    let mut taken: FxHashMap<_, usize> = FxHashMap::default();
    picked.extend(others.into_iter().filter(|thread| {
        let taken = taken.entry(thread.pid).or_default();
        *taken += 1;
        *taken <= STAND_INS
    }));
    picked.truncate(MAX_WORKERS);
    picked
}

pub fn longest_mask(analyser: &Analyser, thread: &Thread) -> Option<CpuSet> {
    let masks = thread.placement.as_ref()?.allowed.since(analyser.capture.start.time);
    let ends = masks.iter().skip(1).map(|mask| mask.from_ns).chain([analyser.capture.duration()]);
    let longest =
        masks.iter().zip(ends).max_by_key(|(mask, end)| end.saturating_sub(mask.from_ns))?;
    Some(CpuSet::clone(&longest.0.cpus))
}

/// The share of its time in which a thread whose calls were not all seen had transfers under way.
fn working_share(analyser: &Analyser, thread: &Thread) -> f64 {
    let is_connected = || analyser.impact.exchanges.iter().any(|it| Some(it.pid) == thread.pid);
    match analyser.capture.windows.filter(|windows| windows.count > 0 && is_connected()) {
        Some(windows) => (thread.calls.busy_windows as f64 / windows.count as f64).min(1.0),
        None if analyser.capture.is_on(Probe::Plugin.name()) && analyser.nccl.kinds.is_empty() => {
            0.0
        }
        None => 1.0,
    }
}

fn interferences(analyser: &Analyser, thread: &Thread, calls_are_seen: bool) -> Vec<Interference> {
    let idle_share = if calls_are_seen { 0.0 } else { 1.0 - working_share(analyser, thread) };
    let less_idle =
        |all: u64, yielded: u64| all.saturating_sub((yielded as f64 * idle_share) as u64);
    let cost = |cause, Loss { all, yielded, held, .. }: &Loss| match cause {
        // A quota stops the threads that it would have to wait for, too.
        Cause::Throttled => *all,
        _ if calls_are_seen => *held,
        // NCCL's proxy gives its CPU away whenever it has nothing to do.
        _ => Tally {
            count: less_idle(all.count, yielded.count),
            total_ns: less_idle(all.total_ns, yielded.total_ns),
            ..*all
        },
    };
    let mut losses: Vec<_> = thread.losses.by_culprit.iter().collect();
    losses.sort_by_key(|(key, loss)| (Reverse(cost(key.0, loss).total_ns), **key));
    let mut interferences: Vec<Interference> = Vec::new();
    for (&(cause, culprit), loss) in losses {
        let (culprit, cost) = (culprit.map(|id| analyser.names.culprit(id)), cost(cause, loss));
        let name = culprit.map(|culprit| culprit.name.clone());
        let known = interferences
            .iter()
            .position(|interference| interference.cause == cause && interference.name == name);
        let new = Interference {
            cause,
            name,
            pids: Vec::new(),
            is_of_job: culprit
                .and_then(|it| it.pid)
                .is_some_and(|pid| analyser.names.process(pid).is_some()),
            count: 0,
            cost_ns: 0,
            at_least_ns: 0,
            yielded_ns: 0,
            longest_ns: 0,
            longest_at: 0,
            cpu: None,
        };
        let interference = match known {
            Some(at) => &mut interferences[at],
            None => interferences.push_mut(new),
        };
        interference.pids.extend(culprit.and_then(|culprit| culprit.pid));
        interference.count += cost.count;
        add(&mut interference.cost_ns, cost.total_ns);
        let yielded_ns = loss.yielded.total_ns;
        match calls_are_seen {
            true => add(&mut interference.at_least_ns, loss.drained_ns),
            false => add(&mut interference.yielded_ns, less_idle(yielded_ns, yielded_ns)),
        }
        if loss.all.max_ns > interference.longest_ns {
            let at = loss.longest.0.since(analyser.capture.start.time);
            (interference.longest_ns, interference.longest_at, interference.cpu) =
                (loss.all.max_ns, at, loss.longest.1);
        }
    }
    interferences.retain(|interference| interference.cost_ns > 0);
    interferences.sort_by_key(|interference| Reverse(interference.cost_ns));
    interferences
}

fn busiest_cpu(thread: &Thread) -> Option<(u16, u64)> {
    thread.on_cpu_by_cpu.iter().map(|(cpu, ns)| (*cpu, *ns)).max_by_key(|(cpu, ns)| (*ns, *cpu))
}

/// Two times that add up to more than the trace must have overlapped by the excess.
fn sibling(analyser: &Analyser, thread: &Thread) -> Option<Sibling> {
    let (own_cpu, own_ns) = busiest_cpu(thread)?;
    let core = analyser
        .placement
        .topology
        .as_ref()?
        .cores
        .iter()
        .find(|core| core.len() > 1 && core.contains(own_cpu))?;
    let others = analyser.threads.iter().filter(|other| other.tid != thread.tid);
    let beside = others
        .flat_map(|other| other.on_cpu_by_cpu.iter().map(move |(cpu, ns)| (*ns, *cpu, other)));
    let (ns, cpu, other) = beside
        .filter(|found| found.1 != own_cpu && core.contains(found.1))
        .max_by_key(|found| found.0)?;
    Some(Sibling {
        name: analyser.names.task(other.tid).map(|task| task.name.clone()),
        pid: other.pid,
        cpus: [own_cpu, cpu],
        together_ns: own_ns.saturating_add(ns).checked_sub(analyser.capture.duration())?,
    })
}

/// Since when it had slept when the trace ended.
pub fn asleep_since(analyser: &Analyser, thread: &Thread) -> Option<u64> {
    let (start, _) = thread.last_sleep.filter(|sleep| sleep.1 >= analyser.capture.end())?;
    Some(start.since(analyser.capture.start.time))
}

pub fn all(analyser: &Analyser, picked: &[&Thread]) -> Vec<Worker> {
    let fully_seen = fully_seen(analyser);
    let worker = |thread: &&Thread| {
        let pid = thread.pid?;
        let calls_are_seen = thread.role != Role::Other && fully_seen.contains(&pid);
        let mut on_cpu_by_node = BTreeMap::new();
        for (node, ns) in thread
            .on_cpu_by_cpu
            .iter()
            .filter_map(|(cpu, ns)| Some((analyser.placement.cpu_nodes.get(*cpu)?, *ns)))
        {
            add(on_cpu_by_node.entry(node).or_default(), ns);
        }
        let life_ns = Some(wanted_ns(thread).saturating_add(thread.asleep_ns)).filter(|ns| *ns > 0);
        Some(Worker {
            pid,
            tid: thread.tid,
            rank: analyser.ranks.of_thread(thread.tid, thread.pid),
            role: thread.role,
            name: analyser.names.task(thread.tid).map(|task| task.name.clone()),
            span_ns: life_ns.unwrap_or(analyser.capture.duration()),
            on_cpu_ns: thread.on_cpu_ns,
            calls_are_seen,
            interferences: interferences(analyser, thread, calls_are_seen),
            allowed: longest_mask(analyser, thread),
            busiest_cpu: busiest_cpu(thread).map(|(cpu, _)| cpu),
            on_cpu_by_node,
            sibling: sibling(analyser, thread),
            asleep_since: asleep_since(analyser, thread),
        })
    };
    picked.iter().filter_map(worker).collect()
}

pub fn throttlings(analyser: &Analyser, picked: &[&Thread]) -> Vec<Throttling> {
    let mut by_quota: BTreeMap<_, Vec<&Thread>> = BTreeMap::new();
    let throttled_ns = |thread: &&Thread| thread.lost_ns[Cause::Throttled as usize];
    for thread in picked.iter().filter(|thread| throttled_ns(thread) > 0) {
        let quota =
            thread.pid.and_then(|pid| analyser.impact.launch_context.get(&pid)?.quota.clone());
        by_quota.entry(quota).or_default().push(thread);
    }
    let groups = by_quota.into_iter().map(|(quota, threads)| {
        let listed =
            Union::of(threads.iter().flat_map(|thread| thread.losses.throttled.iter())).length();
        // In a long trace the oldest intervals are forgotten.
        let union_ns = threads.iter().map(throttled_ns).fold(listed, u64::max);
        Throttling { quota, tids: threads.iter().map(|thread| thread.tid).collect(), union_ns }
    });
    groups.collect()
}
