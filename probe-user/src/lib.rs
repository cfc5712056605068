//! commprobe shows where every microsecond of a collective's step goes, and who took it.
//!
//! The supported interfaces are the command line, its JSON and the trace format. This crate wires
//! the others together, and has the two commands that act on a host: the agent, and `pin`.

mod agent;
#[doc(hidden)]
pub mod cli;
#[doc(hidden)]
pub mod pin;

pub use cli::run;
