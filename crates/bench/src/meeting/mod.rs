//! How the ranks find one another and stay in touch.
//!
//! One process, the conductor, holds a line to every rank. It gives orders and gathers the replies,
//! and it alone judges that a rank is dead or stuck. No data travels on these lines.

mod door;
mod hub;
mod launcher;
pub mod protocol;
mod wire;

pub use self::door::{admit, knock};
pub use self::hub::{Guest, Hub};
pub use self::launcher::Launch;
pub use self::wire::Wire;
