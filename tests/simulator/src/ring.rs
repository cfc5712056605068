//! One collective on one rail.

use std::io::Write;

use commprobe_abi::verbs::{WC_RECV_RDMA_WITH_IMM, WR_RDMA_WRITE, WR_RDMA_WRITE_WITH_IMM};
use commprobe_trace::{
    Collective, Completion, ConnectionId, EventKind, Member, Post, ProxyOp, Timestamp,
};

use super::host::Host;
use super::{COMMUNICATOR, MICROSECOND, MILLISECOND, Plan, Random};

const SLOTS: u32 = 8;
const BYTES: u32 = 1024;
const CALL_NS: u64 = 200;
const POLL_NS: u64 = 200;

/// A rank's state within the collective.
struct Rank {
    number: u32,
    /// When it may post its next transfer, as far as its own input goes.
    ready: u64,
    last_post: u64,
    last_ack: u64,
    last_receipt: u64,
    /// When each slot's credit was sent.
    credits: [u64; SLOTS as usize],
}

struct Ring<'a, W> {
    plan: &'a Plan,
    sequence: u32,
    rail: u32,
    hosts: &'a mut [Host<W>],
    ranks: Vec<Rank>,
    random: &'a mut Random,
}

pub fn collective<W: Write>(
    plan: &Plan,
    (sequence, rail): (u32, u32),
    hosts: &mut [Host<W>],
    random: &mut Random,
) {
    let ranks = (0..plan.hosts).zip(&*hosts).map(|(at, host)| {
        let number = at * plan.rails + rail;
        let is_late = plan.late == Some(number) && sequence % 4 == 3;
        let ready = host.begins + 10 * MICROSECOND + if is_late { 2 * MILLISECOND } else { 0 };
        Rank { number, ready, last_post: 0, last_ack: 0, last_receipt: 0, credits: [0; _] }
    });
    let ranks = ranks.collect();
    let mut ring = Ring { plan, sequence, rail, hosts, ranks, random };
    (0..ring.hosts.len()).for_each(|at| ring.begin(at));
    for step in 0..plan.steps {
        let arrivals = Vec::from_iter((0..ring.hosts.len()).map(|at| ring.send(at, step)));
        for (from, arrival) in arrivals.into_iter().enumerate() {
            ring.receive(ring.next(from), step, arrival);
        }
    }
}

impl<W: Write> Ring<'_, W> {
    fn next(&self, at: usize) -> usize {
        (at + 1) % self.hosts.len()
    }

    /// The sending end is 0, and the receiving end 1.
    fn qp(&self, end: u32) -> ConnectionId {
        ConnectionId(2 * self.rail + end)
    }

    fn op(&self, end: u32) -> u32 {
        self.sequence * 2 * self.plan.rails + self.qp(end).0
    }

    fn wr_id(&self, step: u32) -> u64 {
        u64::from(step % (2 * SLOTS))
    }

    fn label(&mut self, at: usize, time: u64, end: u32, step: u32) {
        if self.plan.plugin {
            let kind = EventKind::Label { qp: self.qp(end), op: self.op(end), step };
            self.hosts[at].add(time, self.rail, kind);
        }
    }

    fn begin(&mut self, at: usize) {
        let time = self.hosts[at].able(self.rail, self.hosts[at].begins);
        if self.plan.plugin {
            let (collective, sequence) = (u64::from(self.op(0)) + 2, self.sequence);
            let rank = self.ranks[at].number;
            let (job_rank, numbers_as_job, spans_hosts) = (Some(rank), true, true);
            let member =
                Some(Member { rank, job_rank, numbers_as_job, spans_hosts, shares_process: false });
            let begun = Collective { id: collective, kind: 0, sequence, member };
            self.hosts[at].add(time, self.rail, EventKind::Collective(begun));
            for (end, peer) in
                [(0, self.next(at)), (1, (at + self.hosts.len() - 1) % self.hosts.len())]
            {
                let (op, peer, channel) = (self.op(end), self.ranks[peer].number, self.rail as u8);
                let (communicator, is_send) = (COMMUNICATOR, end == 0);
                let op = ProxyOp { op, collective, communicator, channel, rank, peer, is_send };
                self.hosts[at].add(time, self.rail, EventKind::ProxyOp(op));
            }
        }
        (0..SLOTS.min(self.plan.steps)).for_each(|step| self.expect(at, step, time));
    }

    fn expect(&mut self, at: usize, step: u32, time: u64) {
        let (qp, wr_id) = (self.qp(1), self.wr_id(step));
        self.label(at, time, 1, step);
        let host = &mut self.hosts[at];
        host.add(time, self.rail, EventKind::PostRecv { qp, wr_id, buffers: 0 });
        let (since, opcode) = (host.clock.at(time), WR_RDMA_WRITE as u8);
        let credit = Post {
            qp,
            since: Timestamp(since),
            wr_id,
            bytes: 64,
            immediate: 0,
            opcode,
            signalled: false,
            chained: false,
        };
        host.add(time, self.rail, EventKind::Post(credit));
        self.ranks[at].credits[(step % SLOTS) as usize] = time;
    }

    /// Longer in one direction than in the other, so that the middle of a round trip is not the truth.
    fn flight(&mut self, at: usize, is_back: bool) -> u64 {
        let ends = [at, self.next(at)].map(|end| Some(self.ranks[end].number));
        let slowed = if ends.contains(&self.plan.slow_nic) { 20 * MICROSECOND } else { 0 };
        slowed + if is_back { 1100 } else { 1900 } + self.random.below(400)
    }

    /// Gives when the transfer arrives.
    fn send(&mut self, at: usize, step: u32) -> u64 {
        let credit =
            self.ranks[self.next(at)].credits[(step % SLOTS) as usize] + self.flight(at, true);
        let due = self.ranks[at].ready.max(credit).max(self.ranks[at].last_post + 1);
        let start = self.hosts[at].able(self.rail, due + self.random.below(300));
        let (qp, wr_id, since) = (self.qp(0), self.wr_id(step), self.hosts[at].clock.at(start));
        let (bytes, opcode) = (BYTES, WR_RDMA_WRITE_WITH_IMM as u8);
        let post = Post {
            qp,
            since: Timestamp(since),
            wr_id,
            bytes,
            immediate: bytes,
            opcode,
            signalled: true,
            chained: false,
        };
        self.label(at, start + CALL_NS, 0, step);
        self.hosts[at].add(start + CALL_NS, self.rail, EventKind::Post(post));
        self.ranks[at].last_post = start + CALL_NS;
        let arrival = start + CALL_NS + self.flight(at, false);
        let acknowledged = (arrival + self.flight(at, true), self.ranks[at].last_ack);
        self.ranks[at].last_ack = self.poll(at, (0, step), acknowledged);
        arrival
    }

    fn receive(&mut self, at: usize, step: u32, arrival: u64) {
        let seen = self.poll(at, (1, step), (arrival, self.ranks[at].last_receipt));
        let rank = &mut self.ranks[at];
        (rank.last_receipt, rank.ready) = (seen, rank.ready.max(seen + 3 * MICROSECOND));
        if step + SLOTS < self.plan.steps {
            self.expect(at, step + SLOTS, seen);
        }
    }

    /// Gives when the completion is seen, which is after the one before it.
    fn poll(&mut self, at: usize, (end, step): (u32, u32), (arrival, last): (u64, u64)) -> u64 {
        let (qp, wr_id, phase) = (self.qp(end), self.wr_id(step), self.random.below(POLL_NS));
        let host = &mut self.hosts[at];
        let (drained, seen) = host
            .stall_at(self.rail, arrival)
            .unwrap_or((arrival - phase, arrival - phase + POLL_NS));
        let (seen, drained) = (seen.max(last + 1), host.clock.at(drained));
        let opcode = if end == 0 { 1 } else { WC_RECV_RDMA_WITH_IMM as u8 };
        let done = Completion {
            qp,
            drained: Timestamp(drained),
            wr_id,
            bytes: BYTES,
            immediate: BYTES,
            opcode,
            status: 0,
        };
        host.add(seen, self.rail, EventKind::Completion(done));
        seen
    }
}
