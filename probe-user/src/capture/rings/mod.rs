//! Reads the shared-memory rings that the tap and the built-in collective write to.

mod doorway;
pub(super) mod memory;
pub(super) mod segment;

use std::fs::{self, File};
use std::hint::black_box;
use std::io::ErrorKind;
use std::path::PathBuf;
use std::sync::LazyLock;
use std::time::Instant;

use anyhow::Result;
use commprobe_abi::Plain;
use commprobe_abi::call::Call;
use commprobe_tap::clock::stamp;

use self::doorway::Doorway;
use self::segment::Segment;
use super::clock::CycleClock;
use super::code::Code;
use super::sink::Sink;
use super::{Span, target};
use crate::descriptors;
use crate::trace::{Cost, Note, Probe, Source, State};

/// Each exec makes a new set. Beyond this, the oldest goes.
const MOST_SEGMENTS_OF_A_PROCESS: usize = 4;
/// A storm that goes on must not keep the recording from ending.
const MOST_LAST_ROUNDS: usize = 64;

/// Each holds a descriptor. The limit is raised late, so that a launched command keeps its own.
static MOST_SEGMENTS: LazyLock<usize> =
    LazyLock::new(|| (descriptors::raise_limit() / 2).min(8192) as usize);

pub struct Rings {
    clock: CycleClock,
    doorway: Option<Doorway>,
    /// More processes may be waiting at the doorway.
    has_backlog: bool,
    segments: Vec<Segment>,
    /// Which probes have been noted as on.
    announced: [bool; Probe::ALL.len()],
}

impl Rings {
    pub fn new() -> Self {
        Self {
            clock: CycleClock::calibrate(),
            doorway: None,
            has_backlog: false,
            segments: Vec::new(),
            announced: Default::default(),
        }
    }

    /// Lets launched processes hand in their rings, and gives the setting that tells them how.
    pub fn open_doorway(&mut self) -> Result<String> {
        Ok(self.doorway.insert(Doorway::open()?).setting())
    }

    pub fn reads(&self, pid: u32) -> bool {
        self.segments.iter().any(|segment| segment.pid == pid)
    }

    /// Whether looking through the process's descriptors could find nothing new.
    pub fn is_up_to_date(&self, pid: u32) -> bool {
        self.segments.iter().any(|segment| segment.pid == pid && segment.is_still_held())
    }

    pub fn reads_any(&self) -> bool {
        !self.segments.is_empty()
    }

    /// Notes that a process has the tap, even if it never connects a queue pair.
    pub fn announce_tap(&self, sink: &mut Sink, code: &Code) {
        if code.library(super::tap::FILE_PREFIX).is_some() {
            sink.recorder.note(&Source::note(Probe::Tap.name(), State::On, detail(Probe::Tap)));
        }
    }

    /// Looks for rings among the descriptors of a running process.
    pub fn search(&mut self, sink: &mut Sink, pid: u32) {
        let entries = fs::read_dir(format!("/proc/{pid}/fd"));
        // The descriptors of a process that is ending are closed to all but root.
        let is_refused = entries.as_ref().is_err_and(|it| it.kind() == ErrorKind::PermissionDenied);
        if is_refused && fs::read_link(format!("/proc/{pid}/exe")).is_ok() {
            let why =
                format!("pid {pid}: its descriptors cannot be listed without CAP_DAC_READ_SEARCH");
            sink.recorder.note(&Source::note(Probe::Tap.name(), State::Failed, why));
        }
        let links = entries.into_iter().flatten().flatten().map(|entry| entry.path());
        for link in links.filter(|link| memory::is_named_so(link)).take(MOST_SEGMENTS_OF_A_PROCESS)
        {
            if let Ok(file) = memory::reopen(&link) {
                self.adopt(sink, pid, file, Some(link));
            }
        }
    }

    fn adopt(&mut self, sink: &mut Sink, pid: u32, file: File, found_at: Option<PathBuf>) {
        if self.segments.iter().any(|segment| segment.is(&file)) {
            return;
        }
        let own =
            Vec::from_iter((0..self.segments.len()).filter(|at| self.segments[*at].pid == pid));
        if own.len() >= MOST_SEGMENTS_OF_A_PROCESS {
            self.segments.remove(own[0]).drain(sink, &self.clock);
        }
        if self.segments.len() >= *MOST_SEGMENTS {
            return sink.recorder.caveat(format!(
                "Only {} processes' rings can be read at once, so others' calls are missing.",
                *MOST_SEGMENTS
            ));
        }
        match Segment::adopt(pid, file, sink, &self.clock) {
            Ok(mut segment) => {
                if sink.recorder.span == Span::Lasting {
                    // One job's failure is not the state of the source for months.
                    self.announced = Default::default();
                }
                segment.iter_mut().for_each(|segment| segment.found_at.clone_from(&found_at));
                self.segments.extend(segment);
            }
            Err(error) => {
                sink.recorder.note(&Source::note(
                    Probe::Tap.name(),
                    State::Failed,
                    format!("pid {pid}: {error:#}"),
                ));
                sink.recorder.caveat(format!("The rings of pid {pid} cannot be read: {error:#}."));
            }
        }
    }

    pub fn drain(&mut self, sink: &mut Sink) {
        let room = MOST_SEGMENTS.saturating_sub(self.segments.len());
        let offers = self.doorway.as_mut().map(|doorway| doorway.receive(room));
        self.has_backlog = offers.as_ref().is_some_and(|offers| offers.len() == room);
        for (pid, file) in offers.unwrap_or_default() {
            self.adopt(sink, pid, file, None);
        }
        if self.segments.is_empty() {
            return;
        }
        self.clock.follow();
        // A sender's first message must find its receiver known.
        self.segments.iter_mut().for_each(|segment| segment.read_members(sink));
        for segment in &mut self.segments {
            segment.drain(sink, &self.clock);
            for probe in segment.probes() {
                if !std::mem::replace(&mut self.announced[probe as usize], true) {
                    sink.recorder.note(&Source::note(probe.name(), State::On, detail(probe)));
                    sink.recorder.note(&Note::Cost { probe, cost: measure_cost() });
                }
            }
        }
    }

    /// Reads the rings that still wait at the doorway, as far as the descriptors allow.
    pub fn finish(mut self, sink: &mut Sink) {
        for _ in 0..MOST_LAST_ROUNDS {
            if self.has_backlog {
                self.drop_ended(sink);
                self.drain(sink);
            }
        }
        if self.has_backlog {
            sink.recorder.caveat("Some processes' rings were never read: raise `ulimit -Hn`.");
        }
    }

    /// Lets go of the rings of processes that have ended, after reading them one last time.
    pub fn drop_ended(&mut self, sink: &mut Sink) {
        self.segments.retain_mut(|segment| {
            let is_alive = target::is_alive(segment.pid);
            if !is_alive {
                segment.drain(sink, &self.clock);
            }
            is_alive
        });
    }
}

fn detail(probe: Probe) -> &'static str {
    match probe {
        Probe::Marks => "every phase of the built-in collective",
        Probe::Plugin => "NCCL's collectives, channels and step states",
        Probe::Tap | Probe::Uprobe => "every post and poll of the verbs provider",
    }
}

/// Times what a job's thread does for one record, on this host.
fn measure_cost() -> Cost {
    const CALLS: usize = 256;
    commprobe_tap::clock::choose();
    let mut records = [Call::zeroed(); CALLS];
    let mut fastest = |work: fn(&mut Call)| {
        let rounds = (0..8).map(|_| {
            let start = Instant::now();
            records.iter_mut().for_each(|record| work(black_box(record)));
            start.elapsed().as_nanos() as u64 / CALLS as u64
        });
        rounds.min().unwrap_or(0)
    };
    fn record(slot: &mut Call, since: u64) {
        let cpu = nix::sched::sched_getcpu().unwrap_or(0) as u16;
        *slot = Call { cpu, ..Call::new(0, 0, since, stamp()) };
    }
    let bare = fastest(|_| ());
    Cost {
        call_ns: fastest(|slot| record(slot, stamp())).saturating_sub(bare),
        point_ns: fastest(|slot| record(slot, 0)).saturating_sub(bare),
        empty_poll_ns: fastest(|slot| slot.time = stamp()).saturating_sub(bare),
    }
}
