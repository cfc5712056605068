//! The shared memory through which a job hands its records to the recorder.
//!
//! Each process owns one sealed memfd: a [`Header`], then one ring of records for each thread.
//! Both sides use only atomic words, so neither has to trust the other.

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{AtomicU32, AtomicU64, fence};

use crate::Plain;
use crate::call::Call;
use crate::queue_pair::QueuePair;

pub const MEMFD_NAME: &core::ffi::CStr = c"commprobe-rings";
/// Ends in the layout's version: a job may outlive an upgrade of commprobe.
pub const MAGIC: u64 = u64::from_le_bytes(*b"cprings1");
/// Set for a launched job to `NAME:TOKEN`: the recorder's abstract socket, and what to send it.
pub const RECORDER_VARIABLE: &str = "COMMPROBE_RECORDER";

pub const RINGS: usize = 256;
pub const RING_RECORDS: usize = 1 << 18;
pub const QUEUE_PAIRS: usize = 1 << 14;
pub const NO_RANK: u32 = u32::MAX;

/// Offsets are multiples of the largest page size in use.
const PAGE: usize = 1 << 16;
pub const HEADER_BYTES: usize = size_of::<Header>().next_multiple_of(PAGE);
pub const RING_BYTES: usize = size_of::<Ring>();
pub const SEGMENT_BYTES: usize = ring_offset(RINGS);
const _: () = assert!(RING_BYTES.is_multiple_of(PAGE));

pub const fn ring_offset(index: usize) -> usize {
    HEADER_BYTES + index * RING_BYTES
}

#[repr(C)]
pub struct Header {
    pub magic: AtomicU64,
    /// The job records until its clock passes this. Zero means dormant.
    pub lease: AtomicU64,
    /// Records of threads that could get no ring.
    pub dropped: AtomicU64,
    /// How far the job's `CLOCK_MONOTONIC` is ahead of the host's, as an `i64`.
    pub clock_offset_ns: AtomicU64,
    /// The serial of the newest entry in `queue_pairs`.
    pub last_serial: AtomicU64,
    /// Whether stamps count CPU cycles, rather than nanoseconds.
    pub counts_cycles: AtomicU32,
    pub rank: AtomicU32,
    /// The ABI version with which NCCL started the profiler plugin, or 0.
    pub plugin_version: AtomicU32,
    /// Whether the user's own plugin gets no events, because it has no ABI in common with the tap.
    pub plugin_displaced: AtomicU32,
    /// How many recorders have read these rings.
    pub recorders: AtomicU32,
    /// No ring from this index on has been claimed.
    pub rings_used: AtomicU32,
    pub cursors: [Cursor; RINGS],
    pub queue_pairs: [QueuePairSlot; QUEUE_PAIRS],
}

#[derive(Default)]
#[repr(C, align(128))]
pub struct CacheLine<T>(pub T);

#[repr(C)]
pub struct Cursor {
    pub writer: CacheLine<WriterCursor>,
    /// How many records the recorder has taken.
    pub taken: CacheLine<AtomicU64>,
}

#[repr(C)]
pub struct WriterCursor {
    pub written: AtomicU64,
    pub dropped: AtomicU64,
    /// The owner's thread id in the job's own namespace.
    pub tid: AtomicU32,
    pub claimed: AtomicU32,
}

#[repr(C)]
pub struct Ring([Words<6>; RING_RECORDS]);

impl Ring {
    #[inline(always)]
    pub fn store(&self, position: u64, call: &Call) {
        self.0[position as usize % RING_RECORDS].store(call);
    }

    #[inline(always)]
    pub fn load(&self, position: u64) -> Call {
        self.0[position as usize % RING_RECORDS].load()
    }
}

#[repr(C)]
pub struct QueuePairSlot {
    /// Grows with each connection in the process. Zero while the slot is empty or changing.
    serial: AtomicU64,
    /// The job's clock when it connected.
    stamp: AtomicU64,
    /// Whether it has since been destroyed, or replaced by a newer entry.
    pub retired: AtomicU32,
    words: Words<16>,
}

impl QueuePairSlot {
    pub fn publish(&self, serial: u64, stamp: u64, queue_pair: &QueuePair) {
        self.serial.store(0, Relaxed);
        fence(Release);
        self.stamp.store(stamp, Relaxed);
        self.retired.store(0, Relaxed);
        self.words.store(queue_pair);
        self.serial.store(serial, Release);
    }

    /// The serial, stamp and queue pair, if one newer than `after` is here and at rest.
    pub fn read(&self, after: u64) -> Option<(u64, u64, QueuePair)> {
        let serial = self.serial.load(Acquire);
        if serial <= after {
            return None;
        }
        let entry = (serial, self.stamp.load(Relaxed), self.words.load());
        fence(Acquire);
        (self.serial.load(Relaxed) == serial).then_some(entry)
    }
}

/// A padding-free struct, held as atomic words.
#[repr(transparent)]
struct Words<const N: usize>([AtomicU64; N]);

#[allow(unsafe_code)]
impl<const N: usize> Words<N> {
    #[inline(always)]
    fn store<T: Plain>(&self, value: &T) {
        const { assert!(size_of::<T>() == N * 8) };
        // SAFETY: the sizes match, and both types stored in this module have no implicit padding.
        let words: [u64; N] = unsafe { core::mem::transmute_copy(value) };
        for (slot, word) in self.0.iter().zip(words) {
            slot.store(word, Relaxed);
        }
    }

    #[inline(always)]
    fn load<T: Plain>(&self) -> T {
        const { assert!(size_of::<T>() == N * 8) };
        let words: [u64; N] = core::array::from_fn(|index| self.0[index].load(Relaxed));
        // SAFETY: the sizes match, and any bit pattern is a valid `T`.
        unsafe { core::mem::transmute_copy(&words) }
    }
}
