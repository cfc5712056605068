//! Layouts shared by commprobe's eBPF programs, its tap and its recorder.
//!
//! This crate is internal to commprobe. Its items may change in any release.

#![no_std]
#![doc(hidden)]

#[macro_use]
mod plain;

pub mod call;
pub mod collective;
pub mod kernel;
pub mod placement;
pub mod queue_pair;
pub mod snapshot;
pub mod tcp;
pub mod verbs;

pub use plain::{Memory, Plain};

/// The tap's file name starts so.
pub const TAP_PREFIX: &str = "libcommprobe-tap";
/// In the tap's path, glibc's loader puts the kind of CPU for this. Other loaders find no such file.
pub const PLATFORM_TOKEN: &str = "$PLATFORM";

#[cfg(not(target_arch = "bpf"))]
pub mod segment;

#[cfg(not(target_arch = "bpf"))]
pub mod injection;

#[cfg(not(target_arch = "bpf"))]
pub mod nccl;

#[cfg(not(target_arch = "bpf"))]
pub mod launcher;

#[cfg(not(target_arch = "bpf"))]
pub mod chain;

/// Spreads keys that differ little, such as addresses, over a table of `1 << bits` places.
#[inline(always)]
pub fn place_in_table(key: u64, bits: u32) -> usize {
    (key.wrapping_mul(0x9e37_79b9_7f4a_7c15) >> (u64::BITS - bits)) as usize
}
