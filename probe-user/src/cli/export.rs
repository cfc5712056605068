//! `commprobe export`.

use std::io::{self, IsTerminal};
use std::ops::Range;
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use commprobe_capture::Output;
use commprobe_export::{Format, Rows, Source, Written};
use commprobe_text::escape::say;
use commprobe_text::units;

use super::report::is_trace;
use super::values;

/// A step makes about ten slices, and a browser holds some millions.
const MANY_FOR_PERFETTO: u64 = 500_000;

/// Write traces for Perfetto, a database, a spreadsheet or HdrHistogram. Needs no root
#[derive(clap::Args)]
#[command(after_help = "Examples:
  commprobe export job.trace -o job.pftrace --from 1.2s --to 1.3s
  commprobe export node07.trace node08.trace -o steps.parquet
  commprobe export job.trace --format csv -o - | head

Several traces are aligned by their hosts' wall clocks. Times count from the earliest start.")]
pub struct Arguments {
    /// Traces that `trace collective` wrote
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The file to write, or - for standard output
    #[arg(short, long, value_name = "OUT")]
    output: PathBuf,
    /// By default, the one that OUT's extension stands for
    #[arg(long)]
    format: Option<Format>,
    /// What a Parquet or CSV file has a row for [default: steps]
    #[arg(long)]
    rows: Option<Rows>,
    /// Leave out the steps that start before this time, such as 1.5s
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    from: Option<Duration>,
    /// Leave out the steps that start at this time or later
    #[arg(long, value_name = "TIME", value_parser = values::duration)]
    to: Option<Duration>,
    /// Replace OUT if it exists
    #[arg(long)]
    force: bool,
}

impl Arguments {
    fn format(&self) -> Result<Format> {
        let by_name = || Format::of_extension(self.output.extension()?.to_str()?);
        self.format.or_else(by_name).context(
            "the format is not known: add --format perfetto, parquet, csv or hdr, \
             or end the name in .pftrace, .parquet, .csv or .hlog",
        )
    }

    fn range(&self) -> Result<Range<u64>> {
        let ns = |time: Duration| time.as_nanos() as u64;
        let range = self.from.map_or(0, ns)..self.to.map_or(u64::MAX, ns);
        ensure!(
            !range.is_empty(),
            "the time range is empty: --to must be later than {}",
            units::time(range.start)
        );
        Ok(range)
    }
}

pub fn run(arguments: &Arguments) -> Result<()> {
    let (format, path) = (arguments.format()?, &arguments.output);
    let is_table = matches!(format, Format::Parquet | Format::Csv);
    ensure!(
        is_table || arguments.rows.is_none(),
        "--rows is for Parquet and CSV: leave it out, or choose one of those"
    );
    let rows = arguments.rows.unwrap_or_default();
    let remark = |written: &Written| {
        written.remarks.iter().for_each(|text| say(text));
        if is_table && arguments.rows.is_none() && written.count == 0 {
            say(
                "there are no steps: `--rows calls` exports the ranks' collectives, and `--rows states` their threads",
            );
        }
    };
    let sources = Source::open_all(&arguments.files, arguments.range()?)?;
    if path == Path::new("-") {
        ensure!(
            format.is_text() || !io::stdout().is_terminal(),
            "this format is binary, and would garble the terminal: give -o the name of a file"
        );
        remark(&commprobe_export::write(format, rows, &sources, io::stdout())?);
        return Ok(());
    }
    ensure!(
        !is_trace(path),
        "{} is a trace, which an export never replaces: give -o another name",
        path.display()
    );
    let mut output = Output::create_with_folders(path, arguments.force)?;
    let written = commprobe_export::write(format, rows, &sources, &output.file)
        .and_then(|written| Ok(output.commit().map(|()| written)?))
        .inspect_err(|_| output.discard())
        .with_context(|| format!("{} was not written", path.display()))?;
    remark(&written);
    tell(&written, (format, rows), &output);
    Ok(())
}

fn tell(written: &Written, (format, rows): (Format, Rows), output: &Output) {
    let size = units::or_absent(output.file.metadata().ok(), |file| units::bytes(file.len()));
    let count = units::counted(written.count, rows.noun());
    say(&format!("wrote {count} to {} ({size})", output.path.display()));
    if format == Format::Perfetto && written.count > MANY_FOR_PERFETTO {
        say("a browser may not hold that many: --from and --to export a part");
    }
}
