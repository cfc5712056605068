//! The proxy: posts what the compute thread has filled, and polls for what it waits for.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::Instant;

use anyhow::Result;
use commprobe_abi::call::{Call, kind, queue_key};
use commprobe_abi::segment::CacheLine;
use commprobe_abi::verbs::{WC_RECV_RDMA_WITH_IMM, WR_RDMA_WRITE_WITH_IMM};

use super::link::Link;
use super::slots::{SLOTS, Slots};
use super::spinner::{Spinner, mark};
use crate::analysis::Phase;

/// How the compute thread and the proxy talk. Each counts transfers.
#[derive(Default)]
pub struct Mailbox {
    pub from_compute: CacheLine<FromCompute>,
    pub from_proxy: CacheLine<FromProxy>,
}

#[derive(Default)]
pub struct FromCompute {
    pub filled: AtomicU64,
    pub filled_at: [AtomicU64; SLOTS as usize],
    pub filled_bytes: [AtomicU32; SLOTS as usize],
    pub consumed: AtomicU64,
    pub done: AtomicBool,
}

#[derive(Default)]
pub struct FromProxy {
    pub writable: AtomicU64,
    pub delivered: AtomicU64,
}

pub struct Proxy<'a> {
    link: Box<dyn Link>,
    mailbox: &'a Mailbox,
    keys: [u64; 2],
    incoming: Slots,
    posted: u64,
    received: u64,
    granted: u64,
    /// When the next post was last held up for want of a credit.
    uncleared: u64,
    drained: u64,
    /// An arrival that is being held back to lengthen its flight.
    held_until: Option<Instant>,
}

impl<'a> Proxy<'a> {
    pub fn new(link: Box<dyn Link>, mailbox: &'a Mailbox) -> Self {
        let ends = link.ends();
        Self {
            link,
            mailbox,
            keys: ends.map(|(end, _)| queue_key(end.context, end.number)),
            incoming: ends[1].1,
            posted: 0,
            received: 0,
            granted: 0,
            uncleared: 0,
            drained: 0,
            held_until: None,
        }
    }

    /// One pass of the loop.
    #[inline]
    pub fn progress(&mut self, spinner: &mut Spinner) -> Result<()> {
        self.send(spinner)?;
        self.receive(spinner)?;
        while self.granted < self.mailbox.from_compute.0.consumed.load(Acquire) + SLOTS {
            spinner.start_work();
            self.link.grant(self.granted)?;
            self.granted += 1;
        }
        let (writable, shown) = (self.link.writable()?, &self.mailbox.from_proxy.0.writable);
        if writable != shown.load(Relaxed) {
            shown.store(writable, Release);
        }
        Ok(())
    }

    /// Runs until the compute thread is done and all that it filled has been posted.
    pub fn run(&mut self, spinner: &mut Spinner) -> Result<()> {
        let compute = &self.mailbox.from_compute.0;
        while !compute.done.load(Acquire) || self.posted < compute.filled.load(Acquire) {
            self.progress(spinner)?;
            spinner.relax();
        }
        Ok(())
    }

    #[inline]
    fn send(&mut self, spinner: &mut Spinner) -> Result<()> {
        let (compute, transfer) = (&self.mailbox.from_compute.0, self.posted);
        if transfer == compute.filled.load(Acquire) {
            return Ok(());
        }
        if !self.link.is_cleared(transfer) {
            self.uncleared = spinner.stamp();
            return Ok(());
        }
        let slot = (transfer % SLOTS) as usize;
        let ready = compute.filled_at[slot].load(Relaxed).max(self.uncleared);
        let bytes = compute.filled_bytes[slot].load(Relaxed);
        spinner.delay(Phase::Pickup, transfer);
        let begin = spinner.stamp();
        spinner.delay(Phase::Doorbell, transfer);
        spinner.start_work();
        self.link.post(transfer, bytes)?;
        let end = spinner.stamp();
        mark(Call::new(kind::READY, self.keys[0], ready, end));
        let post = Call { bytes, ..Call::new(kind::POST, self.keys[0], begin, end) };
        mark(post.with_request(transfer, WR_RDMA_WRITE_WITH_IMM, 0, 0));
        self.posted += 1;
        Ok(())
    }

    fn has_arrived(&mut self, spinner: &Spinner) -> Result<bool> {
        if self.held_until.is_none() {
            let arrived = self.link.has_arrived(self.received)?;
            let Some(hold) = spinner.delays.get(Phase::Flight, self.received).filter(|_| arrived)
            else {
                return Ok(arrived);
            };
            self.held_until = Some(Instant::now() + hold);
        }
        Ok(self.held_until.take_if(|until| Instant::now() >= *until).is_some())
    }

    #[inline]
    fn receive(&mut self, spinner: &mut Spinner) -> Result<()> {
        let (polled, transfer) = (spinner.stamp(), self.received);
        if !self.has_arrived(spinner)? {
            self.drained = polled;
            return Ok(());
        }
        spinner.delay(Phase::Poll, transfer);
        let seen = spinner.stamp();
        // The load makes sure that the data is visible, as NCCL's flush does with GDRCopy.
        std::hint::black_box(self.incoming.peek(transfer));
        spinner.delay(Phase::Flush, transfer);
        let flushed = spinner.stamp();
        self.received += 1;
        self.mailbox.from_proxy.0.delivered.store(self.received, Release);
        if seen != 0 {
            let completion = Call::new(kind::COMPLETION, self.keys[1], self.drained, seen);
            commprobe_tap::record(Call {
                id: transfer,
                opcode: WC_RECV_RDMA_WITH_IMM as u8,
                ..completion
            });
        }
        mark(Call::new(kind::FLUSH, self.keys[1], seen, flushed));
        Ok(())
    }
}
