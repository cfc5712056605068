//! Compares proxies, or the busiest threads where no post or poll was seen.

use commprobe_analysis::series::{Series, ThreadTotals, Totals};
use commprobe_report::{Role, Thread};
use commprobe_trace::Tid;
use serde::Serialize;

use super::estimate::{Batch, Estimate};
use super::matching::{self, Sides, Subject};
use super::measure::{Measure, Unit};
use super::{gain, rate};

#[derive(Serialize)]
pub struct ThreadChange {
    pub name: String,
    pub stalled_share: Option<Measure>,
    pub calls_per_second: Option<Measure>,
    /// Before and after. Absent for pooled threads.
    pub placement: Option<[Place; 2]>,
}

#[derive(PartialEq, Serialize)]
pub struct Place {
    /// Those that it ran on.
    pub cpus: Option<String>,
    /// Of its doorbells, those from another node than the NIC's.
    pub remote_share: Option<f64>,
}

fn place(series: &Series, threads: &[Subject]) -> Option<Place> {
    let [only] = threads else { return None };
    let thread = series.report.threads.iter().find(|thread| thread.tid.0 as usize == only.id)?;
    let doorbells = thread.locality.doorbells.nic.filter(|share| share.of > 0);
    let remote_share = doorbells.map(|share| share.remote as f64 / share.of as f64);
    Some(Place { cpus: thread.cpus.clone(), remote_share })
}

fn is_proxy(thread: &Thread) -> bool {
    thread.role == Role::Proxy
}

/// A starved proxy can miss every window, so a busy thread stands in where its process has none.
fn is_notable(series: &Series, thread: &Thread) -> bool {
    let report = &series.report;
    let runnable_ns =
        thread.scheduling.as_ref().map(|it| it.on_cpu_ns.saturating_add(it.stalled_ns));
    is_proxy(thread)
        || runnable_ns > Some(report.capture.duration_ns / 10)
            && !report.threads.iter().any(|other| is_proxy(other) && other.pid == thread.pid)
}

pub fn subjects(series: &Series, other: &Series) -> Vec<Subject> {
    let is_wanted = |thread: &&Thread| {
        let is_same = |twin: &&Thread| (twin.pid, twin.tid) == (thread.pid, thread.tid);
        is_notable(series, thread)
            || other.report.threads.iter().find(is_same).is_some_and(|twin| is_notable(other, twin))
    };
    let subject = |thread: &Thread| {
        let rank = thread.rank.map(|rank| format!("rank {rank} ")).unwrap_or_default();
        let pooled_name = format!("{rank}{}", thread.name.as_deref().unwrap_or("?"));
        let name = format!("{pooled_name} (tid {})", thread.tid);
        let keys = [name.clone(), format!("{pooled_name} {}", thread.role), pooled_name.clone()];
        Subject { id: thread.tid.0 as usize, name, pooled_name, keys }
    };
    series.report.threads.iter().filter(is_wanted).map(subject).collect()
}

fn sum(totals: &Totals, threads: &[Subject], pick: fn(&ThreadTotals) -> u64) -> f64 {
    let known = threads.iter().filter_map(|thread| totals.threads.get(&Tid(thread.id as u32)));
    known.map(|thread| pick(thread) as f64).sum()
}

pub fn compare(traces: [&Series; 2], sides: &Sides) -> ThreadChange {
    let shares = [0, 1].map(|side| {
        let (series, threads) = (traces[side], &sides[side]);
        let batches = series.totals.windows(2).map(|ends| Batch {
            amount: gain(ends, |totals| sum(totals, threads, |thread| thread.stalled_ns)),
            of: gain(ends, |totals| totals.elapsed_ns as f64) * threads.len() as f64,
        });
        let sees_scheduler = series.report.threads.iter().any(|thread| thread.scheduling.is_some());
        Estimate::of(batches).filter(|_| sees_scheduler)
    });
    let rates = [0, 1]
        .map(|side| rate(traces[side], |totals| sum(totals, &sides[side], |thread| thread.calls)));
    ThreadChange {
        name: matching::name(sides),
        stalled_share: Measure::new(Unit::Share, shares),
        calls_per_second: Measure::new(Unit::PerSecond, rates),
        placement: place(traces[0], &sides[0]).zip(place(traces[1], &sides[1])).map(Into::into),
    }
}
