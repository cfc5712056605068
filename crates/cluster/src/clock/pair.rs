//! The offset between two clocks over time: all the straight lines that fit between its bounds.

use super::bounds::{Bounds, KINDS, Point, keep_hull};
use super::{Between, DRIFT_PARTS};

/// No bound is further than this from the first, unless a clock jumped.
const WIDEST_NS: f64 = 1e12;
/// What a stamp may be off by, against the kernel's clock.
const STAMP_ERROR_NS: f64 = 50.0;
/// Acknowledgements that do not fit are given this much room, and then twice as much, and so on.
const LEAST_SLACK_NS: f64 = 250.0;
const SLACK_DOUBLINGS: i32 = 22;

type Kinds = [Vec<Point>; KINDS.len()];
/// An offset at the stretch's start, and a drift.
type Line = (f64, f64);

/// A time in which one steady drift fits.
struct Stretch {
    start: i64,
    end: i64,
    base: i64,
    /// Of the convex set of lines that fit.
    corners: Vec<Line>,
    has_floor: bool,
    has_ceiling: bool,
    best: Line,
}

#[derive(Default)]
pub struct PairClock {
    stretches: Vec<Stretch>,
}

impl PairClock {
    /// Of two traces of one host.
    pub fn same() -> Self {
        let (best, corners) = ((0.0, 0.0), vec![(0.0, 0.0)]);
        let (has_floor, has_ceiling) = (true, true);
        let stretch = Stretch { start: 0, end: 0, base: 0, corners, has_floor, has_ceiling, best };
        Self { stretches: vec![stretch] }
    }

    pub fn fit(bounds: &Bounds) -> Self {
        let mut clock = Self::default();
        clock.cover(&Vec::from_iter(bounds.epochs.values()));
        clock
    }

    fn cover(&mut self, epochs: &[&Kinds]) {
        let mut all = Kinds::default();
        for (kind, points) in all.iter_mut().enumerate() {
            points.extend(epochs.iter().flat_map(|epoch| &epoch[kind]));
            keep_hull(points);
        }
        match Stretch::fit(&all, 0.0) {
            Some(stretch) => self.stretches.push(stretch),
            None if epochs.len() > 1 => {
                epochs.chunks(epochs.len().div_ceil(2)).for_each(|half| self.cover(half));
            }
            None => {
                let slacks = (0..SLACK_DOUBLINGS).map(|power| LEAST_SLACK_NS * 2f64.powi(power));
                let needed = slacks.into_iter().find(|slack| Stretch::fit(&all, *slack).is_some());
                // What only just fits would pass for a very exact offset.
                self.stretches.extend(needed.and_then(|slack| Stretch::fit(&all, 2.0 * slack)));
            }
        }
    }

    /// The first and the last time that has a bound.
    pub fn span(&self) -> Option<(i64, i64)> {
        Some((self.stretches.first()?.start, self.stretches.last()?.end))
    }

    pub fn is_two_sided(&self) -> bool {
        self.stretches.iter().any(|stretch| stretch.has_floor && stretch.has_ceiling)
    }

    #[inline]
    fn stretch(&self, time: i64) -> Option<&Stretch> {
        let begun = self.stretches.partition_point(|stretch| stretch.start <= time);
        self.stretches.get(begun.saturating_sub(1))
    }

    pub fn at(&self, time: i64) -> Between {
        self.stretch(time).map_or_else(Between::default, |stretch| {
            let (low, high) = stretch.range(time);
            let whole = |ns: f64| stretch.base.saturating_add(ns as i64);
            Between {
                low: stretch.has_floor.then(|| whole(low.floor())),
                high: stretch.has_ceiling.then(|| whole(high.ceil())),
            }
        })
    }

    #[inline]
    pub fn estimate(&self, time: i64) -> Option<i64> {
        let stretch = self.stretch(time).filter(|it| it.has_floor && it.has_ceiling)?;
        Some(stretch.base.saturating_add(stretch.value(stretch.best, time).round() as i64))
    }

    /// How far the estimate can be off.
    pub fn error(&self, time: i64) -> Option<u64> {
        let (estimate, Between { low, high }) = (self.estimate(time)?, self.at(time));
        Some(estimate.abs_diff(low?).max(estimate.abs_diff(high?)))
    }
}

impl Stretch {
    fn fit(kinds: &Kinds, slack: f64) -> Option<Self> {
        let points = || {
            let each = KINDS.iter().zip(kinds);
            each.flat_map(|(kind, points)| points.iter().map(move |point| (*kind, *point)))
        };
        let (first_kind, (_, first_value)) = points().next()?;
        let drift = 1.0 / DRIFT_PARTS as f64;
        let signs = [(-1.0, -1.0), (1.0, -1.0), (1.0, 1.0), (-1.0, 1.0)];
        let mut stretch = Self {
            start: points().map(|(_, point)| point.0).min()?,
            end: points().map(|(_, point)| point.0).max()?,
            base: first_value.saturating_mul(first_kind.sign),
            corners: signs.map(|(one, other)| (one * WIDEST_NS, other * drift)).to_vec(),
            has_floor: points().any(|(kind, _)| kind.sign < 0),
            has_ceiling: points().any(|(kind, _)| kind.sign > 0),
            best: (0.0, 0.0),
        };
        for (kind, (time, value)) in points() {
            let room = if kind.is_assumed { slack + STAMP_ERROR_NS } else { STAMP_ERROR_NS };
            let limit = value.saturating_sub(stretch.base.saturating_mul(kind.sign)) as f64 + room;
            let excess = |line| kind.sign as f64 * stretch.value(line, time) - limit;
            stretch.corners = clipped(&stretch.corners, excess);
        }
        // A convex set in the plane holds the middle of its bounding box, so this line fits too.
        let [early, late] = [stretch.start, stretch.end].map(|time| stretch.range(time));
        let [early, late] = [early, late].map(|(low, high)| low.midpoint(high));
        stretch.best = (early, (late - early) / stretch.end.abs_diff(stretch.start).max(1) as f64);
        (!stretch.corners.is_empty()).then_some(stretch)
    }

    #[inline]
    fn value(&self, (offset, drift): Line, time: i64) -> f64 {
        offset + drift * time.saturating_sub(self.start) as f64
    }

    fn range(&self, time: i64) -> (f64, f64) {
        let values = self.corners.iter().map(|line| self.value(*line, time));
        values.fold((f64::MAX, f64::MIN), |(low, high), value| (low.min(value), high.max(value)))
    }
}

/// The part of a convex polygon in which `excess` is not positive.
fn clipped(corners: &[Line], excess: impl Fn(Line) -> f64) -> Vec<Line> {
    let mut kept = Vec::new();
    for (&from, &to) in corners.iter().zip(corners.iter().cycle().skip(1)) {
        let (before, after) = (excess(from), excess(to));
        kept.extend((before <= 0.0).then_some(from));
        if (before <= 0.0) != (after <= 0.0) {
            let part = before / (before - after);
            kept.push((from.0 + part * (to.0 - from.0), from.1 + part * (to.1 - from.1)));
        }
    }
    kept
}
