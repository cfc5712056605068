//! The one loop that every view of a trace runs.

mod observer;

use std::io;

use commprobe_abi::nccl::state::RECV_FLUSH_WAIT;
use commprobe_report::{StepSums, add};
use commprobe_trace::{Block, Completion, Event, EventKind, Note, Pid, Probe, Timestamp};

pub use self::observer::{Observer, Stall};
use crate::calls::{Caller, Calls};
use crate::capture_state::CaptureState;
use crate::hops::Hops;
use crate::impact::Impact;
use crate::ledger::{Ledger, Step};
use crate::names::Names;
use crate::nccl::Nccl;
use crate::pairing::{Pairing, Queues};
use crate::placement::Placement;
use crate::ranks::Ranks;
use crate::scheduler::{self, Scheduler};
use crate::stacks::Samples;
use crate::threads::{MAX_LONG_LOSSES, Threads};

#[derive(Default)]
pub struct Analyser {
    pub(crate) capture: CaptureState,
    pub(crate) names: Names,
    pub(crate) ranks: Ranks,
    pub(crate) threads: Threads,
    pub(crate) scheduler: Scheduler,
    pub(crate) nccl: Nccl,
    pub(crate) pairing: Pairing,
    pub(crate) ledger: Ledger,
    pub(crate) hops: Hops,
    pub(crate) placement: Placement,
    pub(crate) impact: Impact,
    pub(crate) calls: Calls,
    pub(crate) samples: Samples,
    spare_step: Option<Box<Step>>,
}

impl Analyser {
    /// One whose histograms take at most this much memory.
    pub fn with_histograms_of(bytes: usize) -> Self {
        Self { hops: Hops::with_histograms_of(bytes), ..Self::default() }
    }

    /// When the trace began, on its host's monotonic clock.
    pub fn start(&self) -> Timestamp {
        self.capture.start.time
    }

    pub fn queues(&self) -> &Queues {
        self.pairing.queues()
    }

    pub fn names(&self) -> &Names {
        &self.names
    }

    pub fn nccl(&self) -> &Nccl {
        &self.nccl
    }

    pub fn feed(&mut self, block: &Block, observer: &mut impl Observer) -> io::Result<()> {
        block.notes.iter().for_each(|note| self.note(note));
        for events in block.events.chunks(MAX_LONG_LOSSES) {
            for event in events {
                observer.event(self, event);
                self.event(event, observer);
            }
            self.tell_stalls(observer);
        }
        observer.block_end(self)
    }

    /// Ends the trace: books the transfers and stalls that are still open.
    pub fn close(&mut self, observer: &mut dyn Observer) {
        let end = self.capture.end();
        self.scheduler.close(end, &mut self.threads, &self.names);
        self.threads.iter_mut().for_each(|thread| thread.losses.close(end));
        self.calls.close();
        self.tell_calls(observer);
        self.calls.matcher.close();
        self.pairing.close();
        self.book_transfers(observer);
        self.tell_stalls(observer);
    }

    pub fn note(&mut self, note: &Note) {
        self.capture.note(note);
        self.names.note(note);
        self.ranks.note(note);
        self.nccl.note(note);
        self.samples.note(note, self.capture.start.time);
        if let Note::Connection(queue_pair) = note {
            self.pairing.declare(queue_pair, self.capture.start.time);
        }
        self.impact.note(note, self.pairing.queues());
        self.placement.note(note, self.pairing.queues().qps.len());
    }

    /// It names every kind of event, so that a new one cannot be taken for a proxy's call.
    pub(crate) fn event(&mut self, event: &Event, observer: &mut dyn Observer) {
        self.capture.last_event = self.capture.last_event.max(event.time);
        match event.kind {
            EventKind::Completion(Completion { status: Completion::UNSEEN_FAILURE, .. }) => {
                self.pairing.event(event, &mut self.nccl);
                self.book_transfers(observer);
            }
            EventKind::Post(_)
            | EventKind::PostRecv { .. }
            | EventKind::Completion(_)
            | EventKind::BareCompletion { .. }
            | EventKind::EmptyPolls { .. }
            | EventKind::Ready { .. }
            | EventKind::Flush { .. }
            | EventKind::Handoff { .. }
            | EventKind::Message(_)
            | EventKind::Mark(_)
            | EventKind::Label { .. } => {
                if self.is_outside_window(event) {
                    self.capture.saw_calls_between_windows = true;
                } else {
                    self.call(event);
                    self.book_transfers(observer);
                }
            }
            EventKind::CallBegin(begin) => {
                if let Some(pid) = self.names.task(event.tid).and_then(|task| task.pid) {
                    let caller = Caller { rank: self.ranks.of_process(pid), pid, trace: 0 };
                    self.calls.begin(event, caller, begin, &mut self.threads);
                    self.tell_calls(observer);
                }
            }
            EventKind::CallEnd => {
                self.calls.end(event, &mut self.threads);
                self.tell_calls(observer);
            }
            EventKind::Tcp(tcp) => {
                if let Some(thread) = self.threads.get(event.tid) {
                    thread.uses_tcp = true;
                    let queues = self.pairing.queues();
                    let peer = queues.qps.get(tcp.end.index()).and_then(|end| end.peer);
                    let peer = peer.map(|peer| queues[peer].info.pid);
                    thread.pid.and_then(|pid| self.calls.tcp(event, pid, &tcp, peer));
                }
                self.pairing.tcp(event, &tcp, self.calls.inside_since(event.tid));
                self.book_transfers(observer);
            }
            EventKind::TcpWatched { .. } => {
                self.calls.forget_rounds();
                self.pairing.forget_tcp();
                self.book_transfers(observer);
            }
            EventKind::CallsWatched { on } => self.calls.watch(on),
            EventKind::CollectiveSize { bytes, ranks } => {
                self.calls.announce(event.tid, bytes, ranks)
            }
            EventKind::Kernel { collective, gpu_ns, has_ended } => {
                self.calls.kernel(collective, has_ended, gpu_ns, event.time);
                self.tell_calls(observer);
            }
            EventKind::Switch { next, .. } => {
                self.calls.resume(event, next, &mut self.threads);
                self.scheduler.event(event, &mut self.threads, &self.names);
            }
            EventKind::Wake { .. }
            | EventKind::Migrate { .. }
            | EventKind::Irq { .. }
            | EventKind::Hiccup { .. }
            | EventKind::Exit
            | EventKind::Found { .. }
            | EventKind::SchedGap { .. } => {
                self.scheduler.event(event, &mut self.threads, &self.names)
            }
            EventKind::Setup { since } => {
                self.threads.get_or_add(event.tid, &self.names).set_up(since, event.time)
            }
            EventKind::Spawn => {
                self.impact.spawned(event);
                self.scheduler.event(event, &mut self.threads, &self.names);
            }
            EventKind::Collective(_) | EventKind::ProxyOp(_) | EventKind::StepState { .. } => {
                let pid = self.threads.count_callback(event, &self.names);
                self.nccl.event(event, pid, &mut self.ranks, &mut self.calls);
                self.tell_calls(observer);
                if let EventKind::StepState { op, step, state: RECV_FLUSH_WAIT, bytes } = event.kind
                {
                    self.pairing.tell_size(event.tid, (op, step), bytes);
                    self.book_transfers(observer);
                }
            }
            EventKind::Allowed { .. }
            | EventKind::NumaScan { .. }
            | EventKind::NumaMove { .. }
            | EventKind::Registration { .. }
            | EventKind::Sum { .. } => self.placement.event(event, &mut self.threads, &self.names),
            EventKind::Window { open } => {
                let opened =
                    std::mem::replace(&mut self.capture.window_opened, open.then_some(event.time));
                self.impact.reset_pending();
                self.pairing.forget_uprobes(event.time);
                self.book_transfers(observer);
                self.threads.pause_probed(self.pairing.queues(), opened);
                observer.gap(self, event.time);
            }
            EventKind::Summing { pid, until } => self.begin_summing(event, pid, until, observer),
            EventKind::SummedTransfers(sums) => {
                for summed in self.pairing.summed_steps(&sums).iter().flatten() {
                    self.hops.add_summed(summed, event.time);
                    // Summing a step costs about as much as one of its records.
                    let proxy = self.threads.get(self.pairing.queues()[sums.qp].proxy);
                    proxy.into_iter().for_each(|proxy| {
                        add(&mut proxy.calls.points, summed.steps.min(u32::MAX.into()))
                    });
                }
            }
            EventKind::CallGap { .. } => {
                self.calls.gap();
                self.impact.reset_pending();
                self.pairing.event(event, &mut self.nccl);
                self.book_transfers(observer);
                observer.gap(self, event.time);
            }
        }
    }

    fn begin_summing(
        &mut self,
        event: &Event,
        pid: Pid,
        until: Timestamp,
        observer: &mut dyn Observer,
    ) {
        self.impact.reset_pending();
        self.pairing.begin_summing(pid, until);
        self.book_transfers(observer);
        self.capture.summed_until = self.capture.summed_until.max(until);
        for thread in self.threads.iter_mut().filter(|thread| thread.pid == Some(pid)) {
            self.capture.summed.insert(pid);
            thread.occupancy.pause();
        }
        observer.gap(self, event.time);
    }

    /// Takes something that a proxy or a compute thread did on a connection.
    #[inline(always)]
    fn call(&mut self, event: &Event) {
        let Self { threads, impact, pairing, ledger, .. } = self;
        let thread = threads.get_or_add(event.tid, &self.names);
        scheduler::seen_running(thread, event.time);
        if thread.losses.has_unjudged() {
            impact.resume(event, thread, pairing.queues(), ledger);
        }
        thread.count_call(event, &self.names);
        self.placement.count_call(event);
        pairing.event(event, &mut self.nccl);
        if event.time >= self.capture.summed_until {
            impact.call(event, threads, pairing.queues());
        }
    }

    /// While probes are being attached or detached, only some of a transfer's calls are seen.
    #[inline]
    fn is_outside_window(&self, event: &Event) -> bool {
        let (qp, since) = match event.kind {
            _ if self.capture.windows.is_none() => return false,
            EventKind::Post(post) => (post.qp, post.since),
            EventKind::PostRecv { qp, .. } | EventKind::Completion(Completion { qp, .. }) => {
                (qp, event.time)
            }
            _ => return false,
        };
        let qp = self.pairing.queues().qps.get(qp.index());
        qp.is_some_and(|qp| qp.info.probe == Probe::Uprobe)
            && self.capture.window_opened.is_none_or(|opened| since < opened)
    }

    #[inline(always)]
    fn book_transfers(&mut self, observer: &mut dyn Observer) {
        while self.pairing.has_done() {
            self.book_oldest(observer);
            self.pairing.drop_oldest_done();
        }
    }

    #[inline(never)]
    fn book_oldest(&mut self, observer: &mut dyn Observer) {
        let (queues, transfer) = (self.pairing.queues(), self.pairing.oldest_done());
        let hop = self.hops.index(transfer.qp, transfer.basis);
        let mut step = self.spare_step.take().unwrap_or_default();
        *step = Step { hop, bytes: transfer.bytes, ..Step::default() };
        self.ledger.book(&mut step, transfer, queues, &mut self.threads, &self.capture);
        step.origin = transfer.label.and_then(|label| {
            let sums =
                StepSums { steps: 1, bytes: step.bytes.unwrap_or(0), alpha_ns: step.alpha() };
            self.nccl.book((label.op, label.step), sums, transfer.basis)
        });
        if !queues[transfer.qp].is_kernel_tcp() {
            self.impact.step(&step, transfer, &mut self.threads, queues);
        }
        self.hops.add(&step, self.placement.side(transfer, queues));
        observer.step(self, &step, transfer);
        self.spare_step = self.hops.keep(step);
    }

    #[inline]
    fn tell_calls(&mut self, observer: &mut dyn Observer) {
        while let Some(call) = self.calls.next_call() {
            observer.call(&call);
        }
    }

    fn tell_stalls(&mut self, observer: &mut dyn Observer) {
        if !observer.wants_stalls() {
            return;
        }
        let stalls = self.threads.iter_mut().flat_map(|thread| {
            let (pid, tid) = (thread.pid, thread.tid);
            thread.long_losses.drain(..).map(move |stretch| Stall { pid, tid, stretch })
        });
        Vec::from_iter(stalls).iter().for_each(|stall| observer.stall(self, stall));
    }
}
