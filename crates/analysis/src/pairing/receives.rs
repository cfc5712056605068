//! The receiver's side: completions, and the flush and handoff that may follow each.

use std::collections::VecDeque;

use commprobe_abi::verbs::WC_RECV_RDMA_WITH_IMM;
use commprobe_report::Basis;
use commprobe_trace::{Completion, ConnectionId, Event, Tid, Timestamp};

use super::pieces::PieceOf;
use super::queues::Cq;
use super::reuse::Reuse;
use super::sizes::Size;
use super::{Label, MAX_QUEUE, Pairing, Seen, Span, Transfer};

/// A connection has eight slots, so an older transfer that was not flushed never will be.
const MAX_HELD: usize = 8;

#[derive(Clone, Copy)]
pub struct Received {
    qp: ConnectionId,
    piece: PieceOf,
    pub wr_id: u64,
    size: Size,
    label: Option<Label>,
    pub seen: Seen,
    awaits: Awaits,
}

#[derive(Clone, Copy, PartialEq)]
enum Awaits {
    FlushPost,
    FlushCompletion,
    Handoff,
    Nothing,
}

/// NCCL has a queue pair for flushes even where it makes none, as on Hopper.
#[derive(Clone, Copy, Default, PartialEq)]
pub enum Flushing {
    #[default]
    Never,
    Possible,
    Seen,
}

/// A CQ's received transfers whose step has not ended.
#[derive(Default)]
pub struct Inbox {
    held: VecDeque<Received>,
    never_flushed: usize,
}

impl Inbox {
    fn oldest(&mut self, awaits: Awaits) -> Option<&mut Received> {
        self.held.iter_mut().find(|received| received.awaits == awaits)
    }
}

impl Cq {
    /// NCCL flushes only its Simple protocol, and before it polls for the next transfer.
    fn give_up_flushes_before(&mut self, poll: Timestamp) {
        let has_pieces = self.has_siblings || self.is_merged;
        if has_pieces && self.inbox.held.len() < MAX_HELD {
            return;
        }
        let is_passed = |it: &&mut Received| it.awaits == Awaits::FlushPost && it.seen.time < poll;
        for passed in self.inbox.held.iter_mut().filter(is_passed) {
            if !has_pieces || self.flushing == Flushing::Possible {
                passed.awaits = Awaits::Nothing;
            }
            self.inbox.never_flushed += 1;
        }
        if self.flushing == Flushing::Possible && self.inbox.never_flushed >= MAX_HELD {
            self.flushing = Flushing::Never;
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Expected {
    wr_id: u64,
    time: Timestamp,
    piece: PieceOf,
    label: Option<Label>,
    /// Its clear-to-send asked for several sends at once.
    is_grouped: bool,
}

/// The receives that are posted.
#[derive(Default)]
pub struct Receives {
    posted: VecDeque<Expected>,
    reuse: Reuse,
}

impl Receives {
    pub fn oldest_with(&self, wr_id: u64) -> Option<Timestamp> {
        self.posted.iter().find(|posted| posted.wr_id == wr_id).map(|posted| posted.time)
    }

    pub fn outstanding(&self) -> usize {
        self.posted.len()
    }

    pub fn forget(&mut self) {
        self.posted.clear();
    }

    #[inline]
    fn take(&mut self, wr_id: u64) -> Option<Expected> {
        for _ in 0..self.posted.iter().position(|posted| posted.wr_id == wr_id)? {
            self.posted.pop_front();
        }
        self.posted.pop_front()
    }
}

impl Pairing {
    #[inline]
    pub(super) fn post_recv(
        &mut self,
        id: ConnectionId,
        time: Timestamp,
        wr_id: u64,
        buffers: u32,
    ) {
        let (cq, has_peer) = (self.queues[id].recv_cq, self.queues[id].peer.is_some());
        self.queues.cqs[cq].takes_receives = true;
        self.queues.cqs[cq].takes_notifications |= buffers == 0;
        let piece =
            if buffers == 0 && !has_peer { self.receive_piece(cq, id, wr_id, time) } else { None };
        // Merged devices take turns to send the clear-to-send.
        let had_no_credit = self.queues.cqs[cq].last_receiver.replace(id) == Some(id);
        self.queues.cqs[cq].is_merged |= had_no_credit && buffers == 0;
        let label = self.queues[id].label.take();
        let label = label.map(|label| if has_peer { label } else { self.told.add_part(label) });
        let Receives { posted, reuse } = &mut self.queues[id].receives;
        if reuse.ends(posted.iter().map(|it| it.wr_id), wr_id) || posted.len() == MAX_QUEUE {
            posted.pop_front();
        }
        posted.push_back(Expected { wr_id, time, piece, label, is_grouped: false });
    }

    #[inline]
    pub(super) fn receive(
        &mut self,
        id: ConnectionId,
        wr_id: u64,
        wc: Option<&Completion>,
        mut seen: Seen,
    ) {
        let cq_id = self.queues[id].recv_cq;
        self.end_runs(cq_id);
        let qp = &mut self.queues.qps[id.index()];
        let cq = &mut self.queues.cqs[cq_id];
        let Expected { time, piece, label, is_grouped, .. } =
            qp.receives.take(wr_id).unwrap_or_default();
        (seen.expected, qp.proxy) = (time, seen.tid);
        if seen.drained < qp.blind_until {
            // Any number of unseen polls may have followed that one.
            seen.drained = Timestamp::NEVER;
        }
        let size = match wc {
            // The length is that of the list of sizes, and the immediate at most one of them.
            _ if is_grouped => Size::Unknown,
            Some(wc) if u32::from(wc.opcode) == WC_RECV_RDMA_WITH_IMM && cq.sends_credits => {
                match cq.sizes.read(wc.bytes, wc.immediate) {
                    // The immediate counts the other device's part too.
                    Size::Whole(_) if cq.is_merged => Size::Unknown,
                    size => size,
                }
            }
            Some(wc) => Size::Piece(wc.bytes.into()),
            None => Size::Unknown,
        };
        if !cq.inbox.held.is_empty() {
            cq.give_up_flushes_before(seen.time);
        }
        let flushes = cq.flushing != Flushing::Never && size != Size::Piece(0);
        let awaits = if flushes { Awaits::FlushPost } else { Awaits::Nothing };
        let received = Received { qp: id, piece, wr_id, size, label, seen, awaits };
        self.hold(received);
    }

    /// Marks always tell of the flush and the handoff that follow.
    #[inline]
    pub(super) fn receive_marked(
        &mut self,
        id: ConnectionId,
        wr_id: u64,
        bytes: u32,
        mut seen: Seen,
    ) {
        let qp = &mut self.queues[id];
        qp.proxy = seen.tid;
        if seen.drained < qp.blind_until {
            seen.drained = Timestamp::NEVER;
        }
        let (size, awaits) = (Size::Piece(bytes.into()), Awaits::FlushPost);
        self.hold(Received { qp: id, piece: None, wr_id, size, label: None, seen, awaits });
    }

    /// Keeps it until its step has ended, and those before it.
    #[inline(always)]
    fn hold(&mut self, received: Received) {
        let qp = &self.queues[received.qp];
        let (cq_id, is_blind) = (qp.recv_cq, received.seen.time < qp.blind_until);
        let held = &mut self.queues.cqs[cq_id].inbox.held;
        if is_blind || received.awaits == Awaits::Nothing && held.is_empty() {
            return self.deliver(received);
        }
        held.push_back(received);
        self.release_held(cq_id, MAX_HELD);
    }

    /// A clear-to-send follows the receive that it is for.
    pub(super) fn credit_posted(&mut self, cq: usize, sends: u32) {
        self.queues.cqs[cq].sends_credits = true;
        let receiver = self.queues.cqs[cq].last_receiver.take();
        if let Some(expected) = receiver.and_then(|id| self.queues[id].receives.posted.back_mut()) {
            expected.is_grouped = sends > 1;
            expected.label.into_iter().for_each(|label| self.told.group(label, sends));
        }
        self.end_runs(cq);
    }

    pub(super) fn flush_posted(&mut self, id: ConnectionId, tid: Tid, start: Timestamp) {
        let cq = self.queues[id].recv_cq;
        self.queues.cqs[cq].flushing = Flushing::Seen;
        if let Some(received) = self.queues.cqs[cq].inbox.oldest(Awaits::FlushPost) {
            received.seen.flush = Some(Span { tid, start, end: start });
            received.awaits = Awaits::FlushCompletion;
        }
    }

    pub(super) fn flush_done(&mut self, id: ConnectionId, end: Timestamp) {
        let (cq, is_marked) = (self.queues[id].recv_cq, self.queues[id].is_marked());
        if let Some(received) = self.queues.cqs[cq].inbox.oldest(Awaits::FlushCompletion) {
            received.seen.flush = received.seen.flush.map(|flush| Span { end, ..flush });
            received.awaits = if is_marked { Awaits::Handoff } else { Awaits::Nothing };
        }
        self.release_held(cq, MAX_HELD);
    }

    pub(super) fn hand_off(&mut self, id: ConnectionId, event: &Event) {
        let cq = self.queues[id].recv_cq;
        if let Some(received) = self.queues.cqs[cq].inbox.oldest(Awaits::Handoff) {
            let start = received.seen.flush.map_or(received.seen.time, |flush| flush.end);
            received.seen.handoff = Some(Span { tid: event.tid, start, end: event.time });
            received.awaits = Awaits::Nothing;
        }
        self.release_held(cq, MAX_HELD);
    }

    #[inline]
    fn release_held(&mut self, cq: usize, limit: usize) {
        loop {
            let held = &mut self.queues.cqs[cq].inbox.held;
            let too_many = held.len() > limit;
            let next = held.pop_front_if(|oldest| too_many || oldest.awaits == Awaits::Nothing);
            let Some(mut received) = next else { return };
            if received.awaits == Awaits::FlushCompletion {
                received.seen.flush = None;
            }
            self.deliver(received);
        }
    }

    pub(super) fn release_all_held(&mut self, id: ConnectionId) {
        self.release_held(self.queues[id].recv_cq, 0);
    }

    #[inline]
    fn deliver(&mut self, received: Received) {
        let qp = &self.queues[received.qp];
        match qp.peer {
            Some(_) if received.seen.time < qp.blind_until => {}
            Some(sender) => self.join(sender, received),
            None => self.finish_unjoined(received),
        }
    }

    pub(super) fn finish_unjoined(&mut self, received: Received) {
        let qp = &self.queues[received.qp];
        let is_nccl_like = self.queues.cqs[qp.recv_cq].takes_notifications;
        let transfer = Transfer {
            qp: self.queues.connection(received.qp, is_nccl_like),
            basis: Basis::ReceiverOnly,
            bytes: None,
            posted: None,
            seen: Some(received.seen).filter(|seen| seen.time >= qp.blind_until),
            guessed: false,
            notifies: true,
            wr_id: received.wr_id,
            label: received.label,
        };
        self.pieces.add(received.piece, transfer, received.size, &mut self.done);
    }
}
