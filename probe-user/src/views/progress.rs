//! A line on the terminal that says how far long work has come, and is gone when it ends.

use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::time::{Duration, Instant};

use crate::units;

/// Work that is over sooner shows nothing.
const UPDATE_EVERY: Duration = Duration::from_millis(250);

pub struct Progress {
    is_shown: bool,
}

impl Progress {
    pub fn new() -> Self {
        Self { is_shown: io::stderr().is_terminal() && !super::terminal::is_dumb() }
    }

    pub fn show(&self, text: &str) {
        if self.is_shown {
            let _ = io::stderr().write_all(format!("\r{}\x1b[K", super::inert(text)).as_bytes());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.show("");
    }
}

/// A file that shows how much of it has been read.
pub struct Watched<'a> {
    file: &'a File,
    read: u64,
    updated: Instant,
    progress: Option<Progress>,
}

impl<'a> Watched<'a> {
    pub fn new(file: &'a File) -> Self {
        Self { file, read: 0, updated: Instant::now(), progress: None }
    }
}

impl Read for Watched<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read(buffer)?;
        self.read += count as u64;
        if self.updated.elapsed() >= UPDATE_EVERY {
            self.updated = Instant::now();
            // A pipe has no length.
            let done = match self.file.metadata().map_or(0, |file| file.len()) {
                0 => units::bytes(self.read),
                length => units::percent(self.read, length),
            };
            self.progress
                .get_or_insert_with(Progress::new)
                .show(&format!("reading the trace: {done}"));
        }
        Ok(count)
    }
}
