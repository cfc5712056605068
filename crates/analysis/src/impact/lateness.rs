//! How long a process takes to answer, once others are waiting for it.
//!
//! In a collective, a rank sends as much as it receives. One that has received more than it has sent,
//! or has data of a collective in which it has not yet sent, owes an answer. The time from its last
//! input to its next post is its response. A rank that waits for a late neighbour answers as soon as
//! that input comes, so blame follows the dependency back. Computing between collectives owes nothing.

use commprobe_report::add;
use commprobe_trace::{Pid, Timestamp};

/// A process whose counts drift further apart than this is in no collective that they describe.
const MAX_UNANSWERED: u64 = 256;
const FIRST_POSTS: u64 = 1;

/// How many delays there were of each length, by powers of two, and their sum.
#[derive(Clone)]
pub struct Lengths([(u64, u64); u64::BITS as usize]);

impl Default for Lengths {
    fn default() -> Self {
        Self([(0, 0); _])
    }
}

impl Lengths {
    pub fn add(&mut self, ns: u64) {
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
    pub pid: Pid,
    /// Its transfers in and out, since its connections were made.
    inputs: Option<u64>,
    posts: Option<u64>,
    pub is_lopsided: bool,
    /// The collective in which it last sent, and the latest one that it has had data of, with the times
    /// of the first and the last.
    sent_in: Option<Collective>,
    received_in: Option<(Collective, [Timestamp; 2])>,
    /// A traced peer's last post towards it, of data or of credit.
    pub last_offer: Timestamp,
    /// Since when it has owed an answer.
    pub owing_since: Option<Timestamp>,
    pub responses: Lengths,
    /// Times for which data lay unclaimed, or ready and unsent, and no stall explains it.
    pub absences: Lengths,
    /// The start and length of the longest of either kind.
    pub longest: (Timestamp, u64),
    /// Delays up to here have been counted.
    pub counted_to: Timestamp,
}

/// Its kind and sequence number, from NCCL's profiler.
pub type Collective = (u32, u32);

impl Exchange {
    pub fn new(pid: Pid) -> Self {
        Self { pid, inputs: Some(0), posts: Some(0), ..Self::default() }
    }

    /// After a late start or a gap, only marks, which number their transfers, give the counts again.
    pub fn lose_count(&mut self) {
        (self.inputs, self.posts, self.owing_since) = (None, None, None);
    }

    #[inline]
    pub fn input(&mut self, time: Timestamp, number: Option<u64>) {
        self.inputs = number.or(self.inputs).map(|before| before.saturating_add(1));
        if let (Some(inputs), Some(posts)) = (self.inputs, self.posts)
            && inputs > posts
        {
            self.is_lopsided |= inputs - posts > MAX_UNANSWERED;
            self.owing_since = self.owing_since.max(Some(time));
        }
    }

    /// A broadcast leaves the counts uneven, and that is no debt for the next collective.
    pub fn settle(&mut self) {
        (self.inputs, self.owing_since) = (self.inputs.min(self.posts), None);
    }

    /// Processes start up at their own pace, so their first answers show no fault.
    pub fn is_starting(&self) -> bool {
        self.posts.is_some_and(|posts| posts <= FIRST_POSTS)
    }

    /// Gives since when it had owed this post.
    #[inline]
    pub fn post(&mut self, number: Option<u64>) -> Option<Timestamp> {
        self.posts = number.or(self.posts).map(|before| before.saturating_add(1));
        self.owing_since.take()
    }

    /// NCCL's own names say more than the counts, which are then dropped.
    pub fn input_of(&mut self, collective: Collective, time: Timestamp) {
        self.lose_count();
        let first =
            self.received_in.filter(|known| known.0 == collective).map_or(time, |known| known.1[0]);
        self.received_in = Some((collective, [first, time]));
        self.is_lopsided = false;
    }

    /// Gives since when it had owed this post, if it is its first in the collective.
    pub fn post_of(&mut self, collective: Collective, time: Timestamp) -> Option<Timestamp> {
        let is_first = self.sent_in.replace(collective).is_some_and(|last| last != collective);
        let (_, inputs) = self.received_in.filter(|known| is_first && known.0 == collective)?;
        inputs.into_iter().rfind(|input| *input <= time)
    }

    /// It could not have answered before this.
    #[inline]
    pub fn not_late_before(&mut self, time: Timestamp) {
        if let Some(since) = &mut self.owing_since {
            *since = time.max(*since);
        }
    }

    /// `ns` is what stalls leave of `start..end`.
    pub fn count(&mut self, is_response: bool, (start, end): (Timestamp, Timestamp), ns: u64) {
        if is_response { &mut self.responses } else { &mut self.absences }.add(ns);
        self.counted_to = self.counted_to.max(end);
        if ns > self.longest.1 {
            self.longest = (start, ns);
        }
    }
}
