//! What NCCL's profiler adds: the collective behind each step, and the time in its states.

use commprobe_abi::nccl::{BROADCAST_CALL, state};
use commprobe_report::{Basis, StepSums, Tally};
use commprobe_trace::{
    Collective, CollectiveKind, Event, EventKind, Note, Pid, ProxyOp, Timestamp,
};

use super::calls::{Caller, Calls};
use super::latest::Latest;
use super::ranks::Ranks;

const MAX_KINDS: usize = 1 << 16;
/// An operation has at most this many steps under way.
const SLOTS: usize = 8;

pub const STATES: [(u8, &str); 6] = [
    (state::SEND_GPU_WAIT, "send_gpu_wait"),
    (state::SEND_PEER_WAIT, "send_peer_wait"),
    (state::SEND_WAIT, "send_wait"),
    (state::RECV_WAIT, "recv_wait"),
    (state::RECV_FLUSH_WAIT, "recv_flush_wait"),
    (state::RECV_GPU_WAIT, "recv_gpu_wait"),
];

/// Where in NCCL a step belongs.
#[derive(Clone, Copy, Debug)]
pub struct Origin {
    pub kind: Option<u32>,
    pub sequence: Option<u32>,
    /// Its hash, or 0.
    pub communicator: u64,
    pub channel: u8,
    pub rank: u32,
    pub peer: u32,
    pub step: u32,
}

/// What both ends of a connection call a collective: its kind, unless it is point-to-point, and its sequence number.
pub type Tag = (Option<u32>, u32);

#[derive(Default)]
pub struct Kind {
    pub description: CollectiveKind,
    pub communicator: u64,
    /// The GPU finds its data by flags in it, and waits for no completion.
    is_low_latency: bool,
    pub calls: u64,
    pub spans_hosts: bool,
    /// A rank ran the same collective twice, as only a CUDA graph does.
    pub is_replayed: bool,
    /// The first rank that was seen to run one, and its latest sequence number.
    witness: Option<(u32, u32)>,
    pub totals: StepSums,
    /// The part of them that only the receiver saw.
    pub receipts: StepSums,
    pub states: [Tally; STATES.len()],
}

impl Kind {
    /// It counts calls of the API, and no collectives.
    pub fn is_broadcast_call(&self) -> bool {
        self.description.function.as_deref() == Some(BROADCAST_CALL)
    }
}

struct Operation {
    origin: Origin,
    collective: u64,
    tag: Option<Tag>,
    /// Each step's number, state and since when.
    slots: [(u32, u8, Timestamp); SLOTS],
}

#[derive(Default)]
pub struct Nccl {
    pub kinds: Vec<Kind>,
    /// The kind and sequence number.
    collectives: Latest<u64, (u32, u32)>,
    operations: Latest<u32, Operation>,
}

impl Nccl {
    pub fn note(&mut self, note: &Note) {
        if let Note::CollectiveKind(kind) = note
            && kind.id as usize == self.kinds.len()
            && self.kinds.len() < MAX_KINDS
        {
            let hash = u64::from_str_radix(kind.communicator.trim_start_matches("0x"), 16);
            self.kinds.push(Kind {
                description: kind.clone(),
                communicator: hash.unwrap_or(0),
                is_low_latency: kind.protocol.as_ref().is_some_and(|name| name.starts_with("LL")),
                ..Kind::default()
            });
        }
    }

    #[inline]
    pub fn event(
        &mut self,
        event: &Event,
        pid: Option<Pid>,
        ranks: &mut Ranks,
        calls: &mut Calls,
    ) -> Option<()> {
        match event.kind {
            EventKind::Collective(Collective { id, kind: index, sequence, member }) => {
                let kind = self.kinds.get_mut(index as usize)?;
                kind.calls += 1;
                // A call of the API has no id, as an operation of an unknown collective has none.
                if id != 0 {
                    self.collectives.insert(id, (index, sequence));
                }
                let member = member?;
                kind.spans_hosts |= member.spans_hosts;
                if id & 1 == 0 && kind.witness.is_none_or(|(rank, _)| rank == member.rank) {
                    let last = kind.witness.replace((member.rank, sequence));
                    kind.is_replayed |= last.is_some_and(|(_, last)| sequence <= last);
                }
                ranks.add_member(kind.communicator, member, pid?);
                let caller = Caller {
                    rank: ranks.of_seat((kind.communicator, member.rank)),
                    pid: pid?,
                    trace: 0,
                };
                calls.enqueue(event, caller, (id, sequence), kind);
            }
            EventKind::ProxyOp(ProxyOp {
                op,
                collective,
                communicator,
                channel,
                rank,
                peer,
                is_send,
            }) => {
                let (kind, number) = self.collectives.get(&collective).copied().unzip();
                let is_collective = collective & 1 == 0;
                let of_kind = kind.map(|kind| self.kinds[kind as usize].communicator);
                let communicator = of_kind.unwrap_or(communicator);
                let sequence = number.filter(|_| is_collective);
                let origin = Origin { kind, sequence, communicator, channel, rank, peer, step: 0 };
                let tag = number.map(|number| (kind.filter(|_| is_collective), number));
                self.operations
                    .insert(op, Operation { origin, collective, tag, slots: Default::default() });
                ranks.add_proxy(event.tid, (communicator, rank), is_send);
                calls.note_ranks(communicator, [rank, peer]);
            }
            EventKind::StepState { op, step, state, .. } => {
                let operation = self.operations.get(&op)?;
                if matches!(
                    state,
                    state::SEND_PEER_WAIT | state::SEND_WAIT | state::RECV_FLUSH_WAIT
                ) {
                    calls.transfer(
                        operation.collective,
                        state != state::RECV_FLUSH_WAIT,
                        event.time,
                    );
                }
                let slot = &mut operation.slots[step as usize % SLOTS];
                if (slot.0, slot.1) != (step, state) {
                    let (earlier_step, left, since) =
                        std::mem::replace(slot, (step, state, event.time));
                    let index = STATES
                        .iter()
                        .position(|(state, _)| *state == left && earlier_step == step)?;
                    self.kinds[operation.origin.kind? as usize].states[index]
                        .add(event.time.since(since));
                }
            }
            _ => {}
        }
        Some(())
    }

    #[inline]
    pub fn tag(&mut self, op: u32) -> Option<Tag> {
        self.operations.get(&op)?.tag
    }

    #[inline]
    pub fn is_low_latency(&mut self, op: u32) -> bool {
        let kind = self.operations.get(&op).and_then(|operation| operation.origin.kind);
        kind.is_some_and(|kind| self.kinds[kind as usize].is_low_latency)
    }

    /// Adds a step to its collective, and says where it belongs.
    #[inline]
    pub fn book(&mut self, (op, step): (u32, u32), own: StepSums, basis: Basis) -> Option<Origin> {
        let origin = Origin { step, ..self.operations.get(&op)?.origin };
        if let Some(kind) = origin.kind.map(|kind| &mut self.kinds[kind as usize]) {
            kind.totals.add(own);
            if basis == Basis::ReceiverOnly {
                kind.receipts.add(own);
            }
        }
        Some(origin)
    }
}
