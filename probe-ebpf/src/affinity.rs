//! The CPUs that a traced thread may run on: as it is created, and whenever anyone changes them.

use aya_ebpf::helpers::bpf_probe_read_kernel_buf;
use aya_ebpf::macros::{btf_tracepoint, fexit};
use aya_ebpf::programs::{BtfTracePointContext, FExitContext};
use commprobe_abi::kernel::{kind, lost};
use commprobe_abi::placement::MaskEvent;

use crate::output::{self, QUIETLY};
use crate::task::{KernelTask, offset};

#[inline(always)]
fn send(task: KernelTask) {
    output::send(lost::PLACEMENT, QUIETLY, |event: &mut MaskEvent| {
        event.kind = kind::MASK;
        event.time = output::now();
        task.describe(&mut event.task);
        let mask = task.0.wrapping_add(offset!(task_cpus_mask) as usize);
        // SAFETY: the helper checks the address. The mask stays empty if it fails.
        let _ = unsafe { bpf_probe_read_kernel_buf(mask, &mut event.mask) };
    });
}

/// Both `sched_setaffinity` and a change of cpuset end here.
#[fexit(function = "set_cpus_allowed_common")]
pub fn mask_changed(context: FExitContext) {
    let task = KernelTask(context.arg(0));
    if task.is_traced() {
        send(task);
    }
}

#[btf_tracepoint]
pub fn mask_inherited(context: BtfTracePointContext) {
    if KernelTask::current().is_traced() {
        send(KernelTask(context.arg(0)));
    }
}
