//! The shared memory through which a job hands its records to the recorder.
//!
//! Each process owns one sealed memfd: a [`Header`], then one ring of records for each thread.
//! Both sides use only atomic words, so neither has to trust the other.

mod handover;

use core::sync::atomic::{self, AtomicU32, AtomicU64};

use self::handover::Words;
pub use self::handover::{CacheLine, Cursor, Slot};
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
    pub queue_pairs: [Slot<16>; QUEUE_PAIRS],
}

#[repr(C)]
pub struct Ring([Words<6>; RING_RECORDS]);

impl Ring {
    #[inline(always)]
    pub fn store(&self, position: u64, call: &Call) {
        self.0[position as usize % RING_RECORDS].store(to_words(call));
    }

    #[inline(always)]
    pub fn load(&self, position: u64) -> Call {
        from_words(self.0[position as usize % RING_RECORDS].load())
    }
}

impl Slot<16> {
    pub fn publish(&self, serial: u64, stamp: u64, queue_pair: &QueuePair) {
        self.replace(serial, stamp, to_words(queue_pair));
    }

    /// The serial, stamp and queue pair, if one newer than `after` is here and at rest.
    pub fn read(&self, after: u64) -> Option<(u64, u64, QueuePair)> {
        self.newer_than(after).map(|(serial, stamp, words)| (serial, stamp, from_words(words)))
    }
}

#[inline(always)]
#[allow(unsafe_code)]
fn to_words<T: Plain, const N: usize>(value: &T) -> [u64; N] {
    const { assert!(size_of::<T>() == N * 8) };
    // SAFETY: the sizes match, and both types stored in this module have no implicit padding.
    unsafe { core::mem::transmute_copy(value) }
}

#[inline(always)]
#[allow(unsafe_code)]
fn from_words<T: Plain, const N: usize>(words: [u64; N]) -> T {
    const { assert!(size_of::<T>() == N * 8) };
    // SAFETY: the sizes match, and any bit pattern is a valid `T`.
    unsafe { core::mem::transmute_copy(&words) }
}
