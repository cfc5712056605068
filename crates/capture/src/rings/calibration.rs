//! Measures what a record adds to a job's call, on this host.

use std::hint::black_box;
use std::time::Instant;

use commprobe_abi::Plain;
use commprobe_abi::call::Call;
use commprobe_tap::clock::stamp;
use commprobe_trace::Cost;

use crate::clock::{self, SECOND};

const CALLS: usize = 256;
const ROUNDS: usize = 5;
/// The cache lines that a call writes, in turn.
const CALL_LENGTHS: [u32; 4] = [2, 4, 8, 16];

/// A machine's speed drifts, so the cost is the mean of a measurement each second.
#[derive(Default)]
pub struct Calibration {
    sums_ns: [f64; 3],
    count: u32,
    due: u64,
}

impl Calibration {
    pub fn cost(&mut self) -> Cost {
        if self.count == 0 {
            commprobe_tap::clock::choose();
            self.measure();
        }
        let [call_ns, point_ns, empty_poll_ns] =
            self.sums_ns.map(|sum| (sum / f64::from(self.count)).round() as u64);
        Cost { call_ns, point_ns, empty_poll_ns }
    }

    /// Gives the cost if it has changed.
    pub fn update(&mut self) -> Option<Cost> {
        let before = (self.count > 0 && clock::now() >= self.due).then(|| self.cost())?;
        self.measure();
        Some(self.cost()).filter(|cost| *cost != before)
    }

    fn measure(&mut self) {
        let bare = time(|_, length| provider(length));
        let each = [
            time(|slot, length| {
                let since = stamp();
                provider(length);
                record(slot, since);
            }),
            time(|slot, length| {
                provider(length);
                record(slot, 0);
            }),
            time(|slot, length| {
                slot.time = stamp();
                provider(length);
            }),
        ];
        self.sums_ns.iter_mut().zip(each).for_each(|(sum, ns)| *sum += (ns - bare).max(0.0));
        (self.count, self.due) = (self.count + 1, clock::now() + SECOND);
    }
}

/// Stands for the call itself, which the processor partly does while it reads its counter.
#[inline(never)]
fn provider(cache_lines: u32) {
    (0..black_box(cache_lines)).for_each(|_| _ = black_box([0u64; 8]));
}

#[inline(always)]
fn record(slot: &mut Call, since: u64) {
    let (time, cpu) = (stamp(), nix::sched::sched_getcpu().unwrap_or(0) as u16);
    *slot = Call { cpu, ..Call::new(0, 0, since, time) };
}

/// The median over a few rounds, in nanoseconds a call.
fn time(call: fn(&mut Call, u32)) -> f64 {
    let mut records = [Call::zeroed(); CALLS];
    let mut rounds = [(); ROUNDS].map(|()| {
        let start = Instant::now();
        for (slot, length) in records.iter_mut().zip(CALL_LENGTHS.into_iter().cycle()) {
            black_box(call)(black_box(slot), length);
        }
        start.elapsed()
    });
    rounds.sort_unstable();
    rounds[ROUNDS / 2].as_nanos() as f64 / CALLS as f64
}
