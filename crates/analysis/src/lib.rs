//! From events to a report, in one pass and bounded memory. `docs/internals/ledger.md` gives the rules.
//!
//! `pairing` turns calls into transfers, `scheduler` turns the scheduler's events into each thread's
//! timeline, and `ledger` joins the two into steps. `placement` adds where each thing was, and
//! `impact` what each delay cost. `calls` finds who came late to the collectives.
//! The `analyser` feeds them all, and tells an [`Observer`] of each
//! step. Nothing here touches the system.

mod analyser;
pub mod calls;
mod capture_state;
pub mod detail;
mod flight;
pub mod histogram;
pub mod hops;
pub mod impact;
pub mod jobs;
mod latest;
pub mod ledger;
pub mod live;
pub mod names;
pub mod nccl;
pub mod pairing;
mod placement;
mod port_use;
mod ranks;
mod reading;
pub mod replay;
mod scheduler;
pub mod series;
pub mod spells;
mod stacks;
pub mod summary;
mod threads;

pub use self::analyser::{Analyser, Observer, Stall};
pub use self::histogram::{MAX_LATENCY_NS, SIGNIFICANT_DIGITS};
pub use self::reading::{analyse, each_step, report};
pub use self::scheduler::TICK;
