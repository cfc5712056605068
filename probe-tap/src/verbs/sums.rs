//! Counts a queue pair's transfers without reading the clock, while the recorder is behind.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use commprobe_abi::chain::{self, MAX_GROUP};
use commprobe_abi::segment::Sum;
use commprobe_abi::verbs::{SEND_SIGNALED, SendWrHead, WR_RDMA_WRITE_WITH_IMM};

use crate::clock::stamp;
use crate::segment::Segment;

/// A job whose recorder was killed must still notice.
const CHECK_LEASE_EVERY: u64 = 1024;

#[inline(always)]
pub fn count(segment: &Segment, counter: &AtomicU64, transfers: u64) {
    if counter.fetch_add(transfers, Relaxed) % CHECK_LEASE_EVERY + transfers >= CHECK_LEASE_EVERY {
        segment.check_lease(stamp());
    }
}

#[inline(always)]
pub fn add_post(segment: &Segment, sum: &Sum, requests: impl Iterator<Item = (SendWrHead, u32)>) {
    let (transfers, bytes) = transfers_of(requests);
    sum.sent_bytes.fetch_add(bytes, Relaxed);
    count(segment, &sum.sent, transfers);
}

/// The transfers and the bytes of one call.
#[inline(always)]
fn transfers_of(requests: impl Iterator<Item = (SendWrHead, u32)>) -> (u64, u64) {
    let (mut transfers, mut bytes, mut writes) = (0, 0, 0);
    for (request, length) in requests {
        let ended = if request.opcode == WR_RDMA_WRITE_WITH_IMM { writes } else { 0 };
        transfers = transfers + 1 - ended as u64;
        bytes += chain::data_in_last(length, ended);
        let is_body = chain::may_be_body(request.opcode, request.send_flags & SEND_SIGNALED != 0);
        writes = if is_body { writes % MAX_GROUP + 1 } else { 0 };
    }
    (transfers, bytes)
}

#[cfg(test)]
mod tests {
    use commprobe_abi::Plain;
    use commprobe_abi::verbs::{WR_RDMA_WRITE, WR_SEND};

    use super::*;

    #[test]
    fn a_chain_is_one_transfer_and_its_list_of_sizes_is_no_data() {
        let of = |requests: &[(u32, u32)]| {
            let head = |opcode| SendWrHead { opcode, ..Plain::zeroed() };
            transfers_of(requests.iter().map(|(opcode, bytes)| (head(*opcode), *bytes)))
        };
        let (write, last) = (WR_RDMA_WRITE, WR_RDMA_WRITE_WITH_IMM);
        assert_eq!(of(&[(write, 4096), (last, 0)]), (1, 4096));
        assert_eq!(of(&[(write, 100), (write, 200), (last, 8)]), (1, 300));
        assert_eq!(of(&[(write, 100), (write, 200)]), (2, 300));
        assert_eq!(of(&[(write, 100), (WR_SEND, 8), (last, 8)]), (3, 116));
        let too_long = [&[(write, 100); MAX_GROUP + 1][..], &[(last, 0)]].concat();
        assert_eq!(of(&too_long), (9, 900));
    }
}
