//! Recording: the only part of commprobe that knows aya or needs root.
//!
//! The sources (`kernel`, `uprobes`, `rings`, `placement`, `stacks`) hand events to the `recorder`, which puts them in
//! order and writes the trace. `session` drives them.

mod availability;
mod budget;
mod catalogue;
pub mod clock;
mod code_cache;
mod continuous;
mod headroom;
pub mod host;
mod job;
pub mod kernel;
mod messages;
mod output;
mod pace;
mod peers;
mod placement;
mod port;
pub mod recorder;
mod rescan;
pub mod rings;
mod sequencer;
mod session;
pub mod sink;
mod source;
mod sources;
mod stacks;
pub mod tap;
pub mod target;
mod tcp;
mod uprobes;

use std::time::Duration;

pub use self::availability::available_sources;
pub use self::continuous::record_until_stopped;
pub use self::job::{closing_notes, thread_states};
pub use self::output::Output;
pub use self::session::{Milestone, Recorded, Watcher, record, record_watched};
pub use self::stacks::sample_stacks;
pub use self::target::{Selector, Target};
pub use self::uprobes::{hold_probes, survey_providers};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum ProbeChoice {
    /// The tap where a process has it, and uprobes elsewhere
    Auto,
    /// Only the tap, which must have been loaded at launch
    Tap,
    /// eBPF uprobes on the verbs provider
    Uprobe,
    /// Only the scheduler, which costs a running thread nothing
    Sched,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Mode {
    /// It ends with its job, or at a time limit.
    Limited,
    /// It outlasts its jobs, so it lets go of what has ended, and spares memory and idle CPUs.
    Continuous,
}

pub struct Options {
    pub target: Target,
    pub duration: Option<Duration>,
    pub probe: ProbeChoice,
    /// The share of time for which uprobes may be on, up to 1.
    pub budget: f64,
    pub stacks: bool,
    /// Load the tap into running processes that lack it.
    pub inject: bool,
}
