//! The shapes of call that the usual benchmarks leave out: chains, lists, inline data and aborts.

use std::mem::zeroed;
use std::ptr::null_mut;

use rdma_sys::ibv_wr_opcode::{IBV_WR_RDMA_READ, IBV_WR_RDMA_WRITE, IBV_WR_SEND};
use rdma_sys::*;

use crate::loopback::Loopback;

const ROUNDS: u64 = 20;
const SIGNALLED: u32 = ibv_send_flags::IBV_SEND_SIGNALED.0;

pub struct Sent {
    pub transfers: u64,
    pub bytes: u64,
}

/// Each round is one call with a chain of 12 writes, a read and a send, of three buffers each.
pub fn classic(link: &Loopback) -> Sent {
    let opcodes = [[IBV_WR_RDMA_WRITE; 12].as_slice(), &[IBV_WR_RDMA_READ, IBV_WR_SEND]].concat();
    unsafe {
        let mut buffers = [1, 20, 300].map(|length| link.buffer(length));
        let mut chain: Vec<ibv_send_wr> = opcodes.iter().map(|_| zeroed()).collect();
        let mut next = null_mut();
        for (request, opcode) in chain.iter_mut().zip(&opcodes).rev() {
            (request.opcode, request.next) = (*opcode, next);
            (request.sg_list, request.num_sge) = (buffers.as_mut_ptr(), 3);
            request.send_flags = if next.is_null() { SIGNALLED } else { 0 };
            request.wr.rdma = rdma_t { remote_addr: link.mr.addr as u64, rkey: link.mr.rkey };
            next = request;
        }
        for round in 0..ROUNDS {
            link.post_receive(round);
            assert_eq!(ibv_post_send(link.sender, next, &mut null_mut()), 0);
            for _ in 0..2 {
                let mut completion = zeroed();
                while ibv_poll_cq(link.cq.cast(), 1, &mut completion) == 0 {}
                assert_eq!(completion.status, 0);
            }
        }
    }
    Sent { transfers: ROUNDS * 14, bytes: ROUNDS * 14 * 321 }
}

/// Each round is an aborted batch, then a batch of three sends that the extended API polls for.
pub fn extended(link: &Loopback) -> Sent {
    unsafe {
        let qp = ibv_qp_to_qp_ex(link.sender);
        // Soft-RoCE in rdma-core 44 takes every buffer of a list to be as long as the first.
        let buffers = [160, 160].map(|length| link.buffer(length));
        for round in 0..ROUNDS {
            ibv_wr_start(qp);
            ibv_wr_send(qp);
            ibv_wr_set_sge(qp, link.mr.lkey, link.mr.addr as u64, 4000);
            ibv_wr_abort(qp);

            (0..3).for_each(|index| link.post_receive(1000 + round * 3 + index));
            ibv_wr_start(qp);
            ((*qp).wr_id, (*qp).wr_flags) = (round, SIGNALLED | ibv_send_flags::IBV_SEND_INLINE.0);
            ibv_wr_send(qp);
            ibv_wr_set_inline_data(qp, link.mr.addr, 5);
            (*qp).wr_flags = SIGNALLED;
            ibv_wr_send_imm(qp, 7);
            ibv_wr_set_sge_list(qp, 2, buffers.as_ptr());
            ibv_wr_rdma_write_imm(qp, link.mr.rkey, link.mr.addr as u64, 7);
            ibv_wr_set_sge(qp, link.mr.lkey, link.mr.addr as u64, 2000);
            assert_eq!(ibv_wr_complete(qp), 0);
            poll_extended(link.cq, 6);
        }
    }
    Sent { transfers: ROUNDS * 3, bytes: ROUNDS * 2325 }
}

/// Writes 7 bytes, and gives the completion's status.
pub fn write(link: &Loopback, rkey: u32) -> u32 {
    unsafe {
        let (mut buffer, mut request, mut completion): (_, ibv_send_wr, _) =
            (link.buffer(7), zeroed(), zeroed());
        (request.opcode, request.send_flags) = (IBV_WR_RDMA_WRITE, SIGNALLED);
        (request.sg_list, request.num_sge) = (&mut buffer, 1);
        request.wr.rdma = rdma_t { remote_addr: link.mr.addr as u64, rkey };
        assert_eq!(ibv_post_send(link.sender, &mut request, &mut null_mut()), 0);
        while ibv_poll_cq(link.cq.cast(), 1, &mut completion) == 0 {}
        completion.status
    }
}

unsafe fn poll_extended(cq: *mut ibv_cq_ex, mut missing: u32) {
    unsafe {
        while missing > 0 {
            if ibv_start_poll(cq, &mut zeroed()) == 0 {
                assert_eq!((*cq).status, 0);
                missing -= 1;
                ibv_end_poll(cq);
            }
        }
    }
}
