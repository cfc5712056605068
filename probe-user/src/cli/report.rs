//! `commprobe report`.

use std::fs::File;
use std::io::{self, Seek, Write};
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, ensure};

use super::page;
use crate::analysis::{self, detail, report::StepEntry};
use crate::diagnosis::{Severity, diagnose};
use crate::trace::Reader;
use crate::views::progress::Watched;
use crate::views::{html, json, steps, text};

/// Print the report of a stored trace. Needs no root
#[derive(clap::Args)]
#[command(after_help = "Example:\n  commprobe report job.trace --json")]
pub struct Arguments {
    /// A trace that `trace collective` wrote
    file: PathBuf,
    #[command(flatten)]
    format: Format,
}

#[derive(clap::Args)]
pub struct Format {
    /// Print one JSON object
    #[arg(long)]
    pub json: bool,
    /// Also write the report as one web page, which opens offline
    #[arg(long, value_name = "FILE")]
    html: Option<PathBuf>,
    /// Also list every step
    #[arg(long)]
    steps: bool,
    /// Exit with 3 if there is a finding this severe, or worse
    #[arg(long, value_name = "SEVERITY")]
    fail_on: Option<Severity>,
}

impl Format {
    /// Whether nothing but the text report was asked for.
    pub fn is_plain(&self) -> bool {
        !self.json && !self.steps && self.html.is_none() && self.fail_on.is_none()
    }

    /// Fails before any work is done if the page could not be saved beside this trace.
    pub fn check_page(&self, trace: Option<&Path>) -> Result<()> {
        let Some(path) = &self.html else { return Ok(()) };
        ensure!(
            trace.is_none_or(|trace| absolute(trace).ok() != absolute(path).ok()),
            "{} is the trace itself: give --html another name",
            path.display()
        );
        page::check(path)
    }
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    arguments.format.check_page(Some(&arguments.file))?;
    let print_file =
        || print(&File::open(&arguments.file)?, &arguments.format, &mut io::stdout().lock());
    print_file().with_context(|| format!("cannot report on {}", arguments.file.display()))
}

pub fn open(file: &File) -> Result<Reader<Watched<'_>>> {
    Ok(Reader::open(Watched::new(file))?)
}

/// Reports on the trace that starts at the file's present position, and gives the exit code.
pub fn print(mut file: &File, format: &Format, out: &mut dyn Write) -> Result<u8> {
    let (report, layout) = if format.html.is_some() {
        file.rewind().context("--html reads the trace twice, so it needs a file and not a pipe")?;
        detail::survey(open(file)?)?
    } else {
        (analysis::report(open(file)?)?, detail::Layout::default())
    };
    let report = diagnose(report);
    if format.steps {
        // The steps have no bound, so they come from a second pass and not from memory.
        file.rewind()
            .context("--steps reads the trace twice, so it needs a file and not a pipe")?;
    }
    let each_step = |visit: &mut dyn FnMut(StepEntry) -> io::Result<()>| {
        analysis::each_step(Reader::open(file).map_err(io::Error::other)?, visit)
    };
    let fails = format.fail_on.is_some_and(|severity| report.reaches(severity));
    let code = super::conclude(out, fails, |out| match (format.json, format.steps) {
        (true, true) => json::write_with_steps(out, &report, each_step),
        (true, false) => json::write(out, &report),
        (false, false) => text::write_diagnosed(out, &report),
        (false, true) => text::write_diagnosed(out, &report)
            .and_then(|()| steps::write_heading(out))
            .and_then(|()| each_step(&mut |step| steps::write(out, &step))),
    })?;
    if let Some(path) = &format.html {
        file.rewind()?;
        page::save(path, &html::report::page(&report.gravest_first(), &layout, open(file)?)?)?;
    }
    Ok(code)
}
