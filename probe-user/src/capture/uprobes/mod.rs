//! Decides which uprobes each traced process needs, and has the holder attach them.

mod calibration;
mod holder;
mod links;
mod protocol;
mod sites;
mod survey;
mod tables;

use std::collections::{HashMap, HashSet};
use std::process::{Child, ChildStdin, Stdio};
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Context, Result};
use commprobe_abi::kernel::QueuePairEvent;
use commprobe_abi::queue_pair::flag;

pub use self::holder::hold_probes;
use self::protocol::{Reply, Request};
use self::sites::{Code, Function, Site};
pub use self::survey::survey_providers;
use self::tables::ProcessMemory;
use super::kernel::{self, Kernel};
use super::recorder::Stream;
use super::sink::Sink;
use crate::helper;
use crate::trace::{Note, Probe, Source, State};

const ATTACH_TIMEOUT: Duration = Duration::from_secs(30);

struct Holder {
    process: Child,
    requests: ChildStdin,
    replies: Receiver<Reply>,
}

impl Holder {
    fn start(kernel: &mut Kernel) -> Result<Self> {
        let programs =
            Function::PROGRAMS.iter().map(|name| Ok((name.to_string(), kernel.uprobe_id(name)?)));
        let programs = Request::Programs(programs.collect::<Result<_>>()?);
        let mut command = helper::command("hold-probes");
        let mut process =
            command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
        let (mut requests, replies) =
            process.stdin.take().zip(process.stdout.take()).context("no pipes")?;
        protocol::send(&mut requests, &programs);
        Ok(Self { process, requests, replies: protocol::listen(replies)? })
    }
}

pub struct Uprobes {
    /// The host's own providers.
    surveyed: Vec<Site>,
    holder: Holder,
    requested: HashMap<u32, HashSet<(Function, u64, u64)>>,
}

fn state(state: State, detail: impl Into<String>) -> Note {
    Source::note(Probe::Uprobe.name(), state, detail)
}

impl Uprobes {
    pub fn start(kernel: Option<&mut Kernel>) -> (Option<Self>, Note) {
        let obstacle = kernel::requirements::uprobe_obstacle();
        let Some(kernel) = kernel.filter(|_| obstacle.is_none()) else {
            return (None, state(State::Off, obstacle.unwrap_or("needs sched")));
        };
        let surveyed = survey::run();
        if surveyed.is_empty() {
            return (None, state(State::On, "nothing to probe: this host has no RDMA device"));
        }
        match Holder::start(kernel) {
            Ok(holder) => {
                let uprobes = Self { surveyed, holder, requested: HashMap::new() };
                (Some(uprobes), state(State::On, "every post and poll of the verbs provider"))
            }
            Err(error) => (None, state(State::Failed, kernel::explain(&error))),
        }
    }

    pub fn holder_pid(&self) -> u32 {
        self.holder.process.id()
    }

    /// Asks for the sites that the process does not have yet, and tells whether there were any.
    fn request(&mut self, pid: u32, mut sites: Vec<Site>) -> bool {
        let requested = self.requested.entry(pid).or_default();
        sites.retain(|site| requested.insert(site.identity()));
        let any = !sites.is_empty();
        if any {
            protocol::send(&mut self.holder.requests, &Request::Attach { pid, sites });
        }
        any
    }

    /// Probes every known provider in a process.
    pub fn cover(&mut self, pid: u32) {
        self.request(pid, self.surveyed.clone());
    }

    /// As `cover`, and waits until the probes are in place.
    pub fn cover_now(&mut self, sink: &mut Sink, pid: u32) {
        self.cover(pid);
        while let Ok(reply) = self.holder.replies.recv_timeout(ATTACH_TIMEOUT) {
            match reply {
                Reply::Attached { .. } => break,
                other => self.take(sink, other),
            }
        }
    }

    /// Most of a job's processes never use verbs, so each gets just one probe until it does.
    pub fn watch(&mut self, pid: u32) {
        let trigger = self.surveyed.iter().filter(|site| site.function == Function::GetDeviceList);
        if !self.request(pid, trigger.cloned().collect()) {
            self.cover_if_loaded(pid);
        }
    }

    fn cover_if_loaded(&mut self, pid: u32) {
        if self.requested.contains_key(&pid)
            && Code::of(pid).is_some_and(|code| code.has_libibverbs())
        {
            self.cover(pid);
        }
    }

    pub fn forget(&mut self, pid: u32) {
        if self.requested.remove(&pid).is_some() {
            protocol::send(&mut self.holder.requests, &Request::Forget { pid });
        }
    }

    /// Declares a queue pair, and probes those of its functions that the survey did not find.
    pub fn connected(&mut self, sink: &mut Sink, event: &QueuePairEvent) {
        let QueuePairEvent { pid, queue_pair, .. } = *event;
        let sites = ProcessMemory::open(pid).zip(Code::of(pid)).and_then(|(memory, code)| {
            tables::queue_pair_sites(&memory, &code, queue_pair.address)
        });
        let was_covered = !self.request(pid, sites.unwrap_or_default());
        let from_start = was_covered && queue_pair.flags & flag::WAS_CONNECTED == 0;
        if !from_start {
            sink.recorder.caveat(
                "Some queue pairs were traced only after they had connected, so their first transfers may be missing.",
            );
        }
        sink.catalogue.process(&mut sink.recorder, pid, None);
        sink.catalogue.declare(&mut sink.recorder, (pid, Probe::Uprobe), &queue_pair, from_start);
    }

    pub fn renew(&mut self) {
        protocol::send(&mut self.holder.requests, &Request::Renew);
    }

    pub fn take_replies(&mut self, sink: &mut Sink) {
        while let Ok(reply) = self.holder.replies.try_recv() {
            self.take(sink, reply);
        }
    }

    fn take(&mut self, sink: &mut Sink, reply: Reply) {
        let recorder = &mut sink.recorder;
        match reply {
            // It may have asked for its devices before the probe on that call was in place.
            Reply::Attached { pid } => self.cover_if_loaded(pid),
            Reply::Failed { pid, reason } => {
                recorder.note(&state(State::Failed, format!("pid {pid}: {reason}")));
            }
            Reply::Calibrated(cost) => recorder.note(&Note::Cost { probe: Probe::Uprobe, cost }),
            Reply::Lapsed { from, until } => {
                recorder.gap(Stream::Calls(Probe::Uprobe), 0, from, until);
                recorder.caveat(
                    "The recorder was held up for seconds, and its uprobes were off meanwhile.",
                );
            }
        }
    }

    /// Returns once every probe is gone.
    pub fn stop(self) {
        let Holder { mut process, requests, .. } = self.holder;
        drop(requests);
        let _ = process.wait();
    }
}
