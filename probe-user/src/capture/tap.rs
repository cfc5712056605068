//! Puts the tap where a job can load it, and gives the variables that make it do so.

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use commprobe_abi::nccl::NEXT_PLUGIN_VARIABLE;
use commprobe_abi::segment::SEGMENT_BYTES;
use commprobe_tap::LIBRARY;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::Uid;
use procfs::process::{LimitValue, Process};

use super::user::{Invoker, as_invoker};

pub const FILE_PREFIX: &str = "libcommprobe-tap";

const PRELOAD: &str = "LD_PRELOAD";
const PLUGIN: &str = "NCCL_PROFILER_PLUGIN";

/// Fails if the process may not make a file as large as the rings' sparse one.
pub fn check_file_size_limit(pid: u32) -> Result<()> {
    let limits = Process::new(pid as i32).and_then(|process| process.limits());
    let is_too_low =
        |limit| matches!(limit, LimitValue::Value(bytes) if bytes < SEGMENT_BYTES as u64);
    ensure!(
        !limits.is_ok_and(|limits| is_too_low(limits.max_file_size.soft_limit)),
        "the file size limit is too low for the rings: run the job after `ulimit -f unlimited`"
    );
    Ok(())
}

/// Writes the library to `folder`, or to the user's cache, and gives its path. The file stays,
/// because a job starts new processes long after commprobe has gone.
pub fn install(folder: Option<&Path>) -> Result<PathBuf> {
    let invoker = Invoker::find();
    let uid = invoker.as_ref().map_or(Uid::effective(), Invoker::uid);
    let cache = match &invoker {
        Some(invoker) => invoker.home().map(|home| home.join(".cache")),
        None => env::var_os("XDG_CACHE_HOME")
            .map(PathBuf::from)
            .or_else(|| Some(env::home_dir()?.join(".cache"))),
    };
    if let Some(folder) = folder {
        return install_in(folder, None)
            .with_context(|| format!("cannot put the tap in {}", folder.display()));
    }
    let spare = env::temp_dir().join(format!("commprobe-{uid}"));
    let cached = cache.and_then(|cache| install_in(&cache.join("commprobe"), Some(uid)).ok());
    cached.map_or_else(|| install_in(&spare, Some(uid)), Ok).with_context(|| {
        format!(
            "cannot put the tap in ~/.cache or in {}: set TMPDIR to another folder",
            spare.display()
        )
    })
}

/// With an `owner`, the folder must be one that no other user could swap the library in.
fn install_in(folder: &Path, owner: Option<Uid>) -> Result<PathBuf> {
    let folder = std::path::absolute(folder)?;
    let path = folder.join(format!("{FILE_PREFIX}-{:08x}.so", crc32fast::hash(LIBRARY)));
    ensure!(
        !path.as_os_str().as_bytes().iter().any(is_separator),
        "{PRELOAD} cannot hold a space or a colon"
    );
    let (metadata, flags) = as_invoker(|| {
        DirBuilder::new().recursive(true).mode(0o755).create(&folder)?;
        Ok((fs::symlink_metadata(&folder)?, statvfs(&folder)?.flags()))
    })?;
    let is_private = |uid: Uid| {
        metadata.is_dir() && metadata.uid() == uid.as_raw() && metadata.mode() & 0o022 == 0
    };
    ensure!(owner.is_none_or(is_private), "another user can write to it");
    ensure!(!flags.contains(FsFlags::ST_NOEXEC), "it is mounted noexec");
    as_invoker(|| {
        if fs::read(&path).is_ok_and(|bytes| bytes == LIBRARY) { Ok(()) } else { write(&path) }
    })?;
    Ok(path)
}

/// A job must never load half a library, even while other hosts write the same file.
fn write(path: &Path) -> io::Result<()> {
    let host = nix::unistd::gethostname()?;
    let partial = path.with_extension(format!("{}-{}.part", host.display(), std::process::id()));
    let mut file = File::options().write(true).create_new(true).mode(0o644).open(&partial)?;
    let written = file.write_all(LIBRARY).and_then(|()| fs::rename(&partial, path));
    written.inspect_err(|_| _ = fs::remove_file(&partial))
}

fn is_separator(byte: &u8) -> bool {
    matches!(byte, b' ' | b':')
}

fn is_tap(path: &OsStr) -> bool {
    Path::new(path)
        .file_name()
        .is_some_and(|name| name.as_bytes().starts_with(FILE_PREFIX.as_bytes()))
}

/// The user's own preloaded libraries.
pub fn preload_without_tap() -> (&'static str, OsString) {
    let preload = env::var_os(PRELOAD).unwrap_or_default();
    let entries = preload.as_bytes().split(is_separator).map(OsStr::from_bytes);
    let others: Vec<_> = entries.filter(|entry| !entry.is_empty() && !is_tap(entry)).collect();
    (PRELOAD, others.join(OsStr::new(":")))
}

pub fn is_preloaded() -> bool {
    let preload = env::var_os(PRELOAD).unwrap_or_default();
    preload.as_bytes().split(is_separator).map(OsStr::from_bytes).any(is_tap)
}

/// The variables that load the tap, and keep what this process's own already load.
pub fn environment(library: &Path) -> Vec<(&'static str, OsString)> {
    // It goes last, since a sanitizer must go first.
    let (_, mut preload) = preload_without_tap();
    preload.extend(
        (!preload.is_empty()).then_some(OsStr::new(":")).into_iter().chain([library.as_os_str()]),
    );
    let mut variables = vec![(PRELOAD, preload)];
    let theirs = env::var_os(PLUGIN).filter(|name| !name.is_empty() && !is_tap(name));
    if !theirs.as_ref().is_some_and(|name| name.eq_ignore_ascii_case("none")) {
        variables.push((PLUGIN, library.into()));
        variables.extend(theirs.map(|name| (NEXT_PLUGIN_VARIABLE, name)));
    }
    variables
}
