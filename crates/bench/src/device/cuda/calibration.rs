//! Sets the GPU's timer against the host's clock, by asking a kernel the time.

use std::sync::atomic::Ordering::{Acquire, Relaxed, Release};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use commprobe_tap::clock::stamp;

use crate::fifo::{LINE_BYTES, Memory};
use crate::gpu::layout::Echo;
use crate::gpu::{Gpu, Mapped};
use crate::timebase::{GpuClock, Timebase};

/// The two clocks drift apart by up to tens of nanoseconds a millisecond.
const VALID_FOR: Duration = Duration::from_millis(20);
/// A GPU that takes longer is busy with another process.
const PROMPT: Duration = Duration::from_micros(200);
const ROUNDS: usize = 8;
const ASKED: usize = 0;
const TICK: usize = LINE_BYTES;
const ANSWERS: usize = 2 * LINE_BYTES;

pub struct Calibration {
    page: Mapped,
    timebase: Timebase,
    timeout: Duration,
    latest: Option<(Instant, GpuClock)>,
    /// The worst so far of half a round trip and a tick, plus the drift since the last calibration.
    pub error_ns: u64,
}

impl Calibration {
    pub fn new(gpu: &Gpu, timebase: Timebase, timeout: Duration) -> Result<Self> {
        let page = gpu.map(&Memory::private(ANSWERS + ROUNDS * 8)?)?;
        Ok(Self { page, timebase, timeout, latest: None, error_ns: 0 })
    }

    pub fn forget(&mut self) {
        (self.latest, self.error_ns) = (None, 0);
    }

    /// The GPU must be idle.
    pub fn clock(&mut self, gpu: &Gpu) -> Result<GpuClock> {
        if let Some((_, clock)) = self.latest.filter(|(made, _)| made.elapsed() < VALID_FOR) {
            return Ok(clock);
        }
        let (round_trip, asked, gpu_ns) = self.ask(gpu)?;
        let scale = self.timebase.scale();
        let clock =
            GpuClock { gpu_ns, stamp: asked + round_trip / 2, ns_per_stamp: scale.ns_per_stamp };
        let drift = self.latest.map_or(0, |(_, old)| old.stamp_at(gpu_ns).abs_diff(clock.stamp));
        let tick = self.page.memory.word(TICK).load(Acquire);
        let error_ns = scale.length_ns(round_trip / 2 + drift).saturating_add(tick);
        (self.latest, self.error_ns) = (Some((Instant::now(), clock)), self.error_ns.max(error_ns));
        Ok(clock)
    }

    /// The quickest exchange: its length, when it began, and the GPU's answer.
    fn ask(&self, gpu: &Gpu) -> Result<(u64, u64, u64)> {
        let Mapped { memory, address, .. } = &self.page;
        (0..memory.bytes()).step_by(8).for_each(|offset| memory.word(offset).store(0, Relaxed));
        let [asked, tick, answer] = [ASKED, TICK, ANSWERS].map(|offset| address + offset as u64);
        let (rounds, timeout_ns) = (ROUNDS as u64, self.timeout.as_nanos() as u64);
        gpu.launch(1, 1, Echo { asked, answer, tick, rounds, timeout_ns })?;
        let start = Instant::now();
        let mut exchanges = Vec::with_capacity(ROUNDS);
        for round in 0..ROUNDS {
            let (answer, asked) = (memory.word(ANSWERS + round * 8), stamp());
            memory.word(ASKED).store(round as u64 + 1, Release);
            while answer.load(Acquire) == 0 {
                ensure!(start.elapsed() < self.timeout, "its GPU does not tell the time");
                if start.elapsed() > PROMPT {
                    std::thread::yield_now();
                }
            }
            exchanges.push((stamp() - asked, asked, answer.load(Relaxed)));
        }
        gpu.finish()?;
        exchanges.into_iter().min().context("the GPU was not asked")
    }
}
