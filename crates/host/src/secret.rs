//! Numbers that no other process can guess.

use std::io;

pub fn number() -> io::Result<u64> {
    Ok(getrandom::u64()?)
}

/// 128 bits, in hexadecimal.
pub fn word() -> io::Result<String> {
    Ok(format!("{:016x}{:016x}", number()?, number()?))
}
