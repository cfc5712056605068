//! Finds the profiler plugins that NCCL would have loaded, had the tap not been named in their place.

#![allow(unsafe_code)]

use std::env;
use std::ffi::{CStr, CString};
use std::path::PathBuf;

use commprobe_abi::nccl::NEXT_PLUGIN_VARIABLE;

use super::{NAME, Profiler};
use crate::sys::{self, Library};

/// A setting of NCCL's, from the variable `in_environment` or else from its files.
fn setting(in_environment: &str, name: &str) -> Option<String> {
    let own = env::var_os("NCCL_CONF_FILE").filter(|path| !path.is_empty()).map(PathBuf::from);
    let in_files = || {
        let own = own.or_else(|| Some(sys::home_in_user_database()?.join(".nccl.conf")));
        let mut files = own.into_iter().chain(["/etc/nccl.conf".into()]).map(sys::read_text);
        files.find_map(|text| {
            text.lines()
                .find_map(|line| Some(line.strip_prefix(name)?.strip_prefix('=')?.to_owned()))
        })
    };
    env::var(in_environment).ok().or_else(in_files)
}

/// The libraries that a list names, in full or by what follows `prefix`.
fn listed(list: &str, prefix: &str, open: fn(&CStr) -> Option<Library>) -> Vec<Library> {
    let open = |name: String| open(&CString::new(name).ok()?);
    let names = Vec::from_iter(list.split(',').map(str::trim).filter(|name| !name.is_empty()));
    if names.is_empty() {
        return Vec::from_iter(open(format!("{prefix}.so")));
    }
    let each = names.into_iter().filter_map(|name| match name {
        _ if name.eq_ignore_ascii_case("STATIC_PLUGIN") => Some(Library::PROGRAM),
        _ => open(name.to_owned()).or_else(|| open(format!("{prefix}-{name}.so"))),
    });
    each.collect()
}

/// The library's newest table that this NCCL could use, and its version.
fn table(library: &Library, newest: u32) -> Option<(u32, Profiler)> {
    let symbol = |version| library.symbol(&CString::new(format!("ncclProfiler_v{version}")).ok()?);
    let mut found = (1..=newest).rev().filter_map(|version| {
        // SAFETY: that is the symbol's type in every version.
        Some((version, unsafe { (symbol(version)? as *const Profiler).read() }))
    });
    // A copy of the tap would pass each event on for ever.
    // SAFETY: the name is a C string.
    found.find(|(_, table)| table.name.is_none_or(|name| unsafe { CStr::from_ptr(name) } != NAME))
}

/// `version` is NCCL's own.
pub fn plugins(version: u32) -> Vec<(u32, Profiler)> {
    let list = setting(NEXT_PLUGIN_VARIABLE, "NCCL_PROFILER_PLUGIN").unwrap_or_default();
    if list.trim().eq_ignore_ascii_case("none") {
        return Vec::new();
    }
    let mut libraries = listed(&list, "libnccl-profiler", Library::open);
    libraries.dedup();
    // These versions fall back on the net plugin. Later ones add it themselves, beside the tap.
    if libraries.is_empty() && (5..=7).contains(&version) {
        let net = setting("NCCL_NET_PLUGIN", "NCCL_NET_PLUGIN").unwrap_or_default();
        libraries = listed(&net, "libnccl-net", Library::if_loaded);
    }
    libraries.iter().filter_map(|library| table(library, version)).collect()
}
