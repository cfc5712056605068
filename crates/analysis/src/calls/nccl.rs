//! NCCL's calls, from its profiler's events.
//!
//! The host only enqueues a collective. The rank arrives when its GPU first hands over data, which
//! in a ring depends on no other rank, and leaves with its last transfer.

use std::collections::VecDeque;

use commprobe_trace::{Backend, CollectiveKind, Operation, Timestamp};
use rustc_hash::FxHashMap;

use super::{Approach, Call, Caller, Calls, Kind, MAX_CALLERS};
use crate::latest::Latest;

/// The host runs ahead of its GPU by fewer than this.
const MAX_ENQUEUED: usize = 256;

struct Enqueued {
    id: u64,
    /// Absent unless its first transfer shows its arrival.
    kind: Option<Kind>,
    sequence: u32,
    time: Timestamp,
}

#[derive(Default)]
struct Stream {
    enqueued: VecDeque<Enqueued>,
    /// The collective that has arrived last, and its id.
    running: Option<(u64, Call)>,
}

#[derive(Default)]
pub struct NcclCalls {
    streams: FxHashMap<Caller, Stream>,
    callers: Latest<u64, Caller>,
    /// By communicator, one more than the highest rank that any proxy has named.
    sizes: FxHashMap<u64, u32>,
}

fn ring_operation(kind: &CollectiveKind) -> Option<Operation> {
    match (kind.algorithm.as_deref()?, kind.function.as_deref()?) {
        ("RING", "AllReduce") => Some(Operation::AllReduce),
        ("RING", "AllGather") => Some(Operation::AllGather),
        ("RING", "ReduceScatter") => Some(Operation::ReduceScatter),
        _ => None,
    }
}

impl Calls {
    pub fn enqueue(
        &mut self,
        caller: Caller,
        (id, sequence): (u64, u32),
        kind: &crate::nccl::Kind,
        time: Timestamp,
    ) {
        let counts = u64::from(!kind.is_broadcast_call());
        self.collectives += counts;
        let Some((participant, _)) = self.participant(caller) else { return };
        participant.calls += counts;
        let (backend, communicator) = (Backend::Nccl, Some(kind.communicator));
        let kind = ring_operation(&kind.description).map(|operation| Kind {
            backend,
            operation,
            bytes: None,
            communicator,
        });
        kind.inspect(|kind| participant.repetition.add(*kind, time));
        let enqueued = &mut self.nccl.streams.entry(caller).or_default().enqueued;
        if enqueued.len() == MAX_ENQUEUED {
            enqueued.pop_front();
        }
        enqueued.push_back(Enqueued { id, kind, sequence, time });
        if kind.is_some() {
            self.nccl.callers.insert(id, caller);
        }
    }

    pub fn note_ranks(&mut self, communicator: u64, ranks: [u32; 2]) {
        if self.nccl.sizes.len() < MAX_CALLERS {
            let size = self.nccl.sizes.entry(communicator).or_default();
            *size = ranks.map(|rank| rank.saturating_add(1)).into_iter().fold(*size, u32::max);
        }
    }

    /// The GPU has handed over data of the collective, or some has come in.
    #[inline]
    pub fn transfer(&mut self, id: u64, is_send: bool, now: Timestamp) -> Option<()> {
        let caller = *self.nccl.callers.get(&id)?;
        let stream = self.nccl.streams.get_mut(&caller)?;
        let (participant, stalls) =
            (self.participants.get_mut(&caller)?, *self.stalls.get(&caller.pid)?);
        if let Some((_, call)) = stream.running.as_mut().filter(|running| running.0 == id) {
            call.left = now;
            participant.free(now, stalls);
            return None;
        }
        let place = stream.enqueued.iter().position(|it| it.id == id).filter(|_| is_send)?;
        let Enqueued { kind, sequence, time, .. } = stream.enqueued.drain(..=place).next_back()?;
        // It may have waited for another rank in those that came between.
        let approach =
            if place == 0 { participant.approach(now, stalls) } else { Approach::default() };
        participant.synchronised += 1;
        let call = Call {
            caller,
            kind: kind?,
            sequence: Some(sequence),
            ranks: None,
            arrived: now,
            left: now,
            blocked_ns: 0,
            approach: Approach { queued_ns: now.since(time), ..approach },
        };
        let (_, earlier) = stream.running.replace((id, call))?;
        self.finish(earlier);
        None
    }

    fn finish(&mut self, call: Call) {
        let ranks = call.kind.communicator.and_then(|hash| self.nccl.sizes.get(&hash).copied());
        self.count(call.kind, call.inside_ns());
        self.done.push_back(Call { ranks, blocked_ns: call.inside_ns(), ..call });
    }

    pub fn close(&mut self) {
        let running = self.nccl.streams.drain().filter_map(|(_, stream)| Some(stream.running?.1));
        let mut running = Vec::from_iter(running);
        running.sort_by_key(|call| (call.left, call.caller));
        running.into_iter().for_each(|call| self.finish(call));
    }
}
