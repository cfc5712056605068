//! Turns the profiler plugin's records into the trace's events.
//!
//! Where NCCL's steps make no verbs call that was seen, as on its socket transport, their states
//! also stand in for the posts and completions of a connection without queue pairs.

use std::hash::BuildHasher;

use commprobe_abi::call::{Call, kind};
use commprobe_abi::nccl::{ALGORITHMS, FUNCTIONS, PROTOCOLS, STEP_BITS, state};
use commprobe_abi::verbs::{WC_RECV, WR_SEND};
use rustc_hash::{FxBuildHasher, FxHashMap, FxHashSet};

use super::sink::{Caller, Sink};
use crate::trace::{
    CollectiveKind, Completion, Note, Post, Probe, ProxyOp, QpId, QueuePair, Released, What,
};

const LIMIT: usize = 1 << 16;

/// One direction between two ranks, on one channel.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Connection {
    communicator: u64,
    channel: u8,
    is_point_to_point: bool,
    from: u32,
    to: u32,
}

#[derive(Clone, Copy)]
struct Operation {
    number: u32,
    connection: Connection,
    /// When the step in each slot last changed state.
    changed: [u64; 8],
}

#[derive(Default)]
pub struct Nccl {
    /// The id and the latest user's pid, by communicator, function, and algorithm with protocol.
    kinds: FxHashMap<(u64, u8, u8), (u32, u32)>,
    next_kind: u32,
    /// By pid and the plugin's id.
    operations: FxHashMap<(u32, u64), Operation>,
    operations_seen: u32,
    /// Proxies whose verbs calls are seen.
    verbs_threads: FxHashSet<u32>,
    /// By pid, connection and whether it is the sending end.
    stand_ins: FxHashMap<(u32, Connection, bool), QpId>,
}

fn step_number(id: u64) -> u32 {
    (id & ((1 << STEP_BITS) - 1)) as u32
}

impl Nccl {
    /// A kind that another process still uses is noted again, under a new id.
    pub fn release(&mut self, released: &mut Released) {
        let pids: FxHashSet<_> = released.pids.iter().collect();
        self.operations.retain(|key, _| !pids.contains(&key.0));
        self.stand_ins.retain(|key, _| !pids.contains(&key.0));
        released.tids.iter().for_each(|tid| _ = self.verbs_threads.remove(tid));
        let kinds = self.kinds.extract_if(|_, (_, user)| pids.contains(user));
        released.collective_kinds.extend(kinds.map(|(_, (id, _))| id));
    }
}

impl Sink {
    #[inline]
    pub(super) fn label(&mut self, caller: Caller, qp: QpId, call: &Call) {
        self.nccl.verbs_threads.insert(caller.tid);
        if let Some(operation) = self.nccl.operations.get(&(caller.pid, call.id >> STEP_BITS)) {
            self.emit(
                caller,
                call,
                What::Label { qp, op: operation.number, step: step_number(call.id) },
            );
        }
    }

    #[inline]
    pub(super) fn profiler_event(&mut self, caller: Caller, call: &Call) -> Option<()> {
        match call.kind {
            kind::COLLECTIVE => {
                let kind = self.collective_kind(caller.pid, call)?;
                self.emit(
                    caller,
                    call,
                    What::Collective { id: call.id, kind, sequence: call.bytes },
                );
            }
            kind::PROXY_OP => self.operation(caller, call),
            kind::PROXY_OP_END => _ = self.nccl.operations.remove(&(caller.pid, call.id)),
            _ => _ = self.step_state(caller, call),
        }
        Some(())
    }

    fn collective_kind(&mut self, pid: u32, call: &Call) -> Option<u32> {
        let (key, id) = ((call.queue, call.opcode, call.flags), self.nccl.next_kind);
        if !self.nccl.kinds.contains_key(&key) && self.nccl.kinds.len() < LIMIT {
            let name = |names: &[&str], code: u8| {
                names.get(usize::from(code)).map(|name| (*name).to_owned())
            };
            self.nccl.kinds.insert(key, (id, pid));
            self.nccl.next_kind = id.wrapping_add(1);
            self.recorder.note(&Note::CollectiveKind(CollectiveKind {
                id,
                communicator: format!("{:#x}", call.queue),
                function: name(&FUNCTIONS, call.opcode),
                algorithm: name(&ALGORITHMS, call.flags >> 4),
                protocol: name(&PROTOCOLS, call.flags & 0xf),
            }));
        }
        let (id, user) = self.nccl.kinds.get_mut(&key)?;
        *user = pid;
        Some(*id)
    }

    fn operation(&mut self, caller: Caller, call: &Call) {
        let (collective, channel, rank, peer) =
            (call.queue, call.opcode, call.immediate, call.bytes);
        let (from, to) = if call.id & 1 == 1 { (rank, peer) } else { (peer, rank) };
        let connection = Connection {
            communicator: call.since,
            channel,
            is_point_to_point: collective & 1 == 1,
            from,
            to,
        };
        let Nccl { operations, operations_seen: number, .. } = &mut self.nccl;
        // Operations whose end was lost would pile up.
        if operations.len() == LIMIT {
            operations.clear();
        }
        *number = number.wrapping_add(1);
        operations.insert(
            (caller.pid, call.id),
            Operation { number: *number, connection, changed: [0; _] },
        );
        let op = *number;
        self.emit(caller, call, What::ProxyOp(ProxyOp { op, collective, channel, rank, peer }));
    }

    #[inline]
    fn step_state(&mut self, caller: Caller, call: &Call) -> Option<()> {
        let (id, step, state) = (call.id >> STEP_BITS, step_number(call.id), call.opcode);
        let operation = self.nccl.operations.get_mut(&(caller.pid, id))?;
        let (op, connection) = (operation.number, operation.connection);
        let last_change = std::mem::replace(&mut operation.changed[step as usize % 8], call.time);
        self.emit(caller, call, What::StepState { op, step, state });
        if self.nccl.verbs_threads.contains(&caller.tid) {
            return Some(());
        }
        let is_send = id & 1 == 1;
        let qp = self.stand_in(caller, connection, is_send)?;
        let (wr_id, bytes) = (call.id, call.bytes);
        let completion = |opcode| {
            What::Completion(Completion {
                qp,
                drained: 0,
                wr_id,
                bytes,
                immediate: 0,
                opcode,
                status: 0,
            })
        };
        let what = match state {
            state::SEND_WAIT => {
                let (since, opcode) =
                    (if call.since == 0 { call.time } else { call.since }, WR_SEND as u8);
                What::Post(Post {
                    qp,
                    since,
                    wr_id,
                    bytes,
                    immediate: 0,
                    opcode,
                    signalled: true,
                    chained: false,
                })
            }
            state::STOPPED if is_send => completion(0),
            state::RECV_WAIT => What::PostRecv { qp, wr_id, buffers: 1 },
            state::RECV_FLUSH_WAIT => completion(WC_RECV as u8),
            state::RECV_GPU_WAIT => What::Flush { qp, since: last_change },
            _ => return Some(()),
        };
        if matches!(what, What::Post(_) | What::PostRecv { .. }) {
            self.emit(caller, call, What::Label { qp, op, step });
        }
        self.emit(caller, call, what);
        Some(())
    }

    fn stand_in(&mut self, caller: Caller, connection: Connection, is_send: bool) -> Option<QpId> {
        let key = (caller.pid, connection, is_send);
        if !self.nccl.stand_ins.contains_key(&key) {
            // Both ends work out the same numbers. Only their order pairs their steps.
            let number = (FxBuildHasher.hash_one(connection) as u32) << 1 | u32::from(is_send);
            let note = QueuePair {
                pid: caller.pid,
                probe: Probe::Plugin,
                number,
                device: Some("nccl-net".to_owned()),
                peer_number: caller.from_start.then_some(number ^ 1),
                from_start: caller.from_start,
                ..QueuePair::default()
            };
            self.nccl.stand_ins.insert(key, self.catalogue.stand_in(&mut self.recorder, note)?);
        }
        self.nccl.stand_ins.get(&key).copied()
    }
}
