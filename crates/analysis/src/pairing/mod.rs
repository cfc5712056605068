//! Turns verbs calls, step marks and the messages of NCCL's other transports into transfers.
//!
//! A reliable connection completes in order, so posts pair with completions, and senders with
//! receivers, by their place in each queue. Request ids serve only as a check.

mod bare;
mod join;
mod marks;
mod messages;
mod pieces;
mod queues;
mod receives;
mod reuse;
mod sends;
mod sizes;
mod sums;
mod tcp;
mod told_sizes;

use std::collections::VecDeque;

use commprobe_report::Basis;
use commprobe_trace::{
    Completion, Connection, ConnectionId, Event, EventKind, PathKind, Pid, Probe, Tid, Timestamp,
};

use self::pieces::Pieces;
use self::queues::{Failure, LeftOver};
pub use self::queues::{Qp, Queues, may_reach};
pub use self::sums::SummedSteps;
use self::told_sizes::ToldSizes;
use super::nccl::Nccl;

/// The longest queue kept for one queue pair. Older entries are given up on.
const MAX_QUEUE: usize = 8192;

#[derive(Clone, Copy, Debug)]
pub struct Transfer {
    /// Stands for the hop: the sender's first queue pair, or the receiver's if only it was seen.
    pub qp: ConnectionId,
    pub basis: Basis,
    pub bytes: Option<u64>,
    pub posted: Option<Posted>,
    pub seen: Option<Seen>,
    /// Its ends were paired after a late start or a gap, with nothing to confirm it.
    pub guessed: bool,
    /// It completes at the receiver too.
    pub notifies: bool,
    pub wr_id: u64,
    pub label: Option<Label>,
}

/// One of NCCL's steps.
#[derive(Clone, Copy, Debug)]
pub struct Label {
    pub op: u32,
    pub step: u32,
    /// A bit for each of the step's receives that the transfer took, while its size may yet be told.
    parts: u32,
}

#[derive(Clone, Copy, Debug)]
pub struct Posted {
    pub ready: Option<Timestamp>,
    pub call: Span,
    pub cpu: u16,
    pub load: Load,
    /// When a message had left the sender, or 0.
    pub left: Timestamp,
}

/// What the port had outstanding when a transfer was posted.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Load {
    Idle,
    /// A few small transfers, whose completions can all be seen.
    Light,
    Heavy,
}

/// A completion, which arrived between `drained` and `time`, and what followed it.
#[derive(Clone, Copy, Debug)]
pub struct Seen {
    pub tid: Tid,
    pub cpu: u16,
    pub drained: Timestamp,
    pub time: Timestamp,
    /// When its receive was posted, or 0.
    pub expected: Timestamp,
    pub flush: Option<Span>,
    pub handoff: Option<Span>,
}

#[derive(Clone, Copy, Debug)]
pub struct Span {
    pub tid: Tid,
    pub start: Timestamp,
    pub end: Timestamp,
}

impl Seen {
    fn new(event: &Event, drained: Timestamp) -> Self {
        let Event { time, tid, cpu, .. } = *event;
        Self { tid, cpu, drained, time, expected: Timestamp::NEVER, flush: None, handoff: None }
    }
}

#[derive(Default)]
pub struct Pairing {
    queues: Queues,
    pieces: Pieces,
    told: ToldSizes,
    done: VecDeque<Transfer>,
    pub tcp_events: u64,
    /// Its probes were off for a part of the time.
    pub is_tcp_sampled: bool,
}

impl Pairing {
    pub fn declare(&mut self, queue_pair: &Connection, trace_start: Timestamp) {
        self.queues.declare(queue_pair, trace_start);
    }

    pub fn queues(&self) -> &Queues {
        &self.queues
    }

    /// Whether there is an [`Self::oldest_done`]. One whose size may yet be told is put aside.
    #[inline(always)]
    pub fn has_done(&mut self) -> bool {
        let lacks_size = |it: &Transfer| it.bytes.is_none() && it.basis == Basis::ReceiverOnly;
        if self.done.front().is_some_and(lacks_size) {
            self.size_oldest(lacks_size);
        }
        !self.done.is_empty()
    }

    fn size_oldest(&mut self, lacks_size: fn(&Transfer) -> bool) {
        while let Some(transfer) = self.done.pop_front_if(|transfer| lacks_size(transfer)) {
            if let Some(transfer) = self.told.size_or_hold(transfer) {
                return self.done.push_front(transfer);
            }
        }
    }

    /// It is read where it lies: copying transfers took a seventh of a report's time.
    #[inline(always)]
    pub fn oldest_done(&self) -> &Transfer {
        &self.done[0]
    }

    #[inline(always)]
    pub fn drop_oldest_done(&mut self) {
        self.done.pop_front();
    }

    #[inline]
    pub fn tell_size(&mut self, tid: Tid, step: (u32, u32), bytes: Option<u32>) {
        self.told.tell(tid, step, bytes, &mut self.done);
    }

    #[inline]
    pub fn event(&mut self, event: &Event, nccl: &mut Nccl) {
        let known = |qp: ConnectionId| qp.index() < self.queues.qps.len();
        match event.kind {
            EventKind::Post(post) if known(post.qp) => {
                self.note_requester(self.queues[post.qp].send_cq, post.qp, post.wr_id);
                self.post(event, &post);
            }
            EventKind::PostRecv { qp, wr_id, buffers } if known(qp) => {
                self.note_requester(self.queues[qp].recv_cq, qp, wr_id);
                self.post_recv(qp, event.time, wr_id, buffers);
            }
            EventKind::Completion(done) if known(done.qp) => {
                let seen = Seen::new(event, done.drained);
                if done.status != 0 {
                    self.fail(done.qp, done.status, seen);
                } else if done.is_receive() {
                    self.receive(done.qp, done.wr_id, Some(&done), seen);
                } else {
                    self.acknowledge(done.qp, done.wr_id, seen);
                }
            }
            EventKind::BareCompletion { cq, drained, wr_id, status } => {
                self.bare_completion(cq, wr_id, status, Seen::new(event, drained));
            }
            EventKind::Ready { qp, since } if known(qp) => {
                self.queues[qp].sends.ready = Some(since)
            }
            EventKind::Flush { qp, since } if known(qp) => {
                self.flush_posted(qp, event.tid, since);
                self.flush_done(qp, event.time);
            }
            EventKind::Handoff { qp } if known(qp) => self.hand_off(qp, event),
            EventKind::Label { qp, op, step } if known(qp) => {
                self.queues[qp].label = Some(Label { op, step, parts: 0 });
                self.queues[qp].is_low_latency = nccl.is_low_latency(op);
            }
            EventKind::Message(message)
                if known(message.end)
                    && self.queues[message.end].info.kind() == PathKind::NcclNet =>
            {
                self.message(event, &message, nccl.tag(message.op));
            }
            EventKind::Mark(mark) if known(mark.end) => self.mark(event, &mark),
            EventKind::CallGap { pid, until } => {
                self.blind(|qp| pid == Pid::ANY || qp.info.pid == pid, until)
            }
            _ => {}
        }
    }

    /// A failed queue pair completes nothing more, so all that it has outstanding is given up.
    fn fail(&mut self, qp: ConnectionId, status: u8, Seen { time, tid, .. }: Seen) {
        let poll = (status != Completion::UNSEEN_FAILURE).then_some((status, tid));
        let failure = self.queues[qp].failure.get_or_insert(Failure { poll, time, count: 0 });
        failure.count += u64::from(poll.is_some());
        self.give_up(qp);
    }

    fn blind(&mut self, affected: impl Fn(&Qp) -> bool, until: Timestamp) {
        for id in ConnectionId::first(self.queues.qps.len()) {
            let qp = &self.queues[id];
            if affected(qp) || qp.peer.is_some_and(|peer| affected(&self.queues[peer])) {
                // A split transfer's further pieces may yet be seen.
                self.give_up_requests(id);
                let qp = &mut self.queues[id];
                qp.blind_until = qp.blind_until.max(until);
            }
        }
    }

    /// A window has opened or closed, and no call outside it was seen.
    pub fn forget_uprobes(&mut self, time: Timestamp) {
        for id in ConnectionId::first(self.queues.qps.len()) {
            if self.queues[id].info.probe == Probe::Uprobe {
                self.give_up(id);
                self.queues[id].blind_until = self.queues[id].blind_until.max(time);
            }
        }
    }

    /// Books what the queue pair has outstanding as it stands, and forgets its place in the order.
    fn give_up(&mut self, qp: ConnectionId) {
        self.give_up_requests(qp);
        self.end_runs(self.queues[qp].send_cq);
    }

    fn give_up_requests(&mut self, qp: ConnectionId) {
        self.release_all_held(qp);
        self.give_up_sends(qp);
        self.give_up_joins(qp);
        self.give_up_messages(qp);
        self.give_up_stream(qp);
        self.queues[qp].receives.forget();
        let cq = self.queues[qp].recv_cq;
        self.queues.cqs[cq].last_receiver = None;
    }

    pub fn close(&mut self) {
        let ids = ConnectionId::first(self.queues.qps.len());
        ids.clone().for_each(|qp| self.release_all_held(qp));
        ids.clone().for_each(|qp| self.drop_all_early(qp));
        for qp in &mut self.queues.qps {
            qp.left_over = LeftOver {
                unacknowledged: qp.sends.awaited() + qp.messages.not_left(),
                unreceived: qp.join.awaited() + qp.peer.map_or(0, |_| qp.messages.awaited()),
            };
        }
        ids.for_each(|qp| self.give_up(qp));
        self.pieces.give_up(&mut self.done);
        self.told.close(&mut self.done);
    }
}
