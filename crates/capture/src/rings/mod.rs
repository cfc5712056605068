//! Reads the shared-memory rings that the tap and the built-in collective write to.

mod calibration;
mod lease;
pub mod memory;
mod memory_budget;
mod overload;
mod reader;
mod ring_socket;
pub mod segment;
mod thread_ids;

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;

use anyhow::Result;
use commprobe_host::code::Code;
use commprobe_host::reasons::OrLog;
use commprobe_host::{descriptors, process};
use commprobe_trace::{ConnectionId, Note, Omission, Probe, Source, State};

use self::calibration::Calibration;
use self::lease::Keeper;
use self::overload::Overload;
use self::ring_socket::RingSocket;
use self::segment::{Adoption, Segment};
use super::Mode;
use super::clock::{self, CycleClock, SECOND};
use super::headroom::MemoryLimits;
use super::recorder::Stream;
use super::sink::Sink;
use crate::source::EventSource;

/// Each exec makes a new set. Beyond this, the oldest goes.
const MAX_SEGMENTS_OF_A_PROCESS: usize = 4;
/// A storm that goes on must not keep the recording from ending.
const MAX_LAST_ROUNDS: usize = 64;
/// Rings that grew and shrank all the time would cost the job page faults.
const TRIM_EVERY_NS: u64 = 5 * SECOND;

/// Each holds a descriptor.
static MAX_SEGMENTS: LazyLock<usize> =
    LazyLock::new(|| (descriptors::raise_limit() / 2).min(8192) as usize);

/// A process's rings that have yet to be taken up.
struct Candidate {
    pid: u32,
    file: File,
    found_at: Option<PathBuf>,
}

pub struct Rings {
    clock: CycleClock,
    keeper: Keeper,
    ring_socket: Option<RingSocket>,
    /// More processes may be waiting at the socket.
    has_backlog: bool,
    /// By pid, and then from the oldest on.
    segments: BTreeMap<(u32, u64), Segment>,
    adoptions: u64,
    /// Those that another recorder has, by pid and inode.
    elsewhere: BTreeMap<(u32, u64), Candidate>,
    /// Some have come since the memory was last divided.
    has_newcomers: bool,
    last_trim: u64,
    overload: Overload,
    calibration: Calibration,
    /// Which probes have been noted as on.
    announced: [bool; Probe::ALL.len()],
}

impl Rings {
    pub(crate) fn new() -> Self {
        let clock = CycleClock::calibrate();
        Self {
            keeper: Keeper::start(clock.clone()),
            clock,
            ring_socket: None,
            has_backlog: false,
            segments: BTreeMap::new(),
            adoptions: 0,
            elsewhere: BTreeMap::new(),
            has_newcomers: false,
            last_trim: clock::now(),
            overload: Overload::default(),
            calibration: Calibration::default(),
            announced: Default::default(),
        }
    }

    /// Lets launched processes hand in their rings, and gives the setting that tells them how.
    pub fn open_socket(&mut self, taps_folder: Option<&Path>) -> Result<String> {
        let chunks = memory_budget::first(&MemoryLimits::of(std::process::id()));
        Ok(self.ring_socket.insert(RingSocket::open(taps_folder)?).invitation(chunks))
    }

    fn of(&self, pid: u32) -> impl Iterator<Item = (&(u32, u64), &Segment)> {
        self.segments.range((pid, 0)..=(pid, u64::MAX))
    }

    pub fn reads(&self, pid: u32) -> bool {
        self.of(pid).next().is_some()
    }

    /// Whether looking through the process's descriptors could find nothing new.
    pub fn is_up_to_date(&self, pid: u32) -> bool {
        self.of(pid).any(|(_, segment)| segment.is_still_held())
    }

    /// The queue pairs that had already been destroyed at the last call, each after its pid.
    pub fn take_destroyed(&mut self) -> Vec<(u32, ConnectionId)> {
        self.segments.values_mut().flat_map(Segment::take_destroyed).collect()
    }

    /// Each becomes readable when a process hands in its rings.
    pub fn wakeups(&self) -> impl Iterator<Item = io::Result<OwnedFd>> {
        self.ring_socket.iter().flat_map(RingSocket::wakeups)
    }

    pub fn is_pressing(&self) -> bool {
        self.reads_any() || self.ring_socket.as_ref().is_some_and(RingSocket::awaits_offers)
    }

    fn reads_any(&self) -> bool {
        !self.segments.is_empty()
    }

    /// Notes that a process has the tap, even if it never connects a queue pair.
    pub fn announce_tap(&self, sink: &mut Sink, code: &Code) {
        if code.has_tap() {
            sink.recorder.note(&Source::note(Probe::Tap.name(), State::On, detail(Probe::Tap)));
        }
    }

    /// Looks for rings among the descriptors of a running process.
    pub fn search(&mut self, sink: &mut Sink, pid: u32) {
        let entries = fs::read_dir(format!("/proc/{pid}/fd"));
        // The descriptors of a process that is ending are closed to all but root.
        let is_refused = entries.as_ref().is_err_and(|it| it.kind() == ErrorKind::PermissionDenied);
        if is_refused
            && fs::read_link(format!("/proc/{pid}/exe")).is_ok()
            && self.ring_socket.is_none()
        {
            fail(sink, pid, "its descriptors cannot be listed without CAP_DAC_READ_SEARCH");
        }
        let links = entries.into_iter().flatten().flatten().map(|entry| entry.path());
        for link in links.filter(|link| memory::is_named_so(link)).take(MAX_SEGMENTS_OF_A_PROCESS) {
            if let Some(file) = memory::reopen(&link).or_log(pid, "its rings cannot be opened") {
                self.adopt(sink, Candidate { pid, file, found_at: Some(link) });
            }
        }
    }

    fn adopt(&mut self, sink: &mut Sink, candidate: Candidate) {
        let (pid, inode) = (candidate.pid, candidate.file.metadata().map_or(0, |it| it.ino()));
        // A child that no fork handler ran in still has its parent's.
        let owners = [Some(pid), candidate.found_at.as_ref().and_then(|_| process::parent_of(pid))];
        if owners.into_iter().flatten().flat_map(|pid| self.of(pid)).any(|it| it.1.inode == inode) {
            return;
        }
        let own = Vec::from_iter(self.of(pid).map(|(key, _)| *key));
        if own.len() >= MAX_SEGMENTS_OF_A_PROCESS
            && let Some(mut oldest) = self.segments.remove(&own[0])
        {
            oldest.set_deadline(None, sink, &self.clock);
            oldest.drain(sink, &self.clock);
        }
        let was_elsewhere = self.elsewhere.remove(&(pid, inode)).is_some();
        if self.segments.len() + self.elsewhere.len() >= *MAX_SEGMENTS {
            let most = *MAX_SEGMENTS;
            let text = format!(
                "Only {most} processes' rings can be read at once, so others' calls are missing."
            );
            return sink.recorder.omit(Omission::Processes, text);
        }
        let may_wait = !was_elsewhere && self.elsewhere.is_empty();
        match Segment::adopt((pid, &candidate.file), may_wait, sink, &self.clock) {
            Ok(Adoption::Done(mut segment)) => {
                if sink.recorder.mode == Mode::Continuous {
                    // One job's failure is not the state of the source for months.
                    self.announced = Default::default();
                }
                segment.found_at = candidate.found_at;
                self.keeper.add(&segment.lease);
                (self.adoptions, self.has_newcomers) = (self.adoptions + 1, true);
                self.segments.insert((pid, self.adoptions), *segment);
            }
            Ok(Adoption::TooEarly) => {}
            Ok(Adoption::Taken) => {
                if sink.recorder.mode == Mode::Limited && !was_elsewhere {
                    fail(sink, pid, "another commprobe is recording them");
                }
                self.elsewhere.insert((pid, inode), candidate);
            }
            Err(error) => fail(sink, pid, &format!("{error:#}")),
        }
    }

    fn take_offers(&mut self, sink: &mut Sink) {
        let Some(ring_socket) = &mut self.ring_socket else { return };
        let room = MAX_SEGMENTS.saturating_sub(self.segments.len() + self.elsewhere.len());
        let offers = ring_socket.receive(room);
        self.has_backlog = offers.len() == room;
        if ring_socket.may_have_turned_away() {
            let text = "More processes waited for the recorder than net.core.somaxconn allows, so the calls of some may be missing.";
            sink.recorder.omit(Omission::Processes, text);
        }
        for (pid, file) in offers {
            match file {
                Some(file) => self.adopt(sink, Candidate { pid, file, found_at: None }),
                None => fail(
                    sink,
                    pid,
                    "it could not make or send them, for a limit or a seccomp filter",
                ),
            }
        }
    }

    fn lend_what_is_wanted(&mut self, sink: &mut Sink) {
        for (_, mut segment) in self.segments.extract_if(.., |_, segment| segment.is_wanted()) {
            let (pid, inode, found_at) = (segment.pid, segment.inode, segment.found_at.take());
            let lent = segment.lend().map(|file| ((pid, inode), Candidate { pid, file, found_at }));
            self.elsewhere.extend(lent);
            let why = format!("pid {pid}: its rings are lent to another commprobe");
            sink.recorder.note(&Source::note(Probe::Tap.name(), State::Failed, why));
            note_blindness(sink, pid);
        }
    }

    fn move_deadline(&mut self, sink: &mut Sink) {
        let new = self.segments.values_mut().map(Segment::newly_written).sum();
        self.overload.update(clock::now(), new);
        for segment in self.segments.values_mut() {
            segment.set_deadline(self.overload.deadline, sink, &self.clock);
        }
    }

    /// Lets go of the rings of processes that have ended, after reading them one last time.
    fn drop_ended(&mut self, sink: &mut Sink) {
        self.elsewhere.retain(|(pid, _), _| process::is_alive(*pid));
        for (_, mut ended) in self.segments.extract_if(.., |(pid, _), _| !process::is_alive(*pid)) {
            ended.set_deadline(None, sink, &self.clock);
            ended.drain(sink, &self.clock);
        }
    }
}

impl EventSource for Rings {
    fn drain(&mut self, sink: &mut Sink) {
        if self.ring_socket.is_some() || self.reads_any() {
            self.clock.follow();
        }
        self.take_offers(sink);
        if std::mem::take(&mut self.has_newcomers) {
            memory_budget::update(self.segments.values(), sink.recorder.mode);
        }
        // The agent bounds what it takes by its own memory.
        if sink.recorder.mode == Mode::Limited {
            self.move_deadline(sink);
        }
        // A sender's first message must find its receiver known.
        self.segments.values_mut().for_each(|segment| segment.read_members(sink));
        for segment in self.segments.values_mut() {
            segment.drain(sink, &self.clock);
            let fabric = sink.fabric.pids.contains(&segment.pid).then_some(Probe::Tap);
            for probe in segment.probes().chain(fabric) {
                if !std::mem::replace(&mut self.announced[probe as usize], true) {
                    sink.recorder.note(&Source::note(probe.name(), State::On, detail(probe)));
                    sink.recorder.note(&Note::Cost { probe, cost: self.calibration.cost() });
                }
            }
        }
        if sink.recorder.mode == Mode::Continuous {
            self.lend_what_is_wanted(sink);
        }
    }

    fn upkeep(&mut self, sink: &mut Sink) {
        self.drop_ended(sink);
        let held_elsewhere = self.elsewhere.values().filter_map(|it| {
            Some(Candidate {
                pid: it.pid,
                file: it.file.try_clone().ok()?,
                found_at: it.found_at.clone(),
            })
        });
        for candidate in Vec::from_iter(held_elsewhere) {
            self.adopt(sink, candidate);
        }
        self.elsewhere.keys().for_each(|(pid, _)| note_blindness(sink, *pid));
        memory_budget::update(self.segments.values(), sink.recorder.mode);
        if self.reads_any()
            && let Some(cost) = self.calibration.update()
        {
            let announced = Probe::ALL.into_iter().filter(|it| self.announced[*it as usize]);
            announced.for_each(|probe| sink.recorder.note(&Note::Cost { probe, cost }));
        }
        if clock::now() >= self.last_trim + TRIM_EVERY_NS {
            self.last_trim = clock::now();
            self.segments.values_mut().for_each(Segment::trim);
        }
    }

    fn finish(mut self: Box<Self>, sink: &mut Sink, _end: u64) {
        for _ in 0..MAX_LAST_ROUNDS {
            if self.has_backlog {
                self.drop_ended(sink);
                self.drain(sink);
            }
        }
        if self.has_backlog {
            let text = "Some processes' rings were never read: raise `ulimit -Hn`.";
            sink.recorder.omit(Omission::Processes, text);
        }
    }
}

/// Until well after the next upkeep, so that nobody takes the silence for a hang.
fn note_blindness(sink: &mut Sink, pid: u32) {
    let now = clock::now();
    sink.recorder.gap(Stream::Calls(Probe::Tap), pid, now, now + SECOND / 2);
}

fn fail(sink: &mut Sink, pid: u32, why: &str) {
    sink.recorder.note(&Source::note(
        Probe::Tap.name(),
        State::Failed,
        format!("pid {pid}: {why}"),
    ));
    sink.recorder
        .omit(Omission::Processes, format!("The rings of pid {pid} cannot be read: {why}."));
}

fn detail(probe: Probe) -> &'static str {
    match probe {
        Probe::Marks => "every phase of the built-in collective",
        Probe::Plugin => "NCCL's collectives, channels and step states",
        Probe::Tap => "every post and poll of verbs and libfabric",
        _ => "every post and poll of the verbs provider",
    }
}
