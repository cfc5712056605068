//! Pairs the two ends of a connection that only NCCL's profiler shows.
//!
//! Both ends name each message by its collective and step, so a missed one costs only itself.

use std::collections::VecDeque;

use commprobe_report::Basis;
use commprobe_trace::{ConnectionId, Event, Message, Stage, Timestamp};

use super::{Label, Load, MAX_QUEUE, Pairing, Posted, Seen, Span, Transfer};
use crate::nccl::Tag;

/// A connection has eight slots.
const SLOTS: usize = 8;

#[derive(Clone, Copy)]
struct Name {
    collective: Option<Tag>,
    step: u32,
}

impl Name {
    fn may_be(self, other: Self) -> bool {
        let collectives = self.collective.zip(other.collective);
        self.step == other.step && collectives.is_none_or(|(one, other)| one == other)
    }
}

struct Sent {
    name: Name,
    label: Label,
    bytes: Option<u32>,
    posted: Posted,
}

#[derive(Clone, Copy)]
struct Receipt {
    name: Name,
    bytes: Option<u32>,
    seen: Seen,
}

#[derive(Default)]
pub struct Messages {
    sent: VecDeque<Sent>,
    /// Receipts that came before the call that sent them had returned. The sender keeps them.
    early: VecDeque<Receipt>,
    /// The operation and step of each, and since when.
    expected: VecDeque<((u32, u32), Timestamp)>,
}

impl Messages {
    pub fn awaited(&self) -> u64 {
        self.sent.len() as u64
    }

    pub fn not_left(&self) -> u64 {
        self.sent.iter().filter(|sent| sent.posted.left == Timestamp::NEVER).count() as u64
    }
}

fn push_bounded<T>(queue: &mut VecDeque<T>, entry: T, limit: usize) {
    if queue.len() == limit {
        queue.pop_front();
    }
    queue.push_back(entry);
}

impl Pairing {
    #[inline]
    pub(super) fn message(&mut self, event: &Event, message: &Message, collective: Option<Tag>) {
        let Message { end, op, step, bytes, since, .. } = *message;
        let (name, label) = (Name { collective, step }, Label { op, step, parts: 0 });
        self.queues[end].proxy = event.tid;
        match message.stage {
            Stage::Sent => {
                let call = Span { tid: event.tid, start: since, end: event.time };
                let posted = Posted {
                    ready: None,
                    call,
                    cpu: event.cpu,
                    load: Load::Idle,
                    left: Timestamp::NEVER,
                };
                self.send_message(end, Sent { name, label, bytes, posted });
            }
            Stage::Left => _ = self.message_left(end, label, Seen::new(event, Timestamp::NEVER)),
            Stage::Expected => {
                let expected = &mut self.queues[end].messages.expected;
                push_bounded(expected, ((op, step), event.time), MAX_QUEUE);
            }
            Stage::Received => {
                let expected = &mut self.queues[end].messages.expected;
                let own = expected.iter().position(|entry| entry.0 == (op, step));
                let own = own.and_then(|at| expected.drain(..=at).next_back());
                let seen = Seen {
                    expected: own.map_or(Timestamp::NEVER, |own| own.1),
                    ..Seen::new(event, Timestamp::NEVER)
                };
                self.receive_message(end, label, Receipt { name, bytes, seen });
            }
        }
    }

    fn send_message(&mut self, end: ConnectionId, sent: Sent) {
        let qp = &mut self.queues[end];
        qp.sends.has_posted = true;
        let (name, start) = (sent.name, sent.posted.call.start);
        let early = &mut qp.messages.early;
        early.retain(|receipt| receipt.seen.time >= start);
        let own = early.iter().position(|receipt| receipt.name.may_be(name));
        let own = own.and_then(|at| early.remove(at));
        qp.messages.sent.push_back(sent);
        match own {
            Some(receipt) => {
                self.finish_messages(end, self.queues[end].messages.sent.len(), Some(receipt))
            }
            None if qp.messages.sent.len() > MAX_QUEUE => self.finish_messages(end, 1, None),
            None => {}
        }
    }

    fn message_left(&mut self, end: ConnectionId, label: Label, seen: Seen) -> Option<()> {
        let qp = &mut self.queues[end];
        let is_it = |sent: &Sent| (sent.label.op, sent.label.step) == (label.op, label.step);
        let from = qp.messages.sent.len().saturating_sub(2 * SLOTS);
        let at = from + qp.messages.sent.range(from..).position(is_it)?;
        let sent = &mut qp.messages.sent[at];
        sent.posted.left = seen.time;
        let receipt = Receipt { name: sent.name, bytes: None, seen };
        qp.peer.is_none().then(|| self.finish_messages(end, at + 1, Some(receipt)))
    }

    fn receive_message(&mut self, end: ConnectionId, label: Label, receipt: Receipt) {
        let Some(sender) = self.queues[end].peer else {
            return self.done.push_back(Transfer {
                qp: end,
                basis: Basis::ReceiverOnly,
                bytes: receipt.bytes.map(u64::from),
                posted: None,
                seen: Some(receipt.seen),
                guessed: false,
                notifies: true,
                wr_id: 0,
                label: Some(label),
            });
        };
        let messages = &mut self.queues[sender].messages;
        match messages.sent.iter().position(|sent| sent.name.may_be(receipt.name)) {
            Some(at) => self.finish_messages(sender, at + 1, Some(receipt)),
            // Steps are counted at the sender, so one whose sending was not seen is dropped in the end.
            None => push_bounded(&mut messages.early, receipt, SLOTS),
        }
    }

    /// Ends the oldest `count` messages. The receipt is the last one's.
    fn finish_messages(&mut self, end: ConnectionId, count: usize, receipt: Option<Receipt>) {
        let qp = &mut self.queues.qps[end.index()];
        let basis = if qp.peer.is_some() { Basis::OneWay } else { Basis::SenderAck };
        for (at, sent) in qp.messages.sent.drain(..count).enumerate() {
            let receipt = receipt.filter(|_| at + 1 == count);
            let is_watched = sent.posted.call.end >= qp.blind_until;
            self.done.push_back(Transfer {
                qp: end,
                basis,
                bytes: sent.bytes.or(receipt.and_then(|receipt| receipt.bytes)).map(u64::from),
                posted: is_watched.then_some(sent.posted),
                seen: receipt.filter(|_| is_watched).map(|receipt| receipt.seen),
                guessed: false,
                notifies: true,
                wr_id: 0,
                label: Some(sent.label),
            });
        }
    }

    pub(super) fn give_up_messages(&mut self, end: ConnectionId) {
        self.finish_messages(end, self.queues[end].messages.sent.len(), None);
        self.queues[end].messages = Messages::default();
    }
}
