//! Reading the kernel's tasks at offsets from its BTF, and the set of traced processes.

use aya_ebpf::Global;
use aya_ebpf::bindings::BPF_F_MMAPABLE;
use aya_ebpf::helpers::generated::{
    bpf_get_current_task, bpf_get_current_task_btf, bpf_task_pt_regs,
};
use aya_ebpf::helpers::{bpf_probe_read_kernel, bpf_probe_read_kernel_buf};
use aya_ebpf::macros::map;
use aya_ebpf::maps::Array;
use commprobe_abi::Plain;
use commprobe_abi::kernel::{ABSENT, Offsets, PID_LIMIT, Task};

#[cfg(bpf_target_arch = "aarch64")]
const SCHED_YIELD: u32 = 124;
#[cfg(not(bpf_target_arch = "aarch64"))]
const SCHED_YIELD: u32 = 24;

#[unsafe(no_mangle)]
static OFFSETS: Global<Offsets> = Global::new(Offsets {
    task_pid: ABSENT,
    task_tgid: ABSENT,
    task_comm: ABSENT,
    task_state: ABSENT,
    task_wake_cpu: ABSENT,
    task_cfs_rq: ABSENT,
    cfs_rq_throttle_count: ABSENT,
    irqaction_name: ABSENT,
    regs_syscall: ABSENT,
    task_exit_code: ABSENT,
    task_signal: ABSENT,
    signal_live: ABSENT,
    task_cpus_mask: ABSENT,
    task_on_cpu: ABSENT,
    task_nvcsw: ABSENT,
    task_nivcsw: ABSENT,
    task_clear_child_tid: ABSENT,
    task_utask: ABSENT,
    task_stack: ABSENT,
    utask_returns: ABSENT,
    return_address: ABSENT,
    device_name: ABSENT,
    pci_dev_name: ABSENT,
    pci_bus_self: ABSENT,
    pci_bus_speed: ABSENT,
    pci_bus_max_speed: ABSENT,
    sock_addresses: ABSENT,
    sock_ports: ABSENT,
    sock_family: ABSENT,
    sock_v6_peer: ABSENT,
    tcp_write_seq: ABSENT,
    tcp_copied_seq: ABSENT,
    tcp_rcv_nxt: ABSENT,
    skb_len: ABSENT,
    skb_data: ABSENT,
    msg_flags: ABSENT,
});

/// Loads one offset. The data is frozen, so the verifier treats it as a constant.
macro_rules! offset {
    ($field:ident) => {
        $crate::task::offset_at(core::mem::offset_of!(commprobe_abi::kernel::Offsets, $field))
    };
}
pub(crate) use offset;

#[inline(always)]
pub fn offset_at(position: usize) -> u32 {
    // SAFETY: `offset!` passes the position of a `u32` inside the transparent global.
    unsafe { (&raw const OFFSETS).byte_add(position).cast::<u32>().read_volatile() }
}

/// A byte for each pid: every switch on the host looks here, and a hash would cost more.
#[map]
static TRACED: Array<[u8; PID_LIMIT]> = Array::with_max_entries(1, BPF_F_MMAPABLE);

#[inline(always)]
fn traced_byte(pid: u32) -> Option<*mut u8> {
    Some(TRACED.get_ptr_mut(0)?.cast::<u8>().wrapping_add(pid as usize % PID_LIMIT))
}

#[inline(always)]
pub fn is_traced(pid: u32) -> bool {
    // SAFETY: the byte lies inside the map's value.
    traced_byte(pid).is_some_and(|byte| unsafe { *byte } != 0)
}

#[inline(always)]
pub fn set_traced(pid: u32, traced: bool) {
    if let Some(byte) = traced_byte(pid) {
        // SAFETY: the byte lies inside the map's value.
        unsafe { *byte = traced as u8 };
    }
}

/// A traced process's byte, once it has called NCCL.
const CALLS_NCCL: u8 = 2;

#[inline(always)]
pub fn calls_nccl(pid: u32) -> bool {
    // SAFETY: the byte lies inside the map's value.
    traced_byte(pid).is_some_and(|byte| unsafe { *byte } == CALLS_NCCL)
}

#[inline(always)]
pub fn note_nccl_call(pid: u32) {
    if let Some(byte) = traced_byte(pid).filter(|_| is_traced(pid)) {
        // SAFETY: the byte lies inside the map's value.
        unsafe { *byte = CALLS_NCCL };
    }
}

#[inline(always)]
pub fn read_field<T: Plain>(base: u64, offset: u32) -> Option<T> {
    if offset == ABSENT {
        return None;
    }
    // SAFETY: the helper checks the address.
    unsafe { bpf_probe_read_kernel(base.wrapping_add(offset as u64) as *const T) }.ok()
}

/// x86-64 keeps a task's registers at the top of its kernel stack.
const REGISTERS_IN_STACK: u64 = 16_384 - 168;

/// The verifier drops the branch that is not taken, with any helper that it does not know.
#[inline(always)]
fn has_task_helpers() -> bool {
    offset!(task_stack) == ABSENT
}

/// A `task_struct` whose type the verifier knows, so that it allows plain loads from it.
#[derive(Clone, Copy)]
pub struct KernelTask(pub *const u8);

impl KernelTask {
    #[inline(always)]
    pub fn current() -> Self {
        // SAFETY: the helpers take no arguments.
        unsafe {
            match has_task_helpers() {
                true => Self(bpf_get_current_task_btf().cast()),
                false => Self(bpf_get_current_task() as *const u8),
            }
        }
    }

    #[inline(always)]
    fn word(self, offset: u32) -> u32 {
        if !has_task_helpers() {
            return read_field(self.0 as u64, offset).unwrap_or(0);
        }
        // SAFETY: the verifier checks the offset against the kernel's BTF.
        unsafe { self.0.add(offset as usize).cast::<u32>().read_volatile() }
    }

    #[inline(always)]
    pub fn pid(self) -> u32 {
        self.word(offset!(task_tgid))
    }

    #[inline(always)]
    pub fn tid(self) -> u32 {
        self.word(offset!(task_pid))
    }

    #[inline(always)]
    pub fn is_traced(self) -> bool {
        is_traced(self.pid())
    }

    #[inline(always)]
    pub fn state(self) -> u32 {
        self.word(offset!(task_state))
    }

    #[inline(always)]
    pub fn is_runnable(self) -> bool {
        self.state() == 0
    }

    /// Where its registers were saved as it last entered the kernel.
    #[inline(always)]
    pub fn registers(self) -> u64 {
        if !has_task_helpers() {
            let stack = read_field::<u64>(self.0 as u64, offset!(task_stack));
            return stack.unwrap_or(0).wrapping_add(REGISTERS_IN_STACK);
        }
        // SAFETY: the pointer is a task that the verifier knows.
        unsafe { bpf_task_pt_regs(self.0.cast_mut().cast()) as u64 }
    }

    /// As `wait` gives it.
    #[inline(always)]
    pub fn exit_status(self) -> u32 {
        self.word(offset!(task_exit_code))
    }

    /// Whether all the threads of its process have begun to exit. The first may be long gone.
    #[inline(always)]
    pub fn is_last_to_exit(self) -> bool {
        let signal = read_field::<u64>(self.0 as u64, offset!(task_signal));
        signal.and_then(|signal| read_field::<i32>(signal, offset!(signal_live))) == Some(0)
    }

    /// The CPU that the task is queued on, or last ran on. Unlike `cpu`, it never changed struct.
    #[inline(always)]
    pub fn cpu(self) -> u32 {
        self.word(offset!(task_wake_cpu))
    }

    /// Whether its cgroup, or one above it, has used up its CPU quota.
    #[inline(always)]
    pub fn is_throttled(self) -> bool {
        read_field::<u64>(self.0 as u64, offset!(task_cfs_rq))
            .and_then(|queue| read_field::<i32>(queue, offset!(cfs_rq_throttle_count)))
            .is_some_and(|count| count > 0)
    }

    /// The scheduler does not tell a yield from a preemption on the way back to user space.
    #[inline(always)]
    pub fn is_yielding(self) -> bool {
        read_field::<u32>(self.registers(), offset!(regs_syscall)) == Some(SCHED_YIELD)
    }

    #[inline(always)]
    pub fn describe(self, task: &mut Task) {
        task.pid = self.pid();
        task.tid = self.tid();
        let name = self.0.wrapping_add(offset!(task_comm) as usize);
        // SAFETY: the helper checks the address. The name stays empty if it fails.
        let _ = unsafe { bpf_probe_read_kernel_buf(name, &mut task.name) };
    }
}
