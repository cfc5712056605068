//! commprobe's side inside a traced process: a ring for each thread to write to, wrappers for a
//! verbs provider and for libfabric, and an NCCL profiler plugin.
//!
//! The build script compiles these sources a second time, with `cfg(preload)`, into [`LIBRARY`].
//!
//! This crate is internal to commprobe. Its items may change in any release.

#![doc(hidden)]
// A panic here would end the job.
#![warn(clippy::indexing_slicing, clippy::expect_used, clippy::panic)]

pub mod clock;
pub mod exec;
pub mod fabric;
pub mod plugin;
mod segment;
mod sys;
pub mod verbs;
mod writer;

pub use segment::{declare, is_recording};
pub use writer::{prepare_thread, record};

/// The shared library to preload into a job.
#[cfg(not(preload))]
pub static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcommprobe_tap.so"));
