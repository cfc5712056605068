//! The sources of one recording, and which process each of them covers.

use std::io::Write;
use std::time::{Duration, Instant};

use anyhow::{Result, bail};
use commprobe_host::process;
use commprobe_host::reasons::OrLog;
use commprobe_trace::{
    Event, EventKind, Note, Pid, Probe, Released, Source, State, Tid, Timestamp,
};

use super::clock::{self, MILLISECOND};
use super::code_cache::CodeCache;
use super::job::JobNotes;
use super::kernel::{Kernel, KernelEvent, requirements};
use super::placement::{Placement, Survey};
use super::recorder::{Recorder, Stream};
use super::rescan::RescanSchedule;
use super::rings::Rings;
use super::sink::Sink;
use super::stacks::{self, StackSource};
use super::tcp::Sockets;
use super::uprobes::{self, Uprobes};
use super::{Mode, Options, ProbeChoice, Selector, Target, host, target};
use crate::source::EventSource;

const UPKEEP_NS: u64 = 250 * MILLISECOND;
/// Reading a process's maps briefly locks them, so those without a source are looked at seldom.
const INSPECT_EVERY_UPKEEPS: u64 = 4;
/// Far longer than the recorder holds an event back.
const RELEASE_EVERY_UPKEEPS: u64 = 8;

/// All sources but the kernel's programs, whose events the others hear of.
pub struct Set {
    pub rings: Option<Rings>,
    uprobes: Option<Uprobes>,
    sockets: Sockets,
    stacks: Option<StackSource>,
    job: JobNotes,
    placement: Placement,
}

impl Set {
    fn each(&mut self) -> impl Iterator<Item = &mut dyn EventSource> {
        let Self { rings, uprobes, sockets, stacks, job, placement } = self;
        let all: [Option<&mut dyn EventSource>; _] = [
            rings.as_mut().map(|it| it as _),
            uprobes.as_mut().map(|it| it as _),
            Some(sockets),
            stacks.as_mut().map(|it| it as _),
            Some(job),
            Some(placement),
        ];
        all.into_iter().flatten()
    }

    fn into_each(self) -> impl Iterator<Item = Box<dyn EventSource>> {
        let Self { rings, uprobes, sockets, stacks, job, placement } = self;
        let all: [Option<Box<dyn EventSource>>; _] = [
            rings.map(|it| Box::new(it) as _),
            uprobes.map(|it| Box::new(it) as _),
            Some(Box::new(sockets)),
            stacks.map(|it| Box::new(it) as _),
            Some(Box::new(job)),
            Some(Box::new(placement)),
        ];
        all.into_iter().flatten()
    }
}

pub struct Sources {
    pub sink: Sink,
    pub kernel: Option<Kernel>,
    pub set: Set,
    code: CodeCache,
    choice: ProbeChoice,
    selectors: Vec<Selector>,
    /// For the traced processes, and for the others. A limited recording looks at all, each time.
    rescans: Option<[RescanSchedule; 2]>,
    has_seen_tap: bool,
    last_upkeep: u64,
    upkeeps: u64,
}

impl Sources {
    pub fn start(
        options: &Options,
        subject: String,
        output: Box<dyn Write>,
        mode: Mode,
    ) -> Result<Self> {
        let survey = Survey::begin()?;
        let without_stacks = match options.probe {
            _ if !options.stacks => Some("--no-stacks was given"),
            ProbeChoice::Sched => Some("another --probe was chosen"),
            _ => None,
        };
        let is_built_in = matches!(options.target, Target::BuiltIn { .. });
        let (mut kernel, kernel_states) =
            Kernel::start(mode, without_stacks.is_none() && !is_built_in);
        let snapshots = kernel.as_mut().and_then(|kernel| kernel.snapshots.take());
        let off = |why| Err(uprobes::state(State::Off, why).into());
        let uprobes = match (options.probe, &options.target) {
            (ProbeChoice::Sched | ProbeChoice::Tap, _) => off("another --probe was chosen"),
            (ProbeChoice::Auto, Target::BuiltIn { .. }) => off("not needed with marks"),
            _ => Uprobes::start(kernel.as_ref(), options),
        };
        let rings = matches!(options.probe, ProbeChoice::Auto | ProbeChoice::Tap).then(Rings::new);

        let surveyed = survey.wait();
        let mut start = host::start_note(clock::now(), subject);
        start.tracer_pids.extend(uprobes.as_ref().map(Uprobes::holder_pid).map(Pid));
        let mut recorder = Recorder::new(output, start.time.0, mode)?;
        recorder.note(&Note::Start(start));
        let unused = uprobes::standing_by();
        let uprobe_state = uprobes.as_ref().err().map_or(&unused, |why| why);
        kernel_states.iter().chain([uprobe_state]).for_each(|state| recorder.note(state));
        if options.inject {
            let needs = || Source::note(Source::INJECT, State::Off, "needs uprobe");
            recorder
                .note(&uprobes.as_ref().map_or_else(|_| needs(), |_| uprobes::injection_unused()));
        }
        without_stacks
            .or(kernel.is_none().then_some("needs sched"))
            .filter(|_| !is_built_in)
            .inspect(|why| recorder.note(&stacks::state(State::Off, *why)));
        let placement = Placement::start(surveyed, &kernel_states, &mut recorder)?;
        Ok(Self {
            sink: Sink::new(recorder),
            kernel,
            set: Set {
                rings,
                uprobes: uprobes.ok(),
                sockets: Sockets::new(options.budget),
                stacks: snapshots.map(|programs| StackSource::new(mode, programs)),
                job: JobNotes::new(),
                placement,
            },
            code: CodeCache::default(),
            choice: options.probe,
            selectors: options.target.selectors().to_vec(),
            rescans: (mode == Mode::Continuous).then(Default::default),
            has_seen_tap: false,
            last_upkeep: 0,
            upkeeps: 0,
        })
    }

    /// Traces a command that is held before its first instruction.
    pub fn cover_launched(&mut self, pid: u32) {
        self.sink.catalogue.process(&mut self.sink.recorder, pid, None);
        if let Some(uprobes) =
            self.set.uprobes.as_mut().filter(|_| self.choice == ProbeChoice::Uprobe)
        {
            uprobes.cover_launched(&mut self.sink, pid);
        }
        self.kernel.iter().for_each(|kernel| kernel.follow(pid));
        self.set.each().for_each(|source| source.cover(&mut self.sink, pid));
    }

    /// Traces running processes and their descendants.
    pub fn cover_running(&mut self, roots: &[u32]) -> Result<()> {
        let how = "start the job after eval \"$(commprobe env)\"";
        if self.set.rings.is_some() {
            self.sink.recorder.note(&Source::note(
                Probe::Tap.name(),
                State::Off,
                format!("not in this job: {how}, or attach with --inject"),
            ));
        }
        self.cover_families(roots);
        if self.sink.recorder.mode == Mode::Continuous && self.set.rings.is_some() {
            // A job with the tap may yet come.
            return Ok(());
        }
        if self.choice == ProbeChoice::Tap && !self.has_seen_tap {
            bail!("the job does not have the tap: {how}, or leave out --probe tap");
        }
        if self.kernel.is_none() && !self.has_seen_tap {
            let obstacle = requirements::tracepoint_obstacle()
                .unwrap_or("failed to load its eBPF programs (-v says why)");
            bail!("tracing a running job {obstacle}. To need no privileges, {how}");
        }
        Ok(())
    }

    fn cover_families(&mut self, roots: &[u32]) {
        // Children born from now on are followed by the kernel, and the scan finds the others.
        self.kernel.iter().for_each(|kernel| roots.iter().for_each(|pid| kernel.follow(*pid)));
        for pid in process::family(roots.iter().copied()) {
            let sink = &mut self.sink;
            if !sink.catalogue.is_traced(pid) && process::is_alive(pid) {
                sink.catalogue.process(&mut sink.recorder, pid, None);
                if let Some(kernel) = &self.kernel {
                    kernel.follow(pid);
                    note_threads(sink, pid);
                }
                self.set.each().for_each(|source| source.cover(sink, pid));
                self.inspect(pid);
            }
        }
    }

    /// Gives a process the best source for its verbs calls, if it may make any.
    fn inspect(&mut self, pid: u32) {
        let Some(code) = self.code.get(pid).or_log(pid, "its maps cannot be read") else { return };
        let sink = &mut self.sink;
        if code.has_rdma_device_open {
            sink.catalogue.note_open_device(&mut sink.recorder, pid);
        }
        self.set.uprobes.iter_mut().for_each(|uprobes| uprobes.calls.inspect(&code));
        self.set.stacks.iter_mut().for_each(|stacks| stacks.inspect(&code));
        match (&mut self.set.rings, &mut self.set.uprobes) {
            (Some(rings), uprobes) if code.may_have_rings() => {
                uprobes.iter_mut().for_each(|uprobes| uprobes.leave_to_tap(pid));
                if !std::mem::replace(&mut self.has_seen_tap, true) {
                    rings.announce_tap(sink, &code);
                }
                rings.search(sink, pid);
            }
            (_, Some(uprobes)) if code.has_libibverbs() => uprobes.discover(pid, &code),
            _ => {}
        }
    }

    /// Reads every source once.
    fn read(&mut self) {
        let Self { sink, kernel, set, code, .. } = self;
        set.each().for_each(|source| source.drain(sink));
        // It comes last, so that a process's rings are read before it is known to have gone.
        if let Some(kernel) = kernel {
            kernel.drain(sink, |sink, kernel_event| react(sink, set, code, &kernel_event));
        }
    }

    pub fn drain(&mut self) {
        let began = clock::now();
        self.read();
        let Self { sink, kernel, set, .. } = self;
        if let Some(kernel) = kernel {
            // The sampler reads its symbols while the kernel verifies TCP's programs.
            set.stacks.iter_mut().for_each(|stacks| stacks.watch(sink));
            if set.uprobes.as_ref().is_some_and(|uprobes| uprobes.calls.has_found_any) {
                set.sockets.watch(kernel, sink);
            }
        }
        let loaded = set.uprobes.as_mut().map(|uprobes| uprobes.inject(sink));
        loaded.into_iter().flatten().for_each(|pid| self.inspect(pid));
        if began >= self.last_upkeep + UPKEEP_NS {
            self.last_upkeep = began;
            self.upkeep();
        }
        self.sink.recorder.advance(began);
    }

    fn upkeep(&mut self) {
        let sink = &mut self.sink;
        self.set.each().for_each(|source| source.upkeep(sink));
        self.kernel.iter_mut().for_each(|kernel| kernel.read_tallies(sink));
        self.upkeeps += 1;
        if self.rescans.is_some() && sink.catalogue.pids().next().is_none() {
            // An idle recorder wakes only as often as it has to look for jobs.
            self.upkeeps = self.upkeeps.next_multiple_of(INSPECT_EVERY_UPKEEPS);
        }
        if !self.upkeeps.is_multiple_of(INSPECT_EVERY_UPKEEPS) {
            return;
        }
        let (alive, ended): (Vec<_>, Vec<_>) =
            sink.catalogue.pids().partition(|pid| process::is_alive(*pid));
        for pid in ended {
            sink.catalogue.forget_process(pid);
            self.code.forget(pid);
        }
        let mut new = match &mut self.rescans {
            Some([_, others]) => others.select(&self.selectors),
            None => target::select(&self.selectors),
        };
        new.retain(|pid| !self.sink.catalogue.is_traced(*pid));
        // Without the kernel's events, only looking finds new children.
        new.extend(alive.iter().filter(|_| self.kernel.is_none()));
        if !new.is_empty() {
            self.cover_families(&new);
        }
        let due = match &mut self.rescans {
            Some([traced, _]) => traced.due(alive),
            None => alive,
        };
        for pid in due {
            self.set.job.look_at(&mut self.sink, pid);
            if !self.set.rings.as_ref().is_some_and(|rings| rings.is_up_to_date(pid)) {
                self.inspect(pid);
            } else if let Some(stacks) = &mut self.set.stacks {
                stacks.inspect_once(pid);
            }
        }
        if self.sink.recorder.mode == Mode::Continuous
            && self.upkeeps.is_multiple_of(RELEASE_EVERY_UPKEEPS)
        {
            self.release();
        }
    }

    /// Forgets what had already ended the last time, and tells the trace's reader to do the same.
    fn release(&mut self) {
        let Self { sink, set, .. } = self;
        let destroyed = set.rings.as_mut().map(Rings::take_destroyed).unwrap_or_default();
        let mut released =
            sink.release(|pid| set.rings.as_ref().is_some_and(|rings| rings.reads(pid)), destroyed);
        set.each().for_each(|source| source.release(sink, &mut released));
        if released != Released::default() {
            sink.recorder.note(&Note::Released(released));
        }
    }

    pub fn is_attaching(&self) -> bool {
        self.set.uprobes.as_ref().is_some_and(|it| it.is_attaching() || it.is_injecting())
    }

    /// Whether the time since then went into starting a source, which takes seconds on a slow host.
    pub fn was_starting(&self, since: Instant) -> bool {
        self.set.sockets.loaded > Some(since)
            || self.set.stacks.as_ref().is_some_and(StackSource::is_starting)
            || self.set.uprobes.as_ref().is_some_and(Uprobes::awaits_calls)
    }

    /// For how long no process with a collective library has called it.
    pub fn quiet_for(&self) -> Duration {
        self.set.stacks.as_ref().map(StackSource::quiet_for).unwrap_or_default()
    }

    /// Whether a data path is being read or taken up, which can fill any buffer in milliseconds.
    pub fn is_pressing(&self) -> bool {
        self.set.rings.as_ref().is_some_and(Rings::is_pressing)
            || self.set.uprobes.as_ref().is_some_and(Uprobes::is_pressing)
    }

    pub fn has_uprobes(&self) -> bool {
        self.set.uprobes.as_ref().is_some_and(Uprobes::probes_any)
    }

    /// Takes every probe away, and ends the trace.
    pub fn finish(mut self) -> std::io::Result<()> {
        self.drain();
        // Nothing slow may come between the last reading and the end: whoever waited for a CPU then would seem to wait on.
        self.read();
        self.kernel.iter_mut().for_each(|kernel| kernel.read_tallies(&mut self.sink));
        let end = clock::now();
        drop(self.kernel);
        self.set.into_each().for_each(|source| source.finish(&mut self.sink, end));
        self.sink.recorder.finish(end)
    }
}

#[inline]
fn react(sink: &mut Sink, set: &mut Set, code: &mut CodeCache, kernel_event: &KernelEvent) {
    if let KernelEvent::Started(pid) | KernelEvent::Exited(pid) = *kernel_event {
        code.forget(pid);
    }
    match *kernel_event {
        KernelEvent::Started(pid) => sink.catalogue.process(&mut sink.recorder, pid, None),
        KernelEvent::Exited(pid) => sink.catalogue.forget_process(pid),
        _ => {}
    }
    set.each().for_each(|source| source.react(sink, kernel_event));
}

/// A thread that spins, or sleeps, for the whole trace causes no event of its own.
fn note_threads(sink: &mut Sink, pid: u32) {
    // The time must not be later than the reading, or it would hide a switch in between.
    let mut time = clock::now();
    for stat in process::thread_stats(pid) {
        let tid = stat.pid as u32;
        sink.catalogue.thread(&mut sink.recorder, pid, tid);
        let (cpu, kind) =
            (stat.processor.unwrap_or(-1) as u16, EventKind::Found { runnable: stat.state == 'R' });
        sink.recorder
            .event(Stream::Sched, Event { time: Timestamp(time), tid: Tid(tid), cpu, kind });
        time = clock::now();
    }
}
