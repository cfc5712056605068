//! Uprobes on the `ibv_wr_*` API and on extended CQ polling.
//!
//! Each call is sent as it happens, and the recorder puts the requests together.

use core::mem::offset_of;

use aya_ebpf::macros::{uprobe, uretprobe};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use commprobe_abi::call::{Call, kind};
use commprobe_abi::queue_pair::field;
use commprobe_abi::verbs::{self, CqEx, QpEx};

use crate::output;
use crate::verbs::{
    argument, cookie, declared_key, note_poll, read, returning, send, total_length,
};

#[inline(always)]
fn staged(context: &ProbeContext, kind: u8, fill: impl FnOnce(Call) -> Call) {
    if let Some(key) = declared_key(argument(context, 0)) {
        send(fill(Call::new(kind, key, 0, output::now())));
    }
}

/// Any function that begins a request. The cookie is its opcode.
#[uprobe]
pub fn wr_begin(context: ProbeContext) {
    let (qp, opcode) = (argument(&context, 0), cookie(&context) as u32);
    let (second, fourth) = (argument(&context, 1), argument(&context, 3));
    let immediate = if opcode == verbs::WR_SEND_WITH_IMM { second } else { fourth };
    let wr_id = read(field(qp, offset_of!(QpEx, wr_id))).unwrap_or(0);
    let flags = read(field(qp, offset_of!(QpEx, wr_flags))).unwrap_or(0);
    staged(&context, kind::STAGE, |call| call.with_request(wr_id, opcode, flags, immediate as u32));
}

#[uprobe]
pub fn wr_set_sge(context: ProbeContext) {
    staged(&context, kind::STAGE_BYTES, |call| Call {
        bytes: argument(&context, 3) as u32,
        ..call
    });
}

#[uprobe]
pub fn wr_set_inline(context: ProbeContext) {
    staged(&context, kind::STAGE_BYTES, |call| Call {
        bytes: argument(&context, 2) as u32,
        ..call
    });
}

#[uprobe]
pub fn wr_set_list(context: ProbeContext) {
    let bytes = total_length(argument(&context, 2), argument(&context, 1));
    staged(&context, kind::STAGE_BYTES, |call| Call { bytes, ..call });
}

#[uprobe]
pub fn wr_abort(context: ProbeContext) {
    staged(&context, kind::ABORT, |call| call);
}

#[uretprobe]
pub fn wr_complete(context: RetProbeContext) {
    let now = output::now();
    let Some((thread, entered)) = returning(&context) else { return };
    if let Some(key) = declared_key(thread.arguments[0]) {
        let kind = if context.ret::<i32>() == 0 { kind::COMMIT } else { kind::ABORT };
        send(Call::new(kind, key, entered, now));
    }
}

/// `start_poll` and `next_poll`. The other fields of the completion sit behind functions.
#[uretprobe]
pub fn poll_extended(context: RetProbeContext) {
    let now = output::now();
    let Some((thread, entered)) = returning(&context) else { return };
    let (cq, found) = (thread.arguments[0], context.ret::<i32>() == 0);
    let drained = note_poll(thread, cq, entered, found as u32, 1);
    if found {
        let id = read(field(cq, offset_of!(CqEx, wr_id))).unwrap_or(0);
        let status: u32 = read(field(cq, offset_of!(CqEx, status))).unwrap_or(0);
        send(Call {
            id,
            flags: status as u8,
            ..Call::new(kind::BARE_COMPLETION, cq, drained, now)
        });
    }
}
