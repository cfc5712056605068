//! Threads, how the proxies' time divides, and what tracing cost them.

use std::cmp::Reverse;

use commprobe_report::{self as report, Cause, ProxyTime, Role, Scheduling, add};
use commprobe_topology::cpu_list;
use commprobe_trace::{Cost, Probe, Timestamp, Windows};
use rustc_hash::FxHashMap;

use super::placement::{Localities, cross_node_migrations};
use super::{by_cause, worst_culprits};
use crate::Analyser;
use crate::threads::{Calls, Thread, ThreadPlacement};

/// Of the threads that neither post, poll nor consume, only the busiest are listed.
const OTHERS_LISTED: usize = 64;

fn proxies(analyser: &Analyser) -> impl Iterator<Item = &Thread> {
    analyser.threads.iter().filter(|thread| thread.role == Role::Proxy)
}

pub fn proxy_time(analyser: &Analyser) -> Option<ProxyTime> {
    let mut time = None;
    for occupancy in proxies(analyser).map(|thread| thread.occupancy) {
        if occupancy.span_ns() == 0 {
            continue;
        }
        let time = time.get_or_insert(ProxyTime { waiting_ns: 0, bytes_ns: 0, alpha_ns: 0 });
        let busy = occupancy.alpha_ns.saturating_add(occupancy.bytes_ns);
        add(&mut time.waiting_ns, occupancy.span_ns().saturating_sub(busy));
        add(&mut time.bytes_ns, occupancy.bytes_ns);
        add(&mut time.alpha_ns, occupancy.alpha_ns);
    }
    time
}

fn calls_ns(calls: &Calls, cost: Cost) -> f64 {
    let each = [
        (calls.bracketed, cost.call_ns),
        (calls.points, cost.point_ns),
        (calls.empty_polls, cost.empty_poll_ns),
    ];
    each.iter().map(|(count, ns)| *count as f64 * *ns as f64).sum()
}

/// Calls go uncounted while probes come and go, and the last window's empty polls are never told.
/// That time counts in full.
fn windows_ns(windows: Windows, calls_ns: Option<f64>) -> f64 {
    let counted_ns = windows.open_ns - windows.open_ns / windows.count.max(1);
    let unprobed_ns = calls_ns.map_or(0.0, |ns| (counted_ns as f64 - ns).max(0.0));
    (windows.charged_ns as f64 - unprobed_ns).max(0.0)
}

/// The share of the proxies' time that went to probes, or to the recorder taking their CPUs.
pub fn overhead_percent(analyser: &Analyser) -> Option<f64> {
    let qps = analyser.pairing.queues().of_proxies();
    let probes: FxHashMap<_, _> = qps.map(|qp| (qp.info.pid, qp.info.probe)).collect();
    let (mut spent, mut span) = (0.0, 0.0);
    let duration = analyser.capture.duration() as f64;
    let proxy_count = proxies(analyser).count() as f64;
    for thread in proxies(analyser) {
        let (probe, calls) = (*probes.get(&thread.pid?)?, &thread.calls);
        let cost = analyser.capture.cost(probe);
        let (probes_ns, own_span) = match analyser.capture.windows {
            Some(windows) if probe == Probe::Uprobe => {
                let staging_calls = windows.staging_calls as f64 / proxy_count;
                let in_calls =
                    cost.map(|it| calls_ns(calls, it) + staging_calls * it.point_ns as f64);
                (windows_ns(windows, in_calls), duration)
            }
            _ => (calls_ns(calls, cost?), calls.last.since(calls.first) as f64),
        };
        spent += own_span.min(probes_ns + thread.lost_ns[Cause::Tracer as usize] as f64);
        span += own_span;
    }
    let setup: f64 =
        analyser.threads.iter().map(|thread| thread.calls.setup_before_ns as f64).sum();
    (span > 0.0).then(|| ((spent + setup) / (span + setup) * 10_000.0).round() / 100.0)
}

fn scheduling(analyser: &Analyser, thread: &Thread) -> Scheduling {
    let mut lost_ns = by_cause(thread.lost_ns);
    lost_ns.remove(&Cause::Running);
    let switches = ["preempted", "yielded", "slept", "throttled"].into_iter().zip(thread.switches);
    Scheduling {
        on_cpu_ns: thread.on_cpu_ns,
        asleep_ns: thread.asleep_ns,
        stalls: thread.stalls.count,
        stalled_ns: thread.stalls.total_ns,
        longest_stall_ns: thread.stalls.max_ns,
        lost_ns,
        switches: switches.collect(),
        culprits: worst_culprits(analyser, &thread.culprits),
    }
}

fn entry(analyser: &Analyser, thread: &Thread, localities: &Localities) -> report::Thread {
    let sees_scheduler = analyser.capture.sees_scheduler;
    let (locality, unplaced) = (localities.of_thread(thread.tid), ThreadPlacement::default());
    let ThreadPlacement { allowed, work } = thread.placement.as_deref().unwrap_or(&unplaced);
    let allowed_cpus = allowed.since(analyser.capture.start.time);
    report::Thread {
        host: None,
        pid: thread.pid,
        tid: thread.tid,
        name: analyser.names.task(thread.tid).map(|task| task.name.clone()),
        role: thread.role,
        rank: analyser.ranks.of_thread(thread.tid, thread.pid),
        cpus: (!thread.cpus.is_empty()).then(|| cpu_list::format(thread.cpus.iter().copied())),
        posts: thread.calls.posts,
        completions: thread.calls.completions,
        empty_polls: thread.calls.empty_polls,
        migrations: sees_scheduler.then(|| thread.migrations.values().sum()),
        cross_node_migrations: cross_node_migrations(analyser, thread),
        remote_posts: locality.posts.nic.map(|share| share.remote),
        locality,
        allowed_cpu_changes: (!allowed_cpus.is_empty()).then_some(allowed.changes),
        allowed_cpus,
        activity: work.report(&analyser.capture),
        scheduling: sees_scheduler.then(|| scheduling(analyser, thread)),
    }
}

/// Proxies and compute threads by rank, then the other threads, the busiest first.
pub fn all(analyser: &Analyser, localities: &Localities) -> Vec<report::Thread> {
    // Without the scheduler's events, a thread may be known by its CPU mask alone.
    let was_seen = |thread: &&Thread| {
        analyser.capture.sees_scheduler
            || thread.calls.first != Timestamp::NEVER
            || thread.calls.points > 0
    };
    let (mut others, mut with_role): (Vec<_>, Vec<_>) =
        analyser.threads.iter().filter(was_seen).partition(|thread| thread.role == Role::Other);
    with_role.sort_by_key(|thread| {
        let rank = analyser.ranks.of_thread(thread.tid, thread.pid);
        (Reverse(thread.role), rank, thread.tid)
    });
    others.sort_by_key(|other| {
        (Reverse(other.on_cpu_ns.saturating_add(other.stalls.total_ns)), other.tid)
    });
    others.truncate(OTHERS_LISTED);
    with_role.into_iter().chain(others).map(|thread| entry(analyser, thread, localities)).collect()
}
