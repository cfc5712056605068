//! The loader's list of preloaded libraries, and the tap in it.

use std::ffi::{OsStr, OsString};
use std::os::unix::ffi::OsStrExt;
use std::path::Path;

use commprobe_abi::TAP_PREFIX;

pub const PRELOAD: &str = "LD_PRELOAD";

pub fn is_separator(byte: &u8) -> bool {
    matches!(byte, b' ' | b':')
}

pub fn is_tap(path: &OsStr) -> bool {
    Path::new(path)
        .file_name()
        .is_some_and(|name| name.as_bytes().starts_with(TAP_PREFIX.as_bytes()))
}

fn entries(list: &OsStr) -> impl Iterator<Item = &OsStr> {
    list.as_bytes().split(is_separator).map(OsStr::from_bytes).filter(|entry| !entry.is_empty())
}

/// The user's own libraries in the list.
pub fn without_tap(list: &OsStr) -> OsString {
    Vec::from_iter(entries(list).filter(|entry| !is_tap(entry))).join(OsStr::new(":"))
}

/// The variable for a child of this process that is not to load the tap.
pub fn own_without_tap() -> (&'static str, OsString) {
    (PRELOAD, without_tap(&std::env::var_os(PRELOAD).unwrap_or_default()))
}

pub fn has_tap() -> bool {
    entries(&std::env::var_os(PRELOAD).unwrap_or_default()).any(is_tap)
}
