//! Gathers when each rank kept others waiting, and when it waited.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use commprobe_report::{Episode, Timeline, TimelineRow};
use commprobe_trace::Pid;

use super::traffic::Traced;

const COLUMNS: usize = 100;
const EPISODES: usize = 5;

/// A trace's place, and a process in it.
pub type Process = (usize, Pid);

/// Calls and transfers may show the same wait, so each has a layer of its own, and the larger counts.
#[derive(Clone, Copy)]
pub enum Layer {
    LateByCalls,
    LateByTransfers,
    WaitingByCalls,
    WaitingByTransfers,
}

pub struct Chart<'a> {
    traces: &'a [Traced],
    starts: &'a [Option<u64>],
    column_ns: u64,
    rows: BTreeMap<Process, usize>,
    layers: Vec<[[u64; COLUMNS]; 4]>,
    episodes: Vec<Episode>,
}

impl<'a> Chart<'a> {
    /// `starts` has when each trace began after the earliest.
    pub fn new(traces: &'a [Traced], starts: &'a [Option<u64>]) -> Self {
        let ends = traces.iter().zip(starts).filter_map(|(trace, start)| {
            start.map(|ns| ns.saturating_add(trace.report.capture.duration_ns))
        });
        let column_ns = ends.max().unwrap_or(0).div_ceil(COLUMNS as u64).max(1);
        let mut all = Vec::from_iter(traces.iter().enumerate().flat_map(|(at, trace)| {
            trace
                .report
                .evidence
                .members
                .iter()
                .map(move |(pid, member)| (member.rank.is_none(), member.rank, (at, *pid)))
        }));
        // Beside ranks, a process without a number is a launcher or a helper.
        let has_ranks = all.iter().any(|(is_unranked, ..)| !is_unranked);
        all.retain(|(is_unranked, ..)| !(has_ranks && *is_unranked));
        all.sort();
        let rows =
            BTreeMap::from_iter(all.iter().enumerate().map(|(row, (.., process))| (*process, row)));
        Self {
            traces,
            starts,
            column_ns,
            layers: vec![[[0; COLUMNS]; 4]; rows.len()],
            rows,
            episodes: Vec::new(),
        }
    }

    /// The row of a process, and a span of its trace's clock on the common timeline.
    fn place(&self, process: Process, span: [u64; 2]) -> Option<(usize, [u64; 2])> {
        let (origin, start) = (self.traces[process.0].start, self.starts[process.0]?);
        Some((
            *self.rows.get(&process)?,
            span.map(|at| at.saturating_sub(origin).saturating_add(start)),
        ))
    }

    /// For the `ns` before `end`, which is on the trace's own clock.
    pub fn add(&mut self, layer: Layer, process: Process, end: u64, ns: u64) {
        let Some((row, [from, to])) = self.place(process, [end.saturating_sub(ns), end]) else {
            return;
        };
        let (cells, width) = (&mut self.layers[row][layer as usize], self.column_ns);
        for column in from / width..to.div_ceil(width).min(COLUMNS as u64) {
            let inside = to.min((column + 1).saturating_mul(width)) - from.max(column * width);
            cells[column as usize] = cells[column as usize].saturating_add(inside).min(width);
        }
    }

    pub fn has_episodes(&self) -> bool {
        !self.episodes.is_empty()
    }

    /// Keeps it if it is among the worst.
    pub fn offer(
        &mut self,
        lost_ns: u64,
        name: impl FnOnce() -> String,
        late: Option<Process>,
        visits: impl Iterator<Item = (Process, [u64; 2])>,
    ) {
        if self.episodes.get(EPISODES - 1).is_none_or(|least| least.lost_ns < lost_ns) {
            let mut visits =
                Vec::from_iter(visits.filter_map(|(process, span)| self.place(process, span)));
            visits.sort_unstable();
            let late = late.and_then(|process| self.rows.get(&process).copied());
            self.episodes.extend((!visits.is_empty()).then(|| Episode {
                name: name(),
                lost_ns,
                late,
                visits,
            }));
            self.episodes.sort_by_key(|episode| Reverse(episode.lost_ns));
            self.episodes.truncate(EPISODES);
        }
    }

    pub fn finish(self) -> Timeline {
        let mut processes = Vec::from_iter(self.rows);
        processes.sort_by_key(|(_, row)| *row);
        let rows = processes.into_iter().zip(self.layers).map(|(((trace, pid), _), layers)| {
            let larger = |one: Layer, other: Layer| {
                layers[one as usize]
                    .iter()
                    .zip(layers[other as usize])
                    .map(|(a, b)| b.max(*a))
                    .collect()
            };
            TimelineRow {
                party: self.traces[trace].party(pid),
                late_ns: larger(Layer::LateByCalls, Layer::LateByTransfers),
                waited_ns: larger(Layer::WaitingByCalls, Layer::WaitingByTransfers),
            }
        });
        Timeline { column_ns: self.column_ns, rows: rows.collect(), episodes: self.episodes }
    }
}
