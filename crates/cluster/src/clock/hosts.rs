//! Each clock's offset from one reference, from the offsets between neighbours.

use std::collections::BTreeMap;

use super::{Between, PairClock};

pub type ClockId = usize;
/// The lower id comes first.
pub type Pairs = BTreeMap<(ClockId, ClockId), PairClock>;

#[derive(Clone, Copy)]
pub struct Offset {
    pub ns: i64,
    pub error_ns: u64,
    /// In parts per million, with its error.
    pub drift: Option<(f64, f64)>,
}

pub struct Offsets {
    pub reference: ClockId,
    /// On the reference's clock.
    pub at: i64,
    pub of: Vec<Option<Offset>>,
}

pub fn offsets(clocks: usize, pairs: &Pairs) -> Option<Offsets> {
    let pairs = pairs.iter().filter(|((one, other), _)| one != other);
    let pairs: Vec<_> = pairs.filter_map(|(ids, pair)| Some((*ids, pair, pair.span()?))).collect();
    let reference = pairs.first()?.0.0;
    let rough = rough_offsets(clocks, reference, &pairs);
    // Most pairs have bounds at these two moments.
    let [early, late] = [0, 1].map(|end| {
        let times = pairs.iter().filter_map(|((first, _), _, span)| {
            Some([span.0, span.1][end].saturating_sub(rough[*first]?))
        });
        let mut times = Vec::from_iter(times);
        times.sort_unstable();
        times.get(times.len() / 2).copied().unwrap_or(0)
    });
    let [before, after] = [early, late].map(|time| {
        let edges = pairs
            .iter()
            .filter_map(|(ids, pair, _)| Some((*ids, pair.at(time.saturating_add(rough[ids.0]?)))));
        tightest(clocks, reference, &Vec::from_iter(edges))
    });
    let each = before.into_iter().zip(after).map(|(before, after)| {
        let (ns, error_ns) = before.middle()?;
        let ppm = |ns: f64| ns * 1e6 / late.saturating_sub(early) as f64;
        let drift = after.middle().filter(|_| late > early).map(|(later, error)| {
            (ppm(later.saturating_sub(ns) as f64), ppm(error as f64 + error_ns as f64))
        });
        Some(Offset { ns, error_ns, drift })
    });
    Some(Offsets { reference, at: early, of: each.collect() })
}

type Edge<'a> = ((ClockId, ClockId), &'a PairClock, (i64, i64));

/// Good enough to tell which moment on one clock goes with which on another.
fn rough_offsets(clocks: usize, reference: ClockId, pairs: &[Edge]) -> Vec<Option<i64>> {
    let mut known = vec![None; clocks];
    known[reference] = Some(0i64);
    let mut has_grown = true;
    while std::mem::take(&mut has_grown) {
        for ((first, second), pair, span) in pairs {
            let Between { low, high } = pair.at(span.0.midpoint(span.1));
            match (known[*first], known[*second], high.or(low)) {
                (Some(own), None, Some(ns)) => known[*second] = Some(own.saturating_add(ns)),
                (None, Some(own), Some(ns)) => known[*first] = Some(own.saturating_sub(ns)),
                _ => continue,
            }
            has_grown = true;
        }
    }
    known
}

/// The shortest paths from the reference give each ceiling, and those to it each floor. Both sets of
/// offsets keep every message in order, and so do their middles.
fn tightest(
    clocks: usize,
    reference: ClockId,
    edges: &[((ClockId, ClockId), Between)],
) -> Vec<Between> {
    let shortest = |view: fn(Between) -> Between| {
        let mut sums = vec![None; clocks];
        sums[reference] = Some(0i64);
        for _ in 0..=clocks {
            let mut has_changed = false;
            for &((first, second), between) in edges.iter().chain(edges.iter().rev()) {
                for (from, to, edge) in
                    [(first, second, between), (second, first, between.reversed())]
                {
                    let sum = sums[from].zip(view(edge).high).map(|(a, b)| a.saturating_add(b));
                    if sum.is_some() && sums[to].is_none_or(|known| Some(known) > sum) {
                        (sums[to], has_changed) = (sum, true);
                    }
                }
            }
            if !has_changed {
                return sums;
            }
        }
        // The pairs contradict one another.
        vec![None; clocks]
    };
    let both = shortest(Between::reversed).into_iter().zip(shortest(|edge| edge));
    both.map(|(low, high)| Between { low: low.map(i64::saturating_neg), high }).collect()
}
