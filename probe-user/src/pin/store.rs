//! Where records are kept: in a folder of the job's owner, so that it is the same under `sudo`.
//!
//! Root works here in another user's folder, so it follows no link, and a record can only name
//! threads of that user.

use std::collections::BTreeMap;
use std::fs::{self, DirBuilder, File};
use std::io::{ErrorKind, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, bail, ensure};
use commprobe_host::affinity;
use nix::unistd::geteuid;

use super::record::Record;
use super::task::Task;

const PLACE_VARIABLE: &str = "COMMPROBE_STATE_DIR";
const MAX_RECORD: u64 = 16 << 20;
const MAX_WAIT: Duration = Duration::from_secs(10);

/// Locked for as long as it is open, so that two runs cannot give out one CPU.
pub struct Store {
    folder: File,
    owner: u32,
    shown: PathBuf,
}

fn open(path: &Path, flags: i32) -> std::io::Result<File> {
    File::options().read(true).custom_flags(flags | libc::O_NOFOLLOW | libc::O_NONBLOCK).open(path)
}

impl Store {
    /// Absent if there is none, unless it is to be created.
    pub fn open(owner: u32, create: bool) -> Result<Option<Self>> {
        ensure!(
            geteuid().is_root() || geteuid().as_raw() == owner,
            "not permitted: the job belongs to user {owner}. Run this as that user, or with sudo"
        );
        // Not TMPDIR, which differs between a job, a login shell and sudo.
        let place = std::env::var_os(PLACE_VARIABLE).unwrap_or("/tmp".into());
        let path = Path::new(&place).join(format!("commprobe-pin-{owner}"));
        Self::open_at(&path, owner, create).with_context(|| {
            format!(
                "cannot keep masks in {} (set {PLACE_VARIABLE} to a folder that exists and is writable)",
                path.display()
            )
        })
    }

    fn open_at(path: &Path, owner: u32, create: bool) -> Result<Option<Self>> {
        let is_new = match create.then(|| DirBuilder::new().mode(0o700).create(path)) {
            Some(Err(error)) if error.kind() != ErrorKind::AlreadyExists => {
                return Err(error.into());
            }
            made => made.is_some_and(|made| made.is_ok()),
        };
        let folder = match open(path, libc::O_DIRECTORY) {
            Err(error) if error.kind() == ErrorKind::NotFound && !create => return Ok(None),
            opened => opened?,
        };
        if is_new {
            fchown(&folder, Some(owner), None)?;
        }
        let facts = folder.metadata()?;
        ensure!(facts.uid() == owner && facts.mode() & 0o022 == 0, "another user can write to it");
        let start = Instant::now();
        while let Err(error) = folder.try_lock() {
            match error {
                fs::TryLockError::Error(error) => return Err(error.into()),
                _ if start.elapsed() > MAX_WAIT => bail!("another commprobe pin is using it"),
                _ => std::thread::sleep(Duration::from_millis(10)),
            }
        }
        Ok(Some(Self { folder, owner, shown: path.to_owned() }))
    }

    /// Through the descriptor, so that the folder cannot be swapped meanwhile.
    fn path(&self, name: &str) -> PathBuf {
        format!("/proc/self/fd/{}/{name}", self.folder.as_raw_fd()).into()
    }

    /// Absent unless it is about the process that has this pid now.
    pub fn read(&self, pid: u32) -> Result<Option<Record>> {
        let name = format!("{pid}.json");
        let read = || {
            let (file, mut bytes) = match open(&self.path(&name), 0) {
                Err(error) if error.kind() == ErrorKind::NotFound => return Ok(None),
                opened => (opened?, Vec::new()),
            };
            let facts = file.metadata()?;
            ensure!(facts.is_file() && facts.uid() == self.owner, "it is not this user's file");
            file.take(MAX_RECORD).read_to_end(&mut bytes)?;
            Ok(Some(Record::parse(&bytes)?).filter(|it| it.pid == pid && it.is_current()))
        };
        read().with_context(|| {
            format!("cannot read the masks in {}", self.shown.join(&name).display())
        })
    }

    /// A record without changes is removed.
    pub fn write(&self, record: &Record) -> Result<()> {
        let [path, interim] =
            ["json", "new"].map(|end| self.path(&format!("{}.{end}", record.pid)));
        let write = || {
            if record.changes.is_empty() {
                return if path.exists() { fs::remove_file(&path) } else { Ok(()) };
            }
            let _ = fs::remove_file(&interim);
            let mut file =
                File::options().write(true).create_new(true).mode(0o600).open(&interim)?;
            fchown(&file, Some(self.owner), None)?;
            file.write_all(&serde_json::to_vec_pretty(record)?)?;
            fs::rename(&interim, &path)
        };
        write().with_context(|| format!("cannot save the masks in {}", self.shown.display()))
    }

    fn pids(&self) -> Vec<u32> {
        let files = fs::read_dir(self.path("")).into_iter().flatten().flatten();
        files
            .filter_map(|it| it.file_name().to_str()?.strip_suffix(".json")?.parse().ok())
            .collect()
    }

    pub fn forget_ended(&self) {
        for pid in self.pids().into_iter().filter(|pid| matches!(self.read(*pid), Ok(None))) {
            let _ = fs::remove_file(self.path(&format!("{pid}.json")));
        }
    }

    /// The CPU of each proxy that is still where it was pinned.
    pub fn pinned_proxies(&self) -> BTreeMap<u32, u16> {
        let mut pinned = BTreeMap::new();
        for record in self.pids().into_iter().filter_map(|pid| self.read(pid).ok()?) {
            for change in record.changes.iter().filter(|change| change.is_proxy) {
                let is_alive = Task::read(record.pid, change.tid)
                    .is_some_and(|it| it.started == change.started);
                if is_alive && affinity::mask(change.tid).as_ref() == Some(&change.to) {
                    pinned.extend(change.to.iter().map(|cpu| (change.tid, cpu)));
                }
            }
        }
        pinned
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn links_and_folders_that_others_control_are_refused() {
        let (place, own) = (tempfile::tempdir().unwrap(), geteuid().as_raw());
        let [real, link] = ["real", "link"].map(|name| place.path().join(name));
        assert!(Store::open_at(&real, own, false).unwrap().is_none());
        let store = Store::open_at(&real, own, true).unwrap().unwrap();
        symlink(place.path().join("elsewhere"), real.join("1.json")).unwrap();
        assert!(store.read(1).is_err());
        drop(store);
        symlink(&real, &link).unwrap();
        assert!(Store::open_at(&link, own, true).is_err());
        assert!(Store::open_at(&real, own + 1, true).is_err());
        fs::set_permissions(&real, fs::Permissions::from_mode(0o777)).unwrap();
        assert!(Store::open_at(&real, own, true).is_err());
    }
}
