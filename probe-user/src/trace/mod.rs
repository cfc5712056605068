//! What a trace holds, and the file that stores it. `docs/trace-format.md` describes the bytes.

mod codec;
mod event;
mod file;
#[cfg(any(fuzzing, clippy))]
pub mod fuzzing;
mod job;
mod migration;
mod note;
mod placement;
mod read_ahead;
pub mod recent;
#[cfg(test)]
pub mod strategies;

pub use event::*;
pub use file::{Block, Reader, SIGNATURE, Writer};
pub use job::*;
pub use note::*;
pub use placement::*;
