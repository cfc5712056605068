//! Turns the profiler plugin's records into the trace's events.
//!
//! Where NCCL's steps make no verbs call that was seen, as on its socket transport, their states
//! are all there is of the connection, and become its messages.

use commprobe_abi::call::{Call, flag, kind};
use commprobe_abi::nccl::{ALGORITHMS, FUNCTIONS, PROTOCOLS, STEP_BITS, member, state};
use commprobe_abi::segment::NO_RANK;
use commprobe_trace::{
    Collective, CollectiveKind, Connection, ConnectionId, EventKind, Member, Message, NetEnd, Note,
    Pid, Probe, ProxyOp, Released, Stage, Timestamp,
};
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Caller, Sink};

const MAX_ENTRIES: usize = 1 << 16;

/// One direction between two ranks, on one channel.
#[derive(Clone, Copy, PartialEq, Eq, Hash)]
struct Channel {
    communicator: u64,
    channel: u8,
    is_point_to_point: bool,
    from: u32,
    to: u32,
}

#[derive(Clone, Copy)]
struct Operation {
    number: u32,
    connection: Channel,
}

/// A process, and whether it has been recorded since it started.
type Recorded = (u32, bool);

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
    net_ends: FxHashMap<(u32, Channel, bool), ConnectionId>,
    /// By communicator and rank.
    members: FxHashMap<(u64, u32), Recorded>,
}

fn step_number(id: u64) -> u32 {
    (id & ((1 << STEP_BITS) - 1)) as u32
}

impl Channel {
    fn name(&self) -> String {
        let Self { communicator, from, to, channel, .. } = self;
        let suffix = if self.is_point_to_point { "/p2p" } else { "" };
        format!("{communicator:#x}/{from}>{to}/{channel}{suffix}")
    }
}

fn member_of(call: &Call) -> Member {
    Member {
        rank: call.immediate,
        job_rank: Some(call.since as u32).filter(|rank| *rank != NO_RANK),
        numbers_as_job: call.since & member::NUMBERS_AS_JOB != 0,
        shares_process: call.since & member::SHARES_PROCESS != 0,
        spans_hosts: call.since & member::SPANS_HOSTS != 0,
    }
}

impl Nccl {
    pub fn add_member(&mut self, (communicator, rank): (u64, u32), process: Recorded) {
        if self.members.len() == MAX_ENTRIES {
            self.members.clear();
        }
        self.members.insert((communicator, rank), process);
    }

    /// A kind that another process still uses is noted again, under a new id.
    pub fn release(&mut self, released: &mut Released) {
        let pids: FxHashSet<_> = released.pids.iter().map(|pid| pid.0).collect();
        self.operations.retain(|key, _| !pids.contains(&key.0));
        self.net_ends.retain(|key, _| !pids.contains(&key.0));
        self.members.retain(|_, process| !pids.contains(&process.0));
        released.tids.iter().for_each(|tid| _ = self.verbs_threads.remove(&tid.0));
        let kinds = self.kinds.extract_if(|_, (_, user)| pids.contains(user));
        released.collective_kinds.extend(kinds.map(|(_, (id, _))| id));
    }
}

impl Sink {
    #[inline]
    pub(super) fn label(&mut self, caller: Caller, qp: ConnectionId, call: &Call) {
        self.nccl.verbs_threads.insert(caller.tid);
        if let Some(operation) = self.nccl.operations.get(&(caller.pid, call.id >> STEP_BITS)) {
            self.emit(
                caller,
                call,
                EventKind::Label { qp, op: operation.number, step: step_number(call.id) },
            );
        }
    }

    #[inline]
    pub(super) fn profiler_event(&mut self, caller: Caller, call: &Call) -> Option<()> {
        match call.kind {
            kind::COLLECTIVE => {
                let kind = self.collective_kind(caller.pid, call)?;
                let (id, sequence, member) = (call.id, call.bytes, Some(member_of(call)));
                self.emit(
                    caller,
                    call,
                    EventKind::Collective(Collective { id, kind, sequence, member }),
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
        if !self.nccl.kinds.contains_key(&key) && self.nccl.kinds.len() < MAX_ENTRIES {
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
        let (communicator, is_send) = (call.since, call.id & 1 == 1);
        let (from, to) = if is_send { (rank, peer) } else { (peer, rank) };
        let connection =
            Channel { communicator, channel, is_point_to_point: collective & 1 == 1, from, to };
        let Nccl { operations, operations_seen: number, .. } = &mut self.nccl;
        // Operations whose end was lost would pile up.
        if operations.len() == MAX_ENTRIES {
            operations.clear();
        }
        *number = number.wrapping_add(1);
        operations.insert((caller.pid, call.id), Operation { number: *number, connection });
        let op = ProxyOp { op: *number, collective, communicator, channel, rank, peer, is_send };
        self.emit(caller, call, EventKind::ProxyOp(op));
    }

    #[inline]
    fn step_state(&mut self, caller: Caller, call: &Call) -> Option<()> {
        let (id, step, state) = (call.id >> STEP_BITS, step_number(call.id), call.opcode);
        let Operation { number: op, connection } = *self.nccl.operations.get(&(caller.pid, id))?;
        let bytes = (call.flags & flag::SIZED != 0).then_some(call.bytes);
        let sees_verbs = self.nccl.verbs_threads.contains(&caller.tid);
        // A post or a message has the size already.
        let told = bytes.filter(|_| sees_verbs && state == state::RECV_FLUSH_WAIT);
        self.emit(caller, call, EventKind::StepState { op, step, state, bytes: told });
        let (sends, process) = (id & 1 == 1, (caller.pid, caller.from_start));
        let (stage, since) = match state {
            _ if sees_verbs => return None,
            state::SEND_WAIT => (Stage::Sent, if call.since == 0 { call.time } else { call.since }),
            state::STOPPED if sends => (Stage::Left, 0),
            state::RECV_WAIT => (Stage::Expected, 0),
            state::RECV_FLUSH_WAIT => (Stage::Received, 0),
            _ => return None,
        };
        let end = match self.nccl.net_ends.get(&(caller.pid, connection, sends)) {
            Some(end) => *end,
            // Only a step that would have posted shows that this proxy makes no verbs calls.
            None if matches!(stage, Stage::Left | Stage::Received) => return None,
            None => self.connect(process, connection, sends)?,
        };
        self.emit(
            caller,
            call,
            EventKind::Message(Message { end, stage, op, step, bytes, since: Timestamp(since) }),
        );
        Some(())
    }

    /// A socket takes messages long before its receiver asks for one, so that end is added with it.
    #[cold]
    fn connect(
        &mut self,
        process: Recorded,
        connection: Channel,
        sends: bool,
    ) -> Option<ConnectionId> {
        let receiver = self.nccl.members.get(&(connection.communicator, connection.to)).copied();
        if let Some(receiver) = receiver.filter(|_| sends)
            && !self.nccl.net_ends.contains_key(&(receiver.0, connection, false))
        {
            self.connect(receiver, connection, false);
        }
        let (pid, from_start) = process;
        let note = Connection {
            pid: Pid(pid),
            probe: Probe::Plugin,
            device: Some(NetEnd::DEVICE.to_owned()),
            net: Some(NetEnd { connection: connection.name(), sends }),
            from_start,
            ..Connection::default()
        };
        let end = self.catalogue.net_end(&mut self.recorder, note)?;
        self.nccl.net_ends.insert((pid, connection, sends), end);
        Some(end)
    }
}
