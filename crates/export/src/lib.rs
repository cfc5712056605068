//! Traces in other tools' formats, each written as its steps stream by. See `docs/reference/export.md`.

mod columns;
mod csv;
mod hdr;
mod parquet;
mod perfetto;
mod source;

use std::io::{self, BufWriter, Write};

use anyhow::{Context, Result, ensure};
use commprobe_report::Report;
use commprobe_text::units;

pub use self::source::Source;

const BUFFER_BYTES: usize = 1 << 18;

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// A timeline for ui.perfetto.dev (.pftrace)
    Perfetto,
    /// A row for each step (.parquet)
    Parquet,
    /// The same rows as text (.csv)
    Csv,
    /// HdrHistogram's interval log of each hop's α (.hlog)
    Hdr,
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
    /// Gives the number of steps that were written.
    fn finish(self) -> io::Result<u64>;
}

pub struct Written {
    pub steps: u64,
    /// What the user must know before trusting the export.
    pub remarks: Vec<String>,
}

pub fn write(format: Format, sources: &[Source], out: impl Write + Send) -> Result<Written> {
    let mut buffered = BufWriter::with_capacity(BUFFER_BYTES, out);
    let out: &mut (dyn Write + Send) = &mut buffered;
    let written = match format {
        Format::Perfetto => add_all(perfetto::Timeline::new(out), sources),
        Format::Parquet => add_all(parquet::Table::new(out)?, sources),
        Format::Csv => add_all(csv::Table::new(out)?, sources),
        Format::Hdr => add_all(hdr::Log::new(out, sources)?, sources),
    }?;
    buffered.flush()?;
    Ok(written)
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
    Ok(Written { steps: exporter.finish()?, remarks })
}
