//! The trace's clock, which is eBPF's: `CLOCK_MONOTONIC` of the host's time namespace.

use std::sync::LazyLock;
use std::time::{Duration, SystemTime};

use commprobe_tap::clock::{cycles, monotonic_ns, namespace_offset_ns};
use commprobe_trace::{Note, Timestamp};

pub const MILLISECOND: u64 = 1_000_000;
pub const SECOND: u64 = 1000 * MILLISECOND;

/// Above the noise of one reading, so that the line moves only when the clocks have drifted.
const DRIFT_LIMIT_NS: u64 = 150;

pub fn now() -> u64 {
    static OFFSET: LazyLock<i64> = LazyLock::new(namespace_offset_ns);
    monotonic_ns().wrapping_sub(*OFFSET as u64)
}

pub fn unix_ns() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_nanos() as u64
}

#[derive(Clone, Copy)]
struct Reading {
    cycles: u64,
    time: u64,
}

impl Reading {
    /// The least disturbed of a few.
    fn take() -> Self {
        let attempts = [(); 4].map(|()| (cycles(), now(), cycles()));
        let (before, time, after) = attempts
            .into_iter()
            .min_by_key(|(before, _, after)| after.wrapping_sub(*before))
            .unwrap_or(attempts[0]);
        Self { cycles: before.midpoint(after), time }
    }
}

/// Turns a job's cycle counts into the trace's time, along a line that follows NTP's slewing.
#[derive(Clone)]
pub struct CycleClock {
    anchor: Reading,
    /// The older end of the stretch that gives the slope.
    base: Reading,
    ns_per_cycle: f64,
}

impl CycleClock {
    pub fn calibrate() -> Self {
        let base = Reading::take();
        std::thread::sleep(Duration::from_millis(2));
        let mut clock = Self { anchor: base, base, ns_per_cycle: 1.0 };
        clock.anchor_at(Reading::take());
        clock
    }

    fn anchor_at(&mut self, reading: Reading) {
        let cycles = reading.cycles.wrapping_sub(self.base.cycles).max(1);
        self.ns_per_cycle = reading.time.wrapping_sub(self.base.time) as f64 / cycles as f64;
        if self.anchor.time.wrapping_sub(self.base.time) > SECOND {
            self.base = self.anchor;
        }
        self.anchor = reading;
    }

    pub fn follow(&mut self) {
        let reading = Reading::take();
        if self.time(reading.cycles).abs_diff(reading.time) > DRIFT_LIMIT_NS {
            self.anchor_at(reading);
        }
    }

    #[inline(always)]
    pub fn time(&self, cycles: u64) -> u64 {
        let elapsed = cycles.wrapping_sub(self.anchor.cycles) as i64;
        self.anchor.time.saturating_add_signed((elapsed as f64 * self.ns_per_cycle) as i64)
    }

    pub fn cycles(&self, time: u64) -> u64 {
        let elapsed = time.wrapping_sub(self.anchor.time) as i64;
        self.anchor.cycles.saturating_add_signed((elapsed as f64 / self.ns_per_cycle) as i64)
    }
}

pub fn calibration_point() -> Note {
    let Reading { cycles, time } = Reading::take();
    Note::Clock { time: Timestamp(time), unix_ns: unix_ns(), cycles }
}
