//! Under `--inject`: gives each process the tap once it is seen to communicate, which a hung job,
//! a launcher and a data loader never are. What uprobes see of its verbs counts only if that fails.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::thread;
use std::time::Duration;

use anyhow::Result;
use commprobe_abi::queue_pair::{QueuePair, flag};
use commprobe_abi::segment::QUEUE_PAIRS;
use commprobe_host::code::Code;
use commprobe_inject::Request;
use commprobe_text::units::time;
use commprobe_trace::{Note, Source, State};

use super::Uprobes;
use crate::sink::Sink;

#[derive(Clone, Copy, Default, PartialEq)]
enum Stage {
    #[default]
    Quiet,
    /// It has made a call, and its queue pairs may still be being looked for.
    Due,
    Loading,
    Done,
}

#[derive(Default)]
struct Candidate {
    stage: Stage,
    queue_pairs: Vec<QueuePair>,
    proxy: Option<u32>,
}

pub struct Injector {
    candidates: HashMap<u32, Candidate>,
    results: Sender<(u32, Result<Duration>)>,
    finished: Receiver<(u32, Result<Duration>)>,
    /// For how long a thread was held, in each process that got the tap.
    pauses: Vec<Duration>,
}

pub fn unused() -> Note {
    let why = "no process without the tap was seen to communicate, and a hung job is left alone";
    Source::note(Source::INJECT, State::Off, why)
}

impl Injector {
    pub fn new() -> Self {
        let (results, finished) = channel();
        Self { candidates: HashMap::new(), results, finished, pauses: Vec::new() }
    }

    /// Whether the process may yet get the tap.
    pub fn awaits(&self, pid: u32) -> bool {
        self.candidates.get(&pid).is_none_or(|it| it.stage != Stage::Done)
    }

    pub fn is_busy(&self) -> bool {
        self.candidates.values().any(|it| matches!(it.stage, Stage::Due | Stage::Loading))
    }

    pub fn add(&mut self, pid: u32, queue_pair: &QueuePair) {
        let known = &mut self.candidates.entry(pid).or_default().queue_pairs;
        match known.iter().position(|it| it.address == queue_pair.address) {
            Some(at) if queue_pair.flags & flag::HAS_PEER != 0 => known[at] = *queue_pair,
            None if known.len() < QUEUE_PAIRS => known.push(*queue_pair),
            _ => {}
        }
    }

    pub fn note_call(&mut self, pid: u32, proxy: Option<u32>) {
        let candidate = self.candidates.entry(pid).or_default();
        candidate.proxy = candidate.proxy.or(proxy);
        if candidate.stage == Stage::Quiet {
            candidate.stage = Stage::Due;
        }
    }

    pub fn forget(&mut self, pid: u32) {
        self.candidates.remove(&pid);
    }

    fn start(&mut self, pid: u32) {
        let Some(Candidate { stage, queue_pairs, proxy }) = self.candidates.get_mut(&pid) else {
            return;
        };
        *stage = Stage::Loading;
        let (request, results) = (
            Request { pid, queue_pairs: queue_pairs.clone(), proxy: *proxy },
            self.results.clone(),
        );
        let load = move || results.send((pid, commprobe_inject::inject(&request)));
        if let Err(error) = thread::Builder::new().spawn(load) {
            let _ = self.results.send((pid, Err(error.into())));
        }
    }

    fn end(&mut self, pid: u32) -> Vec<QueuePair> {
        let done = Candidate { stage: Stage::Done, ..Candidate::default() };
        self.candidates
            .get_mut(&pid)
            .map(|it| std::mem::replace(it, done).queue_pairs)
            .unwrap_or_default()
    }

    fn note_success(&mut self, pause: Duration) -> Note {
        self.pauses.push(pause);
        let longest = time(self.pauses.iter().max().unwrap_or(&pause).as_nanos() as u64);
        let processes = match self.pauses.len() {
            1 => "1 process".to_owned(),
            count => format!("{count} processes"),
        };
        let detail =
            format!("loaded the tap into {processes}, and held one thread for {longest} at most");
        Source::note(Source::INJECT, State::On, detail)
    }
}

impl Uprobes {
    pub(super) fn awaits_tap(&self, pid: u32) -> bool {
        self.injector.as_ref().is_some_and(|injector| injector.awaits(pid))
    }

    /// Starts what is due, and gives the processes that have just got the tap.
    pub fn inject(&mut self, sink: &mut Sink) -> Vec<u32> {
        let Some(injector) = &self.injector else { return Vec::new() };
        let due = injector.candidates.iter().filter(|(_, it)| it.stage == Stage::Due);
        let due = due.map(|(pid, _)| *pid).filter(|pid| self.scanned.get(pid) != Some(&false));
        let finished = Vec::from_iter(injector.finished.try_iter());
        Vec::from_iter(due).into_iter().for_each(|pid| self.start_injection(pid));
        let mut loaded = Vec::new();
        for (pid, outcome) in finished {
            match (outcome, &mut self.injector) {
                (Ok(pause), Some(injector)) => {
                    log::info!(
                        "pid {pid}: the tap is loaded, after a pause of {} ns",
                        pause.as_nanos()
                    );
                    injector.end(pid);
                    sink.recorder.note(&injector.note_success(pause));
                    self.leave_to_tap(pid);
                    loaded.push(pid);
                }
                (Err(why), Some(injector)) => {
                    if injector.pauses.is_empty() {
                        let detail = format!("pid {pid}: {why:#}");
                        sink.recorder.note(&Source::note(Source::INJECT, State::Failed, detail));
                    }
                    sink.recorder.caveat(format!(
                        "Pid {pid} was left to uprobes, and did not get the tap: {why:#}."
                    ));
                    self.fall_back(sink, pid);
                }
                (_, None) => {}
            }
        }
        loaded
    }

    fn start_injection(&mut self, pid: u32) {
        let code = Code::of(pid).filter(|code| !code.may_have_rings());
        code.iter().filter(|code| code.has_libibverbs()).for_each(|code| self.discover(pid, code));
        match (code, &mut self.injector) {
            (None, Some(injector)) => _ = injector.end(pid),
            (_, Some(injector)) if self.scanned.get(&pid) != Some(&false) => injector.start(pid),
            _ => {}
        }
    }

    fn fall_back(&mut self, sink: &mut Sink, pid: u32) {
        let queue_pairs = self.injector.as_mut().map(|it| it.end(pid)).unwrap_or_default();
        for queue_pair in &queue_pairs {
            self.announce(sink);
            self.declare(sink, pid, queue_pair, false);
        }
    }

    /// The trace of a quiet process should still have its queue pairs.
    pub(super) fn end_injections(&mut self, sink: &mut Sink) {
        let pids =
            Vec::from_iter(self.injector.iter().flat_map(|it| it.candidates.keys().copied()));
        pids.into_iter().for_each(|pid| self.fall_back(sink, pid));
    }
}
