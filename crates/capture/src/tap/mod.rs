//! Puts the tap where a job can load it, and gives the variables that make it do so.

mod blank;

use std::env;
use std::ffi::{OsStr, OsString};
use std::fs::{self, DirBuilder, File};
use std::io::{self, Write};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, symlink};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use commprobe_abi::nccl::NEXT_PLUGIN_VARIABLE;
use commprobe_abi::{PLATFORM_TOKEN, TAP_PREFIX};
use commprobe_host::preload::{self, PRELOAD, is_separator, is_tap};
use commprobe_host::reasons::OrLog;
use commprobe_launch::{Environment, Invoker, as_invoker};
use commprobe_tap::LIBRARY;
use nix::sys::statvfs::{FsFlags, statvfs};
use nix::unistd::Uid;

const PLUGIN: &str = "NCCL_PROFILER_PLUGIN";

/// What glibc may put for [`PLATFORM_TOKEN`], in programs that can load the tap and in 32-bit ones.
const PLATFORMS: (&[&str], &[&str]) = match cfg!(target_arch = "x86_64") {
    true => (&["x86_64", "haswell", "xeon_phi"], &["i686"]),
    false => (&["aarch64"], &[]),
};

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
    let cached = cache.and_then(|cache| {
        install_in(&cache.join("commprobe"), Some(uid))
            .or_log(std::process::id(), "the cache cannot hold the tap")
    });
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
    let path = folder.join(format!("{TAP_PREFIX}-{:08x}.so", crc32fast::hash(LIBRARY)));
    ensure!(
        !path.as_os_str().as_bytes().iter().any(is_separator),
        "{PRELOAD} cannot hold a space or a colon"
    );
    let (metadata, flags) = as_invoker(|| {
        create_folder_of(&path)?;
        Ok((fs::symlink_metadata(&folder)?, statvfs(&folder)?.flags()))
    })?;
    let is_private = |uid: Uid| {
        metadata.is_dir() && metadata.uid() == uid.as_raw() && metadata.mode() & 0o022 == 0
    };
    ensure!(owner.is_none_or(is_private), "another user can write to it");
    ensure!(!flags.contains(FsFlags::ST_NOEXEC), "it is mounted noexec");
    as_invoker(|| write_for_platforms(&folder, path.file_name().unwrap_or_default()))?;
    Ok(path)
}

fn write_for_platforms(folder: &Path, name: &OsStr) -> io::Result<()> {
    write(&folder.join(name), LIBRARY)?;
    for path in PLATFORMS.0.iter().map(|it| folder.join(it).join(name)) {
        create_folder_of(&path)?;
        // As a link it is the same library that NCCL opens as its plugin. Some file systems have none.
        symlink(Path::new("..").join(name), &path).or_else(|_| write(&path, LIBRARY))?;
    }
    PLATFORMS.1.iter().try_for_each(|it| write(&folder.join(it).join(name), &blank::library()))
}

fn create_folder_of(path: &Path) -> io::Result<()> {
    DirBuilder::new().recursive(true).mode(0o755).create(path.with_file_name(""))
}

/// A job must never load half a library, even while other hosts write the same file.
fn write(path: &Path, contents: &[u8]) -> io::Result<()> {
    if fs::read(path).is_ok_and(|bytes| bytes == contents) {
        return Ok(());
    }
    create_folder_of(path)?;
    let host = nix::unistd::gethostname()?;
    let partial = path.with_extension(format!("{}-{}.part", host.display(), std::process::id()));
    let mut file = File::options().write(true).create_new(true).mode(0o644).open(&partial)?;
    let written = file.write_all(contents).and_then(|()| fs::rename(&partial, path));
    written.inspect_err(|_| _ = fs::remove_file(&partial))
}

/// The variables that load the tap, and keep what the environment already loads.
pub fn variables(library: &Path, environment: &Environment) -> Vec<(&'static str, OsString)> {
    // It goes last, since a sanitizer must go first.
    let mut preload = preload::without_tap(environment.get(PRELOAD).unwrap_or_default());
    preload.extend((!preload.is_empty()).then_some(OsStr::new(":")));
    preload
        .push(library.with_file_name(PLATFORM_TOKEN).join(library.file_name().unwrap_or_default()));
    let mut variables = vec![(PRELOAD, preload)];
    let theirs = environment.get(PLUGIN).filter(|name| !name.is_empty() && !is_tap(name));
    if !theirs.is_some_and(|name| name.eq_ignore_ascii_case("none")) {
        variables.push((PLUGIN, library.into()));
        variables.extend(theirs.map(|name| (NEXT_PLUGIN_VARIABLE, name.to_owned())));
    }
    variables
}
