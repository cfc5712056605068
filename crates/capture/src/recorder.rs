//! Takes notes and events from the sources, and writes the trace.

use std::io::{self, Write};

use commprobe_trace::{
    Event, EventKind, Note, Omission, Pid, Probe, Source, Tid, Timestamp, UNKNOWN_CPU, Writer,
};

use super::Mode;
use super::clock::{self, MILLISECOND, SECOND};
use super::headroom::MemoryLimits;
use super::sequencer::Sequencer;

/// How long an event may take to arrive and still be put in order. A CPU quota can stop a thread
/// for 100 ms between stamping an event and publishing it.
const HOLD_NS: u64 = 150 * MILLISECOND;
const BLOCK_EVERY_NS: u64 = 250 * MILLISECOND;
const HELD_EVENT_BYTES: u64 = 100;
/// The events that it holds take at most this fraction of what its memory limit leaves, which is
/// also a launched job's.
const MEMORY_SHARES: u64 = 16;
/// A lasting recorder holds events for less time once it has this many, and takes no ring's records
/// beyond the second number.
const LASTING_HOLD_EVENTS: usize = 100_000;
const LASTING_MOST_EVENTS: u64 = 280_000;
const LASTING_LARGEST_SPARE: usize = 256;
const MAX_CAVEATS_OF_A_KIND: usize = 4;

#[derive(Clone, Copy, PartialEq)]
pub enum Stream {
    Sched,
    Placement,
    Calls(Probe),
}

impl Stream {
    const COUNT: usize = 2 + Probe::ALL.len();

    #[inline(always)]
    fn index(self) -> usize {
        match self {
            Self::Sched => 0,
            Self::Placement => 1,
            Self::Calls(probe) => 2 + probe as usize,
        }
    }
}

#[derive(Clone, Copy, Default)]
struct Counts {
    events: u64,
    lost: u64,
    late: u64,
}

pub struct Recorder {
    pub mode: Mode,
    writer: Writer<Box<dyn Write>>,
    sequencer: Sequencer,
    counts: [Counts; Stream::COUNT],
    pub start: u64,
    /// With more than this many, it holds events for less time.
    most_held: usize,
    last_block: u64,
    last_progress: u64,
    caveats: Vec<(Option<Omission>, String)>,
    failure: Option<io::Error>,
}

impl Recorder {
    pub fn new(output: Box<dyn Write>, start: u64, mode: Mode) -> io::Result<Self> {
        let mut sequencer = Sequencer::new(start);
        let bytes = MemoryLimits::of(std::process::id()).bytes_left() / MEMORY_SHARES;
        let mut most_held = (bytes / HELD_EVENT_BYTES) as usize;
        if mode == Mode::Continuous {
            most_held = LASTING_HOLD_EVENTS;
            sequencer.largest_spare = LASTING_LARGEST_SPARE;
        }
        Ok(Self {
            mode,
            writer: Writer::new(output)?,
            sequencer,
            counts: Default::default(),
            start,
            most_held,
            last_block: 0,
            last_progress: 0,
            caveats: Vec::new(),
            failure: None,
        })
    }

    fn check(&mut self, result: io::Result<()>) {
        self.failure = self.failure.take().or(result.err());
    }

    pub fn has_failed(&self) -> bool {
        self.failure.is_some()
    }

    pub fn note(&mut self, note: &Note) {
        match note {
            Note::Source(it) => log::info!("{} is {:?}: {}", it.name, it.state, it.detail),
            Note::Caveat { text, .. } => log::info!("{text}"),
            _ => {}
        }
        let result = self.writer.note(note);
        self.check(result);
    }

    /// Notes a limit of this trace, once.
    pub fn caveat(&mut self, text: impl Into<String>) {
        self.remark(None, text.into());
    }

    /// Names calls that were not recorded, and that nobody could count.
    pub fn omit(&mut self, kind: Omission, text: impl Into<String>) {
        self.remark(Some(kind), text.into());
    }

    fn remark(&mut self, omits: Option<Omission>, text: String) {
        let alike = || self.caveats.iter().filter(|known| known.0 == omits);
        if alike().count() < MAX_CAVEATS_OF_A_KIND && alike().all(|known| known.1 != text) {
            self.caveats.push((omits, text.clone()));
            self.note(&Note::Caveat { text, omits });
        }
    }

    #[inline(always)]
    pub fn event(&mut self, stream: Stream, event: Event) {
        if event.time >= Timestamp(self.start) {
            let counts = &mut self.counts[stream.index()];
            counts.events += 1;
            counts.late += u64::from(!self.sequencer.push(event));
        }
    }

    pub fn has_room_for(&self, events: u64) -> bool {
        self.mode == Mode::Limited || self.sequencer.held() as u64 + events <= LASTING_MOST_EVENTS
    }

    pub fn count_lost(&mut self, stream: Stream, events: u64) {
        let lost = &mut self.counts[stream.index()].lost;
        *lost = lost.saturating_add(events);
    }

    /// Marks a stretch in which events of `pid`, or of any process if it is 0, may be missing.
    pub fn gap(&mut self, stream: Stream, pid: u32, from: u64, until: u64) {
        let kind = match stream {
            Stream::Sched => EventKind::SchedGap { until: Timestamp(until) },
            Stream::Calls(_) => EventKind::CallGap { pid: Pid(pid), until: Timestamp(until) },
            // Nothing is paired across these events, so their count says enough.
            Stream::Placement => return,
        };
        log::info!(
            "pid {pid}: events of {} ns may be missing ({kind:?})",
            until.saturating_sub(from)
        );
        self.sequencer.push(Event {
            time: Timestamp(from.max(self.start)),
            tid: Tid(0),
            cpu: UNKNOWN_CPU,
            kind,
        });
    }

    /// Writes what can no longer be overtaken. All sources have been read since `read_at`.
    pub fn advance(&mut self, read_at: u64) {
        self.release(read_at.saturating_sub(HOLD_NS));
        self.release(self.sequencer.time_leaving(self.most_held).min(read_at));
        if read_at >= self.last_progress + SECOND {
            self.last_progress = read_at;
            self.note_progress(self.sequencer.watermark());
        }
        if read_at >= self.last_block + BLOCK_EVERY_NS {
            self.last_block = read_at;
            let result = self.writer.end_block();
            self.check(result);
        }
    }

    fn release(&mut self, before: u64) {
        let mut result = Ok(());
        self.sequencer.release(before, |events| {
            if result.is_ok() {
                result = events.iter().try_for_each(|event| self.writer.event(event));
            }
        });
        self.check(result);
    }

    fn note_progress(&mut self, watermark: u64) {
        self.note(&clock::calibration_point());
        let names = [Source::SCHED, "placement"].into_iter().chain(Probe::ALL.map(Probe::name));
        for (name, Counts { events, lost, late }) in names.zip(self.counts) {
            // Its reader follows the time by these notes, also while no job runs.
            let keeps_time = self.mode == Mode::Continuous && name == Source::SCHED;
            if events > 0 || lost > 0 || keeps_time {
                self.note(&Note::Progress {
                    source: name.to_owned(),
                    watermark: Timestamp(watermark),
                    lost,
                    late,
                });
            }
        }
    }

    pub fn finish(mut self, time: u64) -> io::Result<()> {
        self.release(u64::MAX);
        self.note_progress(time);
        self.note(&Note::End { time: Timestamp(time) });
        let finished = self.writer.finish().map(drop);
        self.failure.map_or(finished, Err)
    }
}
