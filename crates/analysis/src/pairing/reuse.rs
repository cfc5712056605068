//! Notices a completion that was missed, from the reuse of its request's id.
//!
//! A later completion with another id shows the same. This is for a program that has one request
//! under way at a time, always with the same id.

/// After this many requests, a program is taken never to use an id that is still under way.
const CONVINCING: u32 = 32;

#[derive(Default)]
pub struct Reuse {
    lone_requests: u32,
}

impl Reuse {
    /// Whether a new request shows that those `outstanding` have completed unseen.
    #[inline]
    pub fn ends(&mut self, mut outstanding: impl ExactSizeIterator<Item = u64>, id: u64) -> bool {
        if outstanding.len() == 0 {
            self.lone_requests = self.lone_requests.saturating_add(1);
            return false;
        }
        let was_convincing = std::mem::take(&mut self.lone_requests) >= CONVINCING;
        was_convincing && outstanding.len() == 1 && outstanding.next() == Some(id)
    }
}
