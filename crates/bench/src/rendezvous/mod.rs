//! How the ranks find one another and stay in touch.
//!
//! One process, the coordinator, holds a line to every rank. It gives orders and gathers the replies,
//! and it alone judges that a rank is dead or stuck. No data travels on these lines.

mod hub;
mod launcher;
mod listener;
pub mod protocol;
mod wire;

pub use self::hub::{Hub, Peer};
pub use self::launcher::Launch;
pub use self::listener::{admit, connect};
pub use self::wire::Wire;
