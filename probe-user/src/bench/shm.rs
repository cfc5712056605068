//! The shared-memory transport. A rank writes straight into its neighbour's slots, so only the
//! doorbell travels.

use std::sync::atomic::Ordering::{Acquire, Release};

use anyhow::Result;
use commprobe_abi::Plain;
use commprobe_abi::queue_pair::{QueuePair, flag};
use commprobe_abi::verbs::Qp;

use super::board::Board;
use super::link::Link;
use super::slots::Slots;

pub struct Shm {
    board: &'static Board,
    rank: u32,
    ends: [(QueuePair, Slots); 2],
}

impl Shm {
    pub fn connect(board: &'static Board, rank: u32) -> Result<Self> {
        // Numbers made from pids keep apart the rings of one trace.
        let own = std::process::id() * 2;
        let [previous, next] = board.exchange(rank, &own)?;
        let end = |qp_num: u32, peer_number: u32| {
            let cq = qp_num.into();
            let qp = Qp { qp_num, send_cq: cq, recv_cq: cq, ..Plain::zeroed() };
            let flags = flag::HAS_PEER | flag::IN_MEMORY;
            QueuePair { peer_number, flags, ..QueuePair::local(cq, &qp, b"shm") }
        };
        let ends = [
            (end(own, next + 1), board.slots(rank + 1)),
            (end(own + 1, previous), board.slots(rank)),
        ];
        Ok(Self { board, rank, ends })
    }

    fn credits(&self) -> u64 {
        self.board.seat(self.rank + 1).credits.0.load(Acquire)
    }
}

impl Link for Shm {
    fn ends(&self) -> [(QueuePair, Slots); 2] {
        self.ends
    }

    fn writable(&mut self) -> Result<u64> {
        Ok(self.credits())
    }

    fn is_cleared(&self, transfer: u64) -> bool {
        transfer < self.credits()
    }

    fn post(&mut self, transfer: u64, _bytes: u32) -> Result<()> {
        self.board.seat(self.rank + 1).doorbell.0.store(transfer + 1, Release);
        Ok(())
    }

    fn has_arrived(&mut self, transfer: u64) -> Result<bool> {
        Ok(self.board.seat(self.rank).doorbell.0.load(Acquire) > transfer)
    }

    fn grant(&mut self, transfer: u64) -> Result<()> {
        self.board.seat(self.rank).credits.0.store(transfer + 1, Release);
        Ok(())
    }
}
