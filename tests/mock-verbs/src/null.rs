//! A device that does next to nothing, so that what a probe adds to a call stands out.

use std::sync::atomic::Ordering::Relaxed;

use commprobe_abi::Plain;
use commprobe_abi::verbs::Wc;

use crate::fabric::{Cq, Qp};

pub extern "C" fn post_send(qp: &Qp) -> i32 {
    let cq = Qp::cq(qp.public.send_cq);
    cq.qp_num.store(qp.public.qp_num, Relaxed);
    cq.waiting.store(cq.waiting.load(Relaxed) + 1, Relaxed);
    0
}

pub extern "C" fn poll_cq(cq: &Cq, _room: i32, completion: &mut Wc) -> i32 {
    let Some(left) = cq.waiting.load(Relaxed).checked_sub(1) else { return 0 };
    cq.waiting.store(left, Relaxed);
    *completion = Wc { opcode: 1, qp_num: cq.qp_num.load(Relaxed), ..Plain::zeroed() };
    1
}
