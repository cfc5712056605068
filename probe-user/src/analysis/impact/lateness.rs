//! How long a process takes to answer, once others are waiting for it.
//!
//! Data that reaches it after a quiet spell shows that a peer has begun the next collective. The time
//! from its last input to its own next post is its response. A rank that waits for a late neighbour
//! answers as soon as that input comes, so blame follows the dependency back.

use crate::analysis::terms::add;

/// Within a collective, inputs follow one another faster than this.
const QUIET_NS: u64 = 20_000;

/// How many delays there were of each length, by powers of two, and their sum.
#[derive(Clone)]
pub struct Lengths([(u64, u64); u64::BITS as usize]);

impl Default for Lengths {
    fn default() -> Self {
        Self([(0, 0); _])
    }
}

impl Lengths {
    fn add(&mut self, ns: u64) {
        let bucket = &mut self.0[ns.max(1).ilog2() as usize];
        bucket.0 += 1;
        add(&mut bucket.1, ns);
    }

    /// To within a factor of two.
    pub fn median(&self) -> Option<u64> {
        let mut left = self.0.iter().map(|bucket| bucket.0).sum::<u64>().checked_sub(1)? / 2;
        let bucket = self
            .0
            .iter()
            .find(|bucket| left.checked_sub(bucket.0).map(|rest| left = rest).is_none())?;
        Some(bucket.1 / bucket.0)
    }

    /// The count and the sum of those that are about `ns` or longer.
    pub fn from(&self, ns: u64) -> (u64, u64) {
        let long = self.0[ns.max(1).ilog2() as usize..].iter();
        long.fold((0, 0), |sum, bucket| (sum.0 + bucket.0, sum.1.saturating_add(bucket.1)))
    }
}

/// One process's traffic with other processes.
#[derive(Default)]
pub struct Exchange {
    pub pid: u32,
    pub last_post: u64,
    pub last_input: u64,
    /// A traced peer's last post towards it, of data or of credit.
    pub last_offer: u64,
    /// Since when it has owed an answer.
    pub owing_since: Option<u64>,
    pub responses: Lengths,
    /// Times for which data lay unclaimed, or ready and unsent, and no stall explains it.
    pub absences: Lengths,
    /// The start and length of the longest of either kind.
    pub longest: (u64, u64),
    /// Delays up to here have been counted.
    pub counted_to: u64,
}

impl Exchange {
    #[inline]
    pub fn input(&mut self, time: u64) {
        let last = self.last_post.max(self.last_input);
        if self.owing_since.is_some()
            || self.last_post != 0 && time >= last.saturating_add(QUIET_NS)
        {
            self.owing_since = self.owing_since.max(Some(time));
        }
        self.last_input = self.last_input.max(time);
    }

    /// It could not have answered before this.
    #[inline]
    pub fn excuse_until(&mut self, time: u64) {
        if let Some(since) = &mut self.owing_since {
            *since = time.max(*since);
        }
    }

    /// `ns` is what stalls leave of `start..end`.
    pub fn count(&mut self, is_response: bool, (start, end): (u64, u64), ns: u64) {
        if is_response { &mut self.responses } else { &mut self.absences }.add(ns);
        self.counted_to = self.counted_to.max(end);
        if ns > self.longest.1 {
            self.longest = (start, ns);
        }
    }
}
