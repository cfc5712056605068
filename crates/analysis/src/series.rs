//! A trace's totals over time, in a bounded number of equal batches.

use std::io::{self, Read};

use commprobe_report::{Cause, Phase, Report, Role};
use commprobe_trace::{Event, Reader, Tid};
use rustc_hash::FxHashMap;

use super::{Analyser, Observer, analyse};

const SHORTEST_BATCH_NS: u64 = 10_000_000;
/// At this many, neighbours merge. A long trace therefore ends with at least half as many.
const MAX_BATCHES: usize = 32;
pub const MAX_HOPS: usize = 4096;

#[derive(Clone, Copy, Default)]
pub struct HopTotals {
    pub steps: u64,
    /// The steps whose completion was seen, and their α.
    pub timed_steps: u64,
    pub alpha_ns: u64,
    pub phase_steps: [u64; Phase::COUNT],
    pub phase_ns: [u64; Phase::COUNT],
    pub cause_ns: [u64; Cause::COUNT],
}

#[derive(Clone, Copy, Default)]
pub struct ThreadTotals {
    /// Less the time that commprobe itself took.
    pub stalled_ns: u64,
    /// Posts and completions.
    pub calls: u64,
}

/// The totals from the start of the trace to one moment.
#[derive(Default)]
pub struct Totals {
    pub elapsed_ns: u64,
    /// Those that the ranks have called. It stays at zero if only some were seen.
    pub collectives: u64,
    pub hops: Vec<HopTotals>,
    pub threads: FxHashMap<Tid, ThreadTotals>,
}

pub struct Series {
    pub report: Report,
    /// At the start, and at the end of each batch.
    pub totals: Vec<Totals>,
    /// For each of `Totals::hops`, its place among the report's hops.
    pub hops: Vec<usize>,
}

fn totals(analyser: &Analyser, elapsed_ns: u64) -> Totals {
    let hops = analyser.hops.all.iter().take(MAX_HOPS).map(|hop| HopTotals {
        steps: hop.totals.steps,
        timed_steps: hop.totals.alpha.count,
        alpha_ns: hop.totals.alpha.total,
        phase_steps: hop.totals.phases.each_ref().map(|phase| phase.count),
        phase_ns: hop.totals.phases.each_ref().map(|phase| phase.total),
        cause_ns: hop.totals.causes.unwrap_or_default(),
    });
    let active = analyser.threads.iter().filter(|it| it.role == Role::Proxy || it.stalls.count > 0);
    let threads = active.map(|thread| {
        let stalled_ns =
            thread.stalls.total_ns.saturating_sub(thread.lost_ns[Cause::Tracer as usize]);
        let calls = thread.calls.posts + thread.calls.completions;
        (thread.tid, ThreadTotals { stalled_ns, calls })
    });
    Totals {
        elapsed_ns,
        collectives: analyser.calls.collectives,
        hops: hops.collect(),
        threads: threads.collect(),
    }
}

struct Batches {
    all: Vec<Totals>,
    batch_ns: u64,
}

impl Observer for Batches {
    #[inline]
    fn event(&mut self, analyser: &Analyser, event: &Event) {
        let elapsed_ns = event.time.since(analyser.start());
        while let Some(due) =
            self.batch_ns.checked_mul(self.all.len() as u64).filter(|due| *due <= elapsed_ns)
        {
            self.all.push(totals(analyser, due));
            if self.all.len() > MAX_BATCHES {
                self.all = self.all.drain(..).step_by(2).collect();
                self.batch_ns *= 2;
            }
        }
    }
}

pub fn read(reader: Reader<impl Read + Send>) -> io::Result<Series> {
    let mut batches = Batches { all: vec![Totals::default()], batch_ns: SHORTEST_BATCH_NS };
    let (report, analyser) = analyse(reader, &mut batches)?;
    let (Batches { mut all, batch_ns }, end_ns) = (batches, report.capture.duration_ns);
    // A sliver at the end joins the batch before it.
    all.pop_if(|last| last.elapsed_ns > 0 && end_ns.saturating_sub(last.elapsed_ns) < batch_ns / 2);
    all.push(totals(&analyser, end_ns));
    if analyser.calls.is_sampled {
        all.iter_mut().for_each(|totals| totals.collectives = 0);
    }
    let hops = report.places_of_hops().into_iter().take(MAX_HOPS).collect();
    Ok(Series { hops, report, totals: all })
}
