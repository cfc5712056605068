//! Memory that traced threads register with an RDMA device.
//!
//! These are kprobes, because the functions are in a module, and vendors' modules often lack BTF.

use aya_ebpf::macros::{kprobe, kretprobe};
use aya_ebpf::programs::{ProbeContext, RetProbeContext};
use commprobe_abi::kernel::{kind, lost};
use commprobe_abi::placement::RegionEvent;

use crate::output::{self, QUIETLY};
use crate::tally::{self, Begun, Call};
use crate::task::KernelTask;
use crate::verbs::argument;

#[inline(always)]
fn send(kind: u16, begun: Begun, failed: bool) {
    output::send(lost::PLACEMENT, QUIETLY, |event: &mut RegionEvent| {
        (event.kind, event.cpu, event.failed) = (kind, output::cpu() as u16, failed.into());
        (event.since, event.time) = (begun.since, output::now());
        [event.address, event.bytes] = begun.arguments;
        KernelTask::current().describe(&mut event.task);
    });
}

/// The handler of a whole command, so the duration includes the device's part.
#[kprobe]
pub fn register_entry(_: ProbeContext) {
    tally::begin(Call::Registration, 0);
}

#[kretprobe]
pub fn register_exit(context: RetProbeContext) {
    if let Some(begun) = tally::end(Call::Registration) {
        send(kind::REGISTRATION, begun, context.ret::<i32>() != 0);
    }
}

/// What a driver pins outside a registration is a work queue, a completion queue or a doorbell record.
#[kprobe]
pub fn pin_memory(context: ProbeContext) {
    let arguments = [argument(&context, 1), argument(&context, 2)];
    match tally::inside(Call::Registration) {
        Some(begun) => begun.arguments = arguments,
        None if tally::traced_thread().is_some() => {
            send(kind::PINNED_QUEUE, Begun { since: 0, arguments }, false);
        }
        None => {}
    }
}

#[kprobe]
pub fn attach_dma_buf(context: ProbeContext) {
    if let Some(begun) = tally::inside(Call::Registration) {
        begun.arguments = [0, argument(&context, 2)];
    }
}
