//! One thing that a job's thread did. Uprobes, the tap and step marks all write this record.

use crate::verbs::{self, Address, SendWrHead, Wc};

/// What a [`Call`] is, and what its fields then hold.
pub mod kind {
    /// A send request. `since`..`time` is the post call.
    pub const POST: u8 = 1;
    /// A receive request. `bytes` is its number of buffers.
    pub const POST_RECV: u8 = 2;
    /// A completion. `since` is the last poll that drained the queue, `flags` the status.
    pub const COMPLETION: u8 = 3;
    /// A completion of the extended API, whose queue pair is unknown: `queue` is the CQ.
    pub const BARE_COMPLETION: u8 = 4;
    /// `id` polls found nothing since the last such record.
    pub const EMPTY_POLLS: u8 = 5;
    /// The `ibv_wr_*` API began a request.
    pub const STAGE: u8 = 6;
    /// The `ibv_wr_*` API gave the last request its `bytes`.
    pub const STAGE_BYTES: u8 = 7;
    /// The staged requests were posted, from `since` to `time`.
    pub const COMMIT: u8 = 8;
    /// The staged requests were dropped.
    pub const ABORT: u8 = 9;
    /// Mark: the next post's data and peer have been ready from `since`.
    pub const READY: u8 = 10;
    /// Mark: the oldest received transfer was flushed, from `since` to `time`.
    pub const FLUSH: u8 = 11;
    /// Mark: this thread took the oldest flushed transfer.
    pub const HANDOFF: u8 = 12;
    /// Mark: a spinning thread made no progress from `since` to `time`.
    pub const HICCUP: u8 = 13;
    /// NCCL began collective `id`, number `bytes` of communicator `queue`. `opcode` is its function,
    /// and `flags` its algorithm and protocol, four bits each. An odd `id` is point-to-point.
    /// `immediate` is the rank there. `since` is no time but the job's rank, and the flags of `nccl::member`.
    pub const COLLECTIVE: u8 = 14;
    /// NCCL's proxy took up operation `id` of collective `queue`, on channel `opcode`, between rank
    /// `immediate` and peer `bytes`. `since` is no time but the communicator. An odd `id` sends.
    pub const PROXY_OP: u8 = 15;
    pub const PROXY_OP_END: u8 = 16;
    /// Step `id` entered state `opcode`. For a send that was just posted, `since` is when that began.
    pub const STEP_STATE: u8 = 17;
    /// The next request on `queue` belongs to step `id`.
    pub const LABEL: u8 = 18;
    /// The tap set itself up from `since` to `time`. It may come before a record of an earlier time.
    pub const SETUP: u8 = 19;
    /// The thread's records from `since` to `time` were dropped.
    pub const GAP: u8 = 20;
    /// Mark: transfer `id` was handed to its transport, from `since` to `time`.
    pub const SENT: u8 = 21;
    /// Mark: the sender learned that transfer `id` had arrived. `since` is its last look in vain.
    pub const ACKNOWLEDGED: u8 = 22;
    /// Mark: the receiver found transfer `id`. `since` is its last look in vain.
    pub const RECEIVED: u8 = 23;
    /// The thread entered operation `opcode` of backend `flags`, with `id` bytes, among `immediate` ranks or 0.
    pub const CALL_BEGIN: u8 = 24;
    pub const CALL_END: u8 = 25;
    /// The thread's next collective has `queue` bytes and `immediate` ranks, each 0 if unknown.
    pub const COLLECTIVE_SIZE: u8 = 26;
    /// The kernel of collective `id` began, or if `opcode` is 1 ended, at `queue` on its GPU's clock.
    pub const KERNEL: u8 = 27;
    /// libfabric's endpoint `queue` took a transfer with context `id` for address `immediate`, from `since` to `time`.
    pub const FABRIC_POST: u8 = 28;
    /// A completion of context `id` was read. `since` is the last read that drained the queue.
    pub const FABRIC_COMPLETION: u8 = 29;
    /// Python began or ended a collection of garbage.
    pub const GC_BEGIN: u8 = 30;
    pub const GC_END: u8 = 31;
}

/// Bits of [`Call::flags`].
pub mod flag {
    /// A completion, or a mark of its acknowledgement, will follow.
    pub const SIGNALLED: u8 = 1;
    /// The same call posted a further request.
    pub const CHAINED: u8 = 2;
    /// On a step's state, `bytes` is its size.
    pub const SIZED: u8 = 4;
}

pub const UNKNOWN_CPU: u16 = u16::MAX;

plain! {
    struct Call[48] {
        time: u64,
        since: u64,
        /// The work request's id.
        id: u64,
        /// A [`queue_key`].
        queue: u64,
        bytes: u32,
        immediate: u32,
        kind: u8,
        opcode: u8,
        flags: u8,
        _reserved: u8,
        cpu: u16,
        _padding: u16,
    }
}

/// Names a queue pair inside its process. The 24-bit number alone is unique only on one device.
#[inline(always)]
pub const fn queue_key(context: Address, qp_num: u32) -> u64 {
    (context >> 4) << 24 | (qp_num & 0xff_ffff) as u64
}

impl Call {
    #[inline(always)]
    pub const fn new(kind: u8, queue: u64, since: u64, time: u64) -> Self {
        Self {
            time,
            since,
            id: 0,
            queue,
            bytes: 0,
            immediate: 0,
            kind,
            opcode: 0,
            flags: 0,
            _reserved: 0,
            cpu: UNKNOWN_CPU,
            _padding: 0,
        }
    }

    /// Describes a request that is being posted or staged.
    #[inline(always)]
    pub const fn with_request(self, wr_id: u64, opcode: u32, send_flags: u32, imm: u32) -> Self {
        // Without an immediate the field holds a key or stale memory, which no trace should keep.
        let has_immediate =
            opcode == verbs::WR_RDMA_WRITE_WITH_IMM || opcode == verbs::WR_SEND_WITH_IMM;
        Self {
            id: wr_id,
            opcode: opcode as u8,
            immediate: if has_immediate { imm } else { 0 },
            flags: if send_flags & verbs::SEND_SIGNALED != 0 { flag::SIGNALLED } else { 0 },
            ..self
        }
    }

    /// Describes one request of a chain that was accepted up to, but not including, `end`.
    #[inline(always)]
    pub const fn with_send(self, request: &SendWrHead, bytes: u32, end: Address) -> Self {
        let mut call =
            self.with_request(request.wr_id, request.opcode, request.send_flags, request.imm_data);
        call.bytes = bytes;
        if request.next != end && request.next != 0 {
            call.flags |= flag::CHAINED;
        }
        call
    }

    #[inline(always)]
    pub const fn completion(context: Address, wc: &Wc, drained: u64, time: u64) -> Self {
        let mut call = Self::new(kind::COMPLETION, queue_key(context, wc.qp_num), drained, time);
        call.id = wc.wr_id;
        call.flags = wc.status as u8;
        // A failed completion defines no other field, and mlx5 leaves a send's length stale.
        if wc.status == 0 {
            call.opcode = wc.opcode as u8;
            if wc.opcode & verbs::WC_RECV != 0 {
                call.bytes = wc.byte_len;
            }
            if wc.opcode == verbs::WC_RECV_RDMA_WITH_IMM {
                call.immediate = wc.imm_data;
            }
        }
        call
    }
}
