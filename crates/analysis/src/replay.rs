//! A trace as things that lasted: steps with their phases, calls, tasks' turns on CPUs, and threads'
//! states. Times are nanoseconds since the trace began.

use std::io::{self, Read};
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};
use std::thread;

use commprobe_report::{Phase, Report, StepEntry};
use commprobe_trace::{Event, EventKind, Leave, Reader, Tid, Timestamp, UNKNOWN_CPU};
use rustc_hash::FxHashMap;

use super::calls::{Call, Caller, Kind};
use super::ledger::Step;
use super::pairing::Transfer;
use super::spells::{Spell, Spells};
use super::summary::StepNames;
use super::{Analyser, Observer, analyse};

/// Few enough to stay in the cache on their way to the visitor.
const BATCH_STEPS: usize = 512;
const BATCHES_AHEAD: usize = 32;

/// Each comes once it has ended, in roughly that order.
pub enum Moment<'a> {
    Step(&'a mut TimedStep),
    Turn(Turn),
    Call(TimedCall),
    Spell(Spell),
}

/// A rank's part in a collective that no rank can leave early.
pub struct TimedCall {
    pub caller: Caller,
    pub kind: Kind,
    pub sequence: Option<u32>,
    pub start_ns: u64,
    pub end_ns: u64,
}

#[derive(Default)]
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
    /// Absent for an interrupt, and for a turn that outlasts the trace.
    pub ending: Option<Ending>,
}

#[derive(Clone, Copy)]
pub struct Ending {
    pub leave: Leave,
    /// No task followed.
    pub is_idle: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub enum TurnKind {
    Traced,
    Other,
    Interrupt,
}

/// What a step's transfer tells beyond the ledger.
struct Parties {
    poster: Option<Tid>,
    poller: Option<Tid>,
    consumer: Option<Tid>,
    flush_start: Timestamp,
}

enum Batch {
    Steps(Vec<TimedStep>),
    Rest(Vec<Turn>, Vec<TimedCall>, Vec<Spell>),
}

struct Replay {
    /// Each CPU's task, and since when.
    holders: FxHashMap<u16, (Tid, Timestamp)>,
    /// Those that have ended in the present block.
    steps: Vec<(Step, Parties)>,
    turns: Vec<Turn>,
    calls: Vec<Call>,
    spells: Spells,
    to_visit: SyncSender<Batch>,
    visited: Receiver<Vec<TimedStep>>,
}

impl Observer for Replay {
    #[inline]
    fn event(&mut self, analyser: &Analyser, event: &Event) {
        self.follow_cpus(analyser, event);
        self.spells.event(analyser, event);
    }

    fn call(&mut self, call: &Call) {
        self.calls.push(*call);
    }

    fn step(&mut self, _: &Analyser, step: &Step, Transfer { posted, seen, .. }: &Transfer) {
        let parties = Parties {
            poster: posted.map(|posted| posted.call.tid),
            poller: seen.map(|seen| seen.tid),
            consumer: seen.and_then(|seen| seen.handoff).map(|handoff| handoff.tid),
            flush_start: seen.and_then(|seen| seen.flush).map_or(Timestamp::NEVER, |it| it.start),
        };
        self.steps.push((*step, parties));
    }

    /// It fails only once the visitor has.
    fn block_end(&mut self, analyser: &Analyser) -> io::Result<()> {
        let send = |batch| self.to_visit.send(batch).map_err(|_| io::ErrorKind::BrokenPipe);
        let mut names = StepNames::default();
        for steps in self.steps.chunks(BATCH_STEPS) {
            let mut batch = self.visited.try_recv().unwrap_or_default();
            batch.resize_with(steps.len(), TimedStep::default);
            for (timed, (step, parties)) in batch.iter_mut().zip(steps) {
                names.fill(&mut timed.entry, analyser, step);
                timed.fill(analyser.capture.start.time, step, parties);
            }
            send(Batch::Steps(batch))?;
        }
        self.steps.clear();
        let calls =
            self.calls.drain(..).map(|Call { caller, kind, sequence, arrived, left, .. }| {
                let [start_ns, end_ns] =
                    [arrived, left.max(arrived)].map(|at| at.since(analyser.capture.start.time));
                TimedCall { caller, kind, sequence, start_ns, end_ns }
            });
        Ok(send(Batch::Rest(std::mem::take(&mut self.turns), calls.collect(), self.spells.take()))?)
    }

    fn trace_end(&mut self, analyser: &Analyser) -> io::Result<()> {
        for (cpu, (tid, start)) in std::mem::take(&mut self.holders) {
            if analyser.names.is_traced(tid) {
                self.add_turn(analyser, cpu, tid, [start, analyser.capture.end()], None);
            }
        }
        self.spells.end_all(analyser, analyser.capture.end());
        self.block_end(analyser)
    }
}

impl Replay {
    #[inline]
    fn follow_cpus(&mut self, analyser: &Analyser, &Event { time, tid, cpu, kind }: &Event) {
        match kind {
            EventKind::SchedGap { .. } => self.holders.clear(),
            _ if cpu == UNKNOWN_CPU => {}
            EventKind::Switch { next, leave } => {
                if let Some((holder, start)) = self.holders.insert(cpu, (next, time))
                    && holder == tid
                {
                    self.add_turn(
                        analyser,
                        cpu,
                        tid,
                        [start, time],
                        Some(Ending { leave, is_idle: next == Tid::IDLE }),
                    );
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
                    ending: None,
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
        [start, end]: [Timestamp; 2],
        ending: Option<Ending>,
    ) {
        let Analyser { names, capture, .. } = analyser;
        if tid != Tid::IDLE && start < end {
            let [start_ns, end_ns] = [start, end].map(|at| at.since(capture.start.time));
            let kind = if names.is_traced(tid) { TurnKind::Traced } else { TurnKind::Other };
            let name = names.task(tid).map(|task| task.name.clone());
            self.turns.push(Turn { cpu, start_ns, end_ns, tid, name, kind, ending });
        }
    }
}

impl TimedStep {
    fn fill(&mut self, origin: Timestamp, step: &Step, parties: &Parties) {
        (self.hop_number, self.is_timed) = (step.hop, step.complete);
        (self.poster, self.poller, self.consumer) =
            (parties.poster, parties.poller, parties.consumer);
        self.stages.clear();
        let Some(mut now) = step.start else { return };
        let phase = |phase: Phase| (Some(phase), phase.name(), step.phases[phase as usize]);
        let beside = |name, ns: u64| (None, name, Some(ns).filter(|ns| *ns > 0));
        for (phase, name, ns) in [
            phase(Phase::Pickup),
            phase(Phase::Doorbell),
            beside("queued", step.queued_ns),
            beside("size", step.size_ns),
            phase(Phase::Flight),
            phase(Phase::Poll),
            phase(Phase::Flush),
            phase(Phase::Handoff),
        ] {
            let Some(ns) = ns else { continue };
            // A flush need not follow at once on what came before.
            let start =
                if phase == Some(Phase::Flush) { now.max(parties.flush_start) } else { now };
            now = start + ns;
            let [start_ns, end_ns] = [start, now].map(|at| at.since(origin));
            self.stages.push(Stage { name, start_ns, end_ns });
            if phase == Some(Phase::Doorbell) {
                now = now + step.waited_ns;
            }
        }
    }
}

/// Gives every moment of a trace to `visit`, and then its report. Another thread analyses meanwhile.
pub fn each_moment(
    reader: Reader<impl Read + Send>,
    mut visit: impl FnMut(Moment) -> io::Result<()>,
) -> io::Result<Report> {
    let ((to_visit, batches), (to_reuse, visited)) = (sync_channel(BATCHES_AHEAD), channel());
    let replay = move || {
        let (holders, steps, turns, calls, spells) = Default::default();
        Ok(analyse(
            reader,
            &mut Replay { holders, steps, turns, calls, spells, to_visit, visited },
        )?
        .0)
    };
    thread::scope(|scope| {
        let analysis = thread::Builder::new().spawn_scoped(scope, replay)?;
        for batch in batches {
            match batch {
                Batch::Rest(turns, calls, spells) => {
                    turns.into_iter().map(Moment::Turn).try_for_each(&mut visit)?;
                    calls.into_iter().map(Moment::Call).try_for_each(&mut visit)?;
                    spells.into_iter().map(Moment::Spell).try_for_each(&mut visit)?
                }
                Batch::Steps(mut steps) => {
                    steps.iter_mut().map(Moment::Step).try_for_each(&mut visit)?;
                    let _ = to_reuse.send(steps);
                }
            }
        }
        analysis.join().unwrap_or_else(|_| Err(io::Error::other("the analysis failed")))
    })
}
