//! `commprobe diff`.

use std::fs::File;
use std::io::{self, BufWriter, Write};
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

use super::FOUND_A_FAULT;
use crate::analysis::series::{self, Series};
use crate::comparison::Comparison;
use crate::trace::Reader;
use crate::views::{diff, json};

/// Compare two traces by hop, phase and cause: did the change help? Needs no root
#[derive(clap::Args)]
#[command(after_help = "Example:
  commprobe diff before.trace after.trace

Exit codes: 0 nothing got clearly worse, 3 it did, 1 it could not compare, 2 wrong arguments")]
pub struct Arguments {
    /// A trace from before the change
    before: PathBuf,
    /// A trace from after it
    after: PathBuf,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

fn read(path: &Path) -> Result<Series> {
    let read = || -> Result<_> { Ok(series::read(Reader::open(File::open(path)?)?)?) };
    read().with_context(|| format!("cannot compare {}", path.display()))
}

/// A reader that leaves early must not turn a fault into a pass.
pub fn print(write: impl FnOnce(&mut dyn Write) -> io::Result<()>) -> io::Result<()> {
    let out = &mut BufWriter::new(io::stdout().lock());
    match write(out).and_then(|()| out.flush()) {
        Err(error) if error.kind() == io::ErrorKind::BrokenPipe => Ok(()),
        written => written,
    }
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    let comparison = Comparison::of(&read(&arguments.before)?, &read(&arguments.after)?);
    print(|out| match arguments.json {
        true => json::write(out, &comparison),
        false => diff::write(out, &comparison),
    })?;
    Ok(if comparison.shows_harm() { FOUND_A_FAULT } else { 0 })
}
