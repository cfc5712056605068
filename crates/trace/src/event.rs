//! The timed part of a trace.

use commprobe_abi::call::{Call, flag, kind};
use commprobe_abi::verbs::WC_RECV;

use crate::{CallBegin, ConnectionId, Pid, Tid, Timestamp};

pub const UNKNOWN_CPU: u16 = u16::MAX;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Event {
    /// When it happened. Something that lasted is placed at its end, and began at its `since`.
    pub time: Timestamp,
    pub tid: Tid,
    pub cpu: u16,
    pub kind: EventKind,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum EventKind {
    Post(Post),
    PostRecv {
        qp: ConnectionId,
        wr_id: u64,
        buffers: u32,
    },
    Completion(Completion),
    /// A completion of which only these fields were visible, on the CQ with this number.
    BareCompletion {
        cq: u32,
        drained: Timestamp,
        wr_id: u64,
        status: u8,
    },
    EmptyPolls {
        count: u64,
    },
    /// The data and the peer of the next post were ready at `since`.
    Ready {
        qp: ConnectionId,
        since: Timestamp,
    },
    Flush {
        qp: ConnectionId,
        since: Timestamp,
    },
    /// The consumer took the oldest flushed transfer.
    Handoff {
        qp: ConnectionId,
    },
    /// A spinning thread made no progress.
    Hiccup {
        since: Timestamp,
    },
    /// The tap held the thread up to set itself up.
    Setup {
        since: Timestamp,
    },
    Switch {
        next: Tid,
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
        since: Timestamp,
    },
    Spawn,
    Exit,
    /// The thread existed when tracing began.
    Found {
        runnable: bool,
    },
    /// Some of the scheduler's events from now to `until` are missing.
    SchedGap {
        until: Timestamp,
    },
    /// Some verbs events or marks from now to `until` are missing.
    CallGap {
        pid: Pid,
        until: Timestamp,
    },
    /// From now to `until` the recorder was behind, and the tap only summed the process's transfers.
    Summing {
        pid: Pid,
        until: Timestamp,
    },
    SummedTransfers(SummedTransfers),
    /// The uprobes have all been put in place, or are about to be taken away.
    Window {
        open: bool,
    },
    /// The thread entered a collective library's function. One that it had not left ends unseen.
    CallBegin(CallBegin),
    CallEnd,
    /// The probes on those functions were taken away to keep within their budget, or are back.
    CallsWatched {
        on: bool,
    },
    Collective(Collective),
    /// Of the thread's next collective.
    CollectiveSize {
        bytes: Option<u64>,
        ranks: Option<u32>,
    },
    /// A proxy found that a collective's kernel had begun or ended, at this time on its GPU's clock.
    Kernel {
        collective: u64,
        gpu_ns: u64,
        has_ended: bool,
    },
    ProxyOp(ProxyOp),
    /// One of NCCL's steps entered a state of `commprobe_abi::nccl::state`.
    StepState {
        op: u32,
        step: u32,
        state: u8,
        /// What was received, in the state that follows the receipt.
        bytes: Option<u32>,
    },
    Message(Message),
    Mark(Mark),
    Tcp(Tcp),
    /// The probes on TCP were paused to keep within their budget, or are back.
    TcpWatched {
        on: bool,
    },
    /// The next data post or receive on `qp` belongs to this step.
    Label {
        qp: ConnectionId,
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
        since: Timestamp,
    },
    /// NUMA balancing chose to move the thread.
    NumaMove {
        to: u16,
    },
    /// The thread registered memory with an RDMA device.
    Registration {
        since: Timestamp,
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

/// What a queue pair did since the last such event, and has no other event.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct SummedTransfers {
    pub qp: ConnectionId,
    /// NCCL's clear-to-sends and flushes are among them.
    pub sent: u64,
    pub sent_bytes: u64,
    pub received: u64,
}

/// NCCL began a collective of a [`CollectiveKind`](super::CollectiveKind).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Collective {
    /// Odd for a point-to-point operation, whose `sequence` counts those between its two ranks.
    pub id: u64,
    pub kind: u32,
    pub sequence: u32,
    pub member: Option<Member>,
}

/// Who began a collective.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct Member {
    /// In the communicator.
    pub rank: u32,
    pub job_rank: Option<u32>,
    /// The communicator's ranks are the job's.
    pub numbers_as_job: bool,
    /// Its process has other ranks too.
    pub shares_process: bool,
    /// The communicator has ranks on other hosts.
    pub spans_hosts: bool,
}

/// One of NCCL's steps got further on a [`NetEnd`](super::NetEnd).
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Message {
    pub end: ConnectionId,
    pub stage: Stage,
    pub op: u32,
    pub step: u32,
    pub bytes: Option<u32>,
    /// When the call that sent it began.
    pub since: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Stage {
    /// The transport took it on.
    Sent,
    /// The transport is done with the sender's buffer, which says nothing of the receiver.
    Left,
    /// The receiver asked for it.
    Expected,
    Received,
}

impl Stage {
    /// In the order of their codes in the file.
    pub const ALL: [Self; 4] = [Self::Sent, Self::Left, Self::Expected, Self::Received];
}

/// `commprobe_abi::tcp::stage` says what its fields hold.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Tcp {
    pub end: ConnectionId,
    pub stage: TcpStage,
    pub sequence: u32,
    pub bytes: u32,
    pub since: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum TcpStage {
    Sent,
    Read,
    Retransmitted,
}

impl TcpStage {
    /// In the order of their codes, in the kernel's events and in the file.
    pub const ALL: [Self; 3] = [Self::Sent, Self::Read, Self::Retransmitted];
}

/// A numbered transfer of one of commprobe's own collectives, or of libfabric.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Mark {
    pub end: ConnectionId,
    pub kind: MarkKind,
    /// Both ends count a connection's transfers from 0.
    pub number: u64,
    pub bytes: u32,
    /// When the sending began, or when the thread last looked for the transfer in vain.
    pub since: Timestamp,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum MarkKind {
    /// The transport will not say when it has arrived.
    Sent,
    SentWithAck,
    Acknowledged,
    Received,
}

impl MarkKind {
    /// In the order of their codes in the file.
    pub const ALL: [Self; 4] = [Self::Sent, Self::SentWithAck, Self::Acknowledged, Self::Received];

    pub fn is_send(self) -> bool {
        matches!(self, Self::Sent | Self::SentWithAck)
    }
}

impl EventKind {
    /// Absent unless the record is a mark.
    #[inline]
    pub fn of_mark(end: ConnectionId, call: &Call) -> Option<Self> {
        let Call { id: number, bytes, .. } = *call;
        let since = Timestamp(call.since);
        let kind = match call.kind {
            kind::READY => return Some(Self::Ready { qp: end, since }),
            kind::FLUSH => return Some(Self::Flush { qp: end, since }),
            kind::HANDOFF => return Some(Self::Handoff { qp: end }),
            kind::SENT if call.flags & flag::SIGNALLED == 0 => MarkKind::Sent,
            kind::SENT => MarkKind::SentWithAck,
            kind::ACKNOWLEDGED => MarkKind::Acknowledged,
            kind::RECEIVED => MarkKind::Received,
            _ => return None,
        };
        Some(Self::Mark(Mark { end, kind, number, bytes, since }))
    }

    /// Whether it begins or ends a transfer, on any kind of path.
    #[inline]
    pub fn moves_a_transfer(&self) -> bool {
        match self {
            Self::Message(message) => message.stage != Stage::Expected,
            Self::Post(_) | Self::Completion(_) | Self::BareCompletion { .. } | Self::Mark(_) => {
                true
            }
            _ => false,
        }
    }
}

/// A proxy's part in a collective: the steps of one channel, to or from one peer.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub struct ProxyOp {
    pub op: u32,
    /// 0 if it is not known.
    pub collective: u64,
    /// Its hash, or 0.
    pub communicator: u64,
    pub channel: u8,
    /// Ranks in the communicator. Under PXN, `rank` is that of the data, and not the proxy's.
    pub rank: u32,
    pub peer: u32,
    pub is_send: bool,
}

/// One send request.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Post {
    pub qp: ConnectionId,
    pub since: Timestamp,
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
    pub qp: ConnectionId,
    /// The last poll that left the queue empty, if any did.
    pub drained: Timestamp,
    pub wr_id: u64,
    pub bytes: u32,
    pub immediate: u32,
    pub opcode: u8,
    pub status: u8,
}

impl Completion {
    /// The status of one that was not seen: its queue pair was found to have failed by this time.
    pub const UNSEEN_FAILURE: u8 = u8::MAX;

    #[inline]
    pub fn is_receive(&self) -> bool {
        u32::from(self.opcode) & WC_RECV != 0
    }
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
