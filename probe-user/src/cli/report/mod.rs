//! `commprobe report`.

mod many;

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::path::{Path, PathBuf, absolute};

use anyhow::{Context, Result, ensure};
use commprobe_analysis::detail;
use commprobe_diagnosis::{Diagnosed, Severity, diagnose};
use commprobe_report::StepEntry;
use commprobe_text::progress::Watched;
use commprobe_trace::{Reader, SIGNATURE};
use commprobe_views::{html, json, steps, text};

use super::page;

type StepVisitor<'a> = dyn FnMut(StepEntry) -> io::Result<()> + 'a;

/// Print the report of stored traces, of one host or many. Needs no root
#[derive(clap::Args)]
#[command(after_help = "Examples:
  commprobe report job.trace --json
  commprobe report run/")]
pub struct Arguments {
    /// Traces that `trace collective` wrote, or folders of them. - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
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
    /// Print every table and finding, and not only the answer
    #[arg(long)]
    details: bool,
    /// Also list every step
    #[arg(long)]
    steps: bool,
    /// Exit with 3 if there is a finding this severe, or worse
    #[arg(long, value_name = "SEVERITY", value_parser = super::values::severity())]
    fail_on: Option<Severity>,
}

impl Format {
    /// Whether nothing but the text report was asked for.
    pub fn is_plain(&self) -> bool {
        !self.json && !self.details && !self.steps && self.html.is_none() && self.fail_on.is_none()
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

    /// Gives the exit code.
    fn write(
        &self,
        out: &mut dyn Write,
        report: &Diagnosed,
        each_step: impl FnOnce(&mut StepVisitor) -> io::Result<()>,
    ) -> Result<u8> {
        let fails = self.fail_on.is_some_and(|severity| report.reaches(severity));
        let write_text = if self.details { text::write_diagnosed } else { text::brief::write };
        super::conclude(out, fails, |out| match (self.json, self.steps) {
            (true, true) => json::write_with_steps(out, report, each_step),
            (true, false) => json::write(out, &json::Document::from(report)),
            (false, false) => write_text(out, report),
            (false, true) => write_text(out, report)
                .and_then(|()| steps::write_heading(out))
                .and_then(|()| each_step(&mut |step| steps::write(out, &step))),
        })
    }
}

pub fn run(Arguments { files, format }: &Arguments) -> Result<u8> {
    let path = match &files[..] {
        [only] if only == Path::new("-") => Path::new("/dev/stdin"),
        [only] if !only.is_dir() => only,
        _ => return format.check_page(None).and_then(|()| many::run(files, format)),
    };
    format.check_page(Some(path))?;
    let print_file = || print(&File::open(path)?, format, &mut io::stdout().lock());
    print_file().with_context(|| format!("cannot report on {}", path.display()))
}

pub fn is_trace(path: &Path) -> bool {
    let mut start = [0; SIGNATURE.len()];
    path.is_file()
        && File::open(path).and_then(|mut file| file.read_exact(&mut start)).is_ok()
        && start == *SIGNATURE
}

pub fn open(file: &File) -> Result<Reader<Watched<&File>>> {
    Ok(Reader::open(Watched::new(file))?)
}

/// Reports on the trace that starts at the file's present position, and gives the exit code.
pub fn print(mut file: &File, format: &Format, out: &mut dyn Write) -> Result<u8> {
    let (report, layout) = if format.html.is_some() {
        file.rewind().context("--html reads the trace twice, so it needs a file and not a pipe")?;
        detail::survey(open(file)?)?
    } else {
        (commprobe_analysis::report(open(file)?)?, detail::Layout::default())
    };
    let report = diagnose(report);
    if format.steps {
        // The steps have no bound, so they come from a second pass and not from memory.
        file.rewind()
            .context("--steps reads the trace twice, so it needs a file and not a pipe")?;
    }
    let code = format.write(out, &report, |visit| {
        commprobe_analysis::each_step(Reader::open(file).map_err(io::Error::other)?, visit)
    })?;
    if let Some(path) = &format.html {
        file.rewind()?;
        page::save(path, &html::report::page(&report.gravest_first(), &layout, open(file)?)?)?;
    }
    Ok(code)
}
