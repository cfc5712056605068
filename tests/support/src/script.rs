//! Traces that a test writes event by event, so that it knows the right answer.

use commprobe_abi::verbs::{WC_RECV_RDMA_WITH_IMM, WR_RDMA_WRITE_WITH_IMM};
use commprobe_analysis::Analyser;
use commprobe_analysis::ledger::Step;
use commprobe_report::Report;
use commprobe_trace::{
    Block, Collective, CollectiveKind, Completion, Connection, ConnectionId, Event, EventKind,
    Message, NetEnd, Note, Pid, Post, Probe, Process, ProxyOp, Source, Stage, Start, State, Tid,
    Timestamp,
};

pub const SENDER: u32 = 1;
pub const RECEIVER: u32 = 2;
pub const HOG: u32 = 4;
pub const TRACER: u32 = 5;

/// A trace in the making. Threads 1 to 3 are traced, each in a process with the same number.
#[derive(Clone)]
pub struct Script {
    pub notes: Vec<Note>,
    pub events: Vec<Event>,
    queue_pairs: ConnectionId,
}

impl Default for Script {
    fn default() -> Self {
        Self::new()
    }
}

impl Script {
    pub fn new() -> Self {
        let nodes = vec![(0, "0-1".to_owned()), (1, "2-3".to_owned())];
        let mut notes = vec![
            Note::Start(Start { tracer_pids: vec![Pid(TRACER)], nodes, ..Start::default() }),
            Source::note(Source::SCHED, State::On, ""),
            Source::note(Probe::Uprobe.name(), State::On, ""),
            Note::Irq { irq: 0, name: "mlx5_comp0".to_owned() },
        ];
        for (tid, name) in
            (1..).zip(["sender", "receiver", "third", "hog", "commprobe", "migration/0"])
        {
            notes.push(Note::Task { tid: Tid(tid), pid: Pid(tid), name: name.to_owned() });
            notes.extend((tid <= 3).then(|| {
                Note::Process(Process {
                    pid: Pid(tid),
                    name: name.to_owned(),
                    ..Process::default()
                })
            }));
        }
        Self { notes, events: Vec::new(), queue_pairs: ConnectionId(0) }
    }

    pub fn queue_pair(
        &mut self,
        pid: u32,
        (number, peer): (u32, u32),
        change: impl Fn(&mut Connection),
    ) -> ConnectionId {
        let mut queue_pair = Connection {
            id: self.queue_pairs,
            pid: Pid(pid),
            number,
            peer_number: Some(peer),
            device: Some("mlx5_0".to_owned()),
            send_cq: Some(pid),
            recv_cq: Some(pid),
            from_start: true,
            ..Connection::default()
        };
        change(&mut queue_pair);
        self.notes.push(Note::Connection(queue_pair));
        self.queue_pairs.0 += 1;
        ConnectionId(self.queue_pairs.0 - 1)
    }

    /// The sender's and the receiver's end of a new connection.
    pub fn connection(&mut self, change: impl Fn(&mut Connection)) -> (ConnectionId, ConnectionId) {
        let number = 100 + self.queue_pairs.0;
        (
            self.queue_pair(SENDER, (number, number + 1), &change),
            self.queue_pair(RECEIVER, (number + 1, number), &change),
        )
    }

    /// The same, of a connection that only NCCL's profiler shows.
    pub fn socket(&mut self) -> (ConnectionId, ConnectionId) {
        let ends = [(SENDER, true), (RECEIVER, false)].map(|(pid, sends)| {
            self.queue_pair(pid, (0, 0), |end| {
                (end.probe, end.peer_number) = (Probe::Plugin, None);
                end.device = Some(NetEnd::DEVICE.to_owned());
                end.net = Some(NetEnd { connection: "socket".to_owned(), sends });
            })
        });
        ends.into()
    }

    /// Begins operation `op` of an all-reduce in this protocol.
    pub fn operation(&mut self, time: u64, tid: u32, (op, sequence): (u32, u32), protocol: &str) {
        let protocol = Some(protocol.to_owned());
        self.notes.push(Note::CollectiveKind(CollectiveKind { protocol, ..Default::default() }));
        let id = 2 * u64::from(op);
        self.at(
            time,
            tid,
            EventKind::Collective(Collective { id, kind: 0, sequence, member: None }),
        );
        self.at(
            time,
            tid,
            EventKind::ProxyOp(ProxyOp { op, collective: id, ..ProxyOp::default() }),
        );
    }

    pub fn message(&mut self, time: u64, tid: u32, (end, op): (ConnectionId, u32), stage: Stage) {
        let since = if stage == Stage::Sent { time - 100 } else { 0 };
        self.at(
            time,
            tid,
            EventKind::Message(Message {
                end,
                stage,
                op,
                step: 0,
                bytes: Some(64),
                since: Timestamp(since),
            }),
        );
    }

    pub fn on(&mut self, cpu: u16, time: u64, tid: u32, kind: EventKind) {
        self.events.push(Event { time: Timestamp(time), tid: Tid(tid), cpu, kind });
    }

    pub fn at(&mut self, time: u64, tid: u32, kind: EventKind) {
        self.on(tid as u16 - 1, time, tid, kind);
    }

    /// A post call of 100 ns that begins at `since`.
    pub fn post(&mut self, tid: u32, since: u64, post: Post) {
        self.at(since + 100, tid, EventKind::Post(Post { since: Timestamp(since), ..post }));
    }

    /// A completion that a busy poller finds 50 ns after `arrival`.
    pub fn found(&mut self, tid: u32, arrival: u64, completion: Completion) {
        self.at(
            arrival + 50,
            tid,
            EventKind::Completion(Completion { drained: Timestamp(arrival - 50), ..completion }),
        );
    }

    pub fn in_given_order(&self) -> (Report, Vec<Step>) {
        let (mut analyser, mut steps) = (Analyser::default(), Vec::new());
        let block = Block { notes: self.notes.clone(), events: self.events.clone() };
        analyser.feed(&block, &mut steps).unwrap();
        analyser.note(&Note::End { time: Timestamp::NEVER });
        analyser.close(&mut steps);
        (analyser.report(None), steps)
    }

    pub fn run(mut self) -> (Report, Vec<Step>) {
        self.events.sort_by_key(|event| event.time);
        self.in_given_order()
    }
}

pub fn write(qp: ConnectionId, wr_id: u64, bytes: u32) -> Post {
    let opcode = WR_RDMA_WRITE_WITH_IMM as u8;
    Post {
        qp,
        since: Timestamp::NEVER,
        wr_id,
        bytes,
        immediate: bytes,
        opcode,
        signalled: true,
        chained: false,
    }
}

pub fn ack(qp: ConnectionId, wr_id: u64) -> Completion {
    Completion {
        qp,
        drained: Timestamp::NEVER,
        wr_id,
        bytes: 0,
        immediate: 0,
        opcode: 1,
        status: 0,
    }
}

pub fn receipt(qp: ConnectionId, wr_id: u64, bytes: u32) -> Completion {
    Completion { bytes, immediate: bytes, opcode: WC_RECV_RDMA_WITH_IMM as u8, ..ack(qp, wr_id) }
}
