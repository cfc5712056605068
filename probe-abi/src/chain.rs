//! NCCL sends one transfer as a chain: unsignalled writes, and a write with immediate that ends them.
//! The tap's sums and the ledger must count it alike.

use crate::verbs::WR_RDMA_WRITE;

/// NCCL groups at most this many receives, and a chain has one write for each.
pub const MAX_GROUP: usize = 8;

#[inline(always)]
pub fn may_be_body(opcode: u32, is_signalled: bool) -> bool {
    opcode == WR_RDMA_WRITE && !is_signalled
}

/// How much of the last request is data. After several writes, it carries only their sizes.
#[inline(always)]
pub fn data_in_last(bytes: u32, writes: usize) -> u64 {
    let is_sizes = writes > 1 && bytes as usize == size_of::<u32>() * writes;
    if is_sizes { 0 } else { bytes.into() }
}
