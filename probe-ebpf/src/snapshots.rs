//! A thread's registers, taken without stopping it. The stack sampler runs both programs itself.

use aya_ebpf::helpers::bpf_probe_read_user_buf;
use aya_ebpf::helpers::generated::bpf_seq_write;
use aya_ebpf::macros::{map, raw_tracepoint};
use aya_ebpf::maps::Array;
use aya_ebpf::programs::RawTracePointContext;
use commprobe_abi::Plain;
use commprobe_abi::snapshot::{COPIED_BYTES, Interrupted, PIECE_BYTES, Snapshot};

use crate::output;
use crate::task::{KernelTask, offset, read_field};

/// In `pt_regs`: the program counter, the stack and frame pointers, the link register, and a
/// system call's first argument.
#[cfg(bpf_target_arch = "aarch64")]
const REGISTERS: [u32; 5] = [256, 248, 232, 240, 272];
#[cfg(not(bpf_target_arch = "aarch64"))]
const REGISTERS: [u32; 5] = [128, 152, 32, commprobe_abi::kernel::ABSENT, 112];

#[map]
static INTERRUPTED: Array<Interrupted> = Array::with_max_entries(1, 0);

#[inline(always)]
fn word<T: Plain + Default>(base: u64, offset: u32) -> T {
    read_field(base, offset).unwrap_or_default()
}

#[inline(always)]
fn snapshot(task: KernelTask) -> Snapshot {
    let (base, registers, [pc, sp, fp, lr, argument]) =
        (task.0 as u64, task.registers(), REGISTERS);
    let returns = word(word(base, offset!(task_utask)), offset!(utask_returns));
    let switches: [u64; 2] = [word(base, offset!(task_nvcsw)), word(base, offset!(task_nivcsw))];
    Snapshot {
        time: output::now(),
        tid: task.tid(),
        state: task.state(),
        on_cpu: word::<u8>(base, offset!(task_on_cpu)).into(),
        cpu: task.cpu(),
        switches: switches[0].wrapping_add(switches[1]),
        pc: word(registers, pc),
        sp: word(registers, sp),
        fp: word(registers, fp),
        lr: word(registers, lr),
        syscall: read_field(registers, offset!(regs_syscall)).unwrap_or(-1),
        has_null_argument: (word::<u64>(registers, argument) == 0).into(),
        tid_address: word(base, offset!(task_clear_child_tid)),
        probed_return: if returns == 0 { 0 } else { word(returns, offset!(return_address)) },
        copied_bytes: 0,
    }
}

/// The kernel's `bpf_iter__task`.
#[repr(C)]
struct TaskContext {
    /// Its first field is the output.
    meta: *const *mut core::ffi::c_void,
    task: *const u8,
}

#[unsafe(no_mangle)]
#[unsafe(link_section = "iter/task")]
extern "C" fn look_at_thread(context: *const TaskContext) -> i32 {
    // SAFETY: the verifier checks each load against the kernel's BTF.
    let (output, task) = unsafe { (*(*context).meta, KernelTask((*context).task)) };
    if !task.0.is_null() && task.is_traced() {
        let snapshot = snapshot(task);
        let bytes = size_of::<Snapshot>() as u32;
        // SAFETY: the value has that many bytes.
        unsafe { bpf_seq_write(output.cast(), (&raw const snapshot).cast(), bytes) };
    }
    0
}

/// It runs in an interrupt on the thread's CPU, so the registers and the stack agree.
#[raw_tracepoint]
pub fn interrupt_thread(_: RawTracePointContext) {
    // SAFETY: the pointer is to a map value, which only the waiting sampler reads.
    let Some(slot) = INTERRUPTED.get_ptr_mut(0).map(|slot| unsafe { &mut *slot }) else { return };
    let task = KernelTask::current();
    if !task.is_traced() {
        slot.thread.tid = 0;
        return;
    }
    slot.thread = snapshot(task);
    for start in (0..COPIED_BYTES / PIECE_BYTES).map(|piece| piece * PIECE_BYTES) {
        let from = slot.thread.copied_from().wrapping_add(start as u64) as *const u8;
        // SAFETY: the helper checks the address.
        if unsafe { bpf_probe_read_user_buf(from, &mut slot.stack[start..][..PIECE_BYTES]) }
            .is_err()
        {
            break;
        }
        slot.thread.copied_bytes += PIECE_BYTES as u64;
    }
}
