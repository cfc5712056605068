//! What a job adds up in place of records while its recorder is behind.

use core::sync::atomic::AtomicU64;
use core::sync::atomic::Ordering::Relaxed;

const TABLE_BITS: u32 = 12;
const PLACES_TRIED: usize = 8;

/// In `Header::in_full_until`, which otherwise holds a stamp.
pub const NO_DEADLINE: u64 = 0;
pub const SUMMING: u64 = 1;

/// One queue pair's, since the recorder last took them.
#[repr(C, align(32))]
pub struct Sum {
    /// A `queue_key`, or 0 if the place is free.
    queue: AtomicU64,
    pub sent: AtomicU64,
    pub sent_bytes: AtomicU64,
    pub received: AtomicU64,
}

#[repr(C)]
pub struct Sums([Sum; 1 << TABLE_BITS]);

impl Sums {
    /// Absent if the table has no room for it.
    #[inline(always)]
    pub fn of(&self, queue: u64) -> Option<&Sum> {
        let home = crate::place_in_table(queue, TABLE_BITS);
        let mut places = (home..home + PLACES_TRIED).map(|place| &self.0[place % self.0.len()]);
        places.find(|sum| match sum.queue.load(Relaxed) {
            0 => {
                let claim = sum.queue.compare_exchange(0, queue, Relaxed, Relaxed);
                claim.err().is_none_or(|other| other == queue)
            }
            owner => owner == queue,
        })
    }

    /// Each queue pair's key, and its transfers sent, their bytes, and its transfers received.
    pub fn take(&self) -> impl Iterator<Item = (u64, [u64; 3])> {
        let used = self.0.iter().filter(|sum| sum.queue.load(Relaxed) != 0);
        let taken = used.map(|Sum { queue, sent, sent_bytes, received }| {
            (queue.load(Relaxed), [sent, sent_bytes, received].map(|count| count.swap(0, Relaxed)))
        });
        taken.filter(|(_, counts)| *counts != [0; 3])
    }
}
