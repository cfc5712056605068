//! What each delay did to the job in wall time. `docs/reference/findings.md` gives the rules.

pub mod lateness;

use commprobe_report::{Basis, Cause, Phase, Role};
use commprobe_trace::{
    Completion, ConnectionId, Event, EventKind, ExitStatus, LaunchContext, Mark, MarkKind, Message,
    Note, Pid, Post, Stage, ThreadState, Tid, Timestamp,
};
use rustc_hash::FxHashMap;

use self::lateness::Exchange;
use super::hops::Slowest;
use super::ledger::{Ledger, Step};
use super::pairing::{Qp, Queues, Span, Transfer};
use super::threads::{Thread, Threads};
use crate::threads::losses::Resumption;

/// A delay below this is not looked into.
pub const NOTICEABLE_NS: u64 = 1 << 16;
/// Steps from this α on may serve as evidence.
const SLOW_STEP_NS: u64 = 8000;
const MAX_SLOW_STEPS: usize = 6;
const MAX_HOPS_WITH_EVIDENCE: usize = 4096;
const MAX_PROCESSES: usize = 1 << 12;
const MAX_NOTES: usize = 1 << 15;

/// A call that moves a transfer on, whichever the transport.
enum Call {
    Post { since: Timestamp, number: Option<u64> },
    Receipt { drained: Timestamp },
    Acknowledgement { drained: Timestamp },
}

impl Call {
    #[inline]
    fn of(event: &Event) -> Option<(ConnectionId, Self)> {
        Some(match event.kind {
            EventKind::Post(Post { qp, since, chained: false, .. }) => {
                (qp, Self::Post { since, number: None })
            }
            EventKind::Completion(done) if done.is_receive() => {
                (done.qp, Self::Receipt { drained: done.drained })
            }
            EventKind::Completion(Completion { qp, drained, .. }) => {
                (qp, Self::Acknowledgement { drained })
            }
            EventKind::Mark(Mark { end, kind, number, since, .. }) => match kind {
                MarkKind::Sent | MarkKind::SentWithAck => {
                    (end, Self::Post { since, number: Some(number) })
                }
                MarkKind::Acknowledged => (end, Self::Acknowledgement { drained: since }),
                MarkKind::Received => (end, Self::Receipt { drained: since }),
            },
            EventKind::Message(Message { end, stage: Stage::Sent, since, .. }) => {
                (end, Self::Post { since, number: None })
            }
            // For all that is known, it arrived just now.
            EventKind::Message(Message { end, stage: Stage::Received, .. }) => {
                (end, Self::Receipt { drained: event.time })
            }
            _ => return None,
        })
    }
}

#[derive(Default)]
pub struct Impact {
    pub exchanges: Vec<Exchange>,
    /// For each queue pair, the place of its process in `exchanges`.
    exchange_of: Vec<u16>,
    exchange_by_pid: FxHashMap<Pid, u16>,
    /// Each process's threads that post, poll or consume.
    workers: FxHashMap<Pid, Vec<Tid>>,
    /// For each hop and the cause that took most of a step, the slowest such steps.
    pub slow_steps: FxHashMap<(usize, Cause), Slowest<MAX_SLOW_STEPS>>,
    pub launch_context: FxHashMap<Pid, LaunchContext>,
    pub endings: FxHashMap<Pid, ExitStatus>,
    pub thread_states: Vec<ThreadState>,
    pub stolen_ns: u64,
    pub busy_ms: Vec<(u16, u64)>,
}

impl Impact {
    pub fn note(&mut self, note: &Note, queues: &Queues) {
        match note {
            Note::Connection(declared) => {
                for qp in queues.qps.iter().skip(self.exchange_of.len()) {
                    if qp.is_kernel_tcp() {
                        self.exchange_of.push(u16::MAX);
                        continue;
                    }
                    let pid = qp.info.pid;
                    let (known, next) =
                        (self.exchange_by_pid.get(&pid).copied(), self.exchanges.len() as u16);
                    self.exchange_of.push(known.unwrap_or(next));
                    if known.is_none() && self.exchanges.len() < MAX_PROCESSES {
                        self.exchange_by_pid.insert(pid, next);
                        self.exchanges.push(Exchange::new(pid));
                    }
                }
                self.exchange(declared.id)
                    .filter(|_| !declared.from_start)
                    .into_iter()
                    .for_each(Exchange::lose_count);
            }
            Note::LaunchContext(found) if self.launch_context.len() < MAX_NOTES => {
                self.launch_context.insert(found.pid, found.clone());
            }
            Note::ExitStatus(ending) if self.endings.len() < MAX_NOTES => {
                _ = self.endings.insert(ending.pid, *ending)
            }
            Note::ThreadState(thread_state) if self.thread_states.len() < MAX_NOTES => {
                self.thread_states.push(thread_state.clone())
            }
            Note::CpuLoad { busy_ms } => self.busy_ms.clone_from(busy_ms),
            Note::Stolen { most_ms } => self.stolen_ns = most_ms.saturating_mul(1_000_000),
            _ => {}
        }
    }

    /// A pid that is used again no longer stands for a process that has ended.
    pub fn spawned(&mut self, event: &Event) {
        let pid = event.tid.as_process();
        if self.endings.get(&pid).is_some_and(|ending| ending.time < event.time) {
            self.endings.remove(&pid);
        }
    }

    #[inline]
    fn exchange(&mut self, qp: ConnectionId) -> Option<&mut Exchange> {
        self.exchanges.get_mut(usize::from(*self.exchange_of.get(qp.index())?))
    }

    /// Judges the stalls before a call. The queues are still as the thread left them.
    #[cold]
    pub fn resume(&mut self, event: &Event, thread: &mut Thread, queues: &Queues, ledger: &Ledger) {
        let (qp, idle_at, is_acknowledgement) = match event.kind {
            EventKind::Post(post) => (Some(post.qp), Timestamp::NEVER, false),
            EventKind::Handoff { qp } | EventKind::Flush { qp, .. } => {
                (Some(qp), Timestamp::NEVER, false)
            }
            EventKind::Completion(done) => (Some(done.qp), done.drained, !done.is_receive()),
            EventKind::Mark(mark) if mark.kind.is_send() => {
                (Some(mark.end), Timestamp::NEVER, false)
            }
            EventKind::Mark(mark) => {
                (Some(mark.end), mark.since, mark.kind == MarkKind::Acknowledged)
            }
            EventKind::BareCompletion { drained, .. } => (None, drained, false),
            EventKind::Message(message) if message.stage != Stage::Expected => {
                (Some(message.end), Timestamp::NEVER, message.stage == Stage::Left)
            }
            _ => return,
        };
        let qp = qp.and_then(|qp| queues.qps.get(qp.index()));
        // The GPU has had that data since the NIC wrote it.
        let is_receipt = matches!(event.kind, EventKind::Completion(_)) && !is_acknowledgement;
        if is_receipt && qp.is_some_and(|qp| qp.is_low_latency) {
            return thread.losses.doubt();
        }
        let backlog = |qp: &Qp| {
            ledger
                .backlog_ns(qp, queues)
                .max(qp.peer.map_or(0, |peer| ledger.backlog_ns(&queues[peer], queues)))
        };
        let busy_until = thread.calls.last_transfer + qp.map_or(0, backlog);
        let seen = qp.filter(|qp| qp.peer.is_some() || is_acknowledgement);
        let drained_from =
            seen.and_then(|qp| self.exchange(qp.info.id)).map(|exchange| exchange.last_offer);
        thread.losses.judge(&Resumption { time: event.time, idle_at, busy_until, drained_from });
    }

    /// Follows a call that `queues` has already taken in.
    #[inline]
    pub fn call(&mut self, event: &Event, threads: &mut Threads, queues: &Queues) -> Option<()> {
        if let EventKind::PostRecv { qp, .. } = event.kind
            && queues.begins_a_collective(queues.qps.get(qp.index())?)
        {
            self.exchange(qp)?.settle();
        }
        let (id, call) = Call::of(event)?;
        let qp = queues.qps.get(id.index())?;
        // A process cannot keep itself waiting.
        if queues.stays_in_process(qp) {
            return None;
        }
        match call {
            Call::Post { since: start, number } => {
                if let Some(peer) = qp.peer.and_then(|peer| self.exchange(peer)) {
                    peer.last_offer = event.time;
                    if qp.carries_data() {
                        peer.input(event.time, number)
                    } else {
                        peer.not_late_before(event.time)
                    }
                }
                let since = self
                    .exchange(id)
                    .filter(|_| qp.carries_data() && !qp.is_looped())?
                    .post(number)?;
                self.count_delay(id, true, (since, start), threads, event.tid);
            }
            Call::Receipt { drained } => {
                let woken =
                    threads.get(event.tid).map_or(Timestamp::NEVER, |thread| thread.last_woken);
                let own = self.exchange(id)?;
                // A lone receiver's data came no sooner than its last vain poll, or than it was woken.
                match qp.peer {
                    Some(_) => own.not_late_before(drained.max(woken)),
                    None => own.input(drained.max(woken), None),
                }
            }
            Call::Acknowledgement { drained } => self.exchange(qp.peer?)?.not_late_before(drained),
        }
        Some(())
    }

    /// Nothing that was owed before a gap, or before a window closed, can be timed.
    pub fn reset_pending(&mut self) {
        self.exchanges.iter_mut().for_each(Exchange::lose_count);
    }

    fn count_delay(
        &mut self,
        qp: ConnectionId,
        is_response: bool,
        (start, end): (Timestamp, Timestamp),
        threads: &mut Threads,
        tid: Tid,
    ) -> Option<()> {
        let Exchange { pid, counted_to, .. } = *self.exchange(qp).filter(|it| !it.is_starting())?;
        let start = start.max(counted_to);
        let mut ns = end.since(start);
        if ns >= NOTICEABLE_NS {
            let workers = self.workers.entry(pid).or_default();
            if !workers.contains(&tid) {
                let own = threads
                    .iter()
                    .filter(|thread| thread.pid == Some(pid) && thread.role != Role::Other);
                *workers = [tid].into_iter().chain(own.map(|thread| thread.tid)).take(64).collect();
            }
            let stalled = workers
                .iter()
                .filter_map(|tid| Some(threads.get(*tid)?.stalled_between(start, end)));
            ns -= stalled.max().unwrap_or(0).min(ns);
        }
        self.exchange(qp)?.count(is_response, (start, end), ns);
        Some(())
    }

    #[inline]
    pub fn step(
        &mut self,
        step: &Step,
        transfer: &Transfer,
        threads: &mut Threads,
        queues: &Queues,
    ) {
        if step.origin.is_some() {
            self.follow_collective(step, transfer, threads, queues);
        }
        if step.end.since(step.start.unwrap_or(Timestamp::FOREVER)) >= SLOW_STEP_NS
            && step.alpha() >= SLOW_STEP_NS
        {
            self.keep_if_slowest(step);
            self.count_absences(step, transfer, threads, queues);
        }
    }

    /// Steps are booked as they end, so a rank's first send comes after the inputs that it was late for.
    fn follow_collective(
        &mut self,
        step: &Step,
        transfer: &Transfer,
        threads: &mut Threads,
        queues: &Queues,
    ) -> Option<()> {
        let (origin, qp) = (step.origin?, &queues[transfer.qp]);
        let collective = origin.kind.zip(origin.sequence)?;
        let receiver =
            if transfer.basis == Basis::ReceiverOnly { Some(transfer.qp) } else { qp.peer };
        if queues.stays_in_process(qp) {
            return None;
        }
        if let Some((receiver, seen)) = receiver.and_then(|id| self.exchange(id)).zip(transfer.seen)
        {
            receiver
                .input_of(collective, seen.time - step.phases[Phase::Poll as usize].unwrap_or(0));
        }
        let Span { tid, start, .. } = transfer.posted?.call;
        let since = self.exchange(transfer.qp)?.post_of(collective, start)?;
        self.count_delay(transfer.qp, true, (since, start), threads, tid)
    }

    fn keep_if_slowest(&mut self, step: &Step) {
        let causes = Cause::ALL.into_iter().zip(step.causes.unwrap_or_default());
        let cause = causes
            .filter(|pair| pair.1 > 0)
            .max_by_key(|pair| pair.1)
            .map_or(Cause::Running, |pair| pair.0);
        if step.hop < MAX_HOPS_WITH_EVIDENCE {
            self.slow_steps.entry((step.hop, cause)).or_default().add(step, step.alpha());
        }
    }

    /// Only with both ends traced is it known when the data was there.
    fn count_absences(
        &mut self,
        step: &Step,
        transfer: &Transfer,
        threads: &mut Threads,
        queues: &Queues,
    ) -> Option<()> {
        let (sender, seen, posted) = (transfer.qp, transfer.seen?, transfer.posted?);
        let receiver = queues[sender].peer.filter(|_| {
            transfer.basis == Basis::OneWay && !queues.stays_in_process(&queues[sender])
        })?;
        let ending_at = |tid, end: Timestamp, phase: Phase| {
            Some(Span { tid, start: end - step.phases[phase as usize]?, end })
        };
        for (qp, span) in [
            (sender, ending_at(posted.call.tid, posted.call.start, Phase::Pickup)),
            (receiver, ending_at(seen.tid, seen.time, Phase::Poll)),
            (receiver, seen.handoff),
        ] {
            if let Some(span) = span.filter(|span| span.end.since(span.start) >= NOTICEABLE_NS) {
                self.count_delay(qp, false, (span.start, span.end), threads, span.tid);
            }
        }
        Some(())
    }
}
