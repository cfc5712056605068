//! A trace as things that lasted: steps with their phases, and tasks' turns on CPUs. Times are
//! nanoseconds since the trace began.

use std::io::{self, Read};

use commprobe_report::{Phase, Report, StepEntry};
use commprobe_trace::{Event, EventKind, Reader, Tid, Timestamp, UNKNOWN_CPU};
use rustc_hash::FxHashMap;

use super::ledger::Step;
use super::pairing::Transfer;
use super::{Analyser, Observer, analyse, summary};

/// Each comes once it has ended, in roughly that order.
pub enum Moment {
    Step(Box<TimedStep>),
    Turn(Turn),
}

pub struct TimedStep {
    pub entry: StepEntry,
    /// The same for all steps of one hop and basis, counting from 0.
    pub hop_number: usize,
    /// It enters α's percentiles.
    pub is_timed: bool,
    /// The threads that posted it, polled for it and took its data, where they were seen.
    pub poster: Option<Tid>,
    pub poller: Option<Tid>,
    pub consumer: Option<Tid>,
    /// In order, and without overlap. Empty if the step has no α.
    pub stages: Vec<Stage>,
}

#[derive(Clone, Copy)]
pub struct Stage {
    /// A phase's name, `size` or `queued`.
    pub name: &'static str,
    pub start_ns: u64,
    pub end_ns: u64,
}

/// Only switches that concern a traced thread are recorded, so a CPU's turns have gaps.
pub struct Turn {
    pub cpu: u16,
    pub start_ns: u64,
    pub end_ns: u64,
    /// Of an interrupt, the thread that it interrupted, whose turn it lies in.
    pub tid: Tid,
    pub name: Option<String>,
    pub kind: TurnKind,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TurnKind {
    Traced,
    Other,
    Interrupt,
}

struct Replay<F> {
    /// Each CPU's task, and since when.
    holders: FxHashMap<u16, (Tid, Timestamp)>,
    /// Those that have ended in the present block.
    steps: Vec<(Step, Transfer)>,
    turns: Vec<Turn>,
    visit: F,
}

impl<F: FnMut(Moment) -> io::Result<()>> Observer for Replay<F> {
    fn event(&mut self, analyser: &Analyser, event: &Event) {
        self.follow_cpus(analyser, event);
    }

    fn step(&mut self, _: &Analyser, step: &Step, transfer: &Transfer) {
        self.steps.push((*step, *transfer));
    }

    fn block_end(&mut self, analyser: &Analyser) -> io::Result<()> {
        let steps = self.steps.drain(..).map(|(step, transfer)| timed(analyser, &step, &transfer));
        let steps = steps.map(|step| Moment::Step(step.into()));
        steps.chain(self.turns.drain(..).map(Moment::Turn)).try_for_each(&mut self.visit)
    }

    fn trace_end(&mut self, analyser: &Analyser) -> io::Result<()> {
        for (cpu, (tid, start)) in std::mem::take(&mut self.holders) {
            if analyser.names.is_traced(tid) {
                self.add_turn(analyser, cpu, tid, start, analyser.capture.end());
            }
        }
        self.block_end(analyser)
    }
}

impl<F> Replay<F> {
    fn follow_cpus(&mut self, analyser: &Analyser, &Event { time, tid, cpu, kind }: &Event) {
        match kind {
            EventKind::SchedGap { .. } => self.holders.clear(),
            _ if cpu == UNKNOWN_CPU => {}
            EventKind::Switch { next, .. } => {
                if let Some((holder, start)) = self.holders.insert(cpu, (next, time))
                    && holder == tid
                {
                    self.add_turn(analyser, cpu, tid, start, time);
                }
            }
            EventKind::Irq { irq, since } => {
                let Analyser { names, capture, .. } = analyser;
                let name = names.irq(irq).map(|id| names.culprit(id).name.clone());
                let [start_ns, end_ns] =
                    [since.min(time), time].map(|at| at.since(capture.start.time));
                self.holders.entry(cpu).or_insert((tid, since.min(time)));
                self.turns.push(Turn {
                    cpu,
                    start_ns,
                    end_ns,
                    tid,
                    name,
                    kind: TurnKind::Interrupt,
                });
            }
            // A thread that spins from before the trace is never switched in.
            EventKind::Post(_)
            | EventKind::Completion(_)
            | EventKind::Message(_)
            | EventKind::Mark(_)
                if analyser.capture.sees_scheduler =>
            {
                self.holders.entry(cpu).or_insert((tid, time));
            }
            _ => {}
        }
    }

    /// An idle CPU has no turn.
    fn add_turn(
        &mut self,
        analyser: &Analyser,
        cpu: u16,
        tid: Tid,
        start: Timestamp,
        end: Timestamp,
    ) {
        let Analyser { names, capture, .. } = analyser;
        if tid != Tid::IDLE && start < end {
            let [start_ns, end_ns] = [start, end].map(|at| at.since(capture.start.time));
            let kind = if names.is_traced(tid) { TurnKind::Traced } else { TurnKind::Other };
            let name = names.task(tid).map(|task| task.name.clone());
            self.turns.push(Turn { cpu, start_ns, end_ns, tid, name, kind });
        }
    }
}

fn timed(analyser: &Analyser, step: &Step, transfer: &Transfer) -> TimedStep {
    let (entry, origin) = (summary::step(analyser, step), analyser.capture.start.time);
    let phase = |phase: Phase| (phase.name(), step.phases[phase as usize]);
    let beside = |name, ns: u64| (name, Some(ns).filter(|ns| *ns > 0));
    let flush_start =
        transfer.seen.and_then(|seen| seen.flush).map_or(Timestamp::NEVER, |flush| flush.start);
    let (mut stages, mut now) = (Vec::new(), step.start.unwrap_or(Timestamp::NEVER));
    for (name, ns) in [
        phase(Phase::Pickup),
        phase(Phase::Doorbell),
        beside("queued", step.queued_ns),
        beside("size", step.size_ns),
        phase(Phase::Flight),
        phase(Phase::Poll),
        phase(Phase::Flush),
        phase(Phase::Handoff),
    ] {
        let Some(ns) = ns.filter(|_| step.start.is_some()) else { continue };
        // A flush need not follow at once on what came before.
        let start = if name == Phase::Flush.name() { now.max(flush_start) } else { now };
        now = start + ns;
        let [start_ns, end_ns] = [start, now].map(|at| at.since(origin));
        stages.push(Stage { name, start_ns, end_ns });
        if name == Phase::Doorbell.name() {
            now = now + step.waited_ns;
        }
    }
    TimedStep {
        entry,
        hop_number: step.hop,
        is_timed: step.complete,
        poster: transfer.posted.map(|posted| posted.call.tid),
        poller: transfer.seen.map(|seen| seen.tid),
        consumer: transfer.seen.and_then(|seen| seen.handoff).map(|handoff| handoff.tid),
        stages,
    }
}

/// Gives every moment of a trace to `visit`, and then its report.
pub fn each_moment(
    reader: Reader<impl Read + Send>,
    visit: impl FnMut(Moment) -> io::Result<()>,
) -> io::Result<Report> {
    let (holders, steps, turns) = Default::default();
    Ok(analyse(reader, &mut Replay { holders, steps, turns, visit })?.0)
}
