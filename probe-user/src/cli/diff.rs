//! `commprobe diff`.

use std::fs::File;
use std::io;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result};
use commprobe_analysis::series;
use commprobe_analysis::series::Series;
use commprobe_cluster::parallel;
use commprobe_diagnosis::comparison::Comparison;
use commprobe_diagnosis::diagnose;
use commprobe_views::{diff, html, json};

use super::page;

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
    /// Also write the comparison as one web page, which opens offline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
}

fn read(path: &Path) -> Result<Series> {
    let read = || -> Result<_> { Ok(series::read(super::report::open(&File::open(path)?)?)?) };
    read().with_context(|| format!("cannot compare {}", path.display()))
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    arguments.html.as_deref().map_or(Ok(()), page::check)?;
    let mut both = parallel::map(&[&arguments.before, &arguments.after], |path| read(path));
    let (before, after) = (both.remove(0)?, both.remove(0)?);
    let comparison = Comparison::of(&before, &after);
    let diagnoses = [before, after].map(|series| diagnose(series.report));
    let code =
        super::conclude(io::stdout().lock(), comparison.shows_harm(), |out| {
            match arguments.json {
                true => json::write(out, &comparison),
                false => diff::write(out, &comparison, &diff::findings(&diagnoses)),
            }
        })?;
    if let Some(path) = &arguments.html {
        page::save(path, &html::diff::page(&comparison, &diagnoses)?)?;
    }
    Ok(code)
}
