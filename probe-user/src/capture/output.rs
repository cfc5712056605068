//! The trace's file: creating it safely, and writing it without holding up the recorder.

use std::fs::{self, File};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::sync::mpsc::{SyncSender, sync_channel};
use std::thread::JoinHandle;
use std::time::SystemTime;

use anyhow::{Context, Result, bail, ensure};

use super::user::as_invoker;

/// About 100 MB at most, which rides out a slow disk for several seconds.
const BLOCKS_IN_FLIGHT: usize = 512;

pub struct Output {
    pub path: PathBuf,
    pub file: File,
    /// While an old file is being replaced, the new one has this name.
    interim: Option<PathBuf>,
}

impl Output {
    fn create_new(path: PathBuf) -> io::Result<Self> {
        let mut options = File::options();
        // It tells of a job's threads, addresses and neighbours, so sharing it is the owner's choice.
        options.read(true).write(true).create_new(true).mode(0o600);
        let file = as_invoker(|| options.open(&path))?;
        Ok(Self { path, file, interim: None })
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
            let interim = path.with_added_extension(format!("{}.new", std::process::id()));
            let new =
                Self::create_new(interim).with_context(|| format!("cannot replace {shown}"))?;
            return Ok(Self { path: path.to_owned(), file: new.file, interim: Some(new.path) });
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
        let mut attempt = Self::create_new(path.to_owned());
        for number in 2..1000 {
            if attempt.as_ref().is_err_and(|error| error.kind() == ErrorKind::AlreadyExists) {
                let mut stem = path.file_stem().unwrap_or_default().to_owned();
                stem.push(format!("-{number}"));
                let extension = path.extension().unwrap_or_default();
                attempt =
                    Self::create_new(path.with_file_name(stem).with_added_extension(extension));
            }
        }
        attempt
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

    /// Replaces the old file, now that the recording has begun.
    pub fn commit(&mut self) -> io::Result<()> {
        if let Some(interim) = &self.interim {
            as_invoker(|| fs::rename(interim, &self.path))?;
        }
        self.interim = None;
        Ok(())
    }

    pub fn discard(&self) {
        let _ = as_invoker(|| fs::remove_file(self.interim.as_ref().unwrap_or(&self.path)));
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
