//! The order in which a job and the recorder touch their shared words.
//!
//! `tests/ring-model` checks this file with loom's atomics, so it takes them from its parent.

use core::array::from_fn;
use core::ops::Range;

use super::atomic::Ordering::{Acquire, Relaxed, Release};
use super::atomic::{AtomicU32, AtomicU64, fence};

#[derive(Default)]
#[repr(C, align(64))]
pub struct CacheLine<T>(pub T);

/// Which of `64 * WORDS` things have an owner. The job claims them, and the recorder releases them.
#[repr(C, align(64))]
pub struct Claims<const WORDS: usize>([AtomicU64; WORDS]);

impl<const WORDS: usize> Default for Claims<WORDS> {
    fn default() -> Self {
        Self(from_fn(|_| AtomicU64::default()))
    }
}

impl<const WORDS: usize> Claims<WORDS> {
    /// Takes the lowest that is free, so that few are ever used.
    pub fn claim(&self, limit: usize) -> Option<usize> {
        for (word, first) in self.0.iter().zip((0..limit).step_by(64)) {
            let mut seen = word.load(Relaxed);
            while seen != u64::MAX && first + (seen.trailing_ones() as usize) < limit {
                let bit = seen.trailing_ones();
                seen = word.fetch_or(1 << bit, Acquire);
                if seen >> bit & 1 == 0 {
                    return Some(first + bit as usize);
                }
            }
        }
        None
    }

    pub fn release(&self, index: usize) {
        self.0[index / 64 % WORDS].fetch_and(!(1 << (index % 64)), Release);
    }

    pub fn claimed(&self) -> impl Iterator<Item = usize> {
        self.0.iter().zip((0..).step_by(64)).flat_map(|(word, first)| {
            let mut rest = word.load(Relaxed);
            core::iter::from_fn(move || {
                let bit = (rest != 0).then(|| rest.trailing_zeros())?;
                rest &= rest - 1;
                Some(first + bit as usize)
            })
        })
    }

    /// Runs `work` if the 64 from `first` on are all free, and keeps them so meanwhile.
    pub fn while_free(&self, first: usize, work: impl FnOnce()) -> bool {
        let word = &self.0[first / 64 % WORDS];
        let is_free = word.compare_exchange(0, u64::MAX, Acquire, Relaxed).is_ok();
        if is_free {
            work();
            word.store(0, Release);
        }
        is_free
    }
}

/// Where the two sides of one thread's ring stand.
#[derive(Default)]
#[repr(C)]
pub struct Cursor {
    writer: CacheLine<WriterCursor>,
    /// How many records have been taken, above the chunk of the last one. A later recorder goes on from it.
    taken: CacheLine<AtomicU64>,
}

#[derive(Default)]
#[repr(C)]
struct WriterCursor {
    written: AtomicU64,
    dropped: AtomicU64,
    tid: AtomicU32,
    first_chunk: AtomicU32,
    has_ended: AtomicU32,
}

const CHUNK_BITS: u32 = 16;

impl Cursor {
    /// The caller has just claimed it.
    pub fn begin(&self, tid: u32) {
        self.writer.0.tid.store(tid, Relaxed);
    }

    #[inline(always)]
    pub fn publish(&self, written: u64) {
        self.writer.0.written.store(written, Release);
    }

    pub fn end(&self) {
        self.writer.0.has_ended.store(1, Release);
    }

    pub fn dropped(&self) -> &AtomicU64 {
        &self.writer.0.dropped
    }

    /// Read before [`Self::waiting`], it tells that no record will follow those.
    pub fn has_ended(&self) -> bool {
        self.writer.0.has_ended.load(Acquire) != 0
    }

    pub fn waiting(&self) -> u64 {
        self.writer.0.written.load(Acquire).wrapping_sub(self.taken().0)
    }

    /// The id, in the job's own namespace, of the thread that wrote what is waiting.
    pub fn owner(&self) -> u32 {
        self.writer.0.tid.load(Relaxed)
    }

    fn taken(&self) -> (u64, usize) {
        let taken = self.taken.0.load(Relaxed);
        (taken >> CHUNK_BITS, usize::from(taken as u16))
    }
}

/// The chunks of `RECORDS` records that all rings are made of. A ring is a chain of them, which is
/// only as long as the recorder is behind.
#[repr(C)]
pub struct Pool<const WORDS: usize, const RECORDS: usize> {
    pub chunks: Claims<WORDS>,
    next: [[AtomicU32; 64]; WORDS],
}

impl<const WORDS: usize, const RECORDS: usize> Default for Pool<WORDS, RECORDS> {
    fn default() -> Self {
        Self { chunks: Claims::default(), next: from_fn(|_| from_fn(|_| AtomicU32::default())) }
    }
}

impl<const WORDS: usize, const RECORDS: usize> Pool<WORDS, RECORDS> {
    fn link_after<'a>(&'a self, cursor: &'a Cursor, last: Option<usize>) -> &'a AtomicU32 {
        last.map_or(&cursor.writer.0.first_chunk, |last| &self.next[last / 64 % WORDS][last % 64])
    }

    /// The job's side: adds a chunk that it has claimed to a ring whose `last` one is full.
    pub fn append(&self, cursor: &Cursor, last: Option<usize>, chunk: usize) {
        self.link_after(cursor, last).store(chunk as u32, Relaxed);
    }

    /// The recorder's side: gives `read` each chunk's share of `count` waiting records, until it fails.
    pub fn take(
        &self,
        cursor: &Cursor,
        mut count: u64,
        mut read: impl FnMut(usize, Range<usize>) -> Option<()>,
    ) -> Option<()> {
        let (mut taken, mut chunk) = cursor.taken();
        while count > 0 {
            let (start, last) = (taken as usize % RECORDS, (taken > 0).then_some(chunk));
            if start == 0 {
                chunk = usize::from(self.link_after(cursor, last).load(Relaxed) as u16);
            }
            let share = count.min((RECORDS - start) as u64);
            read(chunk, start..start + share as usize)?;
            (taken, count) = (taken + share, count - share);
            // In this order, a recorder that is killed leaks a chunk, and never releases it twice.
            cursor.taken.0.store(taken << CHUNK_BITS | chunk as u64, Relaxed);
            last.filter(|_| start == 0).inspect(|last| self.chunks.release(*last));
        }
        Some(())
    }

    /// Empties the ring of a thread that has ended, once all is taken. It can then be released.
    pub fn clear(&self, cursor: &Cursor) {
        let (taken, chunk) = cursor.taken();
        cursor.writer.0.has_ended.store(0, Relaxed);
        cursor.writer.0.written.store(0, Relaxed);
        cursor.taken.0.store(0, Relaxed);
        if taken > 0 {
            self.chunks.release(chunk);
        }
    }
}

#[repr(transparent)]
pub struct Words<const N: usize>([AtomicU64; N]);

impl<const N: usize> Default for Words<N> {
    fn default() -> Self {
        Self(from_fn(|_| AtomicU64::default()))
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
        from_fn(|index| self.0[index].load(Relaxed))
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

    pub fn is_live_with(&self, serial: u64) -> bool {
        self.retired.load(Relaxed) == 0 && self.serial.load(Relaxed) == serial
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
