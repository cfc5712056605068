//! Matches the ranks' calls across traces.
//!
//! All ranks leave a collective at about the same moment, so the difference between two hosts'
//! exits that comes up most often is the difference between their clocks.

use commprobe_analysis::calls::{Call, Caller, Judged, Matcher};
use commprobe_report::Report;
use commprobe_trace::Timestamp;
use rustc_hash::FxHashMap;

use super::clock::hosts::ClockId;
use super::timeline::{Chart, Layer};
use super::traffic::Traced;

/// Of each trace, the first so many are kept.
pub const MAX_CALLS: usize = 1 << 14;
const CALLS_TRIED: usize = 128;
const FEWEST_AGREEING: usize = 6;
/// Wall clocks are taken to agree to within this, unless the calls have numbers.
const WALL_ERROR_NS: u64 = 2_000_000_000;
const SPREADS_NS: [u64; 5] = [25_000, 100_000, 400_000, 1_600_000, 6_400_000];
/// All times are moved to around here, so that none goes below zero.
const MIDDLE: i64 = 1 << 61;

/// The calls of its first caller.
fn of_one_rank(trace: &Traced) -> impl Iterator<Item = &Call> + Clone {
    trace.calls.iter().filter(|call| call.caller == trace.calls[0].caller)
}

/// The middle of the fullest stretch of this width, and how many it holds.
fn fullest(sorted: &[i64], width: u64) -> Option<(i64, usize)> {
    let each = sorted.iter().enumerate().map(|(at, low)| {
        let count = sorted[at..].partition_point(|it| it.abs_diff(*low) <= width);
        (sorted[at + count / 2], count)
    });
    each.max_by_key(|(_, count)| *count)
}

/// What to add to a trace's times to get the reference's, and how far its exits then scatter.
fn shift(trace: &Traced, reference: &Traced) -> Option<(i64, u64)> {
    let by_wall = trace.wall_lead()?.checked_sub(reference.wall_lead()?)?;
    let all = of_one_rank(trace);
    let tried = Vec::from_iter(all.clone().step_by(all.count() / CALLS_TRIED + 1));
    let mut exits = FxHashMap::<_, Vec<_>>::default();
    for call in of_one_rank(reference) {
        exits.entry((call.kind, call.sequence)).or_default().push(call.left);
    }
    let (mut differences, mut with_any) = (Vec::new(), 0);
    for call in tried {
        let alike = exits.get(&(call.kind, call.sequence)).into_iter().flatten();
        let near = alike.map(|left| (left.0 as i64).wrapping_sub(call.left.0 as i64));
        let before = differences.len();
        differences.extend(
            near.filter(|ns| call.sequence.is_some() || ns.abs_diff(by_wall) <= WALL_ERROR_NS),
        );
        with_any += usize::from(differences.len() > before);
    }
    differences.sort_unstable();
    SPREADS_NS.into_iter().find_map(|spread| {
        let (ns, count) = fullest(&differences, spread)?;
        // A job that keeps perfect time fits a whole iteration off just as well.
        let apart = differences.iter().copied().filter(|it| it.abs_diff(ns) > 2 * spread);
        let rival = fullest(&Vec::from_iter(apart), spread).map_or(0, |(_, count)| count);
        (count >= FEWEST_AGREEING.max(with_any / 3) && 4 * rival <= 3 * count)
            .then_some((ns, spread))
    })
}

pub struct Joined {
    judged: Judged,
    /// For each trace, when it began on the common clock. Absent if its calls could not be placed.
    starts: Vec<Option<Timestamp>>,
}

pub fn join(traces: &[Traced], clocks: &[ClockId], chart: &mut Chart) -> Option<Joined> {
    let richest = |clock: Option<ClockId>| {
        let on_it = traces.iter().zip(clocks).filter(|(_, own)| clock.is_none_or(|it| it == **own));
        on_it
            .max_by_key(|(trace, _)| trace.calls.len())
            .filter(|(trace, _)| !trace.calls.is_empty())
    };
    let (reference, own_clock) = richest(None)?;
    let shifts = (0..=*clocks.iter().max()?).map(|clock| match clock == *own_clock {
        true => Some((0, 0)),
        false => shift(richest(Some(clock))?.0, reference),
    });
    let shifts = Vec::from_iter(shifts);
    let moved = |trace: usize, time: Timestamp| {
        Some(Timestamp(
            time.0.saturating_add_signed(MIDDLE.saturating_add(shifts[clocks[trace]]?.0)),
        ))
    };
    let each = traces.iter().enumerate().flat_map(|(trace, traced)| {
        traced.calls.iter().filter_map(move |call| Some((moved(trace, call.left)?, trace, call)))
    });
    let mut all = Vec::from_iter(each);
    all.sort_by_key(|(left, ..)| *left);
    let spread = shifts.iter().flatten().map(|(_, spread)| *spread).max()?;
    let mut matcher = Matcher::with_leeway(2 * spread);
    let starts = Vec::from_iter(
        traces.iter().enumerate().map(|(at, trace)| moved(at, Timestamp(trace.start))),
    );
    let own_time = |trace: usize, time: Timestamp| {
        traces[trace].start.saturating_add(time.since(starts[trace].unwrap_or(time)))
    };
    let wants_episodes = !chart.has_episodes();
    let mut draw_matched = |matcher: &mut Matcher| {
        for calls in matcher.matched.iter_mut().flat_map(|all| all.drain(..)) {
            draw(chart, &calls, own_time, wants_episodes);
        }
    };
    for (left, trace, call) in all {
        let (caller, arrived) = (Caller { trace, ..call.caller }, left - call.inside_ns());
        matcher.add(Call { caller, arrived, left, ..*call });
        draw_matched(&mut matcher);
    }
    matcher.close();
    draw_matched(&mut matcher);
    Some(Joined { judged: matcher.judged(), starts })
}

/// The calls are one collective's, in the order of arrival.
fn draw(
    chart: &mut Chart,
    calls: &[Call],
    own_time: impl Fn(usize, Timestamp) -> u64,
    wants_episode: bool,
) {
    let [others @ .., last] = calls else { return };
    let process = |call: &Call| (call.caller.trace, call.caller.pid);
    let at = |call: &Call, time| own_time(call.caller.trace, time);
    let waited_ns = |call: &Call| last.arrived.since(call.arrived).min(call.blocked_ns);
    for call in others {
        chart.add(Layer::WaitingByCalls, process(call), at(call, last.arrived), waited_ns(call));
    }
    // Ranks start up at their own pace, which leaves the first calls without an approach.
    let Some(late_ns) = others.last().map(waited_ns).filter(|_| last.approach.ns > 0) else {
        return;
    };
    chart.add(Layer::LateByCalls, process(last), at(last, last.arrived), late_ns);
    if wants_episode && late_ns > 0 {
        let number = last.sequence.map(|number| format!(" #{number}")).unwrap_or_default();
        let visits = calls
            .iter()
            .map(|call| (process(call), [call.arrived, call.left].map(|time| at(call, time))));
        chart.offer(
            late_ns,
            || format!("{}{number}", last.kind.operation),
            Some(process(last)),
            visits,
        );
    }
}

impl Joined {
    /// Replaces what a trace made of its calls alone.
    pub fn apply(&self, trace: usize, report: &mut Report) {
        let Some(start) = self.starts[trace] else { return };
        report.evidence.calls = self.judged.evidence(trace, start);
        for entry in &mut report.ranks {
            let waits = self.judged.waits.get(&Caller { rank: entry.rank, pid: entry.pid, trace });
            (entry.waited_ns, entry.late_ns) = waits.map(|it| (it.waited_ns, it.late_ns)).unzip();
        }
    }
}
