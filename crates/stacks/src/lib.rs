//! Python's and native stacks of running processes, and NCCL's counts, all read from outside.
//! `docs/internals/stacks.md` gives the method.
//!
//! Everything here reads what a job controls, so it runs in a process that may be given up.

mod activity;
mod batch;
mod memory;
mod native;
mod nccl;
mod process;
mod python;
mod sampler;

pub use self::process::Threads;
pub use self::sampler::{Sampler, Wanted};

/// Of a function's name and of a path.
const MAX_NAME_CHARS: usize = 256;
