//! A trace's totals over time, in a bounded number of equal batches.

use std::io::{self, Read};

use rustc_hash::FxHashMap;

use super::ledger::Step;
use super::report::Report;
use super::threads::Role;
use super::{Analyser, Basis, Cause, Phase, summary};
use crate::trace::{Block, Reader};

const SHORTEST_BATCH_NS: u64 = 10_000_000;
/// At this many, neighbours merge. A long trace therefore ends with at least half as many.
const MOST_BATCHES: usize = 32;
pub const MOST_HOPS: usize = 4096;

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
    pub hops: Vec<HopTotals>,
    pub threads: FxHashMap<u32, ThreadTotals>,
}

pub struct Series {
    pub report: Report,
    /// At the start, and at the end of each batch.
    pub totals: Vec<Totals>,
    /// For each of `Totals::hops`, its place among the report's hops.
    pub hops: Vec<Option<usize>>,
}

fn totals(analyser: &Analyser, elapsed_ns: u64) -> Totals {
    let hops = analyser.hops.all.iter().take(MOST_HOPS).map(|hop| HopTotals {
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
    Totals { elapsed_ns, hops: hops.collect(), threads: threads.collect() }
}

pub(super) fn places(analyser: &Analyser, report: &Report) -> Vec<Option<usize>> {
    type Identity = (String, Basis, Option<String>, Option<String>);
    let mut listed: FxHashMap<Identity, Vec<usize>> = FxHashMap::default();
    for (place, hop) in report.hops.iter().enumerate().rev() {
        let identity = (hop.id.clone(), hop.basis, hop.from.clone(), hop.to.clone());
        listed.entry(identity).or_default().push(place);
    }
    let place = |hop| {
        let step = summary::step(analyser, &Step { hop, ..Step::default() });
        listed.get_mut(&(step.hop, step.basis, step.from, step.to))?.pop()
    };
    (0..analyser.hops.all.len()).map(place).collect()
}

pub fn read(mut reader: Reader<impl Read>) -> io::Result<Series> {
    let (mut analyser, mut block) = (Analyser::default(), Block::default());
    let (mut all, mut batch_ns) = (vec![Totals::default()], SHORTEST_BATCH_NS);
    while reader.next_block(&mut block)? {
        block.notes.iter().for_each(|note| analyser.note(note));
        for event in &block.events {
            let elapsed_ns = event.time.saturating_sub(analyser.capture.start.time);
            while let Some(due) =
                batch_ns.checked_mul(all.len() as u64).filter(|due| *due <= elapsed_ns)
            {
                all.push(totals(&analyser, due));
                if all.len() > MOST_BATCHES {
                    all = all.into_iter().step_by(2).collect();
                    batch_ns *= 2;
                }
            }
            analyser.event(event);
        }
    }
    analyser.close();
    let report = summary::report(&analyser, reader.damage());
    // A sliver at the end joins the batch before it.
    let end_ns = report.capture.duration_ns;
    all.pop_if(|last| last.elapsed_ns > 0 && end_ns.saturating_sub(last.elapsed_ns) < batch_ns / 2);
    all.push(totals(&analyser, end_ns));
    let hops = places(&analyser, &report).into_iter().take(MOST_HOPS).collect();
    Ok(Series { hops, report, totals: all })
}
