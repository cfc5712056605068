//! The built-in collectives, with NCCL's shape and a mark for every phase.
//!
//! Each rank is a process. Its `device` runs a `schedule`'s steps on the slots of each connection's
//! `fifo`, and its `proxy` moves them over a `transport`. The `coordinator` directs the ranks through
//! their `rendezvous`.

mod coordinator;
mod delay;
mod device;
mod facts;
mod fifo;
mod gpu;
mod plan;
mod proxy;
mod rank;
mod rendezvous;
mod schedule;
mod signals;
mod spinner;
mod timebase;
mod transport;

use anyhow::Result;

pub use self::coordinator::pairs::{self, Pairs};
pub use self::coordinator::results::{Placed, Row, Sweep};
pub use self::coordinator::{Coordinator, sweep};
pub use self::delay::Delay;
pub use self::fifo::ELEMENT_BYTES;
pub use self::gpu::compile as compile_kernels;
pub use self::plan::*;
pub use self::rank::run_as_child as run_rank;
pub use self::rendezvous::Launch;
use self::rendezvous::Peer;
pub use self::transport::GpuPath;

/// Where the ranks come from.
pub enum Ranks {
    Local(u32),
    Launched(Launch),
}

/// As many ranks, up to four, as can have two CPUs each and leave one for the recorder.
pub fn suitable_ranks() -> u32 {
    let cpus = std::thread::available_parallelism().map_or(1, |cpus| cpus.get() as u32);
    ((cpus - 1) / 2).clamp(2, 4)
}

/// Gathers the ranks and directs them with `work`. In any launched rank but the first it takes
/// orders instead, and ends the process. Ctrl-C ends a run after a whole collective.
pub fn run(
    plan: &Plan,
    ranks: &Ranks,
    work: impl FnOnce(&mut Coordinator) -> Result<()>,
) -> Result<()> {
    // An all-to-all has thousands of connections.
    commprobe_host::descriptors::raise_limit();
    if let Ranks::Launched(launch @ Launch { rank: 1.., .. }) = ranks {
        rank::shed_tap()?;
        return rank::serve(
            rendezvous::connect(launch, plan.timeout)?,
            launch.rank,
            Some(plan.timeout * 3 / 2),
        );
    }
    signals::note_interrupts()?;
    let (own, others) = match ranks {
        Ranks::Local(count) => (*count, Vec::new()),
        Ranks::Launched(launch) => (1, rendezvous::admit(launch, plan.timeout)?),
    };
    let own = (0..own).map(|rank| Peer::start(rank, plan.timeout));
    coordinator::conduct(own.chain(others.into_iter().map(Ok)).collect::<Result<_>>()?, plan, work)
}
