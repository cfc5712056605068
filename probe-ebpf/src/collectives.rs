//! Uprobes on the functions of Gloo, MPI and NCCL.

use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::{map, uprobe};
use aya_ebpf::maps::LruHashMap;
use aya_ebpf::programs::ProbeContext;
use commprobe_abi::call::{Call, kind};
use commprobe_abi::collective::{Cookie, NO_SIZE, ONLY_STARTS, layout};

use crate::verbs::{User, argument, cookie, send};
use crate::{output, task};

/// By thread, whether it is inside a call.
#[map]
static INSIDE: LruHashMap<u64, bool> = LruHashMap::with_max_entries(4096, 0);

#[inline(always)]
pub fn is_inside() -> bool {
    // SAFETY: only this thread uses its entry.
    INSIDE.get_ptr(bpf_get_current_pid_tgid()).is_some_and(|inside| unsafe { *inside })
}

#[inline(always)]
fn set_inside(is_inside: bool) {
    let thread = bpf_get_current_pid_tgid();
    match INSIDE.get_ptr_mut(thread) {
        // SAFETY: only this thread uses its entry.
        Some(entry) => unsafe { *entry = is_inside },
        None => _ = INSIDE.insert(thread, is_inside, 0),
    }
}

#[uprobe]
pub fn call_begin(context: ProbeContext) {
    let cookie = Cookie::unpack(cookie(&context) as u32);
    let at = |index| argument(&context, index);
    let sized = match cookie.argument {
        1 => [at(1), at(2)],
        2 => [at(2), at(3)],
        _ => [at(4), at(5)],
    };
    if cookie.layout == layout::NCCL {
        task::note_nccl_call((bpf_get_current_pid_tgid() >> 32) as u32);
    } else if cookie.backend & ONLY_STARTS == 0 {
        set_inside(true);
    }
    send(Call {
        id: cookie.bytes(&User, at(0), sized).unwrap_or(NO_SIZE),
        immediate: cookie.ranks(&User, at(0)).unwrap_or(0),
        opcode: cookie.operation,
        flags: cookie.backend,
        ..Call::new(kind::CALL_BEGIN, 0, 0, output::now())
    });
}

/// It goes on a function's return, or on the entry of one that follows it.
#[uprobe]
pub fn call_end(_: ProbeContext) {
    set_inside(false);
    send(Call::new(kind::CALL_END, 0, 0, output::now()));
}
