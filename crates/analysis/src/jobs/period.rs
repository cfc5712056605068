//! One job's report on the time between two looks, and what of it can be summed over many.

use std::collections::BTreeMap;

use commprobe_report::{Cause, Report, Role};
use commprobe_trace::recent::Lane;
use commprobe_trace::{Event, Note, Pid, Timestamp};
use rustc_hash::FxHashSet;

use crate::Analyser;
use crate::threads::Thread;

const HISTOGRAM_BYTES: usize = 8 << 20;

/// Each is absent if it could not be seen. Where a process's proxy is not known, its busiest
/// threads stand in for it, as in the diagnosis.
#[derive(Clone, Copy, Default)]
pub struct Sums {
    pub stalled_ns: Option<u64>,
    pub migrations_within_node: Option<u64>,
    pub migrations_across_nodes: Option<u64>,
    pub remote_posts: Option<u64>,
    pub tracer_ns: Option<u64>,
}

fn plus(sum: Option<u64>, more: Option<u64>) -> Option<u64> {
    sum.into_iter().chain(more).reduce(u64::saturating_add)
}

impl Sums {
    pub fn add(&mut self, more: &Self) {
        for (sum, more) in [
            (&mut self.stalled_ns, more.stalled_ns),
            (&mut self.migrations_within_node, more.migrations_within_node),
            (&mut self.migrations_across_nodes, more.migrations_across_nodes),
            (&mut self.remote_posts, more.remote_posts),
            (&mut self.tracer_ns, more.tracer_ns),
        ] {
            *sum = plus(*sum, more);
        }
    }
}

pub struct PeriodReport {
    pub report: Report,
    pub sums: Sums,
    /// It has a process that is busy, or has a rank, a queue pair or an RDMA device.
    pub is_running: bool,
    /// By pid, on the trace's clock.
    pub last_transfers: BTreeMap<Pid, Timestamp>,
}

pub(super) struct Period(Analyser);

impl Default for Period {
    fn default() -> Self {
        Self(Analyser::with_histograms_of(HISTOGRAM_BYTES))
    }
}

impl Lane for Period {
    fn note(&mut self, note: &Note) {
        self.0.note(note);
    }

    #[inline]
    fn event(&mut self, event: &Event) {
        self.0.event(event, &mut ());
    }
}

impl Period {
    pub fn ranks(&self) -> FxHashSet<Pid> {
        let processes = self.0.names.processes();
        let known = processes
            .filter(|it| self.0.ranks.of_process(it.pid).is_some() || it.has_rdma_device_open);
        let connected = self.0.impact.exchanges.iter().map(|exchange| exchange.pid);
        known.map(|process| process.pid).chain(connected).collect()
    }

    pub fn close(mut self) -> PeriodReport {
        self.0.close(&mut ());
        let report = self.0.report(None);
        let mut pids = self.ranks().into_iter().chain(report.evidence.members.keys().copied());
        let members = report.evidence.members.iter();
        let transfers = members
            .filter_map(|(pid, it)| Some((*pid, self.0.capture.start.time + it.last_transfer?)));
        PeriodReport {
            sums: self.sums(&report),
            is_running: pids.any(|pid| !self.0.impact.endings.contains_key(&pid)),
            last_transfers: transfers.collect(),
            report,
        }
    }

    fn sums(&self, report: &Report) -> Sums {
        let Analyser { capture, threads, placement, .. } = &self.0;
        let workers: FxHashSet<_> = report.evidence.workers.iter().map(|it| it.tid).collect();
        let proxies = || {
            let workers = threads.iter().filter(|thread| workers.contains(&thread.tid));
            workers.filter(|thread| thread.role != Role::Compute)
        };
        let summed = |pick: &dyn Fn(&Thread) -> u64| {
            capture.sees_scheduler.then(|| proxies().map(pick).fold(0, u64::saturating_add))
        };
        let migrations = |crosses: bool| {
            let node = |cpu| placement.cpu_nodes.get(cpu);
            summed(&|thread| {
                let moves = thread.migrations.iter();
                let moves = moves.filter(|((from, to), _)| (node(*from) != node(*to)) == crosses);
                moves.map(|(_, count)| *count).sum()
            })
        };
        let has_posts = threads.iter().any(|thread| thread.calls.posts > 0);
        let none_is_remote = (has_posts && report.evidence.nodes.len() == 1).then_some(0);
        // The report gives the probes' cost as a share of this time.
        let calling_ns = proxies().map(|thread| match capture.windows {
            Some(_) if thread.role == Role::Proxy => capture.duration() as f64,
            _ => thread.calls.last.since(thread.calls.first) as f64,
        });
        let probes_ns =
            report.capture.overhead_percent.map(|it| calling_ns.sum::<f64>() * it / 100.0);
        Sums {
            stalled_ns: summed(&|thread| thread.stalls.total_ns),
            migrations_within_node: migrations(false),
            migrations_across_nodes: migrations(true),
            remote_posts: report
                .threads
                .iter()
                .map(|it| it.remote_posts)
                .fold(none_is_remote, plus),
            tracer_ns: (probes_ns.map(|ns| ns as u64))
                .or_else(|| summed(&|thread| thread.lost_ns[Cause::Tracer as usize])),
        }
    }
}
