//! The live view. Each page is a list of lines, made from one snapshot for one width.

mod findings;
mod help;
mod hop;
mod hops;
mod keys;
mod layout;
mod phases;
pub mod plain;
mod screen;
mod snapshot;
#[cfg(test)]
mod tests;
mod threads;

pub use self::keys::Request;
pub use self::screen::{Origin, Screen};
pub use self::snapshot::Snapshot;
