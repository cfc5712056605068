//! Reading what a job has named or mapped, without being held up or crashed by it.

use std::fs::{self, File};
use std::os::fd::AsRawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use nix::errno::Errno;
use nix::fcntl::{OFlag, OpenHow, ResolveFlag, openat2};
use nix::sys::statfs::{
    DEBUGFS_MAGIC, FsType, PROC_SUPER_MAGIC, SYSFS_MAGIC, TRACEFS_MAGIC, fstatfs,
};
use procfs::process::{MemoryMap, MemoryMaps, MountInfos, Status};
use procfs::{FromBufRead, ProcessCGroup, ProcessCGroups};

/// A handle that only names the file, so taking it has no effect on a device or a pipe.
pub fn pin(path: &Path) -> Option<File> {
    File::options().read(true).custom_flags(libc::O_PATH).open(path).ok()
}

/// As [`pin`], with `..` and absolute links kept inside `root`.
pub fn pin_inside(root: &Path, path: &Path) -> Option<File> {
    let how = OpenHow::new().flags(OFlag::O_PATH | OFlag::O_CLOEXEC);
    match openat2(pin(root)?, path, how.resolve(ResolveFlag::RESOLVE_IN_ROOT)) {
        // Linux before 5.6, or a container's filter.
        Err(Errno::ENOSYS | Errno::EPERM) => pin(&root.join(path.strip_prefix("/").ok()?)),
        opened => opened.ok().map(File::from),
    }
}

/// A path to this very file, whatever happens to its name.
pub fn path_of(pinned: &File) -> String {
    format!("/proc/self/fd/{}", pinned.as_raw_fd())
}

/// Opens it if it is a file of data. Reading one of the kernel's can block or change things, and a
/// lease on any file would block the opening.
pub fn open(pinned: &File) -> Option<File> {
    open_unless_on(pinned, &[PROC_SUPER_MAGIC, SYSFS_MAGIC, DEBUGFS_MAGIC, TRACEFS_MAGIC])
}

/// As [`open`], but for sysfs, where each file is one short value.
pub fn open_attribute(pinned: &File) -> Option<File> {
    open_unless_on(pinned, &[PROC_SUPER_MAGIC, DEBUGFS_MAGIC, TRACEFS_MAGIC])
}

fn open_unless_on(pinned: &File, refused: &[FsType]) -> Option<File> {
    let is_data = pinned.metadata().ok()?.is_file()
        && !refused.contains(&fstatfs(pinned).ok()?.filesystem_type());
    is_data.then_some(())?;
    File::options().read(true).custom_flags(libc::O_NONBLOCK).open(path_of(pinned)).ok()
}

/// procfs gives up on a file with a name in it that is not UTF-8, as when the kernel has cut it
/// inside a character.
fn parsed<T: FromBufRead>(path: String) -> Option<T> {
    T::from_buf_read(String::from_utf8_lossy(&fs::read(path).ok()?).as_bytes()).ok()
}

/// Of a process or a thread.
pub fn status(id: u32) -> Option<Status> {
    parsed(format!("/proc/{id}/status"))
}

pub fn arguments(pid: u32) -> Vec<String> {
    let words = fs::read(format!("/proc/{pid}/cmdline")).unwrap_or_default();
    String::from_utf8_lossy(&words).split_terminator('\0').map(str::to_owned).collect()
}

pub fn cgroups(pid: u32) -> Option<Vec<ProcessCGroup>> {
    Some(parsed::<ProcessCGroups>(format!("/proc/{pid}/cgroup"))?.0)
}

/// Anyone who may mount something can name it.
pub fn mounts(process: &str) -> Option<MountInfos> {
    parsed(format!("/proc/{process}/mountinfo"))
}

pub fn maps(pid: u32) -> Option<Vec<MemoryMap>> {
    parse_maps(&fs::read(format!("/proc/{pid}/maps")).ok()?)
}

/// procfs gives up on a name that is not UTF-8, and panics on a short one that starts as System V's.
fn parse_maps(listing: &[u8]) -> Option<Vec<MemoryMap>> {
    let text = String::from_utf8_lossy(listing).replace("/SYSV", "/sysv");
    Some(MemoryMaps::from_buf_read(text.as_bytes()).ok()?.0)
}

#[cfg(test)]
mod tests {
    use std::io::read_to_string;
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn any_name_can_be_mapped() {
        for name in [&b"/SYSVx"[..], b"/SYSV0000abcd (deleted)", b"/lib/\xff.so", b"/a [stack:"] {
            let listing = [b"1000-2000 r-xp 00000000 08:01 7 ", name, b"\n"].concat();
            assert_eq!(parse_maps(&listing).unwrap()[0].inode, 7);
        }
    }

    #[test]
    fn only_files_of_data_are_opened_and_links_stay_in_the_jobs_root() {
        let root = tempfile::tempdir().unwrap();
        let inside = |name| open(&pin_inside(root.path(), Path::new(name))?);
        fs::write(root.path().join("data"), "the job's").unwrap();
        symlink("/../data", root.path().join("link")).unwrap();
        nix::unistd::mkfifo(&root.path().join("pipe"), nix::sys::stat::Mode::S_IRWXU).unwrap();
        assert_eq!(read_to_string(inside("/link").unwrap()).unwrap(), "the job's");
        assert!(inside("/pipe").is_none());
        for path in ["/proc/self/status", "/dev/null"] {
            assert!(open(&pin(Path::new(path)).unwrap()).is_none(), "{path}");
        }
    }
}
