//! The order in which a job and the recorder touch their shared words.
//!
//! `tests/ring-model` checks this file with loom's atomics, so it takes them from its parent.

use super::atomic::Ordering::{Acquire, Relaxed, Release};
use super::atomic::{AtomicU32, AtomicU64, fence};

#[derive(Default)]
#[repr(C, align(128))]
pub struct CacheLine<T>(pub T);

/// Where the two sides of one ring stand.
#[derive(Default)]
#[repr(C)]
pub struct Cursor {
    writer: CacheLine<WriterCursor>,
    /// How many records the recorder has taken.
    taken: CacheLine<AtomicU64>,
}

#[derive(Default)]
#[repr(C)]
struct WriterCursor {
    written: AtomicU64,
    dropped: AtomicU64,
    tid: AtomicU32,
    claimed: AtomicU32,
}

/// The job's side.
impl Cursor {
    /// Whether no thread owns the ring, and it holds no record of an earlier owner.
    pub fn is_free(&self) -> bool {
        self.writer.0.claimed.load(Acquire) == 0
            && self.writer.0.written.load(Relaxed) == self.taken.0.load(Acquire)
    }

    /// The caller has seen it free, under a lock that it still holds.
    pub fn claim(&self, tid: u32) {
        self.writer.0.tid.store(tid, Relaxed);
        self.writer.0.claimed.store(1, Relaxed);
    }

    pub fn disown(&self) {
        self.writer.0.claimed.store(0, Release);
    }

    /// The first position that would overwrite a record that has not been taken.
    pub fn room_until(&self, capacity: u64) -> u64 {
        self.taken.0.load(Acquire).wrapping_add(capacity)
    }

    #[inline(always)]
    pub fn publish(&self, written: u64) {
        self.writer.0.written.store(written, Release);
    }

    pub fn dropped(&self) -> &AtomicU64 {
        &self.writer.0.dropped
    }
}

/// The recorder's side.
impl Cursor {
    pub fn written(&self) -> u64 {
        self.writer.0.written.load(Acquire)
    }

    /// The id, in the job's own namespace, of the thread that wrote what has not been taken.
    pub fn owner(&self) -> u32 {
        self.writer.0.tid.load(Relaxed)
    }

    /// Lets the job overwrite the records before this position.
    pub fn take_until(&self, position: u64) {
        self.taken.0.store(position, Release);
    }
}

#[repr(transparent)]
pub struct Words<const N: usize>([AtomicU64; N]);

impl<const N: usize> Default for Words<N> {
    fn default() -> Self {
        Self(core::array::from_fn(|_| AtomicU64::default()))
    }
}

impl<const N: usize> Words<N> {
    #[inline(always)]
    pub fn store(&self, words: [u64; N]) {
        for (slot, word) in self.0.iter().zip(words) {
            slot.store(word, Relaxed);
        }
    }

    #[inline(always)]
    pub fn load(&self) -> [u64; N] {
        core::array::from_fn(|index| self.0[index].load(Relaxed))
    }
}

/// A table's entry, which the job may replace while it is being read.
#[derive(Default)]
#[repr(C)]
pub struct Slot<const N: usize> {
    /// Grows with each entry of the table. Zero while the slot is empty or changing.
    serial: AtomicU64,
    /// The job's clock when the entry was made.
    stamp: AtomicU64,
    /// Whether its object has since been destroyed, or has got a newer entry.
    pub retired: AtomicU32,
    words: Words<N>,
}

impl<const N: usize> Slot<N> {
    pub fn replace(&self, serial: u64, stamp: u64, words: [u64; N]) {
        self.serial.store(0, Relaxed);
        fence(Release);
        self.stamp.store(stamp, Relaxed);
        self.retired.store(0, Relaxed);
        self.words.store(words);
        self.serial.store(serial, Release);
    }

    pub fn was_ever_used(&self) -> bool {
        self.stamp.load(Relaxed) != 0
    }

    /// The serial, stamp and words, if an entry newer than `after` is here and at rest.
    pub fn newer_than(&self, after: u64) -> Option<(u64, u64, [u64; N])> {
        let serial = self.serial.load(Acquire);
        if serial <= after {
            return None;
        }
        let entry = (serial, self.stamp.load(Relaxed), self.words.load());
        fence(Acquire);
        (self.serial.load(Relaxed) == serial).then_some(entry)
    }
}
