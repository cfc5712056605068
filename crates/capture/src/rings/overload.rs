//! Keeps a job from writing more than the recorder can read. It gets a deadline, by which it will have
//! written about as much as is safe. If the recorder is not back by then, the job only sums its transfers.
//!
//! All processes have one deadline, so that both ends of a hop are seen at the same times.

use super::lease::LEASE_NS;
use crate::clock::MILLISECOND;

/// At twice this, the rings hold 150 MB.
const MAX_BACKLOG: u64 = 1_500_000;
/// A shorter time says little about a rate.
const SHORTEST_NS: u64 = MILLISECOND;

#[derive(Default)]
pub struct Overload {
    last_look: u64,
    pub deadline: Option<u64>,
}

impl Overload {
    /// `written` counts the records since the last look.
    pub fn update(&mut self, now: u64, written: u64) {
        let since = std::mem::replace(&mut self.last_look, now);
        let in_full_ns = now.min(self.deadline.unwrap_or(now)).saturating_sub(since);
        let safe_ns = in_full_ns.max(SHORTEST_NS).saturating_mul(MAX_BACKLOG);
        let safe_ns = safe_ns.checked_div(written);
        self.deadline = safe_ns.filter(|ns| *ns < LEASE_NS).map(|ns| now + ns);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_deadline_follows_the_rate_while_the_job_recorded_in_full() {
        let mut overload = Overload::default();
        let mut deadline_ms = |now_ms, written| {
            overload.update(now_ms * MILLISECOND, written);
            overload.deadline.map(|deadline| deadline / MILLISECOND)
        };
        assert_eq!(deadline_ms(10, 1000), None);
        assert_eq!(deadline_ms(15, 250_000), Some(45));
        assert_eq!(deadline_ms(150, 1_500_000), Some(180));
        assert_eq!(deadline_ms(155, 0), None);
    }
}
