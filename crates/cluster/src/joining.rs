//! Pairs the transfers between each two clocks, fits those clocks, and times the transfers by them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use commprobe_analysis::histogram::{Latencies, MemoryUsed};
use commprobe_report::OneWay;

use super::clock::hosts::{ClockId, Pairs};
use super::clock::{Between, Bounds, DRIFT_PARTS, Direction, Limits, PairClock};
use super::connections::LanePair;
use super::lane::{Received, Segment, Sent};
use super::matching::{Matcher, Run};
use super::store::Store;
use crate::parallel;

/// A shorter run may fit by chance, so it counts only if another gives the same offset.
const CONVINCING: usize = 64;
const SEARCHES: usize = 32;
/// The error changes slowly, and is looked up once in this many transfers.
const ERROR_EVERY: usize = 64;
/// Two recorders on one host each turn cycles into time by themselves, and differ by up to this.
const TWO_RECORDERS_NS: u64 = 500;

pub struct Joined<'a> {
    pub connection: LanePair<'a>,
    pub clocks: (ClockId, ClockId),
    pub direction: Direction,
    /// In the order of the receipts.
    pub runs: Vec<Run>,
    pub timing: Option<Timing>,
}

#[derive(Clone, Copy)]
pub struct Timing {
    pub one_way: OneWay,
    pub arrived_before_sent: u64,
    /// The median, however large the error.
    pub usual_ns: u64,
}

/// From the post to the poll that found it, by the best estimate of the clocks.
#[inline]
pub fn transit(clock: &PairClock, direction: Direction, sent: Sent, got: Received) -> Option<i64> {
    let apart = Limits::of(sent, got).high;
    Some(match direction {
        Direction::Forward => apart.saturating_sub(clock.estimate(sent.posted() as i64)?),
        Direction::Back => apart.saturating_add(clock.estimate(got.seen() as i64)?),
    })
}

/// The receiver's clock less the sender's, at a time on the sender's.
pub fn offset(clock: &PairClock, direction: Direction, time: u64) -> Between {
    let time = time as i64;
    match direction {
        Direction::Forward => clock.at(time),
        Direction::Back => {
            let rough = |guess: i64| {
                clock.at(guess).middle().map_or(guess, |(ns, _)| time.saturating_sub(ns))
            };
            clock.at(rough(rough(clock.span().map_or(0, |span| span.0)))).reversed()
        }
    }
}

pub fn all<'a>(
    connections: &[LanePair<'a>],
    clocks: &[ClockId],
    store: &'a Store,
) -> (Vec<Joined<'a>>, Pairs) {
    let mut by_clocks: BTreeMap<_, Vec<_>> = BTreeMap::new();
    for connection in connections {
        let (from, to) = (clocks[connection.sender.0], clocks[connection.receiver.0]);
        let direction = if from <= to { Direction::Forward } else { Direction::Back };
        by_clocks.entry((from.min(to), from.max(to))).or_default().push((*connection, direction));
    }
    let results = parallel::map(&Vec::from_iter(by_clocks), |(clocks, connections)| {
        let sides = connections.iter().map(|(connection, direction)| Side {
            matcher: Matcher::new(*connection, store),
            direction: *direction,
            runs: Vec::new(),
        });
        let mut pair = Pair {
            is_one_clock: clocks.0 == clocks.1,
            sides: sides.collect(),
            bounds: Bounds::default(),
        };
        let clock = pair.join();
        let joined = pair.sides.into_iter().map(|side| side.finish(*clocks, &clock));
        (Vec::from_iter(joined), (*clocks, clock))
    });
    let (joined, pairs): (Vec<_>, Pairs) = results.into_iter().unzip();
    let mut joined = Vec::from_iter(joined.into_iter().flatten());
    joined.sort_by_key(|joined| joined.connection.sender);
    (joined, pairs)
}

struct Side<'a> {
    matcher: Matcher<'a>,
    direction: Direction,
    runs: Vec<Run>,
}

/// The connections between two clocks.
struct Pair<'a> {
    is_one_clock: bool,
    sides: Vec<Side<'a>>,
    bounds: Bounds,
}

impl<'a> Pair<'a> {
    fn join(&mut self) -> PairClock {
        let mut unpaired = Vec::new();
        for side in 0..self.sides.len() {
            unpaired.extend(self.join_by_numbers(side).into_iter().map(|sends| (side, sends)));
        }
        if !self.clock().is_two_sided() {
            self.find_first_run(&mut unpaired);
        }
        let mut clock = self.clock();
        // Each run that is found narrows the search for those next to it in time.
        let known = clock.span().map_or(0, |span| span.0.midpoint(span.1));
        unpaired.sort_by_cached_key(|(side, sends)| {
            let Side { matcher, direction, .. } = &mut self.sides[*side];
            let [time, _] = matcher.times(sends, true);
            let shift = offset(&clock, *direction, time).middle().map_or(0, |middle| middle.0);
            let shift = if *direction == Direction::Back { shift } else { 0 };
            (time as i64).saturating_add(shift).abs_diff(known)
        });
        let mut next_fit = 0;
        for (done, (side, sends)) in unpaired.into_iter().enumerate() {
            let found = self.sides[side].follow(sends, &clock);
            found.iter().for_each(|run| self.accept(side, *run));
            if !found.is_empty() && done >= next_fit {
                (clock, next_fit) = (self.clock(), done + 1 + done / 8);
            }
        }
        self.clock()
    }

    fn clock(&self) -> PairClock {
        if self.is_one_clock { PairClock::same() } else { PairClock::fit(&self.bounds) }
    }

    fn accept(&mut self, side: usize, run: Run) {
        let Side { matcher, direction, runs } = &mut self.sides[side];
        let is_new = |known: &Run| {
            let apart =
                |one: usize, other: usize| one + known.length <= other || other + run.length <= one;
            apart(known.sent, run.sent) && apart(known.received, run.received)
        };
        // Both were found lately, or they are far apart.
        if runs.first().into_iter().chain(runs.iter().rev().take(SEARCHES)).all(is_new) {
            runs.push(run);
            if !self.is_one_clock {
                self.bounds.merge(matcher.bounds(run, *direction));
            }
        }
    }

    /// Gives the segments of posts that are not wholly paired by that.
    fn join_by_numbers(&mut self, side: usize) -> Vec<&'a Segment> {
        let connection = self.sides[side].matcher.connection;
        if connection.is_in_one_trace() {
            let length = connection.sent.list.len().min(connection.received.list.len());
            self.sides[side].runs.push(Run { sent: 0, received: 0, length });
            return Vec::new();
        }
        let numbered = connection.received.segments.iter().filter(|it| it.first_number.is_some());
        let numbered = Vec::from_iter(numbered);
        let all_are_numbered = numbered.len() == connection.received.segments.len();
        let each = connection.sent.segments.iter().filter(|sends| {
            let begun = numbered.partition_point(|it| it.first_number <= sends.first_number);
            let from_there = numbered[begun.saturating_sub(1)..].iter().enumerate();
            let runs = from_there.map(|(at, receipts)| (at, Run::by_numbers(sends, receipts)));
            let mut is_settled = all_are_numbered && sends.first_number.is_some();
            for run in runs.take_while(|(at, run)| *at == 0 || run.is_some()).flat_map(|it| it.1) {
                match self.sides[side].matcher.is_plausible(run) {
                    true => self.accept(side, run),
                    false => is_settled = false,
                }
            }
            !is_settled
        });
        each.collect()
    }

    fn find_first_run(&mut self, unpaired: &mut [(usize, &Segment)]) {
        unpaired.sort_by_key(|(_, sends)| Reverse(sends.places.len()));
        let mut doubtful: Vec<(usize, Run, PairClock)> = Vec::new();
        for &(side, sends) in unpaired.iter().take(SEARCHES) {
            let Side { matcher, direction, .. } = &mut self.sides[side];
            let Some(run) = matcher.search(sends) else { continue };
            let own = PairClock::fit(&matcher.bounds(run, *direction));
            let witness = doubtful.iter().find(|other| agree(&own, &other.2));
            if own.is_two_sided() && (run.length >= CONVINCING || witness.is_some()) {
                witness.into_iter().for_each(|other| self.accept(other.0, other.1));
                return self.accept(side, run);
            }
            doubtful.push((side, run, own));
        }
    }
}

fn agree(one: &PairClock, other: &PairClock) -> bool {
    let at_start = |clock: &PairClock| {
        let (start, _) = clock.span()?;
        Some((start, clock.at(start).middle()?))
    };
    at_start(one).zip(at_start(other)).is_some_and(|((then, one), (now, other))| {
        // Real clocks drift far less than they could.
        let drifted = then.abs_diff(now) / (5 * DRIFT_PARTS as u64);
        one.0.abs_diff(other.0) <= drifted.saturating_add(one.1).saturating_add(other.1)
    })
}

impl<'a> Side<'a> {
    fn follow(&mut self, sends: &Segment, clock: &PairClock) -> Vec<Run> {
        let Self { matcher, direction, .. } = self;
        let offset = |time| offset(clock, *direction, time);
        let [first, last] = matcher.times(sends, true);
        let Some((low, high)) = offset(first).low.zip(offset(last).high) else { return vec![] };
        let from = matcher.received_before(first.saturating_add_signed(low));
        let to = matcher.received_before(last.saturating_add_signed(high));
        let segments = &matcher.connection.received.segments;
        let later = &segments[segments.partition_point(|it| it.places.end <= from)..];
        let overlapping = later.iter().take_while(|it| it.places.start <= to);
        overlapping.filter_map(|receipts| matcher.follow(sends, receipts, offset)).collect()
    }

    fn finish(mut self, clocks: (ClockId, ClockId), clock: &PairClock) -> Joined<'a> {
        self.runs.sort_by_key(|run| run.received);
        self.runs.dedup_by(|later, kept| later.received < kept.received + kept.length);
        let is_apart = clocks.0 == clocks.1 && !self.matcher.connection.is_in_one_trace();
        let leeway = if is_apart { TWO_RECORDERS_NS } else { 0 };
        let (timing, Self { matcher, direction, runs }) = (self.time(clock, leeway), self);
        Joined { connection: matcher.connection, clocks, direction, runs, timing }
    }

    fn time(&mut self, clock: &PairClock, leeway: u64) -> Option<Timing> {
        let (mut transits, mut memory) = (Latencies::default(), MemoryUsed::default());
        let (mut error, mut arrived_before_sent) = (leeway, 0);
        for run in &self.runs {
            for (at, (sent, received)) in self.matcher.transfers(*run).enumerate() {
                let Some(ns) = transit(clock, self.direction, sent, received) else { continue };
                arrived_before_sent += u64::from(ns < -(leeway as i64));
                transits.add(ns.max(0) as u64, &mut memory);
                if at % ERROR_EVERY == 0 || at + 1 == run.length {
                    let is_forward = self.direction == Direction::Forward;
                    let time = if is_forward { sent.posted() } else { received.seen() };
                    error = error.max(clock.error(time as i64)?);
                }
            }
        }
        let supported = |ns: Option<u64>| ns.filter(|ns| *ns / 2 >= error);
        let [p50, p99] = [50.0, 99.0].map(|percent| transits.percentile(percent));
        let max = supported(Some(transits.max));
        let one_way = OneWay { p50: supported(p50), p99: supported(p99), max, error };
        Some(Timing { one_way, arrived_before_sent, usual_ns: p50? })
    }
}
