//! A trace to export: its place on the common timeline, and passes over it.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::Range;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};

use anyhow::{Context, Result, ensure};
use commprobe_analysis::replay::{Moment, TimedStep, Turn};
use commprobe_analysis::spells::Spell;
use commprobe_analysis::{Analyser, replay};
use commprobe_diagnosis::{Diagnosed, diagnose};
use commprobe_report::{Capture, Report};
use commprobe_text::progress::Watched;
use commprobe_trace::{Block, Note, Reader};

/// Perfetto's and Parquet's times are signed.
const LATEST_NS: u64 = i64::MAX as u64;

pub struct Source {
    /// As the user gave it.
    pub name: String,
    pub host: String,
    /// The wall-clock time from which the export's times count, if this trace knows it.
    pub origin_unix_ns: Option<u64>,
    /// The part of the common timeline that is wanted.
    pub range: Range<u64>,
    /// How long after the earliest trace this one began.
    offset_ns: u64,
    path: PathBuf,
    /// What came from a pipe, which cannot be read twice.
    copy: Option<File>,
}

impl Source {
    /// Checks that each is a trace, and aligns them by their starts on the wall clock.
    pub fn open_all(paths: &[PathBuf], range: Range<u64>) -> Result<Vec<Self>> {
        let mut opened = HashSet::new();
        let open = |path: &PathBuf| {
            Self::open(path, range.clone(), &mut opened)
                .with_context(|| format!("cannot export {}", path.display()))
        };
        let mut sources = paths.iter().map(open).collect::<Result<Vec<_>>>()?;
        let earliest = sources.iter().filter_map(|source| source.origin_unix_ns).min();
        for source in &mut sources {
            if let Some((own, earliest)) = source.origin_unix_ns.as_mut().zip(earliest) {
                source.offset_ns = std::mem::replace(own, earliest) - earliest;
            }
        }
        Ok(sources)
    }

    fn open(path: &Path, range: Range<u64>, opened: &mut HashSet<(u64, u64)>) -> Result<Self> {
        let mut file = File::open(path)?;
        let metadata = file.metadata()?;
        ensure!(
            opened.insert((metadata.dev(), metadata.ino())),
            "it is given twice, which would count its steps twice: name it once"
        );
        if !metadata.is_file() {
            file = copy_of(&file)?;
        }
        let Capture { host, started_unix_ns, .. } = opening(Reader::open(&file)?)?;
        Ok(Self {
            name: path.display().to_string(),
            host,
            origin_unix_ns: started_unix_ns,
            range,
            offset_ns: 0,
            path: path.to_owned(),
            copy: (!metadata.is_file()).then_some(file),
        })
    }

    /// Moves a time since this trace began to the common timeline.
    pub fn shifted(&self, ns: u64) -> u64 {
        ns.saturating_add(self.offset_ns).min(LATEST_NS)
    }

    /// The first moment of this trace that is wanted.
    pub fn start_ns(&self) -> u64 {
        self.shifted(0).max(self.range.start)
    }

    pub fn diagnose(&self) -> io::Result<Diagnosed> {
        Ok(diagnose(commprobe_analysis::report(self.reader("analysing")?)?))
    }

    /// Gives `visit` the steps and calls that start in the range and the parts of turns and spells in it, all
    /// on the common timeline.
    pub fn each_moment(
        &self,
        mut visit: impl FnMut(Moment) -> io::Result<()>,
    ) -> io::Result<Report> {
        replay::each_moment(self.reader("exporting")?, |mut moment| {
            if self.place(&mut moment) { visit(moment) } else { Ok(()) }
        })
    }

    pub fn each_step(
        &self,
        mut visit: impl FnMut(&TimedStep) -> io::Result<()>,
    ) -> io::Result<Report> {
        self.each_moment(|moment| match moment {
            Moment::Step(step) => visit(step),
            _ => Ok(()),
        })
    }

    /// Tells whether it is wanted.
    fn place(&self, moment: &mut Moment) -> bool {
        match moment {
            Moment::Step(step) => {
                for stage in &mut step.stages {
                    stage.start_ns = self.shifted(stage.start_ns);
                    stage.end_ns = self.shifted(stage.end_ns);
                }
                step.entry.start_ns = step.entry.start_ns.map(|ns| self.shifted(ns));
                // A step without a time cannot be said to lie in any range.
                let is_whole = self.range == (0..u64::MAX);
                step.entry.start_ns.map_or(is_whole, |start| self.range.contains(&start))
            }
            Moment::Turn(Turn { start_ns, end_ns, .. })
            | Moment::Spell(Spell { start_ns, end_ns, .. }) => {
                *start_ns = self.shifted(*start_ns).max(self.range.start);
                *end_ns = self.shifted(*end_ns).min(self.range.end);
                start_ns < end_ns
            }
            Moment::Call(call) => {
                (call.start_ns, call.end_ns) =
                    (self.shifted(call.start_ns), self.shifted(call.end_ns));
                self.range.contains(&call.start_ns)
            }
        }
    }

    fn reader(&self, activity: &str) -> io::Result<Reader<Watched<File>>> {
        let mut file =
            self.copy.as_ref().map_or_else(|| File::open(&self.path), File::try_clone)?;
        file.rewind()?;
        Reader::open(Watched::titled(file, format!("{activity} {}", self.name)))
            .map_err(io::Error::other)
    }
}

fn copy_of(pipe: &File) -> Result<File> {
    // What is no trace may never end.
    let mut start = Vec::new();
    pipe.take(64).read_to_end(&mut start)?;
    Reader::open(start.as_slice())?;
    let copy = tempfile::tempfile().and_then(|mut copy| {
        io::copy(&mut start.chain(pipe), &mut copy)?;
        copy.rewind().map(|()| copy)
    });
    copy.context("cannot keep a copy in the temporary folder: set TMPDIR, or give a file")
}

/// Reads as far as the first wall-clock time.
fn opening(mut reader: Reader<&File>) -> io::Result<Capture> {
    let (mut analyser, mut block) = (Analyser::default(), Block::default());
    while reader.next_block(&mut block)? {
        block.notes.iter().for_each(|note| analyser.note(note));
        if block.notes.iter().any(|note| matches!(note, Note::Clock { .. })) {
            break;
        }
    }
    Ok(analyser.report(None).capture)
}
