//! commprobe's side inside a traced process: a clock, and a ring for each thread to write to.
//!
//! This crate is internal to commprobe. Its items may change in any release.

#![doc(hidden)]
// A panic here would end the job.
#![warn(clippy::indexing_slicing, clippy::expect_used, clippy::panic)]

pub mod clock;
mod segment;
mod sys;
mod writer;

pub use segment::{declare, is_recording};
pub use writer::{prepare_thread, record};
