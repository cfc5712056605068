//! The RDMA transport, in NCCL's pattern: the receiver writes a clear-to-send, and the sender
//! answers with a write with immediate.

use std::sync::Arc;

use anyhow::{Context, Result};
use commprobe_abi::Plain;
use commprobe_abi::queue_pair::QueuePair;
use commprobe_abi::verbs::{self, SendWrHead, Sge};
use serde::{Deserialize, Serialize};

use super::board::Board;
use super::link::Link;
use super::slots::{SLOTS, Slots};
use crate::verbs::{Cq, Endpoint, Library, Nic, Port, Qp, Region};

const CREDIT_ELEMENTS: usize = 16;
/// Unsignalled requests fill the send queue until a signalled one completes.
const SIGNAL_EVERY: u64 = 16;

#[derive(Serialize, Deserialize)]
struct Card {
    outgoing: Offer,
    incoming: Offer,
}

/// One end of a connection, and the memory that its peer writes to.
#[derive(Clone, Copy, Serialize, Deserialize)]
struct Offer {
    endpoint: Endpoint,
    address: u64,
    rkey: u32,
}

struct Buffers {
    slots: Slots,
    region: Region,
}

struct End {
    cq: Cq,
    qp: Qp,
    data: Buffers,
    credits: Buffers,
}

pub struct Verbs {
    outgoing: End,
    incoming: End,
    descriptions: [QueuePair; 2],
    next: Offer,
    previous: Offer,
    acknowledged: u64,
}

impl Buffers {
    fn new(nic: &Nic, elements: usize) -> Result<Self> {
        let region = nic.region(Slots::bytes(elements))?;
        Ok(Self { slots: Slots { address: region.address, elements }, region })
    }

    /// A request to write the slot of `transfer` to the same slot of `peer`.
    fn write(&self, transfer: u64, length: u32, peer: &Offer) -> (SendWrHead, Sge) {
        let offset = self.slots.offset(transfer);
        let (remote_addr, rkey) = (peer.address + offset, peer.rkey);
        let head = SendWrHead { wr_id: transfer, remote_addr, rkey, ..Plain::zeroed() };
        (head, Sge { addr: self.region.address + offset, length, lkey: self.region.lkey })
    }
}

impl End {
    fn new(nic: &Nic, elements: usize) -> Result<Self> {
        let cq = nic.cq()?;
        let (data, credits) = (Buffers::new(nic, elements)?, Buffers::new(nic, CREDIT_ELEMENTS)?);
        Ok(Self { qp: cq.qp()?, cq, data, credits })
    }
}

pub fn first_active_port() -> Result<(Nic, Port)> {
    Nic::each(Arc::new(Library::load()?))
        .find_map(|nic| nic.active_port().map(|port| (nic, port)))
        .context("no RDMA port is active: check `ibv_devinfo`, or use --transport shm")
}

impl Verbs {
    pub fn connect(board: &Board, rank: u32, elements: usize) -> Result<Self> {
        let (nic, port) = first_active_port()?;
        let (outgoing, incoming) = (End::new(&nic, elements)?, End::new(&nic, elements)?);
        let offer = |end: &End, Region { address, rkey, .. }| Offer {
            endpoint: end.qp.endpoint(&port),
            address,
            rkey,
        };
        let card = Card {
            outgoing: offer(&outgoing, outgoing.credits.region),
            incoming: offer(&incoming, incoming.data.region),
        };
        let [previous, next] = board.exchange(rank, &card)?;
        let (previous, next) = (previous.outgoing, next.incoming);
        let descriptions = [
            outgoing.qp.connect(&port, &next.endpoint)?,
            incoming.qp.connect(&port, &previous.endpoint)?,
        ];
        Ok(Self { outgoing, incoming, descriptions, next, previous, acknowledged: 0 })
    }
}

impl Link for Verbs {
    fn ends(&self) -> [(QueuePair, Slots); 2] {
        let [outgoing, incoming] = self.descriptions;
        [(outgoing, self.outgoing.data.slots), (incoming, self.incoming.data.slots)]
    }

    fn writable(&mut self) -> Result<u64> {
        self.acknowledged += u64::from(self.outgoing.cq.poll()?.is_some());
        Ok(self.acknowledged + SLOTS)
    }

    fn is_cleared(&self, transfer: u64) -> bool {
        self.outgoing.credits.slots.peek(transfer) == (transfer + 1) as u32
    }

    fn post(&mut self, transfer: u64, bytes: u32) -> Result<()> {
        let (head, buffer) = self.outgoing.data.write(transfer, bytes, &self.next);
        let (opcode, send_flags) = (verbs::WR_RDMA_WRITE_WITH_IMM, verbs::SEND_SIGNALED);
        self.outgoing.qp.send(SendWrHead { opcode, send_flags, imm_data: bytes, ..head }, buffer)
    }

    fn has_arrived(&mut self, _transfer: u64) -> Result<bool> {
        while let Some(completion) = self.incoming.cq.poll()? {
            if completion.opcode == verbs::WC_RECV_RDMA_WITH_IMM {
                return Ok(true);
            }
        }
        Ok(false)
    }

    fn grant(&mut self, transfer: u64) -> Result<()> {
        self.incoming.qp.expect(transfer)?;
        let credits = &self.incoming.credits;
        credits.slots.with(transfer, |credit| credit[0] = (transfer + 1) as u32);
        let (head, buffer) = credits.write(transfer, CREDIT_ELEMENTS as u32 * 4, &self.previous);
        let send_flags =
            if transfer.is_multiple_of(SIGNAL_EVERY) { verbs::SEND_SIGNALED } else { 0 };
        self.incoming
            .qp
            .send(SendWrHead { opcode: verbs::WR_RDMA_WRITE, send_flags, ..head }, buffer)
    }
}
