//! A line on the terminal that says how far long work has come, and is gone when it ends.

use std::borrow::Borrow;
use std::fs::File;
use std::io::{self, IsTerminal, Read, Write};
use std::time::{Duration, Instant};

use crate::units;

/// Work that is over sooner shows nothing.
const UPDATE_EVERY: Duration = Duration::from_millis(250);

pub struct Progress {
    is_shown: bool,
}

impl Default for Progress {
    fn default() -> Self {
        Self { is_shown: io::stderr().is_terminal() && !super::terminal::is_dumb() }
    }
}

impl Progress {
    pub fn show(&self, text: &str) {
        if self.is_shown {
            let _ = io::stderr()
                .write_all(format!("\r{}\x1b[K", crate::escape::escape_control(text)).as_bytes());
        }
    }
}

impl Drop for Progress {
    fn drop(&mut self) {
        self.show("");
    }
}

/// A file that shows how much of it has been read.
pub struct Watched<F> {
    file: F,
    title: String,
    read: u64,
    updated: Instant,
    progress: Option<Progress>,
}

impl<F> Watched<F> {
    pub fn new(file: F) -> Self {
        Self::titled(file, "reading the trace".to_owned())
    }

    pub fn titled(file: F, title: String) -> Self {
        Self { file, title, read: 0, updated: Instant::now(), progress: None }
    }
}

impl<F: Borrow<File>> Read for Watched<F> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.borrow().read(buffer)?;
        self.read += count as u64;
        if self.updated.elapsed() >= UPDATE_EVERY {
            self.updated = Instant::now();
            // A pipe has no length.
            let done = match self.file.borrow().metadata().map_or(0, |file| file.len()) {
                0 => units::bytes(self.read),
                length => units::percent(self.read, length),
            };
            self.progress
                .get_or_insert_with(Progress::default)
                .show(&format!("{}: {done}", self.title));
        }
        Ok(count)
    }
}
