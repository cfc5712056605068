//! Decides which uprobes each traced process needs, and has the holder attach them.

mod bpf;
mod calibration;
mod calls;
mod data_path;
mod holder;
mod injector;
mod links;
mod peers;
mod protocol;
mod queue_pairs;
mod requests;
mod scan;
mod silence;
mod sites;
mod survey;
mod tables;
mod windows;

use std::collections::{HashMap, HashSet, VecDeque};
use std::process::{Child, Stdio};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Context, Result};
use commprobe_abi::call::kind;
use commprobe_abi::kernel::CallEvent;
use commprobe_abi::verbs::Address;
use commprobe_host::code::Code;
use commprobe_host::{elf, helper, process};
use commprobe_trace::{
    Event, EventKind, Note, Omission, Probe, Released, Source, State, Tid, Timestamp, UNKNOWN_CPU,
    Windows,
};

use self::calls::Calls;
pub use self::holder::hold_probes;
use self::injector::Injector;
pub use self::injector::unused as injection_unused;
use self::protocol::{Reply, Request};
use self::requests::Requests;
use self::scan::Scanner;
use self::silence::Silence;
use self::sites::{Function, Group, Site};
pub use self::survey::survey_providers;
use super::kernel::{self, Kernel};
use super::recorder::Stream;
use super::sink::{Caller, Sink};
use crate::kernel::KernelEvent;
use crate::source::EventSource;
use crate::{Options, ProbeChoice, clock, messages};

pub const ATTACH_TIMEOUT: Duration = Duration::from_secs(60);
const STREAM: Stream = Stream::Calls(Probe::Uprobe);

pub struct Uprobes {
    holder: Child,
    requests: Option<Requests>,
    replies: Receiver<Reply>,
    scanner: Scanner,
    pub calls: Calls,
    /// The host's own providers, known only for a launch that is probed from its start.
    surveyed: Vec<Site>,
    requested: HashMap<u32, HashSet<(Function, u64, u64)>>,
    /// For each process that has been given to the scanner, whether that is done with it.
    scanned: HashMap<u32, bool>,
    /// Those that have got the tap since.
    tapped: HashSet<u32>,
    /// Each process's latest extended queue pair, until it can send.
    connecting: HashMap<u32, Address>,
    silence: Silence,
    injector: Option<Injector>,
    /// A window has closed, and its last events are still to be read.
    has_window_closed: bool,
    windows: Option<Windows>,
    is_announced: bool,
    /// For each request that the holder has yet to answer, whether it is for a data path.
    unanswered: VecDeque<bool>,
    /// The first probes on a data path have been put in place.
    is_ready: bool,
}

pub fn state(state: State, detail: impl Into<String>) -> Note {
    Source::note(Probe::Uprobe.name(), state, detail)
}

pub fn standing_by() -> Note {
    let (name, detail) = (Probe::Uprobe.name().to_owned(), "no process needed them".to_owned());
    Note::Source(Source { name, state: State::Off, detail, is_standing_by: true })
}

impl Uprobes {
    /// Gives the note that says why, if there can be none.
    pub fn start(kernel: Option<&Kernel>, options: &Options) -> Result<Self, Box<Note>> {
        let obstacle = kernel::requirements::uprobe_obstacle();
        let Some(kernel) = kernel.filter(|_| obstacle.is_none()) else {
            return Err(state(State::Off, obstacle.unwrap_or("needs sched")).into());
        };
        Self::start_holder(kernel, options)
            .map_err(|error| state(State::Failed, kernel::explain(&error)).into())
    }

    fn start_holder(
        kernel: &Kernel,
        &Options { budget, probe, stacks, inject, .. }: &Options,
    ) -> Result<Self> {
        let mut command = helper::command("hold-probes");
        let mut holder =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let start = Request::Start { object: kernel.shared(), budget };
        Ok(Self {
            requests: Some(Requests::start(holder.stdin.take().context("no pipe")?, &start)?),
            replies: messages::listen(holder.stdout.take().context("no pipe")?)?,
            holder,
            scanner: Scanner::start()?,
            calls: Calls::start(budget, probe == ProbeChoice::Auto, stacks)?,
            surveyed: Vec::new(),
            requested: HashMap::new(),
            scanned: HashMap::new(),
            tapped: HashSet::new(),
            connecting: HashMap::new(),
            silence: Silence::start()?,
            injector: inject.then(Injector::new),
            has_window_closed: false,
            windows: (budget < 1.0)
                .then(|| Windows { budget_percent: budget * 100.0, ..Windows::default() }),
            is_announced: false,
            unanswered: VecDeque::new(),
            is_ready: false,
        })
    }

    pub fn holder_pid(&self) -> u32 {
        self.holder.id()
    }

    fn send(&self, request: &Request) {
        self.requests.iter().for_each(|requests| requests.send(request));
    }

    /// Asks for the sites that the process does not have yet, and tells whether there were any.
    fn request(&mut self, sink: &mut Sink, pid: u32, mut sites: Vec<Site>) -> bool {
        sites.retain(|site| site.function.group().is_some() || !self.tapped.contains(&pid));
        let requested = self.requested.entry(pid).or_default();
        sites.retain(|site| requested.insert(site.identity()));
        let is_data_path = sites.iter().any(|site| site.function.is_on_data_path());
        let awaits_tap = self.awaits_tap(pid);
        if is_data_path && !awaits_tap {
            self.announce(sink);
        }
        let any = !sites.is_empty();
        if any {
            self.unanswered.push_back(is_data_path);
            self.send(&Request::Attach { pid, sites });
        }
        if is_data_path && awaits_tap && !self.silence.has_ever_posted(pid) {
            self.send(&Request::LookOut { pid, on: true });
        }
        any
    }

    fn announce(&mut self, sink: &mut Sink) {
        if !std::mem::replace(&mut self.is_announced, true) {
            let detail = match self.windows {
                Some(_) => "posts and polls of the verbs provider, in windows",
                None => "every post and poll of the verbs provider",
            };
            sink.recorder.note(&state(State::On, detail));
            self.windows.inspect(|windows| sink.recorder.note(&Note::Windows(*windows)));
        }
    }

    /// Whether the first probes on a data path have been asked for, and are not in place yet.
    /// Verifying their programs can take seconds on a slow or busy host.
    pub fn is_attaching(&self) -> bool {
        !self.is_ready && self.unanswered.contains(&true)
    }

    /// Whether nothing is probed yet, and a collective library is on its way to that.
    pub fn awaits_calls(&self) -> bool {
        let is_under_way = self.calls.is_searching() || !self.unanswered.is_empty();
        is_under_way && !self.is_ready && !self.calls.is_ready
    }

    /// Probes the host's providers in a command that has not begun, and waits until that is done.
    pub fn cover_launched(&mut self, sink: &mut Sink, pid: u32) {
        self.surveyed = survey::run();
        // Fewer probes make for cheaper windows, and a connection shows whether it needs the rest.
        self.surveyed.retain(|site| self.windows.is_none() || !site.function.is_extended());
        let mut is_pending = self.probe_surveyed(sink, pid);
        while is_pending && let Ok(reply) = self.replies.recv_timeout(ATTACH_TIMEOUT) {
            is_pending = !matches!(reply, Reply::Attached { .. });
            self.take(sink, reply);
        }
    }

    fn probe_surveyed(&mut self, sink: &mut Sink, pid: u32) -> bool {
        self.request(sink, pid, self.surveyed.clone())
    }

    /// Deals with a launched command's new process or program. Most never use verbs, so each gets
    /// just one probe until it does.
    fn watch(&mut self, sink: &mut Sink, pid: u32) {
        let trigger = self.surveyed.iter().filter(|site| site.function == Function::GetDeviceList);
        let trigger: Vec<_> = trigger.cloned().collect();
        if !trigger.is_empty() && elf::links_libibverbs(pid) == Some(true) {
            self.probe_surveyed(sink, pid);
        }
        self.request(sink, pid, trigger);
    }

    fn forget(&mut self, pid: u32) {
        // Its links can wait to be closed.
        self.scanned.remove(&pid);
        self.forget_verbs(pid);
        self.calls.forget(pid);
        if self.requested.remove(&pid).is_some() {
            self.send(&Request::Forget { pid });
        }
    }

    pub fn is_injecting(&self) -> bool {
        self.injector.as_ref().is_some_and(Injector::is_busy)
    }

    pub fn is_pressing(&self) -> bool {
        !self.unanswered.is_empty()
            || self.is_injecting()
            || self.requested.values().flatten().any(|site| site.0.is_on_data_path())
    }

    pub fn probes_any(&self) -> bool {
        self.requested.values().any(|sites| !sites.is_empty())
    }

    fn take(&mut self, sink: &mut Sink, reply: Reply) {
        let window = |time, open| Event {
            time,
            tid: Tid(0),
            cpu: UNKNOWN_CPU,
            kind: EventKind::Window { open },
        };
        if let Reply::Attached { pid } = reply {
            if self.requested.get(&pid).is_some_and(|sites| sites.iter().any(|it| it.0.is_call())) {
                sink.progress.watch(pid);
                self.calls.is_ready = true;
            }
            let was_data_path = self.unanswered.pop_front() == Some(true);
            self.is_ready |= was_data_path && !self.is_attaching();
        }
        match (reply, &mut self.windows) {
            // It may have asked for its devices before the probe on that call was in place.
            (Reply::Attached { pid }, _)
                if !self.surveyed.is_empty()
                    && self.requested.contains_key(&pid)
                    && Code::of(pid).is_some_and(|code| code.has_libibverbs()) =>
            {
                self.probe_surveyed(sink, pid);
            }
            (Reply::Failed { pid: 0, reason }, _) => {
                self.is_ready = true;
                sink.recorder.note(&state(State::Failed, reason))
            }
            (Reply::Failed { pid, reason }, _) => {
                sink.progress.give_up(pid);
                sink.recorder.note(&state(State::Failed, format!("pid {pid}: {reason}")))
            }
            (Reply::CallsWatched { on, time }, _) => {
                sink.progress.is_paused = !on;
                let (time, kind) = (Timestamp(time), EventKind::CallsWatched { on });
                sink.recorder.event(STREAM, Event { time, tid: Tid::IDLE, cpu: UNKNOWN_CPU, kind });
            }
            (Reply::Calibrated(cost), _) => {
                self.calls.budget.call_ns = cost.call_ns;
                self.calls.garbage.budget.call_ns = cost.call_ns;
                sink.recorder.note(&Note::Cost { probe: Probe::Uprobe, cost })
            }
            (Reply::Uncalibrated { reason }, _) => {
                log::info!("the uprobes' cost is unknown: {reason}")
            }
            (Reply::Lapsed { from, until }, _) => {
                sink.recorder.gap(STREAM, 0, from, until);
                sink.recorder.omit(
                    Omission::Pause,
                    "The recorder was held up for seconds, and its uprobes were off meanwhile.",
                );
            }
            (Reply::WindowOpened { time }, _) if self.is_announced => {
                sink.recorder.event(STREAM, window(Timestamp(time), true))
            }
            (Reply::WindowClosing { time, open_ns }, Some(windows)) => {
                if self.is_announced {
                    sink.recorder.event(STREAM, window(Timestamp(time), false));
                }
                (windows.count, windows.open_ns) = (windows.count + 1, windows.open_ns + open_ns);
            }
            (Reply::Charged { ns }, Some(windows)) => {
                windows.charged_ns += ns;
                self.has_window_closed = true;
                if self.is_announced {
                    sink.recorder.note(&Note::Windows(*windows));
                }
            }
            _ => {}
        }
    }
}

impl EventSource for Uprobes {
    fn drain(&mut self, sink: &mut Sink) {
        while let Ok(found) = self.scanner.found.try_recv() {
            self.take_found(sink, found);
        }
        self.follow_up_on_silence(sink);
        for (pid, sites) in self.calls.take_found() {
            let has_calls = sites.iter().any(|site| site.function.is_call());
            if sink.catalogue.is_traced(pid) && self.request(sink, pid, sites) && has_calls {
                sink.job_sizes.extend(process::job_size(pid).map(|ranks| (pid, ranks)));
                self.calls.has_found_any = true;
                let detail =
                    "the functions of Gloo, MPI or NCCL, from when their library was found";
                sink.recorder.note(&Source::note(Source::CALLS, State::On, detail));
            }
        }
        if let Some(on) = self.calls.budget.charge(clock::unix_ns()) {
            self.send(&Request::Watch { group: Group::Calls, on });
        }
        if let Some(on) = self.calls.garbage.charge(clock::unix_ns()) {
            self.send(&Request::Watch { group: Group::Garbage, on });
        }
        while let Ok(reply) = self.replies.try_recv() {
            self.take(sink, reply);
        }
    }

    fn react(&mut self, sink: &mut Sink, kernel_event: &KernelEvent) {
        match kernel_event {
            KernelEvent::Called(CallEvent { pid, call, .. })
                if matches!(call.kind, kind::GC_BEGIN | kind::GC_END) =>
            {
                self.calls
                    .garbage
                    .take(*pid, call)
                    .inspect(|it| sink.progress.collected(*pid, *it));
            }
            // The holder's calibration makes calls too.
            &KernelEvent::Called(CallEvent { pid, tid, ref call, .. })
                if sink.catalogue.is_traced(pid) =>
            {
                if !self.admit((pid, tid), call) {
                    return;
                }
                sink.catalogue.thread(&mut sink.recorder, pid, tid);
                sink.call(Caller { pid, tid, probe: Probe::Uprobe, from_start: false }, call);
                if call.kind == kind::CALL_BEGIN {
                    self.calls.budget.count(pid);
                }
            }
            KernelEvent::Connected(event) => self.connected(sink, event),
            KernelEvent::UsesVerbs(pid) => _ = self.probe_surveyed(sink, *pid),
            KernelEvent::Started(pid) => {
                self.forget_verbs(*pid);
                self.calls.started(*pid);
                self.watch(sink, *pid);
            }
            KernelEvent::Exited(pid) => {
                sink.job_sizes.remove(pid);
                self.forget(*pid);
            }
            _ => {}
        }
    }

    fn upkeep(&mut self, sink: &mut Sink) {
        self.probe_late_entries(sink);
        self.calls.inspect_new_processes();
        self.requests.iter().for_each(Requests::note_work);
    }

    /// Also takes away the probes of all that have ended, which otherwise wait for many more.
    fn release(&mut self, _: &Sink, released: &mut Released) {
        if !released.pids.is_empty() {
            released.pids.iter().for_each(|pid| self.forget(pid.0));
            self.send(&Request::Tidy);
        }
    }

    fn finish(mut self: Box<Self>, sink: &mut Sink, end: u64) {
        if self.is_attaching() {
            let why = "the recording ended before they were all in place";
            sink.recorder.note(&state(State::Failed, why));
        }
        self.end_injections(sink);
        self.requests = None;
        while let Ok(mut reply) = self.replies.recv_timeout(ATTACH_TIMEOUT) {
            match &mut reply {
                // The holder was still opening it, which can take seconds.
                Reply::WindowOpened { time } if *time > end => self.windows = None,
                Reply::CallsWatched { time, .. } | Reply::Lapsed { from: time, .. }
                    if *time > end => {}
                Reply::WindowClosing { time, open_ns } => {
                    *open_ns = open_ns.saturating_sub(time.saturating_sub(end));
                    *time = end.min(*time);
                    self.take(sink, reply);
                }
                _ => self.take(sink, reply),
            }
        }
        let _ = self.holder.wait();
    }
}
