//! Turns the stamps of marks into the host's nanoseconds.

use std::time::Duration;

use commprobe_tap::clock;

/// Long enough to know the stamps' rate to a part in ten thousand. It improves from then on.
const FIRST_SPAN_NS: u64 = 500_000;

#[derive(Clone, Copy)]
struct Reading {
    stamp: u64,
    ns: u64,
}

impl Reading {
    /// The best of a few tries, as an interrupt may fall between the two clocks.
    fn now() -> Self {
        let read = || (clock::stamp(), clock::monotonic_ns(), clock::stamp());
        let width = |(before, _, after): &(u64, u64, u64)| after.saturating_sub(*before);
        let best = (0..4).fold(read(), |best, _| std::cmp::min_by_key(best, read(), width));
        Self { stamp: best.0 + width(&best) / 2, ns: best.1 }
    }
}

#[derive(Clone, Copy)]
pub struct Timebase {
    origin: Reading,
    namespace_offset_ns: i64,
}

/// Exact near the moment at which it was made.
#[derive(Clone, Copy)]
pub struct Scale {
    anchor: Reading,
    pub ns_per_stamp: f64,
}

impl Timebase {
    pub fn start() -> Self {
        clock::choose();
        let origin = Reading::now();
        while clock::monotonic_ns() < origin.ns + FIRST_SPAN_NS {}
        Self { origin, namespace_offset_ns: clock::namespace_offset_ns() }
    }

    pub fn scale(&self) -> Scale {
        let now = Reading::now();
        let stamps = now.stamp.saturating_sub(self.origin.stamp).max(1);
        Scale {
            ns_per_stamp: now.ns.saturating_sub(self.origin.ns).max(1) as f64 / stamps as f64,
            anchor: Reading { ns: now.ns.wrapping_sub(self.namespace_offset_ns as u64), ..now },
        }
    }
}

impl Scale {
    pub fn stamps(&self, length: Duration) -> u64 {
        (length.as_nanos() as f64 / self.ns_per_stamp) as u64
    }

    #[inline]
    pub fn length_ns(&self, stamps: u64) -> u64 {
        (stamps as f64 * self.ns_per_stamp) as u64
    }

    pub fn time_ns(&self, stamp: u64) -> u64 {
        let ahead = stamp.wrapping_sub(self.anchor.stamp) as i64 as f64 * self.ns_per_stamp;
        self.anchor.ns.saturating_add_signed(ahead as i64)
    }
}

/// A GPU's timer, which counts nanoseconds, against the host's stamps.
#[derive(Clone, Copy)]
pub struct GpuClock {
    pub gpu_ns: u64,
    pub stamp: u64,
    pub ns_per_stamp: f64,
}

impl GpuClock {
    pub fn stamp_at(&self, gpu_ns: u64) -> u64 {
        let ahead = gpu_ns.wrapping_sub(self.gpu_ns) as i64 as f64 / self.ns_per_stamp;
        self.stamp.saturating_add_signed(ahead as i64)
    }
}
