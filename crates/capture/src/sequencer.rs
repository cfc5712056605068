//! Puts the sources' events in order of time.
//!
//! Events wait in buckets of about a millisecond. Each is sorted once, while it fits in the cache,
//! so the recorder never pauses for long.

use std::collections::VecDeque;

use commprobe_trace::Event;

const BUCKET_BITS: u32 = 20;
/// About a minute. It bounds the memory that a wild timestamp could claim.
const MAX_BUCKETS: u64 = 1 << 16;

pub struct Sequencer {
    buckets: VecDeque<Vec<Event>>,
    /// The number of the first bucket.
    first: u64,
    held: usize,
    spare: Vec<Vec<Event>>,
    /// A bucket with room for more events than this is not used again.
    pub largest_spare: usize,
}

impl Sequencer {
    pub fn new(start: u64) -> Self {
        Self {
            buckets: VecDeque::new(),
            first: start >> BUCKET_BITS,
            held: 0,
            spare: Vec::new(),
            largest_spare: usize::MAX,
        }
    }

    pub fn held(&self) -> usize {
        self.held
    }

    /// The time before which events must be released for at most this many to stay.
    pub fn time_leaving(&self, events: usize) -> u64 {
        let mut left = self.held;
        let surplus = self.buckets.iter().take_while(|bucket| {
            let is_surplus = left > events;
            left -= bucket.len();
            is_surplus
        });
        (self.first + surplus.count() as u64) << BUCKET_BITS
    }

    /// Events before this have been released.
    pub fn watermark(&self) -> u64 {
        self.first << BUCKET_BITS
    }

    /// Gives false if the event is late. It is then released next, out of order.
    #[inline(always)]
    pub fn push(&mut self, event: Event) -> bool {
        let number = event.time.0 >> BUCKET_BITS;
        let index = number.saturating_sub(self.first).min(MAX_BUCKETS) as usize;
        match self.buckets.get_mut(index) {
            Some(bucket) => bucket.push(event),
            None => self.push_to_new_bucket(index, event),
        }
        self.held += 1;
        number >= self.first
    }

    #[cold]
    fn push_to_new_bucket(&mut self, index: usize, event: Event) {
        self.buckets.resize_with(index + 1, || self.spare.pop().unwrap_or_default());
        self.buckets[index].push(event);
    }

    /// Gives `visit` the events before `time`, in order. Equal times keep their order of arrival.
    pub fn release(&mut self, time: u64, mut visit: impl FnMut(&[Event])) {
        let end = time >> BUCKET_BITS;
        while self.first < end {
            let Some(mut bucket) = self.buckets.pop_front() else { break };
            self.first += 1;
            self.held -= bucket.len();
            bucket.sort_by_key(|event| event.time);
            visit(&bucket);
            bucket.clear();
            if self.spare.len() < 64 && bucket.capacity() <= self.largest_spare {
                self.spare.push(bucket);
            }
        }
        self.first = self.first.max(end);
    }
}

#[cfg(test)]
mod tests {
    use commprobe_testing::strategies::seeded;
    use commprobe_trace::{EventKind, Tid, Timestamp};
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_oldest_events_make_room() {
        let mut sequencer = Sequencer::new(0);
        for number in 0..100 {
            let time = (number / 10) << BUCKET_BITS;
            sequencer.push(Event {
                time: Timestamp(time),
                tid: Tid(0),
                cpu: 0,
                kind: EventKind::Exit,
            });
        }
        assert_eq!(sequencer.time_leaving(100), 0);
        sequencer.release(sequencer.time_leaving(35), |_| ());
        assert_eq!((sequencer.held(), sequencer.watermark()), (30, 7 << BUCKET_BITS));
    }

    proptest! {
        #![proptest_config(seeded(100))]

        #[test]
        fn only_late_events_leave_out_of_order(times in prop::collection::vec(0..40_000_000u64, 0..200)) {
            let (mut sequencer, mut released, mut late) = (Sequencer::new(0), Vec::new(), Vec::new());
            for (tid, &time) in (0..).zip(&times) {
                if !sequencer.push(Event { time: Timestamp(time), tid: Tid(tid), cpu: 0, kind: EventKind::Exit }) {
                    late.push(tid);
                }
                sequencer.release(u64::from(tid) * 100_000, |events| released.extend_from_slice(events));
            }
            sequencer.release(u64::MAX, |events| released.extend_from_slice(events));
            prop_assert_eq!(released.len(), times.len());
            released.retain(|event| !late.contains(&event.tid.0));
            prop_assert!(released.is_sorted_by_key(|event| event.time));
        }
    }
}
