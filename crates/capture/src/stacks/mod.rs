//! Has a helper sample the stacks of the processes that have a collective library.

mod helper;
mod threads;

use std::collections::BTreeMap;
use std::os::fd::OwnedFd;
use std::sync::mpsc::TryRecvError;
use std::time::{Duration, Instant};

use anyhow::Result;
use commprobe_host::code::Code;
use commprobe_stacks::Wanted;
use commprobe_trace::{Communicator, Note, Pid, Source, Stacks, State};
use rustc_hash::FxHashSet;

use self::helper::Helper;
pub use self::helper::sample_stacks;
use crate::kernel::{KernelEvent, explain};
use crate::sink::Sink;
use crate::source::EventSource;
use crate::{Mode, messages};

const HERTZ: u32 = 50;
const LASTING_HERTZ: u32 = 5;
const MAX_PROCESSES: usize = 512;
/// Reading PyTorch's symbols from a slow disk takes a few seconds.
const MAX_SILENT_UPKEEPS: u32 = 60;
const LAST_BATCH: Duration = Duration::from_secs(1);

#[derive(Default)]
struct Sampled {
    serial: u64,
    /// Reading it has hung or crashed a helper.
    is_given_up: bool,
    counts: (u64, Vec<Communicator>),
}

pub struct StackSource {
    hertz: u32,
    /// A failure is told once a process needs them. They are absent from then on.
    programs: Option<Result<[OwnedFd; 3]>>,
    helper: Option<Helper>,
    sampled: BTreeMap<u32, Sampled>,
    /// They have the tap's rings, and have been looked at since.
    inspected: FxHashSet<u32>,
    serial: u64,
    has_news: bool,
    silent_upkeeps: u32,
    /// The helper reads symbols before it first does.
    has_answered: bool,
    /// When a process last made a call, or the first batch came.
    last_progress: Option<Instant>,
}

pub fn state(state: State, detail: impl Into<String>) -> Note {
    Source::note(Source::STACKS, state, detail)
}

impl StackSource {
    pub fn new(mode: Mode, programs: Result<[OwnedFd; 3]>) -> Self {
        Self {
            hertz: if mode == Mode::Limited { HERTZ } else { LASTING_HERTZ },
            programs: Some(programs),
            helper: None,
            sampled: BTreeMap::new(),
            inspected: FxHashSet::default(),
            serial: 0,
            has_news: false,
            silent_upkeeps: 0,
            has_answered: false,
            last_progress: None,
        }
    }

    pub fn inspect(&mut self, code: &Code) {
        if code.has_calls()
            && self.sampled.len() < MAX_PROCESSES
            && !self.sampled.contains_key(&code.pid)
        {
            (self.serial, self.has_news) = (self.serial + 1, true);
            self.sampled.insert(code.pid, Sampled { serial: self.serial, ..Sampled::default() });
        }
    }

    /// For a process that nothing else looks at any more.
    pub fn inspect_once(&mut self, pid: u32) {
        if self.inspected.insert(pid) {
            Code::of(pid).inspect(|code| self.inspect(code));
        }
    }

    /// For how long no sampled process has made a call.
    pub fn quiet_for(&self) -> Duration {
        self.last_progress.map(|it| it.elapsed()).unwrap_or_default()
    }

    /// On a busy host the first samples can take seconds, and a hang shows only in them.
    pub fn is_starting(&self) -> bool {
        self.helper.is_some() && !self.has_answered
    }

    /// Starts a helper, once there is a process for it.
    pub fn watch(&mut self, sink: &mut Sink) {
        if !std::mem::take(&mut self.has_news) {
            return;
        }
        let mut fail = |error| sink.recorder.note(&state(State::Failed, explain(&error)));
        if let Some(Err(error)) = self.programs.take_if(|it| it.is_err()) {
            fail(error);
        }
        if let (None, Some(Ok(programs))) = (&self.helper, &self.programs) {
            self.helper = Helper::start(programs, self.hertz).map_err(fail).ok();
            self.helper
                .iter()
                .for_each(|it| sink.recorder.note(&Note::Helper { pid: Pid(it.pid()) }));
            (self.silent_upkeeps, self.has_answered) = (0, false);
        }
        self.request(sink);
    }

    fn request(&mut self, sink: &Sink) -> Option<usize> {
        let each = self.sampled.iter().filter(|(_, it)| !it.is_given_up).map(|(&pid, it)| Wanted {
            pid,
            serial: it.serial,
            has_rank: sink.catalogue.has_rank(pid),
            calls: sink.progress.calls(pid),
        });
        let wanted = Vec::from_iter(each);
        messages::send(self.helper.as_mut()?.requests.as_mut()?, &wanted);
        Some(wanted.len())
    }

    fn take(&mut self, sink: &mut Sink, batches: Vec<Stacks>) {
        (self.silent_upkeeps, self.has_answered) = (0, true);
        for mut batch in batches {
            let pid = batch.pid.0;
            if self.last_progress.is_none() {
                let detail =
                    format!("Python's and native ones, up to {} times a second", self.hertz);
                sink.recorder.note(&state(State::On, detail));
            }
            // The helper's count is a little older.
            (batch.calls, batch.collections) =
                (sink.progress.calls(pid), sink.progress.take_collections(pid));
            let counts = (batch.calls.unwrap_or(0), batch.communicators.clone());
            let before = self
                .sampled
                .get_mut(&pid)
                .map(|it| std::mem::replace(&mut it.counts, counts.clone()));
            if before != Some(counts) || self.last_progress.is_none() {
                self.last_progress = Some(Instant::now());
            }
            sink.recorder.note(&Note::Stacks(batch.into()));
        }
    }

    fn replace_helper(&mut self, sink: &mut Sink) -> Option<()> {
        let (pid, said) = self.helper.take()?.end();
        log::info!("pid {pid}: the stack sampler has ended or hung: {said}");
        if pid == 0 {
            self.programs = None;
            sink.recorder.note(&state(State::Failed, "its helper ended at once (-v shows more)"));
        } else if let Some(sampled) = self.sampled.get_mut(&pid) {
            sampled.is_given_up = true;
            sink.recorder
                .caveat(format!("The stacks of pid {pid} could not be read, and were given up."));
        }
        self.has_news = true;
        Some(())
    }
}

impl EventSource for StackSource {
    fn drain(&mut self, sink: &mut Sink) {
        while let Some(received) = self.helper.as_ref().map(|helper| helper.batches.try_recv()) {
            match received {
                Ok(batches) => self.take(sink, batches),
                Err(TryRecvError::Empty) => break,
                Err(TryRecvError::Disconnected) => _ = self.replace_helper(sink),
            }
        }
    }

    #[inline]
    fn react(&mut self, _: &mut Sink, kernel_event: &KernelEvent) {
        if let KernelEvent::Started(pid) = kernel_event {
            self.sampled.remove(pid);
            self.inspected.remove(pid);
        }
    }

    fn upkeep(&mut self, sink: &mut Sink) {
        let had_any = !self.sampled.is_empty();
        self.sampled.retain(|pid, _| sink.catalogue.is_traced(*pid));
        self.inspected.retain(|pid| sink.catalogue.is_traced(*pid));
        if had_any && self.request(sink) > Some(0) {
            self.silent_upkeeps += 1;
        }
        if self.silent_upkeeps > MAX_SILENT_UPKEEPS {
            self.replace_helper(sink);
        }
    }

    fn finish(mut self: Box<Self>, sink: &mut Sink, _end: u64) {
        if let Some(mut helper) = self.helper.take() {
            helper.requests = None;
            while let Ok(batches) = helper.batches.recv_timeout(LAST_BATCH) {
                self.take(sink, batches);
            }
            helper.end();
        }
    }
}
