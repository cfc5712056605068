//! HdrHistogram's interval log: a histogram of α for each hop and second.

use std::collections::HashMap;
use std::collections::btree_map::{BTreeMap, Entry};
use std::fs::File;
use std::io::{self, Read, Seek, SeekFrom, Write};
use std::time::Duration;

use commprobe_analysis::replay::TimedStep;
use commprobe_analysis::{MAX_LATENCY_NS, SIGNIFICANT_DIGITS};
use commprobe_report::{Report, StepEntry};
use commprobe_text::escape::escape_control;
use hdrhistogram::Histogram;
use hdrhistogram::serialization::V2DeflateSerializer;
use hdrhistogram::serialization::interval_log::{IntervalLogWriterBuilder, Tag};

use super::{Exporter, Source};

const INTERVAL_NS: u64 = 1_000_000_000;
/// Beyond this the oldest interval is written. A step that comes later still gets a second line.
const OPEN_HISTOGRAMS: usize = 2048;
const LEGEND: &str =
    r#""StartTimestamp","Interval_Length","Interval_Max","Interval_Compressed_Histogram""#;

pub struct Log<'a> {
    out: &'a mut dyn Write,
    /// Readers expect lines in order of time, and traces come one after another, so lines wait here.
    spool: File,
    /// Each run of lines in the spool: its interval's start, its position and its length.
    runs: Vec<(u64, u64, u64)>,
    /// How many hops have had each name.
    namesakes: HashMap<String, u32>,
    /// These two are of the present trace, by hop number and by interval and hop number.
    tags: HashMap<usize, String>,
    open: BTreeMap<(u64, usize), Histogram<u64>>,
    steps: u64,
}

impl<'a> Log<'a> {
    pub fn new(out: &'a mut dyn Write, sources: &[Source]) -> io::Result<Self> {
        let spool = tempfile::tempfile().map_err(spool_failed)?;
        writeln!(out, "#[Histogram log format version 1.3]")?;
        if let Some(origin) = sources.iter().find_map(|source| source.origin_unix_ns) {
            let seconds = Duration::from_nanos(origin).as_secs_f64();
            for name in ["StartTime", "BaseTime"] {
                writeln!(out, "#[{name}: {seconds:.3} (seconds since epoch)]")?;
            }
        }
        writeln!(out, "# Each step's alpha, in nanoseconds")?;
        let (runs, namesakes, tags, open) = Default::default();
        Ok(Self { out, spool, runs, namesakes, tags, open, steps: 0 })
    }

    fn record(&mut self, source: &Source, step: &TimedStep) -> io::Result<()> {
        let (true, Some(start), Some(alpha)) =
            (step.is_timed, step.entry.start_ns, step.entry.alpha_ns)
        else {
            return Ok(());
        };
        if !self.tags.contains_key(&step.hop_number) {
            let tag = self.new_tag(source, &step.entry);
            let (hop, name) = (escape_control(&step.entry.hop), escape_control(&source.name));
            writeln!(self.out, "# {tag} is hop {hop} of {name}")?;
            self.tags.insert(step.hop_number, tag);
        }
        let histogram = match self.open.entry((start / INTERVAL_NS, step.hop_number)) {
            Entry::Occupied(known) => known.into_mut(),
            Entry::Vacant(room) => {
                room.insert(Histogram::new(SIGNIFICANT_DIGITS).map_err(io::Error::other)?)
            }
        };
        histogram.record(alpha.min(MAX_LATENCY_NS)).map_err(io::Error::other)?;
        self.steps += 1;
        if self.open.len() > OPEN_HISTOGRAMS {
            self.spool_oldest(source, u64::MAX)?;
        }
        Ok(())
    }

    /// Such as `node07/0>1/one-way`, and then `node07/0>1/one-way/2` for another channel.
    fn new_tag(&mut self, source: &Source, step: &StepEntry) -> String {
        let [host, from, to] = [Some(&source.host), step.from.as_ref(), step.to.as_ref()]
            .map(|name| name.map_or("?".to_owned(), |name| plain(name)));
        let name = format!("{host}/{from}>{to}/{}", step.basis.name());
        match *self.namesakes.entry(name.clone()).and_modify(|count| *count += 1).or_insert(1) {
            1 => name,
            number => format!("{name}/{number}"),
        }
    }

    fn spool_oldest(&mut self, source: &Source, trace_end: u64) -> io::Result<()> {
        let Some(&(interval, _)) = self.open.keys().next() else { return Ok(()) };
        let later = self.open.split_off(&(interval + 1, 0));
        // An interval covers only time that was exported, so that rates come out right.
        let start = (interval * INTERVAL_NS).max(source.start_ns());
        let end = ((interval + 1) * INTERVAL_NS).min(trace_end).min(source.range.end);
        let [since, length] = [start, end.saturating_sub(start)].map(Duration::from_nanos);
        let (mut lines, mut serializer) = (Vec::new(), V2DeflateSerializer::new());
        let mut log =
            IntervalLogWriterBuilder::new().begin_log_with(&mut lines, &mut serializer)?;
        for ((_, hop), histogram) in std::mem::replace(&mut self.open, later) {
            let tag = self.tags.get(&hop).and_then(|tag| Tag::new(tag));
            log.write_histogram(&histogram, since, length, tag).map_err(io::Error::other)?;
        }
        self.runs.push((start, self.spool.stream_position()?, lines.len() as u64));
        self.spool.write_all(&lines).map_err(spool_failed)
    }
}

impl Exporter for Log<'_> {
    fn add(&mut self, source: &Source) -> io::Result<Report> {
        let report = source.each_step(|step| self.record(source, step))?;
        while !self.open.is_empty() {
            self.spool_oldest(source, source.shifted(report.capture.duration_ns))?;
        }
        self.tags.clear();
        Ok(report)
    }

    fn finish(mut self) -> io::Result<u64> {
        writeln!(self.out, "{LEGEND}")?;
        self.runs.sort_unstable();
        for (_, position, length) in self.runs {
            self.spool.seek(SeekFrom::Start(position))?;
            io::copy(&mut (&self.spool).take(length), self.out)?;
        }
        Ok(self.steps)
    }
}

/// A tag cannot hold commas or spaces, and people paste it into commands.
fn plain(name: &str) -> String {
    name.replace(|c: char| !c.is_ascii_alphanumeric() && !".-:[]".contains(c), "_")
}

fn spool_failed(error: io::Error) -> io::Error {
    io::Error::other(format!("cannot write in the temporary folder, so set TMPDIR: {error}"))
}
