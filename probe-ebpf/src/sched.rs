//! Switches, wake-ups, migrations and the lifetime of traced tasks.

use aya_ebpf::macros::{btf_tracepoint, map};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::BtfTracePointContext;
use aya_log_ebpf::debug;
use commprobe_abi::kernel::{TaskEvent, WATCHED_SWITCHES, kind, leave, lost};

use crate::output::{self, QUIETLY, URGENTLY};
use crate::task::{KernelTask, set_traced};

/// The switches left to send on each CPU, a cache line apart.
#[map]
static WATCH: Array<[u64; 8]> = Array::with_max_entries(8192, 0);

#[inline(always)]
fn set_watch(cpu: u32, switches: u64) {
    if let Some(watch) = WATCH.get_ptr_mut(cpu) {
        // SAFETY: the pointer is to a map value. A race only changes how many switches are sent.
        unsafe { (*watch)[0] = switches };
    }
}

#[inline(always)]
fn send(kind: u16, urgency: u64, task: KernelTask, fill: impl FnOnce(&mut TaskEvent)) {
    output::send(lost::SCHED, urgency, |event: &mut TaskEvent| {
        event.kind = kind;
        event.time = output::now();
        event.cpu = output::cpu() as u16;
        task.describe(&mut event.task);
        fill(event);
    });
}

#[inline(always)]
fn why_leaving(task: KernelTask, preempted: bool) -> u32 {
    if !preempted && !task.is_runnable() {
        leave::SLEPT
    } else if task.is_throttled() {
        leave::THROTTLED
    } else if !preempted && task.is_yielding() {
        leave::YIELDED
    } else {
        leave::PREEMPTED
    }
}

#[btf_tracepoint]
pub fn sched_switch(context: BtfTracePointContext) {
    let (previous, next) = (KernelTask(context.arg(1)), KernelTask(context.arg(2)));
    let cpu = output::cpu();
    let remaining = if previous.is_traced() || next.is_traced() {
        WATCHED_SWITCHES
    } else {
        match WATCH.get(cpu) {
            Some([watch, ..]) if *watch > 0 => *watch - 1,
            _ => return,
        }
    };
    set_watch(cpu, if next.tid() == 0 { 0 } else { remaining });
    let preempted = context.arg::<u64>(0) as u8 != 0;
    send(kind::SWITCH, QUIETLY, previous, |event| {
        event.value = why_leaving(previous, preempted);
        next.describe(&mut event.other);
    });
}

#[btf_tracepoint]
pub fn sched_waking(context: BtfTracePointContext) {
    let task = KernelTask(context.arg(0));
    if task.is_traced() {
        set_watch(task.cpu(), WATCHED_SWITCHES);
        send(kind::WAKE, QUIETLY, task, |event| {
            event.cpu = task.cpu() as u16;
            event.value = task.is_throttled() as u32;
        });
    }
}

#[btf_tracepoint]
pub fn sched_migrate_task(context: BtfTracePointContext) {
    let (task, to): (_, u32) = (KernelTask(context.arg(0)), context.arg(1));
    // The tracepoint also fires when a task is put back where it was.
    if task.is_traced() && task.cpu() != to {
        set_watch(to, WATCHED_SWITCHES);
        send(kind::MIGRATE, QUIETLY, task, |event| {
            event.cpu = task.cpu() as u16;
            event.value = to;
        });
    }
}

#[btf_tracepoint]
pub fn task_newtask(context: BtfTracePointContext) {
    let (parent, child) = (KernelTask::current(), KernelTask(context.arg(0)));
    let traced = parent.is_traced();
    let is_process = child.pid() == child.tid();
    if is_process {
        // Clearing matters too: the pid may have belonged to a traced process.
        set_traced(child.pid(), traced);
    }
    if traced {
        send(kind::SPAWN, URGENTLY, child, |event| parent.describe(&mut event.other));
        debug!(&context, "following task {} of process {}", child.tid(), child.pid());
    }
}

#[btf_tracepoint]
pub fn sched_process_exec(context: BtfTracePointContext) {
    let task = KernelTask(context.arg(0));
    if task.is_traced() {
        send(kind::EXEC, URGENTLY, task, |_| ());
    }
}

#[btf_tracepoint]
pub fn sched_process_exit(context: BtfTracePointContext) {
    let task = KernelTask(context.arg(0));
    if task.is_traced() {
        send(kind::EXIT, QUIETLY, task, |event| {
            event.value = task.exit_status();
            if task.is_last_to_exit() {
                task.describe(&mut event.other);
            }
        });
    }
}
