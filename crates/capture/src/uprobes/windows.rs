//! When uprobes may be on, so that they stay within their budget.
//!
//! A probed poll loop is slow throughout, so a window is charged in full, from the first probe
//! attached to the last one gone. Windows begin at multiples of the wall clock, so that all the
//! hosts of a job pay, and see, the same moments.

use crate::clock::MILLISECOND;

const PERIOD_NS: u64 = 500 * MILLISECOND;
const SHORTEST_NS: u64 = MILLISECOND;

pub struct Schedule {
    budget: f64,
    /// What the latest window cost beyond the time for which it was open.
    overhead_ns: u64,
}

impl Schedule {
    pub fn new(budget: f64) -> Self {
        Self { budget, overhead_ns: 0 }
    }

    pub fn learn(&mut self, open_ns: u64, charged_ns: u64) {
        self.overhead_ns = charged_ns.saturating_sub(open_ns);
    }

    /// The wall-clock start of the first window after `unix_ns`, and how long to keep it open.
    ///
    /// Where attaching and detaching are slow the period doubles, which keeps hosts aligned.
    pub fn next(&self, unix_ns: u64) -> (u64, u64) {
        let budget = |period: u64| (period as f64 * self.budget) as u64;
        let needed = self.overhead_ns.saturating_add(SHORTEST_NS.max(self.overhead_ns / 4));
        let mut periods = (0..20).map(|doublings| PERIOD_NS << doublings);
        let period = periods.find(|period| budget(*period) >= needed).unwrap_or(PERIOD_NS << 20);
        (
            (unix_ns / period + 1) * period,
            budget(period).saturating_sub(self.overhead_ns).max(SHORTEST_NS),
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windows_are_aligned_and_pay_for_their_overhead() {
        let mut schedule = Schedule::new(0.01);
        let mut after = |overhead_ms: u64| {
            schedule.learn(0, overhead_ms * MILLISECOND);
            let (start, length) = schedule.next(100_200 * MILLISECOND);
            (start / MILLISECOND, length / MILLISECOND)
        };
        assert_eq!(
            [0, 2, 6, 200].map(&mut after),
            [(100_500, 5), (100_500, 3), (101_000, 4), (128_000, 120)]
        );
    }
}
