//! Sets of moments, as intervals.

use std::collections::VecDeque;

const MAX_ENTRIES: usize = 4096;

/// One thread's latest intervals of one kind, in order.
#[derive(Default)]
pub struct Intervals {
    latest: VecDeque<(u64, u64)>,
    /// Those that ended before this are forgotten.
    pub horizon: u64,
}

impl Intervals {
    pub fn push(&mut self, start: u64, end: u64) {
        if self.latest.len() == MAX_ENTRIES {
            self.horizon = self.latest.pop_front().map_or(0, |oldest| oldest.1);
        }
        self.latest.push_back((start, end));
    }

    pub fn iter(&self) -> impl Iterator<Item = (u64, u64)> {
        self.latest.iter().copied()
    }
}

/// Intervals in order, of which none overlaps another.
pub struct Union(Vec<(u64, u64)>);

impl Union {
    pub fn of(intervals: impl IntoIterator<Item = (u64, u64)>) -> Self {
        let mut all: Vec<_> = intervals.into_iter().filter(|(start, end)| start < end).collect();
        all.sort_unstable();
        all.dedup_by(|later, kept| {
            let overlaps = later.0 <= kept.1;
            kept.1 = if overlaps { kept.1.max(later.1) } else { kept.1 };
            overlaps
        });
        Self(all)
    }

    pub fn length(&self) -> u64 {
        self.0.iter().map(|(start, end)| end - start).sum()
    }

    /// How much of `start..end` lies outside it.
    pub fn uncovered(&self, start: u64, end: u64) -> u64 {
        let later = &self.0[self.0.partition_point(|own| own.1 <= start)..];
        let overlaps = later
            .iter()
            .take_while(|own| own.0 < end)
            .map(|own| own.1.min(end).saturating_sub(own.0.max(start)));
        end.saturating_sub(start).saturating_sub(overlaps.sum())
    }
}

#[cfg(test)]
mod tests {
    use super::Union;

    #[test]
    fn time_that_overlaps_counts_once() {
        let union = Union::of([(30, 40), (0, 10), (5, 8), (9, 20), (7, 7)]);
        assert_eq!(union.length(), 30);
        assert_eq!(
            [union.uncovered(15, 50), union.uncovered(2, 9), union.uncovered(20, 30)],
            [20, 0, 10]
        );
    }
}
