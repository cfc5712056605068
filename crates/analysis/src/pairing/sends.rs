//! The sender's side: tells data from control traffic, and pairs posts with their completions.

use std::collections::VecDeque;

use commprobe_abi::chain::{self, MAX_GROUP};
use commprobe_abi::verbs::{
    WR_ATOMIC_FETCH_AND_ADD, WR_RDMA_READ, WR_RDMA_WRITE, WR_RDMA_WRITE_WITH_IMM, WR_SEND,
    WR_SEND_WITH_IMM, WR_SEND_WITH_INV,
};
use commprobe_report::Basis;
use commprobe_trace::{ConnectionId, Event, Post, Tid, Timestamp};

use super::pieces::PieceOf;
use super::queues::Port;
use super::reuse::Reuse;
use super::{Label, Load, MAX_QUEUE, Pairing, Posted, Seen, Span, Transfer};

/// NCCL's clear-to-send is one entry of this size for each of up to eight grouped receives.
const CREDIT_BYTES: u32 = 64;
/// A port sends this much in a fraction of a microsecond.
const LIGHT_LOAD_BYTES: u64 = 4096;
const LIGHT_LOAD_TRANSFERS: u64 = 32;

/// A data transfer that has been posted.
#[derive(Clone, Copy)]
pub struct Sent {
    pub hop: ConnectionId,
    pub piece: PieceOf,
    pub wr_id: u64,
    pub bytes: u64,
    pub posted: Posted,
    pub ack: Option<Ack>,
    /// When it, or a later one, was seen to be acknowledged.
    pub delivered_by: Option<Timestamp>,
    pub is_signalled: bool,
    pub guessed: bool,
    notifies: bool,
    label: Option<Label>,
    /// The port whose load it still counts towards.
    port: Option<usize>,
    /// No completion will tell when it arrives.
    silent: bool,
}

/// All that a sender's completion has of a [`Seen`].
#[derive(Clone, Copy)]
pub struct Ack {
    tid: Tid,
    cpu: u16,
    drained: Timestamp,
    time: Timestamp,
}

impl From<Seen> for Ack {
    fn from(Seen { tid, cpu, drained, time, .. }: Seen) -> Self {
        Self { tid, cpu, drained, time }
    }
}

impl From<Ack> for Seen {
    fn from(Ack { tid, cpu, drained, time }: Ack) -> Self {
        Self { tid, cpu, drained, time, expected: Timestamp::NEVER, flush: None, handoff: None }
    }
}

/// A request as it is posted, on any kind of path.
#[derive(Clone, Copy)]
pub(super) struct Outgoing {
    pub qp: ConnectionId,
    pub wr_id: u64,
    pub since: Timestamp,
    pub signalled: bool,
}

impl From<&Post> for Outgoing {
    fn from(&Post { qp, wr_id, since, signalled, .. }: &Post) -> Self {
        Self { qp, wr_id, since, signalled }
    }
}

pub(super) enum Request {
    /// Ends with its completion.
    Data(Sent),
    /// Ends at a traced receiver, in whose queue it has this number.
    Joined(u64),
    Flush,
    Control,
}

struct Unacknowledged {
    wr_id: u64,
    signalled: bool,
    posted: Timestamp,
    request: Request,
}

#[derive(Default)]
pub struct Sends {
    pub ready: Option<Timestamp>,
    /// Every request that can still complete is in `unacknowledged`.
    pub in_step: bool,
    pub has_posted: bool,
    has_requested: bool,
    signals: bool,
    last_wr_id: Option<u64>,
    reuse: Reuse,
    /// Unsignalled writes of the current call, which may be the body of a longer transfer.
    chain: Vec<(Event, Post)>,
    unacknowledged: VecDeque<Unacknowledged>,
    /// Another thread can poll a completion before the post call has returned.
    early_ack: Option<(u64, Seen)>,
}

impl Sends {
    fn position_of(&self, wr_id: u64) -> Option<usize> {
        // A queue pair made with `sq_sig_all` completes requests that do not ask for it.
        let completes = |entry: &Unacknowledged| entry.signalled || !self.signals;
        self.unacknowledged.iter().position(|entry| entry.wr_id == wr_id && completes(entry))
    }

    /// How many transfers have asked for a completion, and not had it.
    pub fn awaited(&self) -> u64 {
        let is_data = |entry: &&Unacknowledged| {
            matches!(entry.request, Request::Data(_) | Request::Joined(_))
        };
        self.unacknowledged.iter().filter(is_data).filter(|entry| entry.signalled).count() as u64
    }

    /// When the oldest request that could complete with this id was posted.
    pub fn oldest_with(&self, wr_id: u64) -> Option<Timestamp> {
        self.position_of(wr_id).map(|at| self.unacknowledged[at].posted)
    }
}

impl Pairing {
    /// Folds NCCL's chains, writes that end in a write with immediate, into one request.
    #[inline]
    pub(super) fn post(&mut self, event: &Event, post: &Post) {
        let chain = &mut self.queues[post.qp].sends.chain;
        let opcode = u32::from(post.opcode);
        let same_call = chain.first().is_none_or(|(first, _)| first.time == event.time);
        if same_call && opcode == WR_RDMA_WRITE_WITH_IMM {
            let body: u64 = chain.iter().map(|(_, write)| u64::from(write.bytes)).sum();
            let bytes = body + chain::data_in_last(post.bytes, chain.len());
            chain.clear();
            return self.request(event, post, bytes);
        }
        let may_be_body = post.chained && chain::may_be_body(opcode, post.signalled);
        if !same_call || !may_be_body || chain.len() == MAX_GROUP {
            self.release_chain(post.qp);
        }
        if may_be_body {
            self.queues[post.qp].sends.chain.push((*event, *post));
        } else {
            self.request(event, post, post.bytes.into());
        }
    }

    #[inline]
    fn release_chain(&mut self, qp: ConnectionId) {
        if !self.queues[qp].sends.chain.is_empty() {
            for (event, write) in std::mem::take(&mut self.queues[qp].sends.chain) {
                self.request(&event, &write, write.bytes.into());
            }
        }
    }

    fn is_credit(&self, post: &Post) -> bool {
        let qp = &self.queues[post.qp];
        let has_its_shape = u32::from(post.opcode) == WR_RDMA_WRITE
            && !post.chained
            && post.bytes.is_multiple_of(CREDIT_BYTES)
            && (1..=MAX_GROUP as u32).contains(&(post.bytes / CREDIT_BYTES));
        // After a late start, the receive that comes just before may have been missed.
        let is_first = !qp.info.from_start && !qp.sends.has_requested;
        has_its_shape && (is_first || self.queues.cqs[qp.recv_cq].takes_notifications)
    }

    fn request(&mut self, event: &Event, post: &Post, bytes: u64) {
        let opcode = u32::from(post.opcode);
        let qp = &self.queues[post.qp];
        let cq = qp.recv_cq;
        let request = if opcode == WR_RDMA_READ && qp.is_looped() {
            self.flush_posted(post.qp, event.tid, post.since);
            Some(Request::Flush)
        } else if self.is_credit(post) {
            self.credit_posted(cq, post.bytes / CREDIT_BYTES);
            Some(Request::Control)
        } else if opcode > WR_ATOMIC_FETCH_AND_ADD && opcode != WR_SEND_WITH_INV {
            Some(Request::Control)
        } else {
            self.data(event, post, bytes)
        };
        self.await_ack(event, post.into(), request);
    }

    #[inline(always)]
    pub(super) fn await_ack(&mut self, event: &Event, post: Outgoing, request: Option<Request>) {
        let qp = &mut self.queues[post.qp];
        let is_blind = event.time < qp.blind_until;
        qp.sends.has_requested = true;
        qp.sends.signals |= post.signalled;
        let request = request
            .filter(|request| !is_blind && (post.signalled || matches!(request, Request::Data(_))));
        let Some(request) = request else { return };
        let (wr_id, signalled) = (post.wr_id, post.signalled);
        let Sends { reuse, unacknowledged, .. } = &mut qp.sends;
        if reuse.ends(unacknowledged.iter().map(|entry| entry.wr_id), wr_id) {
            self.retire(post.qp, None);
        }
        let sends = &mut self.queues[post.qp].sends;
        sends.unacknowledged.push_back(Unacknowledged {
            wr_id,
            signalled,
            posted: event.time,
            request,
        });
        if let Some((early_id, seen)) = sends.early_ack.take()
            && (early_id == wr_id && seen.time >= post.since)
        {
            self.acknowledge(post.qp, wr_id, seen);
        } else if sends.unacknowledged.len() > MAX_QUEUE {
            self.retire(post.qp, None);
        }
    }

    #[inline(always)]
    fn data(&mut self, event: &Event, post: &Post, bytes: u64) -> Option<Request> {
        let (id, opcode) = (post.qp, u32::from(post.opcode));
        let cq = self.queues[id].send_cq;
        let is_nccl_like = opcode == WR_RDMA_WRITE_WITH_IMM && !self.queues.cqs[cq].takes_receives;
        let hop = self.queues.connection(id, is_nccl_like);
        let piece = if is_nccl_like { self.send_piece(cq, post) } else { None };
        let notifies = matches!(
            opcode,
            WR_RDMA_WRITE_WITH_IMM | WR_SEND | WR_SEND_WITH_IMM | WR_SEND_WITH_INV
        );
        self.send(event, post.into(), (hop, piece), bytes, notifies)
    }

    /// Begins a transfer of data, which `notifies` its receiver or does not.
    #[inline(always)]
    pub(super) fn send(
        &mut self,
        event: &Event,
        post: Outgoing,
        (hop, piece): (ConnectionId, PieceOf),
        bytes: u64,
        notifies: bool,
    ) -> Option<Request> {
        let Outgoing { qp: id, wr_id, .. } = post;
        let qp = &mut self.queues.qps[id.index()];
        let joins = notifies && qp.peer.is_some();
        let (ready, label) = (qp.sends.ready.take(), qp.label.take());
        (qp.sends.has_posted, qp.proxy) = (true, event.tid);
        if event.time < qp.blind_until {
            let basis = if joins { Basis::OneWay } else { Basis::SenderAck };
            let (bytes, posted, seen, guessed) = (Some(bytes), None, None, false);
            self.emit(
                piece,
                Transfer { qp: hop, basis, bytes, posted, seen, guessed, notifies, wr_id, label },
            );
            return None;
        }
        let repeats_id = qp.sends.last_wr_id.replace(post.wr_id).is_none_or(|id| id == post.wr_id);
        let guessed = !qp.sends.in_step && repeats_id && !qp.is_marked();

        let port = &mut self.queues.ports[qp.port];
        let load = match (port.transfers, port.silent_transfers) {
            (0, _) => Load::Idle,
            (..=LIGHT_LOAD_TRANSFERS, 0) if port.bytes <= LIGHT_LOAD_BYTES => Load::Light,
            _ => Load::Heavy,
        };
        let silent = !joins && !post.signalled && qp.sends.signals;
        port.transfers += 1;
        port.bytes += bytes;
        port.silent_transfers += u64::from(silent);

        let call = Span { tid: event.tid, start: post.since, end: event.time };
        let posted = Posted { ready, call, cpu: event.cpu, load, left: Timestamp::NEVER };
        let sent = Sent {
            hop,
            piece,
            wr_id,
            bytes,
            posted,
            ack: None,
            delivered_by: None,
            is_signalled: post.signalled,
            label,
            guessed,
            notifies,
            port: Some(qp.port),
            silent,
        };
        Some(if joins {
            Request::Joined(self.await_receiver(id, sent))
        } else {
            Request::Data(sent)
        })
    }

    #[inline]
    pub(super) fn acknowledge(&mut self, id: ConnectionId, wr_id: u64, seen: Seen) {
        self.end_runs(self.queues[id].send_cq);
        let qp = &mut self.queues[id];
        match qp.sends.position_of(wr_id) {
            Some(position @ 1..)
                if qp.completes_in_any_order() && qp.sends.unacknowledged[0].signalled =>
            {
                let waiting = &mut qp.sends.unacknowledged;
                waiting.remove(position).into_iter().for_each(|entry| waiting.push_front(entry));
                self.retire(id, Some(seen));
            }
            Some(position) => {
                (0..position).for_each(|_| self.retire(id, None));
                self.retire(id, Some(seen));
            }
            None => qp.sends.early_ack = Some((wr_id, seen)),
        }
    }

    /// Ends the oldest request, with its own completion if it had one.
    #[inline(always)]
    fn retire(&mut self, id: ConnectionId, ack: Option<Seen>) {
        match self.queues[id].sends.unacknowledged.pop_front().map(|entry| entry.request) {
            Some(Request::Data(sent)) => self.finish(sent, Basis::SenderAck, ack),
            Some(Request::Joined(number)) if let Some(ack) = ack => self.note_ack(id, number, ack),
            Some(Request::Flush) if let Some(ack) = ack => self.flush_done(id, ack.time),
            _ => {}
        }
    }

    #[inline(always)]
    pub(super) fn finish(&mut self, mut sent: Sent, basis: Basis, seen: Option<Seen>) {
        sent.leave(&mut self.queues.ports);
        let Sent { hop, piece, bytes, posted, guessed, notifies, wr_id, label, .. } = sent;
        let (bytes, posted, guessed) = (Some(bytes), Some(posted), guessed && seen.is_some());
        self.emit(
            piece,
            Transfer { qp: hop, basis, bytes, posted, seen, guessed, notifies, wr_id, label },
        );
    }

    pub(super) fn give_up_sends(&mut self, id: ConnectionId) {
        self.release_chain(id);
        while !self.queues[id].sends.unacknowledged.is_empty() {
            self.retire(id, None);
        }
        let sends = &mut self.queues[id].sends;
        sends.unacknowledged.shrink_to_fit();
        (sends.in_step, sends.ready, sends.early_ack, sends.last_wr_id) = (false, None, None, None);
    }
}

impl Sent {
    #[inline]
    pub(super) fn leave(&mut self, ports: &mut [Port]) {
        if let Some(port) = self.port.take().map(|port| &mut ports[port]) {
            port.transfers -= 1;
            port.bytes -= self.bytes;
            port.silent_transfers -= u64::from(self.silent);
        }
    }
}
