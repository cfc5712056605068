//! Uprobes on the functions of Gloo and MPI.

use aya_ebpf::EbpfContext;
use aya_ebpf::helpers::generated::bpf_get_attach_cookie;
use aya_ebpf::macros::uprobe;
use aya_ebpf::programs::ProbeContext;
use commprobe_abi::call::{Call, kind};
use commprobe_abi::collective::{Cookie, NO_SIZE};

use crate::output;
use crate::verbs::{User, argument, send};

#[uprobe]
pub fn call_begin(context: ProbeContext) {
    // SAFETY: the helper takes the program's own context.
    let cookie = Cookie::unpack(unsafe { bpf_get_attach_cookie(context.as_ptr()) } as u32);
    let at = |index| argument(&context, index);
    let sized = match cookie.argument {
        1 => [at(1), at(2)],
        2 => [at(2), at(3)],
        _ => [at(4), at(5)],
    };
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
    send(Call::new(kind::CALL_END, 0, 0, output::now()));
}
