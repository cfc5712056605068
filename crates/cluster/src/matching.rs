//! Tells which receipt belongs to which post, on one connection.
//!
//! A connection keeps its order, so only the shift between two segments is unknown. Under a wrong
//! shift the two ends' rhythms differ, and no one offset fits all the transfers.

use std::ops::Range;

use super::clock::{Between, Bounds, DRIFT_PARTS, Direction, Limits};
use super::connections::LanePair;
use super::lane::{Received, Segment, Sent};
use super::store::{Cursor, Store};

/// An acknowledgement may overtake the receiver's completion by this much.
const TOLERANCE_NS: i64 = 2000;
/// A shift is first tried on this many transfers.
const PROBE: usize = 64;
const SHORTEST_BLIND_PROBE: usize = 8;
/// The longest pause among this many transfers tells shifts apart soonest.
const NEIGHBOURHOOD: usize = 4096;
const MAX_SURVIVORS: usize = 16;
const MAX_GUIDED_CANDIDATES: usize = 1024;

/// Transfers that follow one another in both lanes.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Run {
    pub sent: usize,
    pub received: usize,
    pub length: usize,
}

impl Run {
    /// All of two segments that lines up if these two places do.
    fn through((sent, received): (usize, usize), sends: &Segment, receipts: &Segment) -> Self {
        let before = (sent - sends.places.start).min(received - receipts.places.start);
        let after = (sends.places.end - sent).min(receipts.places.end - received);
        Self { sent: sent - before, received: received - before, length: before + after }
    }

    pub fn by_numbers(sends: &Segment, receipts: &Segment) -> Option<Self> {
        let first = sends.first_number?.max(receipts.first_number?);
        let place = |segment: &Segment| {
            let skipped = usize::try_from(first - segment.first_number?).ok()?;
            (skipped < segment.places.len()).then(|| segment.places.start + skipped)
        };
        Some(Self::through((place(sends)?, place(receipts)?), sends, receipts))
    }
}

pub struct Matcher<'a> {
    pub connection: LanePair<'a>,
    sent: Cursor<'a>,
    received: Cursor<'a>,
}

impl<'a> Matcher<'a> {
    pub fn new(connection: LanePair<'a>, store: &'a Store) -> Self {
        let [sent, received] =
            [connection.sent, connection.received].map(|lane| lane.list.cursor(store));
        Self { connection, sent, received }
    }

    #[inline]
    pub fn sent(&mut self, at: usize) -> Sent {
        Sent(self.sent.get(at))
    }

    #[inline]
    pub fn received(&mut self, at: usize) -> Received {
        Received(self.received.get(at))
    }

    pub fn sent_before(&mut self, time: u64) -> usize {
        self.sent.count_before(time)
    }

    pub fn received_before(&mut self, time: u64) -> usize {
        self.received.count_before(time)
    }

    /// How many transfers one end had had since the connection was made, if that is known.
    pub fn carried_before(&mut self, time: u64, is_sent: bool) -> Option<u64> {
        let (lane, cursor) = match is_sent {
            true => (self.connection.sent, &mut self.sent),
            false => (self.connection.received, &mut self.received),
        };
        let place = cursor.count_before(time);
        let segment =
            lane.segments[..lane.segments.partition_point(|it| it.places.start <= place)].last()?;
        segment.first_number?.checked_add((place - segment.places.start) as u64)
    }

    #[inline]
    pub fn transfers(&mut self, run: Run) -> impl Iterator<Item = (Sent, Received)> {
        (0..run.length).map(move |at| (self.sent(run.sent + at), self.received(run.received + at)))
    }

    /// How often a transfer does not fit the offset that those before it allow. Absent above `most`.
    fn misfits(&mut self, run: Run, most: usize) -> Option<usize> {
        let (mut low, mut high, mut last, mut count) = (i64::MIN, i64::MAX, 0, 0);
        for (sent, received) in self.transfers(run) {
            let own = Limits::of(sent, received);
            let own_low = own.low.unwrap_or(i64::MIN);
            let drifted = (sent.posted().abs_diff(last) / DRIFT_PARTS as u64) as i64 + 1;
            low = low.saturating_sub(drifted).max(own_low);
            high = high.saturating_add(drifted).min(own.high);
            last = sent.posted();
            if low > high.saturating_add(TOLERANCE_NS) {
                (low, high, count) = (own_low, own.high, count + 1);
                if count > most {
                    return None;
                }
            }
        }
        Some(count)
    }

    /// Numbers may be another run's.
    pub fn is_plausible(&mut self, run: Run) -> bool {
        self.misfits(run, 2 + run.length / 16).is_some()
    }

    pub fn bounds(&mut self, run: Run, direction: Direction) -> Bounds {
        let mut bounds = Bounds::default();
        self.transfers(run).for_each(|(sent, received)| bounds.add(direction, sent, received));
        bounds
    }

    /// Looks through all receipts, with nothing known of the clocks.
    pub fn search(&mut self, sends: &Segment) -> Option<Run> {
        let (Range { start, end }, lane) = (sends.places.clone(), self.connection.received);
        let shortest = ((end - start) / 4).clamp(SHORTEST_BLIND_PROBE, PROBE);
        let last = end.checked_sub(shortest).filter(|last| *last >= start)?;
        [4, 2, 6, 0, 7].into_iter().find_map(|eighths| {
            let from = start + (last - start) * eighths / 8;
            let near = from..=(from + NEIGHBOURHOOD.min((last - start) / 8)).min(last);
            let probe = near.max_by_key(|at| {
                self.sent(at + 1).posted().saturating_sub(self.sent(*at).posted())
            })?;
            let candidates = lane.segments.iter().flat_map(|receipts| {
                let places =
                    receipts.places.start..(receipts.places.end + 1).saturating_sub(shortest);
                places.map(move |at| (at, receipts))
            });
            self.only_fit((probe, sends), candidates)
        })
    }

    /// Looks among the receipts that `offset` allows. It gives the receiver's clock less the sender's.
    pub fn follow(
        &mut self,
        sends: &Segment,
        receipts: &Segment,
        offset: impl Fn(u64) -> Between,
    ) -> Option<Run> {
        let [first, last] = self.times(sends, true);
        let (shift, _) = offset(first).middle()?;
        let [from, to] = self.times(receipts, false).map(|time| time.saturating_add_signed(-shift));
        let middle = self.sent.count_before(first.max(from).midpoint(last.min(to)));
        let probe = middle.clamp(sends.places.start, sends.places.end - 1);
        let sent = self.sent(probe);
        let Between { low, high } = offset(sent.posted());
        let (low, high) = (low?.saturating_sub(TOLERANCE_NS), high?.saturating_add(TOLERANCE_NS));
        let earliest = self.received_before(sent.posted().saturating_add_signed(low));
        let later = earliest.max(receipts.places.start)..receipts.places.end;
        let allowed = later.take_while(|at| {
            Limits::of(sent, self.received(*at)).low.is_none_or(|own| own <= high)
        });
        let allowed = Vec::from_iter(allowed.take(MAX_GUIDED_CANDIDATES));
        self.only_fit((probe, sends), allowed.into_iter().map(|at| (at, receipts)))
    }

    /// Of a segment's first and last transfer.
    pub fn times(&mut self, segment: &Segment, is_sent: bool) -> [u64; 2] {
        let cursor = if is_sent { &mut self.sent } else { &mut self.received };
        [segment.places.start, segment.places.end - 1].map(|at| cursor.get(at).time)
    }

    /// The run through the probe and one of the candidates, if it fits better than any other.
    fn only_fit<'b>(
        &mut self,
        (probe, sends): (usize, &Segment),
        candidates: impl Iterator<Item = (usize, &'b Segment)>,
    ) -> Option<Run> {
        let survivors = candidates.filter_map(|(at, receipts)| {
            let length = (sends.places.end - probe).min(receipts.places.end - at).min(PROBE);
            self.misfits(Run { sent: probe, received: at, length }, 0)?;
            Some(Run::through((probe, at), sends, receipts))
        });
        let survivors = Vec::from_iter(survivors.take(MAX_SURVIVORS + 1));
        let few = Some(survivors).filter(|all| all.len() <= MAX_SURVIVORS)?.into_iter();
        let rated = few.filter_map(|run| Some((self.misfits(run, run.length / PROBE)?, run)));
        let mut rated = Vec::from_iter(rated);
        rated.sort_by_key(|(misfits, _)| *misfits);
        match rated[..] {
            [(best, _), (second, _), ..] if second <= 2 * best => None,
            _ => rated.first().map(|(_, run)| *run),
        }
    }
}
