//! Time that interrupts take from a traced thread. Each is sent once, when it ends.

use aya_ebpf::helpers::{bpf_get_current_pid_tgid, bpf_probe_read_kernel_str_bytes};
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::PerCpuArray;
use aya_ebpf::programs::RawTracePointContext;
use commprobe_abi::kernel::{TaskEvent, kind, lost};

use crate::output::{self, QUIETLY};
use crate::task::{KernelTask, is_traced, offset, read_field};

/// A hard interrupt can arrive inside a soft one, so each has its own start.
const HARD: u32 = 0;
const SOFT: u32 = 1;

#[map]
static IRQ_STARTS: PerCpuArray<u64> = PerCpuArray::with_max_entries(2, 0);

#[inline(always)]
fn enter(level: u32) {
    if is_traced((bpf_get_current_pid_tgid() >> 32) as u32)
        && let Some(start) = IRQ_STARTS.get_ptr_mut(level)
    {
        // SAFETY: the pointer is to this CPU's own entry.
        unsafe { *start = output::now() };
    }
}

#[inline(always)]
fn leave(level: u32, kind: u16, value: u32, name: impl FnOnce(&mut [u8; 16])) {
    let Some(start) = IRQ_STARTS.get_ptr_mut(level) else { return };
    // SAFETY: the pointer is to this CPU's own entry.
    let since = unsafe { start.replace(0) };
    if since == 0 {
        return;
    }
    output::send(lost::SCHED, QUIETLY, |event: &mut TaskEvent| {
        event.kind = kind;
        event.cpu = output::cpu() as u16;
        event.value = value;
        event.since = since;
        event.time = output::now();
        KernelTask::current().describe(&mut event.task);
        name(&mut event.other.name);
    });
}

#[raw_tracepoint]
pub fn hard_irq_entry(_: RawTracePointContext) {
    enter(HARD);
}

#[raw_tracepoint]
pub fn irq_handler_exit(context: RawTracePointContext) {
    let action: u64 = context.arg(1);
    leave(HARD, kind::DEVICE_IRQ, context.arg(0), |name| {
        if let Some(text) = read_field::<u64>(action, offset!(irqaction_name)) {
            // SAFETY: the helper checks the address. The name stays empty if it fails.
            let _ = unsafe { bpf_probe_read_kernel_str_bytes(text as *const u8, name) };
        }
    });
}

#[raw_tracepoint]
pub fn softirq_entry(_: RawTracePointContext) {
    enter(SOFT);
}

#[raw_tracepoint]
pub fn softirq_exit(context: RawTracePointContext) {
    leave(SOFT, kind::SOFT_IRQ, context.arg(0), |_| ());
}

/// A tracepoint cannot tell its program its name, so each of `VECTORS` has a program of its own.
macro_rules! vector_exits {
    ($($program:ident = $index:literal),*) => {$(
        #[raw_tracepoint]
        pub fn $program(_: RawTracePointContext) {
            leave(HARD, kind::VECTOR_IRQ, $index, |_| ());
        }
    )*};
}

vector_exits!(
    local_timer_exit = 0,
    call_function_exit = 1,
    call_function_single_exit = 2,
    irq_work_exit = 3
);
