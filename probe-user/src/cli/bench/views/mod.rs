//! What `bench` prints.

mod pairs;
mod sweep;

pub use self::pairs::render as pairs;
pub use self::sweep::render as sweep;
