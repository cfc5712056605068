//! The rings and trees that NCCL would build on a host, and the link that limits them.
//!
//! A [`Scenario`] is a host with its gaps filled in. `search` finds its channels as NCCL does, and
//! `load` lays them on the links.

mod assumptions;
mod change;
mod forecast;
mod graph;
mod load;
mod scenario;
mod search;
#[cfg(test)]
mod tests;

pub use self::assumptions::{Assumption, Given};
pub use self::change::{Change, LinkState};
pub use self::forecast::{Channels, Part, Source};
pub use self::graph::{Channel, Graph, NetName, Pattern};
pub use self::load::{Limit, LinkKind, Load};
pub use self::scenario::{Refusal, Scenario};

/// The release whose search this one is held against.
pub const NCCL_VERSION: &str = "2.29.7";
