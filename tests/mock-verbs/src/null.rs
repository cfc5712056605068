//! A device that does next to nothing, so that what a probe adds to a call stands out.

use std::sync::atomic::Ordering::Relaxed;

use commprobe_abi::Plain;
use commprobe_abi::verbs::{SEND_SIGNALED, SendWrHead, WC_RECV_RDMA_WITH_IMM, Wc};

use crate::fabric::{Cq, Qp};

const RECEIVED_BYTES: u32 = 128 << 10;
/// A request with this opcode fails.
const INVALID: u32 = u32::MAX;
const REMOTE_INVALID_REQUEST: u32 = 9;

fn complete(qp: &Qp, opcode: u32) {
    let cq = Qp::cq(qp.public.send_cq);
    cq.qp_num.store(qp.public.qp_num, Relaxed);
    cq.opcode.store(opcode, Relaxed);
    cq.waiting.store(cq.waiting.load(Relaxed) + 1, Relaxed);
}

pub extern "C" fn post_send(qp: &Qp, request: &SendWrHead) -> i32 {
    if request.send_flags & SEND_SIGNALED != 0 {
        complete(qp, if request.opcode == INVALID { INVALID } else { 1 });
    }
    0
}

pub extern "C" fn post_recv(qp: &Qp) -> i32 {
    complete(qp, WC_RECV_RDMA_WITH_IMM);
    0
}

pub extern "C" fn poll_cq(cq: &Cq, _room: i32, completion: &mut Wc) -> i32 {
    let Some(left) = cq.waiting.load(Relaxed).checked_sub(1) else { return 0 };
    cq.waiting.store(left, Relaxed);
    let (opcode, qp_num) = (cq.opcode.load(Relaxed), cq.qp_num.load(Relaxed));
    *completion = Wc {
        opcode,
        qp_num,
        status: if opcode == INVALID { REMOTE_INVALID_REQUEST } else { 0 },
        byte_len: RECEIVED_BYTES,
        imm_data: RECEIVED_BYTES,
        ..Plain::zeroed()
    };
    1
}
