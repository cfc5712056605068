//! Numbers that no other process can guess.

use std::hash::{BuildHasher, RandomState};

/// The standard library keys its hashers from the kernel's random source.
pub fn number() -> u64 {
    RandomState::new().hash_one(0)
}

/// 128 bits, in hexadecimal.
pub fn word() -> String {
    format!("{:016x}{:016x}", number(), number())
}
