//! A spinning thread's clock. It notices when the thread stood still between two readings.

use std::time::{Duration, Instant};

use commprobe_abi::call::{Call, kind};
use commprobe_tap as tap;

use super::delay::Delays;
use crate::analysis::Phase;

const HICCUP: Duration = Duration::from_micros(10);

#[derive(Clone)]
pub struct Spinner {
    /// The last stamp, or 0 if the thread has worked since.
    last: u64,
    hiccup_stamps: u64,
    /// There are more spinning threads than CPUs.
    yields: bool,
    pub delays: Delays,
}

impl Spinner {
    pub fn new(yields: bool, delays: Delays) -> Self {
        let (start, first) = (Instant::now(), tap::clock::stamp());
        while start.elapsed() < 20 * HICCUP {}
        let stamps = tap::clock::stamp().saturating_sub(first) as f64;
        let hiccup_stamps = (stamps * HICCUP.div_duration_f64(start.elapsed())) as u64;
        Self { last: 0, hiccup_stamps, yields, delays }
    }

    /// The time for a mark, or 0 while nothing is recording.
    #[inline]
    pub fn stamp(&mut self) -> u64 {
        let now = if tap::is_recording() { tap::clock::stamp() } else { 0 };
        let since = std::mem::replace(&mut self.last, now);
        if since != 0 && now > since + self.hiccup_stamps {
            tap::record(Call::new(kind::HICCUP, 0, since, now));
        }
        now
    }

    /// The time up to the next stamp goes to real work, however long it is.
    #[inline]
    pub fn start_work(&mut self) {
        self.last = 0;
    }

    #[inline]
    pub fn relax(&self) {
        if self.yields { std::thread::yield_now() } else { std::hint::spin_loop() }
    }

    /// Spins for the delay that was asked for in this phase of this transfer, if any.
    #[inline]
    pub fn delay(&mut self, phase: Phase, transfer: u64) {
        if let Some(length) = self.delays.get(phase, transfer) {
            let start = Instant::now();
            while start.elapsed() < length {
                self.stamp();
            }
        }
    }
}

/// Records a mark, unless one of its stamps was taken while nothing was recording.
#[inline]
pub fn mark(call: Call) {
    if call.since != 0 && call.time != 0 {
        tap::record(call);
    }
}
