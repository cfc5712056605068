//! The sources of one recording, and which process each of them covers.

use std::fs::File;

use anyhow::{Result, bail};
use procfs::process::Process;

use super::clock::{self, MILLISECOND};
use super::kernel::{Happening, Kernel, requirements};
use super::recorder::{Recorder, Stream};
use super::rings::Rings;
use super::sink::{Caller, Sink};
use super::uprobes::Uprobes;
use super::{Options, ProbeChoice, Target, host, target};
use crate::trace::{Event, Note, Probe, Source, State, What};

const UPKEEP_NS: u64 = 250 * MILLISECOND;

pub struct Sources {
    pub sink: Sink,
    pub kernel: Option<Kernel>,
    pub rings: Option<Rings>,
    uprobes: Option<Uprobes>,
    last_upkeep: u64,
}

impl Sources {
    pub fn start(options: &Options, subject: String, file: File) -> Result<Self> {
        let (mut kernel, kernel_states) = Kernel::start();
        let off = |why| (None, Source::note(Probe::Uprobe.name(), State::Off, why));
        let (uprobes, uprobe_state) = match (options.probe, &options.target) {
            (ProbeChoice::Sched, _) => off("--probe sched was given"),
            (ProbeChoice::Auto, Target::BuiltIn(_)) => off("not needed with marks"),
            _ => Uprobes::start(kernel.as_mut()),
        };
        let rings = (options.probe == ProbeChoice::Auto).then(Rings::new);

        let mut start = host::start_note(clock::now(), subject);
        start.tracer_pids.extend(uprobes.as_ref().map(Uprobes::holder_pid));
        let mut recorder = Recorder::new(file, start.time)?;
        recorder.note(&Note::Start(start));
        kernel_states.iter().chain([&uprobe_state]).for_each(|state| recorder.note(state));
        Ok(Self { sink: Sink::new(recorder), kernel, rings, uprobes, last_upkeep: 0 })
    }

    /// Traces a command that is held before its first instruction.
    pub fn cover_launched(&mut self, pid: u32) {
        self.sink.catalogue.process(&mut self.sink.recorder, pid, None);
        if let Some(uprobes) = &mut self.uprobes {
            uprobes.cover_now(&mut self.sink, pid);
        }
        self.kernel.iter().for_each(|kernel| kernel.follow(pid));
    }

    /// Traces running processes and their descendants.
    pub fn cover_running(&mut self, roots: &[u32]) -> Result<()> {
        // Children born from now on are followed by the kernel, and the scan finds the others.
        self.kernel.iter().for_each(|kernel| roots.iter().for_each(|pid| kernel.follow(*pid)));
        let family = target::family(roots.iter().copied());
        family.iter().for_each(|pid| self.cover(*pid));
        let has_rings = |rings: &Rings| family.iter().any(|pid| rings.reads(*pid));
        if self.kernel.is_none() && !self.rings.as_ref().is_some_and(has_rings) {
            let obstacle = requirements::tracepoint_obstacle()
                .unwrap_or("failed to load its eBPF programs (-v says why)");
            bail!("tracing a running job {obstacle}");
        }
        Ok(())
    }

    fn cover(&mut self, pid: u32) {
        let sink = &mut self.sink;
        sink.catalogue.process(&mut sink.recorder, pid, None);
        if let Some(kernel) = &self.kernel {
            kernel.follow(pid);
            note_threads(sink, pid);
        }
        self.rings.iter_mut().for_each(|rings| rings.search(sink, pid));
        if !self.rings.as_ref().is_some_and(|rings| rings.reads(pid)) {
            self.uprobes.iter_mut().for_each(|uprobes| uprobes.watch(pid));
        }
    }

    /// Reads every source once.
    pub fn drain(&mut self) {
        let began = clock::now();
        let Self { sink, kernel, rings, uprobes, .. } = self;
        rings.iter_mut().for_each(|rings| rings.drain(sink));
        if let Some(kernel) = kernel {
            kernel.drain(sink, |sink, happening| {
                react(sink, rings.as_ref(), uprobes.as_mut(), happening)
            });
        }
        uprobes.iter_mut().for_each(|uprobes| uprobes.take_replies(sink));
        if began >= self.last_upkeep + UPKEEP_NS {
            self.last_upkeep = began;
            self.upkeep();
        }
        self.sink.recorder.advance(began);
    }

    fn upkeep(&mut self) {
        let sink = &mut self.sink;
        self.uprobes.iter_mut().for_each(Uprobes::renew);
        self.rings.iter_mut().for_each(|rings| rings.drop_ended(sink));
        if self.kernel.is_none() {
            let ended: Vec<_> =
                sink.catalogue.pids().filter(|pid| !target::is_alive(*pid)).collect();
            ended.into_iter().for_each(|pid| sink.catalogue.forget_process(pid));
        }
    }

    /// Ends the trace, and then takes every probe away.
    pub fn finish(mut self) -> std::io::Result<()> {
        self.drain();
        let written = self.sink.recorder.finish(clock::now());
        drop(self.rings);
        self.uprobes.into_iter().for_each(Uprobes::stop);
        written
    }
}

#[inline]
fn react(
    sink: &mut Sink,
    rings: Option<&Rings>,
    uprobes: Option<&mut Uprobes>,
    happening: Happening,
) {
    // A process's own rings are cheaper and say more than its uprobes.
    let is_probed = |sink: &Sink, pid| {
        sink.catalogue.is_traced(pid) && !rings.is_some_and(|rings| rings.reads(pid))
    };
    match (happening, uprobes) {
        (Happening::Called(event), _) if is_probed(sink, event.pid) => {
            sink.catalogue.thread(&mut sink.recorder, event.pid, event.tid);
            sink.call(Caller { pid: event.pid, tid: event.tid, probe: Probe::Uprobe }, &event.call);
        }
        (Happening::Connected(event), Some(uprobes)) if is_probed(sink, event.pid) => {
            uprobes.connected(sink, &event);
        }
        (Happening::UsesVerbs(pid), Some(uprobes)) if is_probed(sink, pid) => uprobes.cover(pid),
        (Happening::Started(pid), uprobes) => {
            sink.catalogue.process(&mut sink.recorder, pid, None);
            uprobes.into_iter().for_each(|uprobes| uprobes.watch(pid));
        }
        (Happening::Exited(pid), uprobes) => {
            sink.catalogue.forget_process(pid);
            uprobes.into_iter().for_each(|uprobes| uprobes.forget(pid));
        }
        _ => {}
    }
}

/// A thread that spins, or sleeps, for the whole trace causes no event of its own.
fn note_threads(sink: &mut Sink, pid: u32) {
    let tasks = Process::new(pid as i32).and_then(|process| process.tasks());
    for task in tasks.into_iter().flatten().flatten() {
        let (time, tid) = (clock::now(), task.tid as u32);
        let Ok(stat) = task.stat() else { continue };
        sink.catalogue.thread(&mut sink.recorder, pid, tid);
        let (cpu, what) =
            (stat.processor.unwrap_or(-1) as u16, What::Found { runnable: stat.state == 'R' });
        sink.recorder.event(Stream::Sched, Event { time, tid, cpu, what });
    }
}
