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

/// Spreads keys that differ little, such as addresses, over a table of `1 << bits` places.
#[inline(always)]
fn place_in_table(key: u64, bits: u32) -> usize {
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - bits)) as usize
}

/// The shared library to preload into a job.
#[cfg(not(preload))]
pub static LIBRARY: &[u8] = include_bytes!(concat!(env!("OUT_DIR"), "/libcommprobe_tap.so"));
