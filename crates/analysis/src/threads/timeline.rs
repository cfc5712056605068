//! The recent stretches in which one thread was not running its own code.

use std::collections::VecDeque;

use commprobe_report::Cause;
use commprobe_trace::Timestamp;

use crate::names::CulpritId;

#[derive(Clone, Copy, Debug)]
pub struct Stretch {
    pub start: Timestamp,
    pub end: Timestamp,
    pub cause: Cause,
    pub culprit: Option<CulpritId>,
}

#[derive(Default)]
pub struct Timeline {
    /// In order, and without overlap.
    stretches: VecDeque<Stretch>,
    /// What happened before this has been forgotten.
    horizon: Timestamp,
    /// The end of the last stretch, which most steps lie after.
    latest: Timestamp,
}

impl Timeline {
    /// Adds the parts of `new` that nothing covers yet, and gives their length.
    ///
    /// Whatever ends first is the most specific: a hard interrupt inside a soft one, or a
    /// preemption inside a hiccup.
    pub fn fill(&mut self, new: Stretch, capacity: usize) -> u64 {
        let (mut start, mut added) = (new.start.max(self.horizon), 0);
        let mut index = self.first_ending_after(start);
        while start < new.end {
            let next = self.stretches.get(index).copied();
            let end = next.map_or(new.end, |next| next.start.min(new.end));
            if start < end {
                self.stretches.insert(index, Stretch { start, end, ..new });
                added += end.since(start);
                self.latest = self.latest.max(end);
                index += 1;
            }
            start = next.map_or(new.end, |next| next.end);
            index += 1;
        }
        while self.stretches.len() > capacity {
            self.horizon = self.stretches.pop_front().map_or(self.horizon, |oldest| oldest.end);
        }
        added
    }

    pub fn latest(&self) -> Timestamp {
        self.latest
    }

    #[inline]
    fn first_ending_after(&self, time: Timestamp) -> usize {
        if self.latest <= time {
            return self.stretches.len();
        }
        self.stretches.partition_point(|stretch| stretch.end <= time)
    }

    /// Gives `visit` each part of `start..end` in which the thread was not running.
    #[inline]
    pub fn overlaps(&self, start: Timestamp, end: Timestamp, mut visit: impl FnMut(Stretch)) {
        if self.latest <= start {
            return;
        }
        if start < self.horizon.min(end) {
            let end = self.horizon.min(end);
            visit(Stretch { start, end, cause: Cause::Unexplained, culprit: None });
        }
        let later = self.stretches.range(self.first_ending_after(start)..);
        for stretch in later.take_while(|stretch| stretch.start < end && start < end) {
            visit(Stretch {
                start: stretch.start.max(start),
                end: stretch.end.min(end),
                ..*stretch
            });
        }
    }
}
