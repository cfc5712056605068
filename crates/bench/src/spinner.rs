//! A spinning thread's clock and marks. It notices when the thread stood still between two readings.

use std::time::{Duration, Instant};

use commprobe_abi::call::{Call, kind};
use commprobe_report::Phase;
use commprobe_tap as tap;

use super::delay::Delays;
use super::timebase::Timebase;

const HICCUP: Duration = Duration::from_micros(10);
/// The latest marks explain a size's time. These are some 200 steps.
const KEPT_MARKS: usize = 1024;

#[derive(Clone)]
pub struct Spinner {
    /// The last stamp, or 0 if the thread has worked since.
    last: u64,
    hiccup_stamps: u64,
    /// There are more spinning threads than CPUs.
    yields: bool,
    is_marking: bool,
    kept: Box<[Call; KEPT_MARKS]>,
    marks: usize,
    pub delays: Delays,
}

impl Spinner {
    pub fn new(timebase: &Timebase, yields: bool, is_marking: bool, delays: Delays) -> Self {
        let hiccup_stamps = timebase.scale().stamps(HICCUP);
        let kept = Box::new([Call::new(0, 0, 0, 0); _]);
        Self { last: 0, hiccup_stamps, yields, is_marking, kept, marks: 0, delays }
    }

    /// The time for a mark, or 0 without marks.
    #[inline]
    pub fn stamp(&mut self) -> u64 {
        let now = if self.is_marking { tap::clock::stamp() } else { 0 };
        let since = std::mem::replace(&mut self.last, now);
        if since != 0 && now > since + self.hiccup_stamps && tap::is_recording() {
            tap::record(Call::new(kind::HICCUP, 0, since, now));
        }
        now
    }

    /// The last stamp, or a new one if the thread has worked since.
    #[inline]
    pub fn recent_stamp(&mut self) -> u64 {
        if self.last != 0 { self.last } else { self.stamp() }
    }

    /// The time up to the next stamp goes to real work, however long it is.
    #[inline]
    pub fn start_work(&mut self) {
        self.last = 0;
    }

    /// With a CPU of its own it does not pause, which would only make it see an arrival later.
    #[inline]
    pub fn relax(&self) {
        if self.yields {
            std::thread::yield_now();
        }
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

    #[inline]
    pub fn mark(&mut self, transfer: u64, call: Call) {
        if self.is_marking {
            let call = Call { id: transfer, ..call };
            self.kept[self.marks % KEPT_MARKS] = call;
            self.marks += 1;
            if tap::is_recording() {
                tap::record(call);
            }
        }
    }

    /// The latest marks since the last call, oldest first.
    pub fn take_marks(&mut self) -> Vec<Call> {
        let count = std::mem::take(&mut self.marks);
        (count.saturating_sub(KEPT_MARKS)..count).map(|at| self.kept[at % KEPT_MARKS]).collect()
    }
}
