//! The built-in collective: a ring all-reduce with NCCL's shape and a mark for every phase.
//!
//! Each rank is a process. Its compute thread reduces chunks, and its proxy moves them.

mod board;
mod compute;
mod delay;
mod link;
mod proxy;
mod rank;
mod shm;
mod slots;
mod spinner;
mod verbs;

use std::process::{Child, Stdio};
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use nix::sys::wait::{WaitStatus, wait};
use serde::{Deserialize, Serialize};

use self::board::Board;
pub use self::delay::Delay;
pub use self::rank::run as run_rank;

pub const MAX_RANKS: u32 = 64;
pub const MAX_BYTES: u64 = 256 << 20;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Transport {
    /// Shared memory
    Shm,
    /// RDMA writes with immediate, and clear-to-send credits
    Verbs,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
pub enum Proxy {
    /// A thread of its own, as in NCCL
    Thread,
    /// The rank's compute thread
    Inline,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub ranks: u32,
    pub transport: Transport,
    pub proxy: Proxy,
    pub elements: usize,
    pub iterations: Option<u64>,
    pub duration: Option<Duration>,
    /// Stands for a model's work between two collectives.
    pub compute: Duration,
    pub delays: Vec<Delay>,
}

pub struct Outcome {
    pub iterations: u64,
    /// The mean over ranks, without the time of `compute`.
    pub elapsed: Duration,
    pub wrong_elements: u64,
}

fn cpus() -> u32 {
    std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32)
}

/// As many ranks, up to four, as can have two CPUs each and leave one for the recorder.
pub fn suitable_ranks() -> u32 {
    ((cpus() - 1) / 2).clamp(2, 4)
}

pub fn suitable_proxy(ranks: u32) -> Proxy {
    if cpus() > 2 * ranks { Proxy::Thread } else { Proxy::Inline }
}

/// The transport that was asked for if it can work here, or else the best that can.
pub fn check_transport(wanted: Option<Transport>) -> Result<Transport> {
    match wanted {
        Some(Transport::Shm) => Ok(Transport::Shm),
        Some(Transport::Verbs) => verbs::first_active_port().map(|_| Transport::Verbs),
        None => Ok(verbs::first_active_port().map_or(Transport::Shm, |_| Transport::Verbs)),
    }
}

impl Plan {
    fn threads(&self) -> u32 {
        self.ranks * if self.proxy == Proxy::Thread { 2 } else { 1 }
    }

    fn slot_elements(&self) -> usize {
        self.elements.div_ceil(self.ranks as usize).max(1).next_multiple_of(32)
    }
}

#[allow(unsafe_code)]
fn stop_on_interrupt(board: &'static Board) -> Result<()> {
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: an atomic store is safe in a signal handler.
        unsafe {
            signal_hook_registry::register(signal, || board.control().stopping.store(1, Relaxed))
        }?;
    }
    Ok(())
}

/// Starts the ranks and waits for them. Ctrl-C ends the run after a whole all-reduce.
pub fn run(plan: &Plan) -> Result<Outcome> {
    let (board, file) = Board::create(plan)?;
    let board = &*Box::leak(Box::new(board));
    stop_on_interrupt(board)?;
    let start = |rank: u32| {
        crate::helper::command("rank")
            .arg(serde_json::to_string(plan)?)
            .env("RANK", rank.to_string())
            // The marks say more than the tap, which would record each transfer a second time.
            .envs([crate::capture::tap::preload_without_tap()])
            .stdin(Stdio::from(file.try_clone()?))
            .spawn()
            .with_context(|| format!("cannot start rank {rank}"))
    };
    let ranks = (0..plan.ranks).map(start).collect::<Result<Vec<Child>>>()?;
    for _ in &ranks {
        // When this process ends, the kernel kills the ranks that are left.
        let (pid, how) = match wait()? {
            WaitStatus::Exited(_, 0) => continue,
            WaitStatus::Signaled(pid, signal, _) => (Some(pid), format!("was killed by {signal}")),
            other => (other.pid(), "failed".to_owned()),
        };
        let rank =
            ranks.iter().position(|rank| pid.is_some_and(|pid| pid.as_raw() as u32 == rank.id()));
        bail!("rank {} {how}", rank.context("a stray child process ended")?);
    }
    let seats = || (0..plan.ranks).map(|rank| board.seat(rank));
    Ok(Outcome {
        iterations: board.seat(0).iterations.load(Relaxed),
        elapsed: seats()
            .map(|seat| Duration::from_nanos(seat.elapsed_ns.load(Relaxed)))
            .sum::<Duration>()
            / plan.ranks,
        wrong_elements: seats().map(|seat| seat.wrong_elements.load(Relaxed)).sum(),
    })
}
