//! The timed part of a trace. Times are nanoseconds of the host's `CLOCK_MONOTONIC`.

/// Indexes the trace's [`QueuePair`](super::QueuePair) notes.
pub type QpId = u32;

pub const UNKNOWN_CPU: u16 = u16::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Event {
    /// When it happened. Something that lasted is placed at its end, and began at its `since`.
    pub time: u64,
    pub tid: u32,
    pub cpu: u16,
    pub what: What,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum What {
    Post(Post),
    PostRecv {
        qp: QpId,
        wr_id: u64,
        buffers: u32,
    },
    Completion(Completion),
    /// A completion of which only these fields were visible, on the CQ with this number.
    BareCompletion {
        cq: u32,
        drained: u64,
        wr_id: u64,
        status: u8,
    },
    EmptyPolls {
        count: u64,
    },
    /// The data and the peer of the next post were ready at `since`.
    Ready {
        qp: QpId,
        since: u64,
    },
    Flush {
        qp: QpId,
        since: u64,
    },
    /// The consumer took the oldest flushed transfer.
    Handoff {
        qp: QpId,
    },
    /// A spinning thread made no progress.
    Hiccup {
        since: u64,
    },
    Switch {
        next: u32,
        leave: Leave,
    },
    Wake {
        throttled: bool,
    },
    Migrate {
        to: u16,
    },
    Irq {
        irq: u32,
        since: u64,
    },
    Spawn,
    Exit,
    /// The thread existed when tracing began.
    Found {
        runnable: bool,
    },
    /// Some of the scheduler's events from now to `until` are missing.
    SchedGap {
        until: u64,
    },
    /// Some verbs events or marks from now to `until` are missing. Pid 0 stands for any process.
    VerbsGap {
        pid: u32,
        until: u64,
    },
    /// The uprobes have all been put in place, or are about to be taken away.
    Window {
        open: bool,
    },
    /// NCCL began a collective of a [`CollectiveKind`](super::CollectiveKind). Point-to-point
    /// operations have an odd `id`, and no sequence number.
    Collective {
        id: u64,
        kind: u32,
        sequence: u32,
    },
    ProxyOp(ProxyOp),
    /// One of NCCL's steps entered a state of `commprobe_abi::nccl::state`.
    StepState {
        op: u32,
        step: u32,
        state: u8,
    },
    /// The next data post or receive on `qp` belongs to this step.
    Label {
        qp: QpId,
        op: u32,
        step: u32,
    },
    /// The thread may run on the CPUs of this `cpu_set` note. Unless it is `exact`, the set was
    /// read now, and may have been so for a while.
    Allowed {
        cpu_set: u32,
        exact: bool,
    },
    /// The thread was inside NUMA balancing's scan of its address space.
    NumaScan {
        since: u64,
    },
    /// NUMA balancing chose to move the thread.
    NumaMove {
        to: u16,
    },
    /// The thread registered memory with an RDMA device.
    Registration {
        since: u64,
        bytes: u64,
        failed: bool,
    },
    /// What the kernel has summed for the thread since the last such event.
    Sum {
        kind: Summed,
        count: u64,
        amount: u64,
        ns: u64,
    },
}

/// `commprobe_abi::placement::tally` says what each one counts.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Summed {
    LocalHintFaults,
    RemoteHintFaults,
    BalancingMigrations,
    OtherMigrations,
    IommuMaps,
    IommuUnmaps,
    UnlistedDeviceEvents,
}

impl Summed {
    /// In the order of their codes, in the kernel's map and in the file.
    pub const ALL: [Self; 7] = [
        Self::LocalHintFaults,
        Self::RemoteHintFaults,
        Self::BalancingMigrations,
        Self::OtherMigrations,
        Self::IommuMaps,
        Self::IommuUnmaps,
        Self::UnlistedDeviceEvents,
    ];
}

/// A proxy's part in a collective: the steps of one channel, to or from one peer.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct ProxyOp {
    pub op: u32,
    /// 0 if it is not known.
    pub collective: u64,
    pub channel: u8,
    /// Ranks in the collective's communicator.
    pub rank: u32,
    pub peer: u32,
}

/// One send request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Post {
    pub qp: QpId,
    pub since: u64,
    pub wr_id: u64,
    pub bytes: u32,
    pub immediate: u32,
    pub opcode: u8,
    pub signalled: bool,
    /// The same call posted a further request.
    pub chained: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Completion {
    pub qp: QpId,
    /// The last poll that left the queue empty, or 0.
    pub drained: u64,
    pub wr_id: u64,
    pub bytes: u32,
    pub immediate: u32,
    pub opcode: u8,
    pub status: u8,
}

/// Why a thread left its CPU.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Leave {
    Preempted,
    Yielded,
    Slept,
    Throttled,
}

impl Leave {
    /// In the order of their codes, in the kernel's events and in the file.
    pub const ALL: [Self; 4] = [Self::Preempted, Self::Yielded, Self::Slept, Self::Throttled];
}
