//! What automatic NUMA balancing does to traced threads, and the pages that they migrate.

use aya_ebpf::macros::{btf_tracepoint, fentry, fexit, raw_tracepoint};
use aya_ebpf::programs::{BtfTracePointContext, FEntryContext, FExitContext, RawTracePointContext};
use commprobe_abi::kernel::{TaskEvent, kind, lost};
use commprobe_abi::placement::tally as sum;

use crate::output::{self, QUIETLY};
use crate::tally::{self, Begun, Call};
use crate::task::KernelTask;

/// The kernel's `TNF_FAULT_LOCAL` and `MR_NUMA_MISPLACED`.
const FAULT_WAS_LOCAL: u32 = 8;
const MISPLACED: u64 = 5;

#[fentry(function = "task_numa_work")]
pub fn numa_scan_entry(_: FEntryContext) {
    tally::begin(Call::NumaScan, 0);
}

#[fexit(function = "task_numa_work")]
pub fn numa_scan_exit(_: FExitContext) {
    let Some(begun) = tally::end(Call::NumaScan) else { return };
    output::send(lost::PLACEMENT, QUIETLY, |event: &mut TaskEvent| {
        event.kind = kind::NUMA_SCAN;
        event.cpu = output::cpu() as u16;
        event.since = begun.since;
        event.time = output::now();
        KernelTask::current().describe(&mut event.task);
    });
}

#[fentry(function = "task_numa_fault")]
pub fn numa_hint_fault(context: FEntryContext) {
    let (pages, flags): (u32, u32) = (context.arg(2), context.arg(3));
    if let Some(thread) = tally::traced_thread() {
        let is_local = flags & FAULT_WAS_LOCAL != 0;
        let kind = if is_local { sum::LOCAL_HINT_FAULTS } else { sum::REMOTE_HINT_FAULTS };
        tally::add(thread, kind, pages.into(), 0);
    }
}

#[inline(always)]
fn moved(task: KernelTask, from: u32, to: u32) {
    if task.is_traced() {
        output::send(lost::PLACEMENT, QUIETLY, |event: &mut TaskEvent| {
            event.kind = kind::NUMA_MOVE;
            event.cpu = from as u16;
            event.value = to;
            event.time = output::now();
            task.describe(&mut event.task);
        });
    }
}

#[btf_tracepoint]
pub fn sched_move_numa(context: BtfTracePointContext) {
    moved(KernelTask(context.arg(0)), context.arg(1), context.arg(2));
}

#[btf_tracepoint]
pub fn sched_swap_numa(context: BtfTracePointContext) {
    let (one, other): (u32, u32) = (context.arg(1), context.arg(3));
    moved(KernelTask(context.arg(0)), one, other);
    // Newer verifiers know that it may be null.
    let partner: *const u8 = context.arg(2);
    if !partner.is_null() {
        moved(KernelTask(partner), other, one);
    }
}

/// The reason is taken here, because its place among the end's arguments varies with the kernel.
#[raw_tracepoint]
pub fn mm_migrate_pages_start(context: RawTracePointContext) {
    tally::begin(Call::PageMigration, context.arg::<u32>(1).into());
}

#[raw_tracepoint]
pub fn mm_migrate_pages(context: RawTracePointContext) {
    let pages: u64 = context.arg(0);
    if let Some(Begun { since, arguments: [reason, _] }) = tally::end(Call::PageMigration)
        && let Some(thread) = tally::traced_thread()
    {
        let kind =
            if reason == MISPLACED { sum::BALANCING_MIGRATIONS } else { sum::OTHER_MIGRATIONS };
        tally::add(thread, kind, pages, output::now().saturating_sub(since));
    }
}
