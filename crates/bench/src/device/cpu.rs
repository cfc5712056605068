//! The CPU as the device: one thread, which stands where NCCL has the GPU, serves all channels.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};

use anyhow::{Context, Result};
use commprobe_abi::call::{Call, kind};
use commprobe_report::Phase;

use super::{Device, Port, Ports, Worker};
use crate::fifo::{ELEMENT_BYTES, slot_of};
use crate::proxy::check_patience;
use crate::schedule::{Contents, Source, Step};

#[derive(Default)]
pub struct Cpu {
    ports: Vec<Port>,
    channels: Vec<Vec<Step>>,
    /// Each channel's next step.
    cursors: Vec<usize>,
    contents: Contents,
    input: Vec<u32>,
    output: Vec<u32>,
}

impl Cpu {
    pub fn new(ports: Ports) -> Self {
        Self { ports: ports.all, ..Self::default() }
    }
}

impl Port {
    #[inline]
    fn next_transfer(&self) -> u64 {
        self.mailbox.from_device.0.done.load(Relaxed)
    }

    #[inline]
    fn is_ready(&self) -> bool {
        self.next_transfer() < self.mailbox.allowed.0.load(Acquire)
    }
}

impl Device for Cpu {
    fn load(&mut self, channels: Vec<Vec<Step>>, contents: Contents) -> Result<()> {
        for buffer in [&mut self.input, &mut self.output] {
            *buffer = Vec::new();
            buffer.try_reserve_exact(contents.length).context("too little memory: lower -e")?;
            // Writing them now keeps the page faults out of the first iteration.
            buffer.resize(contents.length, u32::MAX);
        }
        (self.cursors, self.channels, self.contents) =
            (vec![0; channels.len()], channels, contents);
        Ok(())
    }

    fn prepare(&mut self, iteration: u64, worker: &mut Worker) -> Result<()> {
        worker.spinner.start_work();
        self.contents.input.iter().for_each(|ramp| ramp.fill(&mut self.input, iteration));
        self.cursors.fill(0);
        Ok(())
    }

    fn run(&mut self, worker: &mut Worker) -> Result<()> {
        let Self { ports, channels, cursors, input, output, .. } = self;
        let mut left: usize = channels.iter().map(Vec::len).sum();
        while left > 0 {
            let (left_before, mut awaited) = (left, 0);
            for (steps, cursor) in channels.iter().zip(cursors.iter_mut()) {
                let Some(step) = steps.get(*cursor) else { continue };
                let [from, to] = [step.from, step.to].map(|port| port.map(|port| &ports[port]));
                if let Some(port) = from.into_iter().chain(to).find(|port| !port.is_ready()) {
                    awaited = port.peer;
                    continue;
                }
                take_step(step, input, output, from, to, worker);
                (*cursor, left) = (*cursor + 1, left - 1);
                if let Some(proxy) = worker.proxy.as_mut().filter(|_| left > 0 || to.is_some()) {
                    proxy.pass_on(&mut worker.spinner)?;
                }
            }
            if left == left_before {
                check_patience(awaited)?;
                worker.poll()?;
            }
        }
        worker.send_the_rest()
    }

    fn count_wrong(&mut self, iteration: u64) -> Result<u64> {
        Ok(self
            .contents
            .expected
            .iter()
            .map(|ramp| ramp.count_wrong(&self.output, iteration))
            .sum())
    }
}

#[inline]
fn take_step(
    step: &Step,
    input: &[u32],
    output: &mut [u32],
    from: Option<&Port>,
    to: Option<&Port>,
    Worker { spinner, .. }: &mut Worker,
) {
    if let Some(port) = from {
        spinner.delay(Phase::Handoff, port.next_transfer());
        let taken = spinner.stamp();
        spinner.mark(port.next_transfer(), Call::new(kind::HANDOFF, port.key, taken, taken));
    }
    spinner.start_work();
    let [received, sent] = [from, to]
        .map(|port| port.map(|port| port.slots.data(port.next_transfer(), step.range.len())));
    perform(step, input, output, received.as_deref(), sent);
    if let Some(port) = from {
        port.mailbox.from_device.0.done.store(port.next_transfer() + 1, Release);
    }
    if let Some(port) = to {
        let (own, transfer) = (&port.mailbox.from_device.0, port.next_transfer());
        own.bytes[slot_of(transfer)].store((step.range.len() * ELEMENT_BYTES) as u32, Relaxed);
        own.stamps[slot_of(transfer)].store(spinner.stamp(), Relaxed);
        own.done.store(transfer + 1, Release);
    }
}

#[inline]
pub fn perform(
    step: &Step,
    input: &[u32],
    output: &mut [u32],
    received: Option<&[u32]>,
    sent: Option<&mut [u32]>,
) {
    let own = match step.source {
        Some(Source::Input(start)) => Some(&input[start..start + step.range.len()]),
        _ => None,
    };
    let is_in_place = step.source == Some(Source::Output);
    if step.stores {
        let stored = &mut output[step.range.clone()];
        match received {
            Some(received) if is_in_place => {
                stored
                    .iter_mut()
                    .zip(received)
                    .for_each(|(sum, more)| *sum = sum.wrapping_add(*more));
            }
            _ => add(stored, received, own),
        }
        sent.into_iter().for_each(|sent| sent.copy_from_slice(stored));
    } else if let Some(sent) = sent {
        add(sent, received, own.or_else(|| is_in_place.then(|| &output[step.range.clone()])));
    }
}

#[inline]
fn add(sum: &mut [u32], one: Option<&[u32]>, other: Option<&[u32]>) {
    match (one, other) {
        (Some(one), Some(other)) => {
            for ((sum, one), other) in sum.iter_mut().zip(one).zip(other) {
                *sum = one.wrapping_add(*other);
            }
        }
        (Some(only), None) | (None, Some(only)) => sum.copy_from_slice(only),
        (None, None) => {}
    }
}
