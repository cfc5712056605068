//! One end's record of the transfers that go one way over a connection.

use std::collections::VecDeque;
use std::ops::Range;

use commprobe_trace::Timestamp;

use super::store::{List, Stamp, Store};

/// Transfers that take turns on several queue pairs end out of order, by no more than NCCL's slots.
const DISORDER: usize = 8;
const UNKNOWN: u32 = u32::MAX;

fn distance(amount: u64) -> u32 {
    u32::try_from(amount).unwrap_or(UNKNOWN)
}

fn known(distance: u32) -> Option<u64> {
    (distance != UNKNOWN).then_some(distance.into())
}

#[derive(Clone, Copy)]
pub struct Sent(pub Stamp);

impl Sent {
    pub fn new(posted: Timestamp, acknowledged: Option<Timestamp>, bytes: Option<u64>) -> Self {
        let wait = acknowledged.map_or(UNKNOWN, |time| distance(time.since(posted)));
        Self(Stamp { time: posted.0, extras: [wait, bytes.map_or(UNKNOWN, distance)] })
    }

    pub fn posted(self) -> u64 {
        self.0.time
    }

    pub fn bytes(self) -> Option<u64> {
        known(self.0.extras[1])
    }

    pub fn acknowledged(self) -> Option<u64> {
        Some(self.0.time + known(self.0.extras[0])?)
    }
}

#[derive(Clone, Copy)]
pub struct Received(pub Stamp);

impl Received {
    pub fn new(seen: Timestamp, drained: Timestamp, expected: Timestamp) -> Self {
        let ago = |time: Timestamp| time.known().map_or(UNKNOWN, |time| distance(seen.since(time)));
        Self(Stamp { time: seen.0, extras: [ago(drained.max(expected)), ago(expected)] })
    }

    pub fn seen(self) -> u64 {
        self.0.time
    }

    /// The last moment at which it is known not to have arrived.
    pub fn not_yet(self) -> Option<u64> {
        self.0.time.checked_sub(known(self.0.extras[0])?)
    }

    /// When its receive was posted.
    pub fn expected(self) -> Option<u64> {
        self.0.time.checked_sub(known(self.0.extras[1])?)
    }
}

/// Transfers of which none in between was missed.
#[derive(Clone, Debug)]
pub struct Segment {
    pub places: Range<usize>,
    /// How many the connection had carried before them, if that is known.
    pub first_number: Option<u64>,
}

#[derive(Default)]
pub struct Lane {
    pub list: List,
    pub segments: Vec<Segment>,
    is_open: bool,
    /// Not in the list yet, by when they were requested.
    held: VecDeque<(u64, Stamp)>,
}

impl Lane {
    pub fn from_the_first_transfer() -> Self {
        let segments = vec![Segment { places: 0..0, first_number: Some(0) }];
        Self { segments, is_open: true, ..Self::default() }
    }

    /// `requested` is 0 where the order of the calls is the true one.
    #[inline]
    pub fn add(&mut self, stamp: Stamp, requested: u64, number: Option<u64>, store: &Store) {
        let follows = |last: &Segment| {
            number.is_none()
                || number == last.first_number.and_then(|n| n.checked_add(last.places.len() as u64))
        };
        if !self.is_open || !self.segments.last().is_some_and(follows) {
            self.close(store);
            let start = self.list.len();
            self.segments.push(Segment { places: start..start, first_number: number });
            self.is_open = true;
        }
        self.segments.last_mut().into_iter().for_each(|last| last.places.end += 1);
        let later = self.held.iter().rev().take_while(|held| requested != 0 && held.0 > requested);
        self.held.insert(self.held.len() - later.count(), (requested, stamp));
        if self.held.len() > DISORDER
            && let Some((_, oldest)) = self.held.pop_front()
        {
            self.list.push(oldest, store);
        }
    }

    /// Any number of transfers may be missing after this point.
    pub fn close(&mut self, store: &Store) {
        self.held.drain(..).for_each(|(_, stamp)| self.list.push(stamp, store));
        self.segments.pop_if(|last| last.places.is_empty());
        self.is_open = false;
    }
}
