//! Recording: the only part of commprobe that knows aya or needs root.
//!
//! The sources (`kernel`, `uprobes`, `rings`) hand events to the `recorder`, which puts them in
//! order and writes the trace. `session` drives them.

mod catalogue;
mod clock;
mod host;
mod kernel;
mod launch;
mod output;
mod recorder;
mod rings;
mod sequencer;
mod session;
mod sink;
mod sources;
mod target;
mod uprobes;
mod user;

use std::time::Duration;

pub use self::launch::LaunchError;
pub use self::output::Output;
pub use self::session::{Recorded, record};
pub use self::target::Target;
pub use self::uprobes::{hold_probes, survey_providers};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum ProbeChoice {
    /// The cheapest source that each process allows
    Auto,
    /// eBPF uprobes on the verbs provider
    Uprobe,
    /// Only the scheduler, which costs a running thread nothing
    Sched,
}

pub struct Options {
    pub target: Target,
    pub duration: Option<Duration>,
    pub probe: ProbeChoice,
}
