//! What transfers say about the offset between two clocks, reduced to the points that matter.

use std::collections::BTreeMap;

use super::{DRIFT_PARTS, minus};
use crate::lane::{Received, Sent};

/// A drift is taken to be steady for at least a quarter of a second.
const EPOCH_BITS: u32 = 28;
const UNREDUCED: usize = 512;

/// The receiver's clock less the sender's, as one transfer limits it.
#[derive(Clone, Copy)]
pub struct Limits {
    /// It was seen after it was posted.
    pub high: i64,
    /// It had arrived before it was acknowledged.
    pub low: Option<i64>,
}

impl Limits {
    #[inline]
    pub fn of(sent: Sent, received: Received) -> Self {
        let low = received.not_yet().zip(sent.acknowledged()).map(|(one, two)| minus(one, two));
        Self { high: minus(received.seen(), sent.posted()), low }
    }
}

/// Whether the sender has the first of two clocks. Offsets are the second's less the first's.
#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Forward,
    Back,
}

#[derive(Clone, Copy)]
pub struct Kind {
    /// 1 for a ceiling, and -1 for a floor, whose values are kept negated.
    pub sign: i64,
    /// An acknowledgement may overtake the receiver's completion.
    pub is_assumed: bool,
}

pub const KINDS: [Kind; 4] = [
    Kind { sign: 1, is_assumed: false },
    Kind { sign: -1, is_assumed: true },
    Kind { sign: -1, is_assumed: false },
    Kind { sign: 1, is_assumed: true },
];

/// A time on the first clock, and a ceiling there.
pub type Point = (i64, i64);

/// By epoch and kind.
#[derive(Default)]
pub struct Bounds {
    pub(super) epochs: BTreeMap<i64, [Vec<Point>; KINDS.len()]>,
    latest: [Option<Point>; KINDS.len()],
}

impl Bounds {
    #[inline]
    pub fn add(&mut self, direction: Direction, sent: Sent, received: Received) {
        let Limits { high, low } = Limits::of(sent, received);
        let (kind, certain_at, assumed_at) = match direction {
            Direction::Forward => (0, sent.posted(), sent.acknowledged()),
            Direction::Back => (2, received.seen(), received.not_yet()),
        };
        self.push(kind, (certain_at as i64, high));
        if let Some((at, low)) = assumed_at.zip(low) {
            self.push(kind + 1, (at as i64, low.saturating_neg()));
        }
    }

    #[inline]
    fn push(&mut self, kind: usize, (at, value): Point) {
        let follows = |(before, known): Point| {
            let drifted = (at.abs_diff(before) / DRIFT_PARTS as u64) as i64;
            at >> EPOCH_BITS == before >> EPOCH_BITS && value > known.saturating_add(drifted)
        };
        if !self.latest[kind].is_some_and(follows) {
            self.latest[kind] = Some((at, value));
            let points = &mut self.epochs.entry(at >> EPOCH_BITS).or_default()[kind];
            points.push((at, value));
            if points.len().is_multiple_of(UNREDUCED) {
                keep_hull(points);
            }
        }
    }

    pub fn merge(&mut self, other: Self) {
        for (epoch, kinds) in other.epochs {
            for (own, more) in self.epochs.entry(epoch).or_default().iter_mut().zip(kinds) {
                own.extend(more);
                keep_hull(own);
                own.shrink_to_fit();
            }
        }
    }
}

/// A line that stays below the lower convex hull stays below all the points.
pub fn keep_hull(points: &mut Vec<Point>) {
    points.sort_unstable();
    let mut kept = 0;
    for at in 0..points.len() {
        let next = points[at];
        let to = |from: Point, to: Point| {
            (to.0.saturating_sub(from.0) as i128, to.1.saturating_sub(from.1) as i128)
        };
        while kept >= 2 {
            let (near, far) = (to(points[kept - 2], points[kept - 1]), to(points[kept - 2], next));
            if near.0 * far.1 > near.1 * far.0 {
                break;
            }
            kept -= 1;
        }
        points[kept] = next;
        kept += 1;
    }
    points.truncate(kept);
}
