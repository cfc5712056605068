//! When uprobes may be on, so that they stay within their budget.
//!
//! A probed poll loop is slow throughout, so a window is charged in full, from the first probe
//! on to the last one off. Windows begin at multiples of the wall clock, so that all the hosts of a
//! job pay, and see, the same moments.

use crate::clock::MILLISECOND;

const PERIOD_NS: u64 = 500 * MILLISECOND;
/// A default attach then still has five windows.
const MOST_DOUBLINGS: u32 = 2;
const SHORTEST_NS: u64 = MILLISECOND;
/// The rest of the budget is for windows that close late.
const PLANNED_SHARE: f64 = 0.9;

pub struct Schedule {
    share: f64,
    start: u64,
    charged_ns: u64,
    doublings: u32,
    /// What the latest window cost beyond the time for which it was open.
    overhead_ns: u64,
}

impl Schedule {
    pub fn new(budget: f64, start: u64) -> Self {
        Self { share: budget * PLANNED_SHARE, start, charged_ns: 0, doublings: 0, overhead_ns: 0 }
    }

    pub fn learn(&mut self, open_ns: u64, charged_ns: u64) {
        self.charged_ns += charged_ns;
        self.overhead_ns = charged_ns.saturating_sub(open_ns);
    }

    /// A step counts only if it begins and ends in one window.
    pub fn lengthen(&mut self) {
        self.doublings = MOST_DOUBLINGS.min(self.doublings + 1);
    }

    /// When to open the next window, and for how long. It spends only what has been earned by then.
    ///
    /// Where attaching and detaching are slow the period doubles, which keeps hosts aligned.
    pub fn next(&self, now: u64, unix_ns: u64) -> (u64, u64) {
        let earned_in = |ns: u64| (ns as f64 * self.share) as u64;
        let needed = self.overhead_ns.saturating_add(SHORTEST_NS.max(self.overhead_ns / 4));
        let mut periods = (self.doublings..20).map(|doublings| PERIOD_NS << doublings);
        let period = periods.find(|period| earned_in(*period) >= needed).unwrap_or(PERIOD_NS << 20);
        let to_afford_ns = (self.charged_ns.saturating_add(needed) as f64 / self.share) as u64;
        let wait_ns = self.start.saturating_add(to_afford_ns).saturating_sub(now).min(period << 8);
        let at = now + ((unix_ns + wait_ns) / period + 1) * period - unix_ns;
        let credit = earned_in(at - self.start).saturating_sub(self.charged_ns);
        (at, credit.min(earned_in(period)).saturating_sub(self.overhead_ns).max(SHORTEST_NS))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::clock::SECOND;

    const BUDGET: f64 = 0.01;
    /// The wall clock at the start, just before a whole second.
    const UNIX_NS: u64 = 1_023_990 * MILLISECOND;

    /// The windows of a minute, each with its start, its end and all that was charged by then.
    fn windows(overhead_ns: u64, late_ns: u64) -> Vec<[u64; 3]> {
        let (mut schedule, mut now) = (Schedule::new(BUDGET, 0), 0);
        let next = || {
            let (at, length) = schedule.next(now, UNIX_NS + now);
            now = at + length + late_ns + overhead_ns;
            schedule.learn(length + late_ns, now - at);
            (now < 60 * SECOND).then_some([at, now, schedule.charged_ns])
        };
        std::iter::from_fn(next).collect()
    }

    #[test]
    fn windows_are_aligned_and_within_the_budget_from_the_first_on() {
        let all = windows(200_000, 200_000);
        assert!(all[0][0] < SECOND && all.len() > 115, "{all:?}");
        for [at, end, charged_ns] in all {
            assert_eq!((UNIX_NS + at) % PERIOD_NS, 0);
            assert!(charged_ns as f64 <= end as f64 * BUDGET, "{charged_ns} by {end}");
        }
    }

    #[test]
    fn longer_windows_are_fewer_up_to_a_limit() {
        let mut schedule = Schedule::new(BUDGET, 0);
        let lengths = [(); 4].map(|()| {
            let (_, length) = schedule.next(10 * SECOND, UNIX_NS);
            schedule.lengthen();
            (length + 500) / 1000
        });
        assert_eq!(lengths, [4500, 9000, 18_000, 18_000]);
    }

    #[test]
    fn slow_attaching_and_late_closing_are_paid_back() {
        for (overhead_ms, late_ms) in [(6, 0), (100, 0), (0, 20)] {
            let all = windows(overhead_ms * MILLISECOND, late_ms * MILLISECOND);
            let [_, end, charged_ns] = *all.last().unwrap();
            assert!(all.len() > 2 && charged_ns as f64 <= end as f64 * BUDGET, "{all:?}");
        }
    }
}
