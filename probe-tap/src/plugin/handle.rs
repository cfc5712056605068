//! An event's handle is a tag and an id.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use commprobe_abi::nccl::STEP_BITS;

const ID_BITS: u32 = 60;
const HASH_SHIFT: u32 = ID_BITS - u16::BITS;
const RANK_SHIFT: u32 = 24;

#[derive(Clone, Copy)]
pub enum Tag {
    Kernel = 0xb,
    Collective,
    Operation,
    Step,
    /// An event of which the tap records nothing.
    Other,
}

fn low_bits(value: u64, count: u32) -> u64 {
    value & ((1 << count) - 1)
}

impl Tag {
    #[inline(always)]
    pub fn handle(self, id: u64) -> u64 {
        (self as u64) << ID_BITS | low_bits(id, ID_BITS)
    }

    #[inline(always)]
    pub fn id_in(self, handle: u64) -> Option<u64> {
        (handle >> ID_BITS == self as u64).then_some(low_bits(handle, ID_BITS))
    }
}

/// PXN mixes the ids of a host's processes, so each has a part of its communicator's hash, and its rank.
pub fn new_collective(hash: u64, rank: u32, is_point_to_point: bool) -> u64 {
    static COUNT: AtomicU64 = AtomicU64::new(1);
    let number = COUNT.fetch_add(1, Relaxed) << 1 | u64::from(is_point_to_point);
    let rank = low_bits(rank.into(), HASH_SHIFT - RANK_SHIFT);
    u64::from(hash as u16) << HASH_SHIFT | rank << RANK_SHIFT | low_bits(number, RANK_SHIFT)
}

#[inline]
pub fn is_of_communicator(collective: u64, hash: u64) -> bool {
    (collective >> HASH_SHIFT) as u16 == hash as u16
}

pub fn new_operation(sends: bool) -> u64 {
    static COUNT: AtomicU64 = AtomicU64::new(1);
    low_bits(COUNT.fetch_add(1, Relaxed) << 1 | u64::from(sends), ID_BITS - STEP_BITS)
}

#[inline(always)]
pub fn step(operation: u64, number: u32) -> u64 {
    operation << STEP_BITS | low_bits(number.into(), STEP_BITS)
}

pub fn new_other() -> u64 {
    static COUNT: AtomicU64 = AtomicU64::new(1);
    Tag::Other.handle(COUNT.fetch_add(1, Relaxed))
}
