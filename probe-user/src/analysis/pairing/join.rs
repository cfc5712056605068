//! Pairs a sender's posts with the completions of a receiver that is traced too.

use std::collections::VecDeque;

use super::receives::Received;
use super::sends::Sent;
use super::{Pairing, QUEUE_LIMIT, Seen};
use crate::analysis::Basis;
use crate::trace::QpId;

const EARLY_LIMIT: usize = 1024;

/// Kept by the sending queue pair.
#[derive(Default)]
pub struct Join {
    /// The next completion belongs to the oldest post in `unreceived`.
    pub in_step: bool,
    /// All that was posted before the first traced post is known to have been received.
    anchored: bool,
    unreceived: VecDeque<Sent>,
    /// The number of the oldest entry of `unreceived`.
    first_number: u64,
    /// Completions that were polled before their post call returned.
    early: VecDeque<Received>,
}

impl Join {
    pub fn awaited(&self) -> u64 {
        self.unreceived.len() as u64
    }

    fn pop(&mut self) -> Option<Sent> {
        let sent = self.unreceived.pop_front()?;
        self.first_number += 1;
        Some(sent)
    }
}

impl Pairing {
    /// Queues a post for its receiver, and gives its number in that queue.
    #[inline]
    pub(super) fn await_receiver(&mut self, sender: QpId, sent: Sent) -> u64 {
        let join = &mut self.queues[sender].join;
        let number = join.first_number + join.unreceived.len() as u64;
        join.unreceived.push_back(sent);
        if join.unreceived.len() > QUEUE_LIMIT {
            (join.in_step, join.anchored) = (false, false);
            self.skip_post(sender);
        }
        while !self.queues[sender].join.unreceived.is_empty()
            && let Some(received) = self.queues[sender].join.early.pop_front()
        {
            self.join(sender, received);
        }
        number
    }

    #[inline]
    pub(super) fn note_ack(&mut self, sender: QpId, number: u64, ack: Seen) {
        let qp = &mut self.queues.qps[sender as usize];
        let position = number.checked_sub(qp.join.first_number);
        if let Some(sent) = position.and_then(|at| qp.join.unreceived.get_mut(at as usize)) {
            sent.ack = Some(ack);
            sent.leave(&mut self.queues.ports);
        }
    }

    #[inline]
    pub(super) fn join(&mut self, sender: QpId, received: Received) {
        let is_marked = self.queues[sender].is_marked();
        if is_marked || !self.queues[sender].join.in_step {
            self.skip_posts_before(sender, &received, is_marked);
        }
        let join = &mut self.queues[sender].join;
        let Some(oldest) = join.unreceived.front() else {
            join.early.push_back(received);
            if join.early.len() > EARLY_LIMIT {
                self.drop_early(sender);
            }
            return;
        };
        let belongs = if is_marked {
            oldest.wr_id == received.wr_id
        } else {
            join.in_step || join.anchored && oldest.posted.call.start <= received.seen.time
        };
        // Otherwise its post was not traced. Steps are counted at the sender, so it is dropped.
        let Some(mut sent) = belongs.then(|| join.pop()).flatten() else { return };
        let next_began = join.unreceived.front().map(|next| next.posted.call.start);
        join.in_step |= !sent.guessed && next_began.is_none_or(|start| start > received.seen.time);
        sent.guessed = !join.in_step && !is_marked;
        self.finish(sent, Basis::OneWay, Some(received.seen));
    }

    /// Finds the place again after a late start or a gap. Marks carry the transfer's number.
    /// Otherwise, a post acknowledged before the receiver last drained its queue was received then.
    fn skip_posts_before(&mut self, sender: QpId, received: &Received, is_marked: bool) {
        while self.queues[sender].join.unreceived.front().is_some_and(|sent| match sent.ack {
            _ if is_marked => sent.wr_id < received.wr_id,
            ack => ack.is_some_and(|ack| ack.time < received.seen.drained),
        }) {
            self.queues[sender].join.anchored = true;
            self.skip_post(sender);
        }
    }

    /// Ends the oldest post without its receiver.
    fn skip_post(&mut self, sender: QpId) {
        if let Some(sent) = self.queues[sender].join.pop() {
            let basis = if sent.ack.is_some() { Basis::SenderAck } else { Basis::OneWay };
            self.finish(sent, basis, sent.ack);
        }
    }

    fn drop_early(&mut self, sender: QpId) {
        let qp = &mut self.queues[sender];
        // A sender that never posts bypasses the provider, and only the receiver can count.
        if let Some(received) = qp.join.early.pop_front().filter(|_| !qp.sends.has_posted) {
            self.finish_unjoined(received);
        }
    }

    pub(super) fn drop_all_early(&mut self, sender: QpId) {
        while !self.queues[sender].join.early.is_empty() {
            self.drop_early(sender);
        }
    }

    pub(super) fn give_up_joins(&mut self, sender: QpId) {
        while !self.queues[sender].join.unreceived.is_empty() {
            self.skip_post(sender);
        }
        let qp = &mut self.queues[sender];
        if qp.sends.has_posted {
            qp.join.early.clear();
        }
        (qp.join.in_step, qp.join.anchored) = (false, false);
    }
}
