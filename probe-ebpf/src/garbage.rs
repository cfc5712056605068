//! Uprobes around Python's garbage collection.

use aya_ebpf::macros::uprobe;
use aya_ebpf::programs::ProbeContext;
use commprobe_abi::call::{Call, kind};

use crate::output;
use crate::verbs::send;

#[uprobe]
pub fn gc_begin(_: ProbeContext) {
    send(Call::new(kind::GC_BEGIN, 0, 0, output::now()));
}

#[uprobe]
pub fn gc_end(_: ProbeContext) {
    send(Call::new(kind::GC_END, 0, 0, output::now()));
}
