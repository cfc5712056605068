//! What the tests of several crates share.

#![allow(clippy::unwrap_used, reason = "a failure here is the test's failure")]

pub mod script;
pub mod strategies;
pub mod sysroot;
