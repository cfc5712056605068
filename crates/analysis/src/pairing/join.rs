//! Pairs a sender's posts with the completions of a receiver that is traced too.

use std::collections::VecDeque;

use commprobe_report::Basis;
use commprobe_trace::{ConnectionId, Probe, Timestamp};

use super::receives::Received;
use super::sends::Sent;
use super::{MAX_QUEUE, Pairing, Seen};

const MAX_EARLY: usize = 1024;
/// By how much an acknowledgement may seem to overtake the receiver's completion.
const OVERTAKING_NS: [u64; 2] = [2000, 50_000];
/// Posts and receipts that take this many turns are a ping-pong.
const TURNS: usize = 4;

/// Kept by the sending queue pair.
#[derive(Default)]
pub struct Join {
    /// The next completion belongs to the oldest post in `unreceived`.
    pub in_step: bool,
    /// All that was posted before the first traced post is known to have been received.
    anchored: bool,
    has_receipts: bool,
    unreceived: VecDeque<Sent>,
    /// The number of the oldest entry of `unreceived`.
    first_number: u64,
    /// Completions that were polled before their post call returned.
    early: VecDeque<Received>,
    /// The times of the latest receipts, while it is not anchored.
    receipts: VecDeque<Timestamp>,
}

impl Join {
    pub fn awaited(&self) -> u64 {
        self.unreceived.len() as u64
    }

    /// Whether the oldest post had arrived when the receiver last found its queue empty.
    #[inline]
    fn is_overdue(&self, drained: Timestamp) -> bool {
        let Some(oldest) = self.unreceived.front() else { return false };
        let Some(delivered) = oldest.delivered_by.filter(|time| *time < drained) else {
            return false;
        };
        let next = self.unreceived.get(1).map_or(Timestamp::FOREVER, |next| next.posted.call.start);
        let half_way = next.since(oldest.posted.call.start) / 2;
        !self.in_step
            || drained.since(delivered) > half_way.clamp(OVERTAKING_NS[0], OVERTAKING_NS[1])
    }

    /// Without acknowledgements, only a ping-pong shows which post a receipt is for. Gives the
    /// time of the receipt before this one, if exactly one post began before each of the last few.
    fn ping_pong_before(&mut self, receipt: Timestamp) -> Option<Timestamp> {
        let latest = self.unreceived.iter().rev().take(2 * TURNS);
        let starts = latest.filter(|sent| !sent.is_signalled).map(|sent| sent.posted.call.start);
        let mut turns = self.receipts.iter().zip(self.receipts.iter().skip(1));
        let takes_turns = self.receipts.len() > TURNS
            && turns
                .all(|(from, to)| starts.clone().filter(|at| from < at && at <= to).count() == 1);
        let before = self.receipts.back().copied().filter(|_| takes_turns);
        if self.receipts.len() > TURNS {
            self.receipts.pop_front();
        }
        self.receipts.push_back(receipt);
        before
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
    pub(super) fn await_receiver(&mut self, sender: ConnectionId, sent: Sent) -> u64 {
        let join = &mut self.queues[sender].join;
        let number = join.first_number + join.unreceived.len() as u64;
        join.unreceived.push_back(sent);
        if join.unreceived.len() > MAX_QUEUE {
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
    pub(super) fn note_ack(&mut self, sender: ConnectionId, number: u64, ack: Seen) {
        let qp = &mut self.queues.qps[sender.index()];
        let position = number.checked_sub(qp.join.first_number);
        let Some(at) = position.map(|at| at as usize).filter(|at| *at < qp.join.unreceived.len())
        else {
            return;
        };
        qp.join.unreceived[at].ack = Some(ack.into());
        let earlier = qp.join.unreceived.range_mut(..=at).rev();
        for sent in earlier.take_while(|sent| sent.delivered_by.is_none()) {
            sent.delivered_by = Some(ack.time);
            sent.leave(&mut self.queues.ports);
        }
    }

    #[inline]
    pub(super) fn join(&mut self, sender: ConnectionId, received: Received) {
        let is_marked = self.queues[sender].is_marked();
        self.skip_posts_before(sender, &received, is_marked);
        let join = &mut self.queues[sender].join;
        let Some(oldest) = join.unreceived.front() else {
            join.early.push_back(received);
            if join.early.len() > MAX_EARLY {
                self.drop_early(sender);
            }
            return;
        };
        let belongs = if is_marked {
            oldest.wr_id == received.wr_id
        } else {
            (join.in_step || join.anchored) && oldest.posted.call.start <= received.seen.time
        };
        // Otherwise its post was not traced. Steps are counted at the sender, so it is dropped.
        let Some(mut sent) = belongs.then(|| join.pop()).flatten() else { return };
        let next_began = join.unreceived.front().map(|next| next.posted.call.start);
        join.in_step |= !sent.guessed && next_began.is_none_or(|start| start > received.seen.time);
        sent.guessed = !join.in_step && !is_marked;
        self.finish(sent, Basis::OneWay, Some(received.seen));
    }

    /// Finds the place again after a late start or a missed event. Marks carry the transfer's number.
    #[inline]
    fn skip_posts_before(&mut self, sender: ConnectionId, received: &Received, is_marked: bool) {
        let join = &mut self.queues[sender].join;
        join.has_receipts = true;
        let is_lost = !is_marked && !join.in_step && !join.anchored;
        let last_turn = is_lost.then(|| join.ping_pong_before(received.seen.time)).flatten();
        while let join = &mut self.queues[sender].join
            && let Some(oldest) = join.unreceived.front()
            && match is_marked {
                true => oldest.wr_id < received.wr_id,
                false => {
                    join.is_overdue(received.seen.drained)
                        || Some(oldest.posted.call.start) <= last_turn
                }
            }
        {
            join.anchored = true;
            self.skip_post(sender);
        }
    }

    /// Ends the oldest post without its receiver.
    fn skip_post(&mut self, sender: ConnectionId) {
        let qp = &mut self.queues[sender];
        if let Some(sent) = qp.join.pop() {
            // The odd step makes no hop of its own. In a window, most steps may be such.
            let ack = sent.ack.filter(|_| !qp.join.has_receipts || qp.info.probe == Probe::Uprobe);
            self.finish(
                sent,
                if ack.is_some() { Basis::SenderAck } else { Basis::OneWay },
                ack.map(Seen::from),
            );
        }
    }

    fn drop_early(&mut self, sender: ConnectionId) {
        let qp = &mut self.queues[sender];
        // A sender that never posts bypasses the provider, and only the receiver can count.
        if let Some(received) = qp.join.early.pop_front().filter(|_| !qp.sends.has_posted) {
            self.finish_unjoined(received);
        }
    }

    pub(super) fn drop_all_early(&mut self, sender: ConnectionId) {
        while !self.queues[sender].join.early.is_empty() {
            self.drop_early(sender);
        }
    }

    pub(super) fn give_up_joins(&mut self, sender: ConnectionId) {
        while !self.queues[sender].join.unreceived.is_empty() {
            self.skip_post(sender);
        }
        let qp = &mut self.queues[sender];
        if qp.sends.has_posted {
            qp.join.early.clear();
        }
        (qp.join.in_step, qp.join.anchored) = (false, false);
        qp.join.receipts.clear();
    }
}
