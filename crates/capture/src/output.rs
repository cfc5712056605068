//! The trace's file: creating it safely, and writing it without holding up the recorder.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};
use commprobe_host::untrusted;
use commprobe_launch::as_invoker;
use nix::fcntl::{AT_FDCWD, AtFlags};
use nix::unistd::linkat;

/// About 100 MB at most, which rides out a slow disk for several seconds.
const BLOCKS_IN_FLIGHT: usize = 512;
const PARTIAL: &str = "partial";

pub struct Output {
    pub path: PathBuf,
    pub file: File,
    draft: Option<Draft>,
}

/// A file that is to replace an old one, once it is whole.
enum Draft {
    /// Nothing is left of it if commprobe is killed.
    Nameless,
    Beside(PathBuf),
}

fn options() -> fs::OpenOptions {
    let mut options = File::options();
    // It tells of a job's threads, addresses and neighbours, so sharing it is the owner's choice.
    options.read(true).write(true).mode(0o600);
    options
}

/// Gives `attempt` the path, and then the path with a number, until one is not taken.
fn with_unused_name<T>(path: &Path, attempt: impl Fn(PathBuf) -> io::Result<T>) -> io::Result<T> {
    let mut outcome = attempt(path.to_owned());
    for number in 2..1000 {
        if outcome.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists) {
            let mut stem = path.file_stem().unwrap_or_default().to_owned();
            stem.push(format!("-{number}"));
            let extension = path.extension().unwrap_or_default();
            outcome = attempt(path.with_file_name(stem).with_added_extension(extension));
        }
    }
    outcome
}

impl Output {
    fn create_new(path: PathBuf) -> io::Result<Self> {
        let file = as_invoker(|| options().create_new(true).open(&path))?;
        Ok(Self { path, file, draft: None })
    }

    fn create_draft(path: &Path) -> io::Result<Self> {
        let folder = Path::new(".").join(path.with_file_name(""));
        let (file, draft) =
            match as_invoker(|| options().custom_flags(libc::O_TMPFILE).open(&folder)) {
                Ok(file) => (file, Draft::Nameless),
                // NFS and Lustre have no such files.
                Err(_) => Self::create_unused(&path.with_added_extension(PARTIAL))
                    .map(|it| (it.file, Draft::Beside(it.path)))?,
            };
        Ok(Self { path: path.to_owned(), file, draft: Some(draft) })
    }

    pub fn create(path: &Path, overwrite: bool) -> Result<Self> {
        let shown = path.display();
        ensure!(path != Path::new("-"), "this cannot go to standard output: give -o a file's name");
        if let Ok(existing) = fs::symlink_metadata(path) {
            if !existing.is_file() {
                bail!("{shown} is not a regular file: give -o the name of a new file");
            } else if !overwrite {
                bail!("{shown} already exists: choose another name, or add --force to replace it");
            }
            return Self::create_draft(path).with_context(|| format!("cannot replace {shown}"));
        }
        Self::create_new(path.to_owned()).with_context(|| format!("cannot create {shown}"))
    }

    /// As [`Self::create`], and makes the missing folders too.
    pub fn create_with_folders(path: &Path, overwrite: bool) -> Result<Self> {
        if let Some(folder) = path.parent() {
            as_invoker(|| fs::create_dir_all(folder))
                .with_context(|| format!("cannot create {}", path.display()))?;
        }
        Self::create(path, overwrite)
    }

    /// Adds a number to the name if it is taken.
    fn create_unused(path: &Path) -> io::Result<Self> {
        with_unused_name(path, Self::create_new)
    }

    /// A new file in place of one that cannot be had: beside it, or in the temporary folder.
    pub fn create_near(path: &Path) -> io::Result<Self> {
        let name = path.file_name().unwrap_or("commprobe.trace".as_ref());
        Self::create_unused(path).or_else(|_| Self::create_unused(&std::env::temp_dir().join(name)))
    }

    /// A new file named after the time: here, or in the temporary folder if this one is read-only.
    pub fn create_default() -> Result<Self> {
        let time = humantime::format_rfc3339_seconds(SystemTime::now()).to_string();
        Self::create_near(format!("commprobe-{}.trace", time.replace(['-', ':'], "")).as_ref())
            .context("cannot create a trace here or in the temporary folder: name a file with -o")
    }

    /// Gives a draft a name beside the old file, so that it outlasts this process.
    pub fn keep(&mut self) -> io::Result<()> {
        if let Some(Draft::Nameless) = self.draft {
            let link = |name: PathBuf| {
                let own = untrusted::path_of(&self.file);
                as_invoker(|| {
                    Ok(linkat(AT_FDCWD, own.as_str(), AT_FDCWD, &name, AtFlags::AT_SYMLINK_FOLLOW)?)
                })?;
                Ok(name)
            };
            self.draft = Some(Draft::Beside(with_unused_name(
                &self.path.with_added_extension(PARTIAL),
                link,
            )?));
        }
        Ok(())
    }

    /// Replaces the old file, now that the new one is whole.
    pub fn commit(&mut self) -> io::Result<()> {
        if self.draft.is_some() {
            // A file server may tell only now that it has no room.
            self.file.sync_data()?;
            self.keep()?;
            as_invoker(|| fs::rename(self.place().unwrap_or(&self.path), &self.path))?;
            self.draft = None;
        }
        Ok(())
    }

    /// Where it is now, which is nowhere for a draft that has not been kept.
    pub fn place(&self) -> Option<&Path> {
        match &self.draft {
            None => Some(&self.path),
            Some(Draft::Beside(path)) => Some(path),
            Some(Draft::Nameless) => None,
        }
    }

    pub fn discard(&self) {
        self.place().map(|path| as_invoker(|| fs::remove_file(path)));
    }
}

/// Hands each write to a thread. `flush` waits for the thread, and ends the writing.
pub struct BackgroundFile {
    blocks: Option<SyncSender<Vec<u8>>>,
    thread: Option<JoinHandle<io::Result<()>>>,
}

impl BackgroundFile {
    pub fn new(mut file: File) -> io::Result<Self> {
        let (blocks, queue) = sync_channel::<Vec<u8>>(BLOCKS_IN_FLIGHT);
        let thread = std::thread::Builder::new()
            .spawn(move || queue.iter().try_for_each(|block| file.write_all(&block)))?;
        Ok(Self { blocks: Some(blocks), thread: Some(thread) })
    }
}

impl Write for BackgroundFile {
    fn write(&mut self, block: &[u8]) -> io::Result<usize> {
        if self.blocks.as_ref().is_some_and(|blocks| blocks.send(block.to_vec()).is_ok()) {
            return Ok(block.len());
        }
        self.flush().and(Err(ErrorKind::BrokenPipe.into()))
    }

    fn flush(&mut self) -> io::Result<()> {
        self.blocks = None;
        let stopped = |_| Err(io::Error::other("the writing thread stopped"));
        self.thread.take().map_or(Ok(()), |thread| thread.join().unwrap_or_else(stopped))
    }
}
