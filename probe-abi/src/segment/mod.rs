//! The shared memory through which a job hands its records to the recorder.
//!
//! Each process owns one sealed memfd: a [`Header`], then the chunks that its threads' rings are made
//! of. Only what is touched takes memory. Both sides use only atomic words, so neither has to trust the other.

mod handover;
mod invitation;
mod sums;

use core::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use core::sync::atomic::{self, AtomicU32, AtomicU64};

pub use self::handover::{CacheLine, Cursor, Slot};
use self::handover::{Claims, Pool, Words};
pub use self::invitation::{Invitation, RECORDER_VARIABLE};
pub use self::sums::{NO_DEADLINE, SUMMING, Sum, Sums};
use crate::Plain;
use crate::call::Call;
use crate::queue_pair::QueuePair;

/// Under a low file size limit the memfd is empty, and its name goes on with `:` and the id of the
/// System V memory that stands in for it.
pub const MEMFD_NAME: &str = "commprobe-rings";
/// Ends in the layout's version: a job may outlive an upgrade of commprobe.
pub const MAGIC: u64 = u64::from_le_bytes(*b"cprings4");

pub const RINGS: usize = 1 << 12;
/// These hold a second at the highest rate that the recorder keeps up with.
pub const CHUNKS: usize = 1 << 16;
pub const CHUNK_BYTES: usize = size_of::<Chunk>();
pub const CHUNK_RECORDS: usize = 4096 / size_of::<Record>();
pub const QUEUE_PAIRS: usize = 1 << 14;
pub const COMMUNICATORS: usize = 1 << 12;
pub const NO_RANK: u32 = u32::MAX;

/// Ranges that are mapped or given back are multiples of the largest page size in use.
pub const PAGE: usize = 1 << 16;
pub const HEADER_BYTES: usize = size_of::<Header>().next_multiple_of(PAGE);

/// Also the size of a segment with this many chunks. Under a limit it has fewer than [`CHUNKS`].
pub const fn chunk_offset(index: usize) -> usize {
    HEADER_BYTES + index * CHUNK_BYTES
}

#[repr(C)]
pub struct Header {
    pub magic: AtomicU64,
    /// The job records until its clock passes this. Zero means dormant.
    pub lease: AtomicU64,
    /// Once its clock passes this, the job stores [`SUMMING`] here, and only sums its transfers.
    pub in_full_until: AtomicU64,
    /// Records of threads that could get no ring.
    pub dropped: AtomicU64,
    /// How far the job's `CLOCK_MONOTONIC` is ahead of the host's, as an `i64`.
    pub clock_offset_ns: AtomicU64,
    /// The serial of the newest entry in `queue_pairs`.
    pub last_serial: AtomicU64,
    /// The job's clock when it made this memory, and when its lease last ran out.
    pub created: AtomicU64,
    pub lapsed: AtomicU64,
    /// Until this time, another recorder asks the agent to let go.
    pub wanted_until: AtomicU64,
    /// Whether stamps count CPU cycles, rather than nanoseconds.
    pub counts_cycles: AtomicU32,
    pub rank: AtomicU32,
    /// The ABI version with which NCCL started the profiler plugin, or 0.
    pub plugin_version: AtomicU32,
    /// How many entries have ever been put in `members`.
    members_published: AtomicU32,
    /// It has recorded from the start for the recorder that launched it, which has yet to take it up.
    pub is_on_offer: AtomicU32,
    /// Forked children that made calls, which nobody had asked them to record.
    pub unrecorded_children: AtomicU32,
    /// It has more variants of a provider's function than the tap can stand in for.
    pub has_unseen_calls: AtomicU32,
    /// No chunk from this index on may be claimed.
    pub chunks_allowed: AtomicU32,
    /// No chunk from this index on takes memory.
    pub chunks_touched: AtomicU32,
    /// The tap came after the process had connected.
    pub is_injected: AtomicU32,
    /// Until it has summed, `sums` takes no memory.
    pub has_summed: AtomicU32,
    pub rings: Claims<{ RINGS / 64 }>,
    pub cursors: [Cursor; RINGS],
    pub pool: Pool<{ CHUNKS / 64 }, CHUNK_RECORDS>,
    /// The hash of each of the process's latest NCCL communicators, and its rank there.
    members: [[AtomicU64; 2]; COMMUNICATORS],
    pub queue_pairs: [Slot<DECLARATION_WORDS>; QUEUE_PAIRS],
    pub sums: Sums,
}

impl Header {
    /// One thread at a time may call it.
    pub fn publish_member(&self, hash: u64, rank: u32) {
        let count = self.members_published.load(Relaxed);
        let entry = &self.members[count as usize % COMMUNICATORS];
        entry[0].store(hash, Relaxed);
        entry[1].store(rank.into(), Relaxed);
        self.members_published.store(count.wrapping_add(1), Release);
    }

    /// Those that have come since `read` were read, which it brings up to date.
    pub fn new_members(&self, read: &mut u32) -> impl Iterator<Item = (u64, u32)> + use<'_> {
        let count = self.members_published.load(Acquire);
        let new = count.wrapping_sub(core::mem::replace(read, count)).min(COMMUNICATORS as u32);
        (1..=new).map(move |back| {
            let [hash, rank] = &self.members[count.wrapping_sub(back) as usize % COMMUNICATORS];
            (hash.load(Relaxed), rank.load(Relaxed) as u32)
        })
    }
}

const DECLARATION_WORDS: usize = size_of::<Declaration>() / 8;

plain! {
    /// One end of a connection: a stream if that has a key, and else a queue pair. `gid` and `lid` are
    /// the queue pair's own address in the peer's form, or zeros where that is not known.
    struct Declaration[168] { queue_pair: QueuePair, gid: [u8; 16], lid: u16, _padding: [u16; 3], stream: Stream }
}

plain! {
    /// One end of a built-in collective's connection over TCP or memory.
    struct Stream[16] {
        /// What its marks name it by. Only the lowest bit differs between the ends, and is set at the sender.
        key: u64,
        transport: [u8; 7],
        /// Size costs no time on it.
        is_in_memory: u8,
    }
}

impl Declaration {
    /// What the calls on this end name it by.
    pub fn key(&self) -> u64 {
        match self.stream.key {
            0 => crate::call::queue_key(self.queue_pair.context, self.queue_pair.number),
            key => key,
        }
    }

    pub fn is_marked(&self) -> bool {
        self.stream.key != 0 || self.queue_pair.flags & crate::queue_pair::flag::MARKED != 0
    }
}

#[repr(C, align(4096))]
pub struct Chunk(pub [Record; CHUNK_RECORDS]);

#[repr(transparent)]
pub struct Record(Words<6>);

impl Record {
    #[inline(always)]
    pub fn store(&self, call: &Call) {
        self.0.store(to_words(call));
    }

    #[inline(always)]
    pub fn load(&self) -> Call {
        from_words(self.0.load())
    }
}

impl Slot<DECLARATION_WORDS> {
    pub fn publish(&self, serial: u64, stamp: u64, declaration: &Declaration) {
        self.replace(serial, stamp, to_words(declaration));
    }

    /// The serial, stamp and queue pair, if one newer than `after` is here and at rest.
    pub fn read(&self, after: u64) -> Option<(u64, u64, Declaration)> {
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
