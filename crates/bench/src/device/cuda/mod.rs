//! A GPU as the device. One kernel runs a whole collective, and the host's thread is its proxy.

mod calibration;

use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use anyhow::{Context, Result, bail};
use commprobe_tap::clock::stamp;

use self::calibration::Calibration;
use super::{Device, GpuTimes, Ports, Worker};
use crate::fifo::{ELEMENT_BYTES, Memory};
use crate::gpu::layout::{self, Line, NO_PORT, Run, account};
use crate::gpu::{Gpu, Mapped};
use crate::plan::MAX_CHANNELS;
use crate::proxy::Cancelled;
use crate::schedule::{Contents, Ramp, Step};
use crate::signals::SIGNALS;
use crate::timebase::Timebase;

const THREADS: u32 = 512;
const MAX_BLOCKS: u64 = 256;
/// The flag that ends a kernel's waits follows the accounts.
const CANCELLED: usize = MAX_CHANNELS as usize * account::BYTES;
/// A kernel that has faulted never reports, and only the driver knows.
const POLLS_BETWEEN_QUERIES: u32 = 1 << 16;

pub struct Cuda {
    gpu: Gpu,
    run: Run,
    channels: usize,
    contents: Contents,
    accounts: Mapped,
    calibration: Calibration,
    wrong: Arc<Memory>,
    wrong_before: u64,
    sums: GpuTimes,
    collectives: u64,
    /// These hold what `run` points at.
    loaded: Vec<Arc<Memory>>,
    _table: Arc<Memory>,
    _mapped: Vec<Mapped>,
    ports: Ports,
}

impl Cuda {
    pub fn new(gpu: &Gpu, ports: Ports, timebase: Timebase, timeout: Duration) -> Result<Self> {
        let mailboxes = gpu.map(&ports.mailboxes)?;
        let shift = mailboxes.address.wrapping_sub(ports.mailboxes.address());
        let (mut mapped, mut table) = (vec![mailboxes], Vec::new());
        for port in &ports.all {
            let mut slots = port.slots.memory.address();
            if !port.slots.memory.is_on_gpu() {
                let staging = gpu.map(&port.slots.memory)?;
                slots = staging.address;
                mapped.push(staging);
            }
            let own = &port.mailbox.from_device.0;
            table.push(layout::Port {
                done: shift.wrapping_add(own.done.as_ptr() as u64),
                stamps: shift.wrapping_add(own.stamps.as_ptr() as u64),
                bytes: shift.wrapping_add(own.bytes.as_ptr() as u64),
                allowed: shift.wrapping_add(port.mailbox.allowed.0.as_ptr() as u64),
                slots: slots + port.slots.shape.data_offset(0) as u64,
                stride: port.slots.shape.stride() as u64,
                next: 0,
                known: 0,
            });
        }
        let (table, accounts) = (gpu.upload(&table)?, gpu.map(&Memory::private(CANCELLED + 8)?)?);
        let run = Run {
            ports: table.address(),
            accounts: accounts.address,
            cancelled: accounts.address + CANCELLED as u64,
            // The ranks' own time limit comes first, and names the rank at fault.
            timeout_ns: 2 * timeout.as_nanos() as u64,
            ..Run::default()
        };
        Ok(Self {
            gpu: gpu.clone(),
            run,
            channels: 0,
            contents: Contents::default(),
            accounts,
            calibration: Calibration::new(gpu, timebase, timeout)?,
            wrong: gpu.upload(&[0u64])?,
            wrong_before: 0,
            sums: GpuTimes::default(),
            collectives: 0,
            loaded: Vec::new(),
            _table: table,
            _mapped: mapped,
            ports,
        })
    }

    fn follow(&self, ramp: &Ramp, buffer: u64, iteration: u64, wrong: u64) -> Result<()> {
        let ((first, slope), count) = (ramp.line(iteration), ramp.range.len() as u64);
        let values = buffer + (ramp.range.start * ELEMENT_BYTES) as u64;
        let blocks = count.div_ceil(THREADS.into()).clamp(1, MAX_BLOCKS) as u32;
        self.gpu.launch(blocks, THREADS, Line { values, count, wrong, first, slope })
    }

    fn account(&self, channel: usize, field: usize) -> u64 {
        self.accounts.memory.word(channel * account::BYTES + field).load(Acquire)
    }

    fn cancel(&self) {
        self.accounts.memory.word(CANCELLED).store(1, Relaxed);
    }
}

impl Device for Cuda {
    fn load(&mut self, channels: Vec<Vec<Step>>, contents: Contents) -> Result<()> {
        self.loaded.clear();
        let steps: Vec<layout::Step> = channels.iter().flatten().map(Into::into).collect();
        let mut first_steps = vec![0];
        for steps in &channels {
            first_steps.push(first_steps[first_steps.len() - 1] + steps.len() as u64);
        }
        let buffer = || self.gpu.allocate(contents.length * ELEMENT_BYTES);
        let loaded =
            [self.gpu.upload(&steps)?, self.gpu.upload(&first_steps)?, buffer()?, buffer()?];
        let [steps, first_steps, input, output] = loaded.each_ref().map(|memory| memory.address());
        self.run = Run { steps, first_steps, input, output, ..self.run };
        (self.loaded, self.channels, self.contents) = (loaded.into(), channels.len(), contents);
        self.calibration.forget();
        Ok(())
    }

    fn prepare(&mut self, iteration: u64, worker: &mut Worker) -> Result<()> {
        worker.spinner.start_work();
        if let Some(ramp) = &self.contents.input {
            self.follow(ramp, self.run.input, iteration, 0)?;
        }
        self.gpu.finish()?;
        let proxy = worker.proxy.as_mut().context("a GPU's host thread must be its proxy")?;
        proxy.gpu_clock = Some(self.calibration.clock(&self.gpu)?);
        Ok(())
    }

    fn run(&mut self, worker: &mut Worker) -> Result<()> {
        self.run.sequence += 1;
        let launched = stamp();
        worker.spinner.start_work();
        self.gpu.launch(self.channels as u32, THREADS, self.run)?;
        let mut polls = 0u32;
        for channel in 0..self.channels {
            while self.account(channel, account::SEQUENCE) != self.run.sequence {
                worker.poll()?;
                polls = polls.wrapping_add(1);
                if SIGNALS.is_cancelled.load(Relaxed) {
                    self.cancel();
                }
                if polls.is_multiple_of(POLLS_BETWEEN_QUERIES) {
                    worker.spinner.start_work();
                    self.gpu.is_idle()?;
                }
            }
            let awaited = self.account(channel, account::AWAITED_PORT);
            if awaited != u64::from(NO_PORT) {
                let port =
                    self.ports.all.get(awaited as usize).context("its GPU talks nonsense")?;
                bail!(Cancelled(Some(port.peer)));
            }
        }
        if let Some(proxy) = &mut worker.proxy
            && let Some(clock) = proxy.gpu_clock
        {
            // The last handoffs are marked while this calibration still holds.
            proxy.pass_on(&mut worker.spinner)?;
            let stamps = clock.stamp_at(self.account(0, account::BEGAN)).saturating_sub(launched);
            self.sums.launch_ns += (stamps as f64 * clock.ns_per_stamp) as u64;
        }
        self.sums.wait_ns += self.account(0, account::WAITED);
        self.sums.copy_ns += self.account(0, account::COPIED);
        self.collectives += 1;
        worker.send_the_rest()
    }

    fn count_wrong(&mut self, iteration: u64) -> Result<u64> {
        for ramp in &self.contents.expected {
            self.follow(ramp, self.run.output, iteration, self.wrong.address())?;
        }
        self.gpu.finish()?;
        let total = self.gpu.first_word(&self.wrong)?;
        Ok(total - std::mem::replace(&mut self.wrong_before, total))
    }

    fn take_times(&mut self) -> Option<GpuTimes> {
        let GpuTimes { launch_ns, wait_ns, copy_ns, .. } = std::mem::take(&mut self.sums);
        let count = std::mem::take(&mut self.collectives).max(1);
        let [launch_ns, wait_ns, copy_ns] = [launch_ns, wait_ns, copy_ns].map(|ns| ns / count);
        Some(GpuTimes { launch_ns, wait_ns, copy_ns, clock_error_ns: self.calibration.error_ns })
    }
}

impl Drop for Cuda {
    /// After an error a kernel may still be running, in memory that is about to be freed.
    fn drop(&mut self) {
        self.cancel();
        let _ = self.gpu.finish();
    }
}
