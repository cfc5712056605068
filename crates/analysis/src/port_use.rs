//! For how long a port is known to have been sending, and what it sent.
//!
//! A NIC may take turns among its queue pairs, so only the sum over all of them shows its rate.

use std::collections::VecDeque;

use commprobe_report::add;
use commprobe_trace::Timestamp;

use super::pairing::Transfer;

/// Transfers this large show the link's rate, and no longer its latency.
const LARGE_BYTES: u64 = 64 << 10;
/// Stands in for the flight of a hop that has had no small transfer. A round trip over three tiers
/// of switches takes about half as long.
const MAX_FLIGHT_NS: u64 = 20_000;
const MAX_PERIODS: usize = 64;

#[derive(Default)]
pub struct PortUse {
    pub bytes: u64,
    pub large_steps: u64,
    pub busy_ns: u64,
    /// The latest of those that make up `busy_ns`, in order and apart.
    periods: VecDeque<(Timestamp, Timestamp)>,
}

impl PortUse {
    #[inline]
    pub fn add(&mut self, transfer: &Transfer, usual_flight: impl FnOnce() -> Option<u64>) {
        let Some((posted, bytes)) = transfer.posted.zip(transfer.bytes) else { return };
        add(&mut self.bytes, bytes);
        if let Some(seen) = transfer.seen.filter(|_| bytes >= LARGE_BYTES) {
            self.large_steps += 1;
            // Its last byte had not yet left one flight before the last poll that missed it.
            let flight = usual_flight().unwrap_or(MAX_FLIGHT_NS);
            self.cover(posted.call.end, seen.drained.min(seen.time) - flight);
        }
    }

    fn cover(&mut self, mut start: Timestamp, mut end: Timestamp) {
        if start >= end {
            return;
        }
        let first = self.periods.partition_point(|period| period.1 < start);
        let after = self.periods.partition_point(|period| period.0 <= end);
        for (from, to) in self.periods.drain(first..after) {
            self.busy_ns = self.busy_ns.saturating_sub(to.since(from));
            (start, end) = (start.min(from), end.max(to));
        }
        add(&mut self.busy_ns, end.since(start));
        self.periods.insert(first, (start, end));
        if self.periods.len() > MAX_PERIODS {
            self.periods.pop_front();
        }
    }
}
