//! What NCCL's profiler adds: the collective behind each step, and the time in its states.

use std::hash::Hash;

use commprobe_abi::nccl::state;
use rustc_hash::FxHashMap;

use super::Basis;
use super::ledger::Step;
use super::pairing::Label;
use super::report::StepSums;
use super::threads::Tally;
use crate::trace::{CollectiveKind, Event, Note, ProxyOp, What};

const GENERATION: usize = 1 << 14;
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
    pub channel: u8,
    pub rank: u32,
    pub peer: u32,
    pub step: u32,
}

#[derive(Default)]
pub struct Kind {
    pub description: CollectiveKind,
    pub calls: u64,
    pub totals: StepSums,
    /// The part of them that only the receiver saw.
    pub receipts: StepSums,
    pub states: [Tally; STATES.len()],
}

struct Operation {
    origin: Origin,
    /// Each step's number, state and since when.
    slots: [(u32, u8, u64); SLOTS],
}

/// A map that keeps at least its latest `GENERATION` entries.
struct Latest<K, V>([FxHashMap<K, V>; 2]);

impl<K, V> Default for Latest<K, V> {
    fn default() -> Self {
        Self(Default::default())
    }
}

impl<K: Hash + Eq, V> Latest<K, V> {
    fn insert(&mut self, key: K, value: V) {
        if self.0[0].len() == GENERATION {
            self.0.swap(0, 1);
            self.0[0].clear();
        }
        self.0[0].insert(key, value);
    }

    #[inline]
    fn get(&mut self, key: &K) -> Option<&mut V> {
        self.0.iter_mut().find_map(|generation| generation.get_mut(key))
    }
}

#[derive(Default)]
pub struct Nccl {
    pub kinds: Vec<Kind>,
    /// The kind and sequence number.
    collectives: Latest<u64, (u32, Option<u32>)>,
    operations: Latest<u32, Operation>,
}

impl Nccl {
    pub fn note(&mut self, note: &Note) {
        if let Note::CollectiveKind(kind) = note
            && kind.id as usize == self.kinds.len()
            && self.kinds.len() < MAX_KINDS
        {
            self.kinds.push(Kind { description: kind.clone(), ..Kind::default() });
        }
    }

    #[inline]
    pub fn event(&mut self, event: &Event) -> Option<()> {
        match event.what {
            What::Collective { id, kind, sequence } => {
                self.kinds.get_mut(kind as usize)?.calls += 1;
                self.collectives.insert(id, (kind, (id & 1 == 0).then_some(sequence)));
            }
            What::ProxyOp(ProxyOp { op, collective, channel, rank, peer }) => {
                let (kind, sequence) = self.collectives.get(&collective).copied().unzip();
                let origin =
                    Origin { kind, sequence: sequence.flatten(), channel, rank, peer, step: 0 };
                self.operations.insert(op, Operation { origin, slots: Default::default() });
            }
            What::StepState { op, step, state } => {
                let operation = self.operations.get(&op)?;
                let slot = &mut operation.slots[step as usize % SLOTS];
                if (slot.0, slot.1) != (step, state) {
                    let (earlier_step, left, since) =
                        std::mem::replace(slot, (step, state, event.time));
                    let index = STATES
                        .iter()
                        .position(|(state, _)| *state == left && earlier_step == step)?;
                    self.kinds[operation.origin.kind? as usize].states[index]
                        .add(event.time.saturating_sub(since));
                }
            }
            _ => {}
        }
        Some(())
    }

    /// Adds a step to its collective, and says where it belongs.
    #[inline]
    pub fn book(&mut self, label: Label, step: &Step, basis: Basis) -> Option<Origin> {
        let origin = Origin { step: label.step, ..self.operations.get(&label.op)?.origin };
        if let Some(kind) = origin.kind.map(|kind| &mut self.kinds[kind as usize]) {
            let own = StepSums { steps: 1, bytes: step.bytes.unwrap_or(0), alpha_ns: step.alpha() };
            kind.totals.add(own);
            if basis == Basis::ReceiverOnly {
                kind.receipts.add(own);
            }
        }
        Some(origin)
    }
}
