//! NCCL's calls, from its profiler's events.
//!
//! The host only enqueues a collective. The rank arrives when its kernel begins, and leaves when that
//! ends. Where the kernel was not timed, a ring's first and last transfers stand in: its first send
//! depends on no other rank.

use std::collections::VecDeque;

use commprobe_report::add;
use commprobe_trace::{Backend, CollectiveKind, Event, Operation, Tid, Timestamp};
use rustc_hash::FxHashMap;

use super::gpu_clock::GpuClock;
use super::{Approach, Call, Caller, Calls, Kind, MAX_CALLERS};
use crate::latest::Latest;

/// The host runs ahead of its GPU by fewer than this.
const MAX_ENQUEUED: usize = 1024;
const MAX_RUNNING: usize = 64;
/// A kernel that began this long before it was enqueued is another one. NCCL loses count of them
/// when it replays a graph after a collective that was not captured.
const STALE_NS: u64 = 50_000;
/// So many further times are then passed over.
const DISTRUSTED: u32 = 1 << 12;

#[derive(Clone, Copy, Default)]
struct Size {
    bytes: Option<u64>,
    ranks: Option<u32>,
}

struct Enqueued {
    id: u64,
    /// Until it has arrived, its times are those of the enqueue.
    call: Call,
    is_ring: bool,
}

struct Running {
    id: u64,
    call: Call,
    enqueued: Timestamp,
    /// When its kernel began on the GPU's clock, if that was timed.
    began: Option<u64>,
}

#[derive(Default)]
struct Stream {
    enqueued: VecDeque<Enqueued>,
    running: Vec<Running>,
    clock: GpuClock,
    distrusted: u32,
    /// Its sends and receives overlap, and their time up to here has been counted.
    counted_to: Timestamp,
}

#[derive(Default)]
pub struct NcclCalls {
    streams: FxHashMap<Caller, Stream>,
    callers: Latest<u64, Caller>,
    announced: Latest<Tid, Size>,
    /// By communicator, one more than the highest rank that any proxy has named.
    sizes: FxHashMap<u64, u32>,
}

fn operation(kind: &CollectiveKind) -> Option<Operation> {
    Some(match kind.function.as_deref()? {
        "AllReduce" => Operation::AllReduce,
        "AllGather" => Operation::AllGather,
        "ReduceScatter" => Operation::ReduceScatter,
        "Broadcast" => Operation::Broadcast,
        "Reduce" => Operation::Reduce,
        "Send" => Operation::Send,
        "Recv" => Operation::Recv,
        _ => return None,
    })
}

impl Calls {
    pub fn announce(&mut self, tid: Tid, bytes: Option<u64>, ranks: Option<u32>) {
        self.nccl.announced.insert(tid, Size { bytes, ranks });
    }

    pub fn enqueue(
        &mut self,
        event: &Event,
        caller: Caller,
        (id, sequence): (u64, u32),
        described: &crate::nccl::Kind,
    ) -> Option<()> {
        let operation = operation(&described.description)?;
        let announced = self.nccl.announced.get(&event.tid).map(std::mem::take);
        let Size { bytes, ranks } = announced.unwrap_or_default();
        let communicator = Some(described.communicator);
        let kind = Kind { backend: Backend::Nccl, operation, bytes, communicator };
        self.count(caller, kind, event.time)?;
        let call = Call {
            caller,
            kind,
            sequence: Some(sequence),
            ranks,
            arrived: event.time,
            left: event.time,
            is_timed_by_gpu: false,
            blocked_ns: 0,
            approach: Approach::default(),
        };
        let is_ring = described.description.algorithm.as_deref() == Some("RING");
        let enqueued = &mut self.nccl.streams.entry(caller).or_default().enqueued;
        if enqueued.len() == MAX_ENQUEUED {
            enqueued.pop_front();
        }
        enqueued.push_back(Enqueued { id, call, is_ring: is_ring && operation.synchronises() });
        self.nccl.callers.insert(id, caller);
        Some(())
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
        match stream.running.iter_mut().find(|running| running.id == id) {
            Some(Running { began: Some(_), .. }) => {}
            Some(running) => {
                running.call.left = now;
                self.participants.get_mut(&caller)?.free(now, *self.stalls.get(&caller.pid)?);
            }
            None if is_send => self.arrive(caller, id, now, None)?,
            None => {}
        }
        Some(())
    }

    pub fn kernel(&mut self, id: u64, has_ended: bool, gpu_ns: u64, now: Timestamp) -> Option<()> {
        let caller = *self.nccl.callers.get(&id)?;
        let stream = self.nccl.streams.get_mut(&caller)?;
        if let Some(left) = stream.distrusted.checked_sub(1) {
            stream.distrusted = left;
            return None;
        }
        let time = stream.clock.time(gpu_ns, now);
        match (stream.running.iter().position(|running| running.id == id), has_ended) {
            (None, false) => self.arrive(caller, id, time, Some(gpu_ns))?,
            // The proxy came to its first transfer before it looked at the kernel.
            (Some(place), false) => {
                let Running { call, began, .. } = &mut stream.running[place];
                let sooner_ns = call.arrived.since(time);
                call.approach.ns = call.approach.ns.saturating_sub(sooner_ns);
                call.approach.queued_ns = call.approach.queued_ns.saturating_sub(sooner_ns);
                (call.arrived, *began) = (call.arrived - sooner_ns, Some(gpu_ns));
            }
            (Some(place), true) => {
                let Running { call, enqueued, began, .. } = stream.running.remove(place);
                if enqueued.since(stream.clock.time(began?, now)) > STALE_NS {
                    stream.running.retain(|running| running.began.is_none());
                    stream.distrusted = DISTRUSTED;
                    return None;
                }
                if call.kind.operation.synchronises() {
                    self.participants.get_mut(&caller)?.free(time, *self.stalls.get(&caller.pid)?);
                }
                self.finish(Call { left: time.max(call.arrived), is_timed_by_gpu: true, ..call });
            }
            (None, true) => {}
        }
        Some(())
    }

    fn arrive(
        &mut self,
        caller: Caller,
        id: u64,
        now: Timestamp,
        began: Option<u64>,
    ) -> Option<()> {
        let stream = self.nccl.streams.get_mut(&caller)?;
        // Ids count up, so one that has arrived already is not looked for among all that follow.
        let earlier = stream.enqueued.iter().take_while(|it| it.id < id).count();
        stream.enqueued.get(earlier).filter(|it| it.id == id && (began.is_some() || it.is_ring))?;
        let Enqueued { call, .. } = stream.enqueued.drain(..=earlier).next_back()?;
        let participant = self.participants.get_mut(&caller)?;
        let mut approach = participant.approach(now, *self.stalls.get(&caller.pid)?);
        // It may have waited for another rank in those that came between, or that still run.
        if earlier > 0 || stream.running.iter().any(|running| running.began.is_some()) {
            approach = Approach::default();
        }
        approach.queued_ns = now.since(call.arrived);
        participant.synchronised += u64::from(call.kind.operation.synchronises());
        let is_full = stream.running.len() == MAX_RUNNING;
        let over =
            Vec::from_iter(stream.running.extract_if(.., |it| is_full || it.began.is_none()));
        let (enqueued, call) = (call.arrived, Call { arrived: now, left: now, approach, ..call });
        stream.running.push(Running { id, call, enqueued, began });
        over.into_iter().filter(|it| it.began.is_none()).for_each(|it| _ = self.finish(it.call));
        Some(())
    }

    fn finish(&mut self, call: Call) -> Option<()> {
        self.totals(call.kind).time.add(call.inside_ns());
        if call.kind.operation.synchronises() {
            let named = || self.nccl.sizes.get(&call.kind.communicator?).copied();
            let ranks = call.ranks.or_else(named);
            self.done.push_back(Call { ranks, blocked_ns: call.inside_ns(), ..call });
            return Some(());
        }
        let counted_to = &mut self.nccl.streams.get_mut(&call.caller)?.counted_to;
        let ns = call.left.since(call.arrived.max(*counted_to));
        *counted_to = call.left.max(*counted_to);
        let participant = self.participants.get_mut(&call.caller)?;
        add(&mut participant.elsewhere_ns, ns);
        add(&mut participant.unjudged_ns, ns);
        Some(())
    }

    pub fn close(&mut self) {
        let running = self.nccl.streams.drain().flat_map(|(_, stream)| stream.running);
        let mut calls = Vec::from_iter(running.filter(|it| it.began.is_none()).map(|it| it.call));
        calls.sort_by_key(|call| (call.left, call.caller));
        calls.into_iter().for_each(|call| _ = self.finish(call));
    }
}
