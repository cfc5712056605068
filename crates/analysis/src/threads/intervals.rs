//! Sets of moments, as intervals.

use std::collections::VecDeque;

use commprobe_trace::Timestamp;

const MAX_ENTRIES: usize = 4096;

/// One thread's latest intervals of one kind, in order.
#[derive(Default)]
pub struct Intervals {
    latest: VecDeque<(Timestamp, Timestamp)>,
    /// Those that ended before this are forgotten.
    pub horizon: Timestamp,
}

impl Intervals {
    pub fn push(&mut self, start: Timestamp, end: Timestamp) {
        if self.latest.len() == MAX_ENTRIES {
            self.horizon = self.latest.pop_front().map_or(Timestamp::NEVER, |oldest| oldest.1);
        }
        self.latest.push_back((start, end));
    }

    pub fn iter(&self) -> impl Iterator<Item = (Timestamp, Timestamp)> {
        self.latest.iter().copied()
    }
}

/// Intervals in order, of which none overlaps another.
pub struct Union(Vec<(Timestamp, Timestamp)>);

impl Union {
    pub fn of(intervals: impl IntoIterator<Item = (Timestamp, Timestamp)>) -> Self {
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
        self.0.iter().map(|(start, end)| end.since(*start)).sum()
    }

    /// How much of `start..end` lies outside it.
    pub fn uncovered(&self, start: Timestamp, end: Timestamp) -> u64 {
        let later = &self.0[self.0.partition_point(|own| own.1 <= start)..];
        let overlaps = later
            .iter()
            .take_while(|own| own.0 < end)
            .map(|own| own.1.min(end).since(own.0.max(start)));
        end.since(start).saturating_sub(overlaps.sum())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn time_that_overlaps_counts_once() {
        let union = Union::of(
            [(30, 40), (0, 10), (5, 8), (9, 20), (7, 7)]
                .map(|(start, end)| (Timestamp(start), Timestamp(end))),
        );
        assert_eq!(union.length(), 30);
        assert_eq!(
            [[15, 50], [2, 9], [20, 30]]
                .map(|[start, end]| union.uncovered(Timestamp(start), Timestamp(end))),
            [20, 0, 10]
        );
    }
}
