//! Traces in other tools' formats, each written as its steps stream by. See `docs/reference/export.md`.

mod columns;
mod csv;
mod hdr;
mod parquet;
mod perfetto;
mod rows;
mod source;

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result, ensure};
use commprobe_analysis::replay::TimedStep;
use commprobe_report::Report;
use commprobe_text::units;

use self::columns::Row;
use self::rows::{CallRow, StateRow};
pub use self::source::Source;

const BUFFER_BYTES: usize = 1 << 18;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// A timeline for ui.perfetto.dev (.pftrace)
    Perfetto,
    /// A table (.parquet)
    Parquet,
    /// The same rows as text (.csv)
    Csv,
    /// HdrHistogram's interval log of each hop's α (.hlog)
    Hdr,
}

/// What a table has a row for.
#[derive(Clone, Copy, Default, PartialEq, clap::ValueEnum)]
pub enum Rows {
    /// Each transfer
    #[default]
    Steps,
    /// Each rank's part in each collective
    Calls,
    /// Each time for which a thread ran, waited for a CPU or slept
    States,
}

impl Rows {
    pub fn noun(self) -> &'static str {
        match self {
            Self::Steps => "step",
            Self::Calls => "call",
            Self::States => "state",
        }
    }
}

impl Format {
    pub fn of_extension(extension: &str) -> Option<Self> {
        match extension.to_ascii_lowercase().as_str() {
            "pftrace" | "perfetto" | "perfetto-trace" => Some(Self::Perfetto),
            "parquet" => Some(Self::Parquet),
            "csv" => Some(Self::Csv),
            "hlog" | "hdr" => Some(Self::Hdr),
            _ => None,
        }
    }

    pub fn is_text(self) -> bool {
        matches!(self, Self::Csv | Self::Hdr)
    }
}

trait Exporter {
    /// Writes one trace, and gives its report.
    fn add(&mut self, source: &Source) -> io::Result<Report>;
    /// Gives the number of steps or rows that were written.
    fn finish(self) -> io::Result<u64>;
}

pub struct Written {
    pub count: u64,
    /// What the user must know before trusting the export.
    pub remarks: Vec<String>,
}

pub fn write(
    format: Format,
    rows: Rows,
    sources: &[Source],
    out: impl Write + Send,
) -> Result<Written> {
    let mut buffered = BufWriter::with_capacity(BUFFER_BYTES, out);
    let out: &mut (dyn Write + Send) = &mut buffered;
    let written = match format {
        Format::Perfetto => add_all(perfetto::Timeline::new(out), sources),
        Format::Parquet | Format::Csv => match rows {
            Rows::Steps => table::<TimedStep>(format, sources, out),
            Rows::Calls => table::<CallRow>(format, sources, out),
            Rows::States => table::<StateRow>(format, sources, out),
        },
        Format::Hdr => add_all(hdr::Log::new(out, sources)?, sources),
    }?;
    buffered.flush()?;
    Ok(written)
}

fn table<R: Row>(
    format: Format,
    sources: &[Source],
    out: &mut (dyn Write + Send),
) -> Result<Written> {
    match format {
        Format::Parquet => add_all(parquet::Table::<R>::new(out)?, sources),
        _ => add_all(csv::Table::<R>::new(out)?, sources),
    }
}

fn add_all(mut exporter: impl Exporter, sources: &[Source]) -> Result<Written> {
    let (mut remarks, mut end) = (Vec::new(), 0);
    for source in sources {
        let name = &source.name;
        let report = exporter.add(source).with_context(|| format!("cannot export {name}"))?;
        end = end.max(source.shifted(report.capture.duration_ns));
        remarks.extend(report.notices.iter().map(|notice| format!("{name}: {}", notice.text)));
        if sources.len() > 1 && source.origin_unix_ns.is_none() {
            remarks.push(format!("{name}: it has no wall-clock time, so it is not aligned"));
        }
    }
    let from = sources.first().map_or(0, |source| source.range.start);
    ensure!(
        from <= end,
        "the recording ends after {}: give --from an earlier time, such as 500ms",
        units::time(end)
    );
    Ok(Written { count: exporter.finish()?, remarks })
}
