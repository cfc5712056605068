//! Sets of moments, as intervals.

use std::collections::VecDeque;

use commprobe_trace::Timestamp;

const MAX_ENTRIES: usize = 4096;

/// One thread's latest intervals of one kind, in order.
#[derive(Default)]
pub struct Intervals {
    latest: VecDeque<(Timestamp, Timestamp)>,
}

impl Intervals {
    pub fn push(&mut self, start: Timestamp, end: Timestamp) {
        if self.latest.len() == MAX_ENTRIES {
            self.latest.pop_front();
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
    }
}
