//! What the eBPF programs send to the recorder, and how it configures them.

use crate::call::Call;
use crate::queue_pair::QueuePair;

/// The kernel's largest possible `pid_max`.
pub const PID_LIMIT: usize = 1 << 22;

/// While a traced thread may be waiting for a CPU, this many switches between other tasks are sent
/// too, so that each task that kept it waiting can be named.
pub const WATCHED_SWITCHES: u64 = 32;

/// The first field of every event.
pub mod kind {
    /// `task` left the CPU to `other`. `value` is a [`leave`](super::leave).
    pub const SWITCH: u16 = 1;
    /// `task` was woken. `value` is 1 if its cgroup is throttled.
    pub const WAKE: u16 = 2;
    /// `task` moves from `cpu` to the CPU in `value`.
    pub const MIGRATE: u16 = 3;
    /// Interrupt `value`, named by `other`, held `task`'s CPU from `since`.
    pub const DEVICE_IRQ: u16 = 4;
    /// As above, for one of the CPU's own vectors: an index into [`super::VECTORS`].
    pub const VECTOR_IRQ: u16 = 5;
    /// As above, for a soft interrupt.
    pub const SOFT_IRQ: u16 = 6;
    /// `other` created `task`.
    pub const SPAWN: u16 = 7;
    pub const EXEC: u16 = 8;
    /// `value` is the status that `wait` would give. If the process ends with it, `other` is `task`.
    pub const EXIT: u16 = 9;
    /// A [`CallEvent`](super::CallEvent).
    pub const CALL: u16 = 10;
    /// A [`QueuePairEvent`](super::QueuePairEvent).
    pub const QUEUE_PAIR: u16 = 11;
    /// `task` asked libibverbs for its devices.
    pub const USES_VERBS: u16 = 12;
    /// `task` was inside NUMA balancing's scan from `since`.
    pub const NUMA_SCAN: u16 = 13;
    /// NUMA balancing chose to move `task` from `cpu` to the CPU in `value`.
    pub const NUMA_MOVE: u16 = 14;
    /// A [`MaskEvent`](crate::placement::MaskEvent).
    pub const MASK: u16 = 15;
    /// These two are a [`RegionEvent`](crate::placement::RegionEvent).
    pub const REGISTRATION: u16 = 16;
    pub const PINNED_QUEUE: u16 = 17;
    /// These four are a [`DeviceEvent`](crate::placement::DeviceEvent). Here `code` is the status
    /// register, and the first value the severity.
    pub const PCIE_ERROR: u16 = 18;
    /// `code` is the width, and the values are the present and the highest `pci_bus_speed`.
    pub const PCIE_LINK: u16 = 19;
    /// `code` is a `pci_hotplug_event`.
    pub const HOT_PLUG: u16 = 20;
    /// `code` is 1 for a write, and the first value is the address.
    pub const IOMMU_FAULT: u16 = 21;
    /// A [`TcpEvent`](crate::tcp::TcpEvent).
    pub const TCP: u16 = 22;
}

/// Why a thread left its CPU.
pub mod leave {
    pub const PREEMPTED: u32 = 0;
    pub const YIELDED: u32 = 1;
    pub const SLEPT: u32 = 2;
    pub const THROTTLED: u32 = 3;
}

/// x86's local interrupts. Each has an `_entry` and an `_exit` tracepoint.
pub const VECTORS: [&str; 4] = ["local_timer", "call_function", "call_function_single", "irq_work"];

/// Indices into the per-CPU array of events that were lost.
pub mod lost {
    pub const SCHED: u32 = 0;
    pub const VERBS: u32 = 1;
    pub const PLACEMENT: u32 = 2;
    pub const TCP: u32 = 3;
    pub const COUNT: u32 = 4;
}

/// In [`Offsets`], a field that this kernel lacks.
pub const ABSENT: u32 = u32::MAX;

plain! {
    /// Byte offsets in the running kernel's structs, from its BTF.
    struct Offsets {
        task_pid: u32,
        task_tgid: u32,
        task_comm: u32,
        task_state: u32,
        task_wake_cpu: u32,
        task_cfs_rq: u32,
        cfs_rq_throttle_count: u32,
        irqaction_name: u32,
        regs_syscall: u32,
        task_exit_code: u32,
        task_signal: u32,
        signal_live: u32,
        task_cpus_mask: u32,
        task_on_cpu: u32,
        task_nvcsw: u32,
        task_nivcsw: u32,
        task_clear_child_tid: u32,
        task_utask: u32,
        /// Only for a kernel before 5.15, which lacks the helpers for tasks.
        task_stack: u32,
        utask_returns: u32,
        return_address: u32,
        device_name: u32,
        pci_dev_name: u32,
        pci_bus_self: u32,
        pci_bus_speed: u32,
        pci_bus_max_speed: u32,
        sock_addresses: u32,
        sock_ports: u32,
        sock_family: u32,
        sock_v6_peer: u32,
        tcp_write_seq: u32,
        tcp_copied_seq: u32,
        tcp_rcv_nxt: u32,
        skb_len: u32,
        skb_data: u32,
        msg_flags: u32,
    }

    struct Task[24] { pid: u32, tid: u32, name: [u8; 16] }

    struct TaskEvent[72] {
        kind: u16,
        cpu: u16,
        value: u32,
        time: u64,
        since: u64,
        task: Task,
        other: Task,
    }

    struct CallEvent[64] { kind: u16, _padding: [u16; 3], pid: u32, tid: u32, call: Call }

    struct QueuePairEvent[152] {
        kind: u16,
        _padding: [u16; 3],
        pid: u32,
        tid: u32,
        time: u64,
        queue_pair: QueuePair,
    }
}
