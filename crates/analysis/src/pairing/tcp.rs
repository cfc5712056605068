//! Pairs a socket's sends with the reads at its other end. Both count the same bytes.

use std::collections::VecDeque;

use commprobe_report::Basis;
use commprobe_trace::{ConnectionId, Event, Tcp, TcpStage, Timestamp};

use super::{Load, MAX_QUEUE, Pairing, Posted, Seen, Span, Transfer};

/// A receiver shows itself only as it reads. After this many sends it is taken to be elsewhere.
const AWAITING_RECEIVER: usize = 64;

struct Sent {
    up_to: u32,
    bytes: u32,
    posted: Posted,
}

#[derive(Clone, Copy)]
struct Read {
    up_to: u32,
    /// An earlier read was seen, so no other can have taken what this one is first to reach.
    follows_another: bool,
    arrived_up_to: u32,
    seen: Seen,
}

#[derive(Default)]
pub struct Stream {
    sent: VecDeque<Sent>,
    /// The sender keeps them, as one may come before the send has returned.
    reads: VecDeque<Read>,
    pub retransmits: u64,
}

fn reaches(sequence: u32, wanted: u32) -> bool {
    sequence.wrapping_sub(wanted) as i32 >= 0
}

impl Pairing {
    /// `asked` is since when the thread has been in a collective library's call.
    #[inline]
    pub fn tcp(&mut self, event: &Event, tcp: &Tcp, asked: Option<Timestamp>) -> Option<()> {
        let Tcp { end, stage, sequence: up_to, bytes, since } = *tcp;
        self.tcp_events += 1;
        let qp = self.queues.qps.get_mut(end.index()).filter(|qp| qp.is_kernel_tcp())?;
        let sender = if stage == TcpStage::Read { qp.peer? } else { end };
        let stream = &mut self.queues[sender].stream;
        match stage {
            TcpStage::Retransmitted => stream.retransmits += 1,
            TcpStage::Sent => {
                // Sends were missed, or it is a new connection between the same ports.
                if stream.sent.back().is_some_and(|last| last.up_to != up_to.wrapping_sub(bytes)) {
                    self.give_up_stream(sender);
                }
                let call = Span { tid: event.tid, start: since, end: event.time };
                let (cpu, load, left) = (event.cpu, Load::Idle, event.time);
                let posted = Posted { ready: None, call, cpu, load, left };
                self.queues[sender].stream.sent.push_back(Sent { up_to, bytes, posted });
            }
            TcpStage::Read => {
                if stream.reads.len() == MAX_QUEUE {
                    stream.reads.pop_front();
                }
                let seen = Seen { expected: asked.unwrap_or_default(), ..Seen::new(event, since) };
                let (follows_another, arrived_up_to) =
                    (!stream.reads.is_empty(), up_to.wrapping_add(bytes));
                stream.reads.push_back(Read { up_to, follows_another, arrived_up_to, seen });
            }
        }
        self.settle(sender)
    }

    fn settle(&mut self, sender: ConnectionId) -> Option<()> {
        loop {
            let qp = &mut self.queues[sender];
            let (Stream { sent, reads, .. }, has_peer) = (&mut qp.stream, qp.peer.is_some());
            let oldest = sent.front()?;
            let is_it = |read: &Read| {
                reaches(read.up_to, oldest.up_to) && read.seen.time >= oldest.posted.call.start
            };
            let place = reads.iter().position(is_it);
            // The latest stays, to show that the next one follows another.
            reads.drain(..place.unwrap_or(reads.len().saturating_sub(1)));
            let read = place.and(reads.front().copied());
            if read.is_none() && sent.len() <= if has_peer { MAX_QUEUE } else { AWAITING_RECEIVER }
            {
                return Some(());
            }
            self.finish_sent(sender, read);
        }
    }

    fn finish_sent(&mut self, sender: ConnectionId, read: Option<Read>) -> Option<()> {
        let qp = &mut self.queues[sender];
        let Sent { up_to, bytes, posted } = qp.stream.sent.pop_front()?;
        let read = read.filter(|read| read.follows_another || read.up_to == up_to);
        let is_exact =
            |read: &Read| read.arrived_up_to == up_to && read.seen.drained >= posted.call.start;
        let seen = read.map(|read| match is_exact(&read) {
            true => read.seen,
            // Only the latest arrival is known. Within a host, one comes before its send returns.
            false => Seen { drained: read.seen.time.min(posted.call.end), ..read.seen },
        });
        self.done.push_back(Transfer {
            qp: sender,
            basis: if qp.peer.is_some() { Basis::OneWay } else { Basis::SenderAck },
            bytes: Some(bytes.into()),
            posted: Some(posted),
            seen,
            guessed: read.is_some_and(|read| !is_exact(&read)),
            notifies: false,
            wr_id: 0,
            label: None,
        });
        Some(())
    }

    pub(super) fn give_up_stream(&mut self, sender: ConnectionId) {
        while self.finish_sent(sender, None).is_some() {}
        self.queues[sender].stream.reads.clear();
    }

    /// The probes have been paused, or are back.
    pub fn forget_tcp(&mut self) {
        self.is_tcp_sampled = true;
        ConnectionId::first(self.queues.qps.len()).for_each(|id| self.give_up_stream(id));
    }
}
