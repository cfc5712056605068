//! `commprobe diff`.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};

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

pub fn run(arguments: &Arguments) -> Result<u8> {
    let comparison = Comparison::of(&read(&arguments.before)?, &read(&arguments.after)?);
    super::conclude(io::stdout().lock(), comparison.shows_harm(), |out| match arguments.json {
        true => json::write(out, &comparison),
        false => diff::write(out, &comparison),
    })
}
