//! When probes that cost something for each call may be on.
//!
//! They stay on for a job that makes few calls, and go off for a while once it has used up its budget.

use rustc_hash::FxHashMap;

use crate::clock::SECOND;

/// A job may save up its budget for this many seconds, since its calls come in bursts.
const SAVED_SECONDS: f64 = 2.0;

pub struct Budget {
    share: f64,
    pub call_ns: u64,
    credit_ns: f64,
    /// On the wall clock.
    updated: Option<u64>,
    is_on: bool,
    /// By pid, since they were last charged.
    counts: FxHashMap<u32, u64>,
}

impl Budget {
    pub fn new(share: f64, call_ns: u64) -> Self {
        let credit_ns = share * SECOND as f64;
        Self { share, call_ns, credit_ns, updated: None, is_on: true, counts: FxHashMap::default() }
    }

    #[inline]
    pub fn count(&mut self, pid: u32) {
        *self.counts.entry(pid).or_default() += 1;
    }

    /// Charges the busiest process's calls, and gives whether the probes should be on, if that
    /// has changed. They come back at a whole second, so that all hosts see the same moments.
    pub fn charge(&mut self, unix_ns: u64) -> Option<bool> {
        let calls = self.counts.drain().map(|(_, count)| count).max().unwrap_or(0);
        let (before, each_second) = (self.updated.replace(unix_ns), self.share * SECOND as f64);
        let earned = before.map_or(0, |before| unix_ns.saturating_sub(before)) as f64 * self.share;
        self.credit_ns = (self.credit_ns + earned).min(SAVED_SECONDS * each_second);
        self.credit_ns -= calls as f64 * self.call_ns as f64;
        let on = match self.is_on {
            true => self.credit_ns >= 0.0 || self.share >= 1.0,
            false => self.credit_ns >= each_second / 2.0 && before? / SECOND != unix_ns / SECOND,
        };
        (std::mem::replace(&mut self.is_on, on) != on).then_some(on)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CALL_NS: u64 = 5000;

    /// The share of 100 s for which the probes are on, and the share that they cost.
    fn shares(calls_per_ms: u64) -> [f64; 2] {
        let (mut budget, mut is_on, mut on_ms) = (Budget::new(0.01, CALL_NS), true, 0);
        for ms in 0..100_000 {
            on_ms += u64::from(is_on);
            (0..calls_per_ms).filter(|_| is_on).for_each(|_| budget.count(1));
            is_on = budget.charge(ms * 1_000_000).unwrap_or(is_on);
        }
        [on_ms as f64 / 1e5, (on_ms * calls_per_ms * CALL_NS) as f64 / 1e11]
    }

    #[test]
    fn few_calls_are_all_seen_and_many_cost_the_budget() {
        assert_eq!(shares(1), [1.0, 0.005]);
        for calls_per_ms in [3, 20, 200] {
            let [_, cost] = shares(calls_per_ms);
            assert!((0.009..0.0103).contains(&cost), "{cost} at {calls_per_ms}");
        }
    }
}
