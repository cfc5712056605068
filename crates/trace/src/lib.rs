//! What a trace holds, and the file that stores it. `docs/reference/trace-format.md` describes the bytes.

mod block;
mod calls;
pub mod codec;
mod event;
mod file;
mod ids;
mod job;
mod migration;
mod note;
mod placement;
mod read_ahead;
pub mod recent;
mod stacks;
mod time;

pub use block::Block;
pub use calls::{Backend, CallBegin, Operation};
pub use event::*;
pub use file::{OpenError, Reader, SIGNATURE, Writer};
pub use ids::{ConnectionId, Pid, Tid};
pub use job::*;
pub use note::*;
pub use placement::*;
pub use stacks::*;
pub use time::Timestamp;
