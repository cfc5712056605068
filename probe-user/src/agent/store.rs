//! The folder of dumps, and its quota.
//!
//! A dump's name holds its host and its own inode number. That tells it, also after a restart, from
//! a copy, a renamed one and another host's, none of which is ever counted or removed.

use std::fs;
use std::io::{self, Write};
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::time::SystemTime;

use commprobe_text::units;

#[derive(Debug, thiserror::Error)]
pub enum StoreError {
    #[error("its {} are more than --dump-quota", units::bytes(*.0))]
    TooLarge(u64),
    #[error(transparent)]
    Io(#[from] io::Error),
}

pub struct Store {
    folder: PathBuf,
    prefix: String,
    quota: u64,
}

/// What `add` puts between the host and the inode: such as `20260131T235959.250Z-spike`.
fn is_time_and_trigger(text: &str) -> bool {
    text.split_once("Z-").is_some_and(|(time, trigger)| {
        time.chars().all(|c| c.is_ascii_digit() || c == 'T' || c == '.')
            && trigger.chars().all(|c| c.is_ascii_lowercase())
    })
}

impl Store {
    pub fn open(folder: &Path, quota: u64) -> io::Result<Self> {
        fs::create_dir_all(folder)?;
        tempfile::tempfile_in(folder)?;
        let is_odd = |c: char| !c.is_ascii_alphanumeric() && c != '-' && c != '.';
        let host = commprobe_capture::host::name().replace(is_odd, "_");
        let (folder, prefix) = (std::path::absolute(folder)?, format!("commprobe-{host}-"));
        Ok(Self { folder, prefix, quota })
    }

    /// With their sizes, the oldest first.
    fn own_files(&self) -> io::Result<Vec<(PathBuf, u64)>> {
        let own = fs::read_dir(&self.folder)?.flatten().filter_map(|entry| {
            let name = entry.file_name().into_string().ok()?;
            let (middle, end) = name.strip_prefix(&self.prefix)?.rsplit_once('-')?;
            let file = entry.metadata().ok().filter(|file| file.is_file())?;
            let is_own = is_time_and_trigger(middle) && end == format!("{}.trace", file.ino());
            is_own.then(|| (entry.path(), file.len()))
        });
        let mut own: Vec<_> = own.collect();
        own.sort();
        Ok(own)
    }

    pub fn bytes(&self) -> io::Result<u64> {
        Ok(self.own_files()?.iter().map(|file| file.1).sum())
    }

    pub fn add(&self, trigger: &str, trace: &[u8]) -> Result<PathBuf, StoreError> {
        let size = trace.len() as u64;
        let room = self.quota.checked_sub(size).ok_or(StoreError::TooLarge(size))?;
        fs::create_dir_all(&self.folder)?;
        let own = self.own_files()?;
        let mut held: u64 = own.iter().map(|file| file.1).sum();
        for (path, bytes) in own {
            if held > room {
                fs::remove_file(path)?;
                held -= bytes;
            }
        }
        // It gets its name while it is empty, so that even one that a crash cuts off is counted.
        let new = tempfile::NamedTempFile::new_in(&self.folder)?;
        let time = humantime::format_rfc3339_millis(SystemTime::now().max(SystemTime::UNIX_EPOCH));
        let (time, inode) =
            (time.to_string().replace(['-', ':'], ""), new.as_file().metadata()?.ino());
        let path = self.folder.join(format!("{}{time}-{trigger}-{inode}.trace", self.prefix));
        let mut file = new.persist_noclobber(&path).map_err(|failed| failed.error)?;
        file.write_all(trace).inspect_err(|_| _ = fs::remove_file(&path))?;
        Ok(path)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn add(store: &Store, bytes: usize) -> PathBuf {
        // Names tell the time to a millisecond.
        std::thread::sleep(std::time::Duration::from_millis(2));
        store.add("spike", &vec![0; bytes]).unwrap()
    }

    #[test]
    fn the_oldest_dumps_make_room_also_after_a_restart() {
        let folder = tempfile::tempdir().unwrap();
        let open = || Store::open(folder.path(), 1000).unwrap();
        let paths = [400, 300, 300, 500].map(|bytes| add(&open(), bytes));
        assert_eq!(paths.each_ref().map(|path| path.exists()), [false, false, true, true]);
        assert!(matches!(open().add("stall", &[0; 1001]), Err(StoreError::TooLarge(1001))));
        assert_eq!(open().bytes().unwrap(), 800);
    }

    #[test]
    fn only_its_own_files_are_removed() {
        let folder = tempfile::tempdir().unwrap();
        let store = Store::open(folder.path(), 1000).unwrap();
        let of_host = |prefix| Store { prefix, ..Store::open(folder.path(), 1000).unwrap() };
        let other_hosts = add(&of_host(format!("{}2-", store.prefix)), 900);
        // A copy takes the place of a dump that someone has moved away.
        let (copy, renamed) = (add(&store, 900), folder.path().join("keep.trace"));
        fs::rename(&copy, &renamed).unwrap();
        fs::copy(&renamed, &copy).unwrap();
        let (first, second) = (add(&store, 900), add(&store, 900));
        assert!(
            !first.exists() && [other_hosts, copy, renamed, second].iter().all(|it| it.exists())
        );
    }
}
