//! Puts a GPU's times on its host's clock.

use commprobe_trace::Timestamp;

/// The two clocks drift apart by less than one part in this many.
const DRIFT: u64 = 2000;

/// The host sees each event some time after it happened, so the least difference is the best.
#[derive(Default)]
pub struct GpuClock {
    /// The host's lead, and when that was last brought up to date.
    lead: Option<(i128, Timestamp)>,
}

impl GpuClock {
    /// Of an event that the host has seen `now`.
    pub fn time(&mut self, gpu_ns: u64, now: Timestamp) -> Timestamp {
        let seen = i128::from(now.0) - i128::from(gpu_ns);
        let drifted =
            self.lead.map(|(lead, then)| lead + i128::from(now.since(then).div_ceil(DRIFT)));
        let lead = drifted.map_or(seen, |lead| lead.min(seen));
        self.lead = Some((lead, now));
        now - u64::try_from(seen - lead).unwrap_or(0)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_proxy_that_looks_late_does_not_make_the_kernel_late() {
        let (mut clock, ahead) = (GpuClock::default(), 1 << 60);
        clock.time(ahead + 1_000_000, Timestamp(1_002_000));
        let time = clock.time(ahead + 2_000_000, Timestamp(7_000_000));
        assert!(time.0.abs_diff(2_002_000) < 4000, "{time:?}");
    }
}
