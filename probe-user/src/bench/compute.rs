//! The compute thread, which stands where NCCL has the GPU: it runs the ring's rounds.

use std::ops::Range;
use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use anyhow::Result;
use commprobe_abi::call::{Call, kind};

use super::proxy::{Mailbox, Proxy};
use super::slots::{SLOTS, Slots};
use super::spinner::{Spinner, mark};
use crate::analysis::Phase;

pub struct Compute<'a> {
    pub rank: usize,
    pub ranks: usize,
    pub values: Vec<u32>,
    pub mailbox: &'a Mailbox,
    pub outgoing: Slots,
    pub incoming: Slots,
    pub incoming_key: u64,
    pub spinner: Spinner,
    /// Present if this thread is its own proxy.
    pub proxy: Option<Proxy<'a>>,
    pub transfers: u64,
}

/// Differs in every element and iteration, so that a stale or misplaced chunk is noticed.
fn pattern(element: usize, iteration: u64) -> u32 {
    (element as u32).wrapping_mul(31).wrapping_add(iteration as u32).wrapping_add(1)
}

impl Compute<'_> {
    pub fn fill(&mut self, iteration: u64) {
        self.spinner.start_work();
        for (element, value) in self.values.iter_mut().enumerate() {
            *value = pattern(element, iteration).wrapping_mul(self.rank as u32 + 1);
        }
    }

    pub fn count_wrong(&self, iteration: u64) -> u64 {
        let weight = (self.ranks * (self.ranks + 1) / 2) as u32;
        let values = self.values.iter().enumerate();
        values.filter(|(at, value)| **value != pattern(*at, iteration).wrapping_mul(weight)).count()
            as u64
    }

    pub fn busy_for(&mut self, length: Duration) -> Result<()> {
        let start = Instant::now();
        self.wait_until(|| start.elapsed() >= length)?;
        // A hiccup ends the wait, and only a further stamp notices it.
        self.spinner.stamp();
        Ok(())
    }

    /// A reduce-scatter, then an all-gather.
    pub fn all_reduce(&mut self) -> Result<()> {
        for round in 0..2 * (self.ranks - 1) {
            self.send(self.chunk(round))?;
            self.receive(self.chunk(round + 1), round < self.ranks - 1)?;
            self.transfers += 1;
        }
        Ok(())
    }

    /// The chunk that this rank sends in `round`, having received it in the round before.
    fn chunk(&self, round: usize) -> Range<usize> {
        let index = (self.rank + 2 * self.ranks - round) % self.ranks;
        let edge = |index| index * self.values.len() / self.ranks;
        edge(index)..edge(index + 1)
    }

    #[inline]
    fn wait_until(&mut self, is_ready: impl Fn() -> bool) -> Result<()> {
        while !is_ready() {
            match &mut self.proxy {
                Some(proxy) => proxy.progress(&mut self.spinner)?,
                None => drop(self.spinner.stamp()),
            }
            if !is_ready() {
                self.spinner.relax();
            }
        }
        Ok(())
    }

    fn send(&mut self, chunk: Range<usize>) -> Result<()> {
        let (mailbox, transfer) = (self.mailbox, self.transfers);
        self.wait_until(|| mailbox.from_proxy.0.writable.load(Acquire) > transfer)?;
        self.spinner.start_work();
        let values = &self.values[chunk];
        self.outgoing.with(transfer, |slot| slot[..values.len()].copy_from_slice(values));
        let (own, slot) = (&mailbox.from_compute.0, (transfer % SLOTS) as usize);
        own.filled_bytes[slot].store(size_of_val(values) as u32, Relaxed);
        own.filled_at[slot].store(self.spinner.stamp(), Relaxed);
        own.filled.store(transfer + 1, Release);
        self.proxy.as_mut().map_or(Ok(()), |proxy| proxy.progress(&mut self.spinner))
    }

    fn receive(&mut self, chunk: Range<usize>, reduces: bool) -> Result<()> {
        let (mailbox, transfer) = (self.mailbox, self.transfers);
        self.wait_until(|| mailbox.from_proxy.0.delivered.load(Acquire) > transfer)?;
        self.spinner.delay(Phase::Handoff, transfer);
        let taken = self.spinner.stamp();
        mark(Call::new(kind::HANDOFF, self.incoming_key, taken, taken));
        self.spinner.start_work();
        let values = &mut self.values[chunk];
        self.incoming.with(transfer, |slot| {
            if reduces {
                values
                    .iter_mut()
                    .zip(slot)
                    .for_each(|(own, other)| *own = own.wrapping_add(*other));
            } else {
                values.copy_from_slice(&slot[..values.len()]);
            }
        });
        mailbox.from_compute.0.consumed.store(transfer + 1, Release);
        Ok(())
    }
}
