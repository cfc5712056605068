//! Splits each transfer's α twice: by phase, and by what the responsible thread was doing.

mod tcp;

use commprobe_report::{Cause, Phase, add};
use commprobe_trace::{PathKind, Probe, Timestamp};

use super::capture_state::CaptureState;
use super::flight::{Baseline, PortHistory, SMALL_BYTES, Split, Transit};
use super::names::CulpritId;
use super::nccl::Origin;
use super::pairing::{Load, Qp, Queues, Seen, Span, Transfer};
use super::port_use::PortUse;
use super::threads::{Occupancy, Threads};

#[derive(Clone, Copy, Debug, Default)]
pub struct Step {
    pub hop: usize,
    pub start: Option<Timestamp>,
    pub end: Timestamp,
    pub bytes: Option<u64>,
    pub phases: [Option<u64>; Phase::COUNT],
    /// Absent without the scheduler's events.
    pub causes: Option<[u64; Cause::COUNT]>,
    /// Who took the longest stretch and how long that was, if it was a tenth of α or more.
    pub culprit: Option<(CulpritId, Cause, u64)>,
    pub size_ns: u64,
    pub queued_ns: u64,
    /// For the receiver to ask for it, which is no latency of the hop's.
    pub waited_ns: u64,
    /// Its completion was seen, so its α is comparable with the hop's other steps.
    pub complete: bool,
    pub estimated: bool,
    pub perturbed: bool,
    pub origin: Option<Origin>,
}

impl Step {
    #[inline]
    pub fn alpha(&self) -> u64 {
        self.phases.iter().flatten().sum()
    }
}

#[derive(Default)]
pub struct Ledger {
    baselines: Vec<Baseline>,
    ports: Vec<PortHistory>,
    pub port_uses: Vec<PortUse>,
    /// When each hop's latest message arrived.
    last_messages: Vec<Timestamp>,
    /// What a small send and its read usually take on each hop.
    usual_tcp: Vec<[Baseline; 2]>,
}

/// Builds a step from intervals that follow one another, so that none is counted twice.
struct Entries<'a> {
    step: &'a mut Step,
    threads: &'a mut Threads,
    /// The proxy whose wall time this step counts towards.
    occupancy: Occupancy,
    /// How much of a stamped call is the probe's doing.
    probe_ns: u64,
}

#[inline]
fn slot<T: Default>(all: &mut Vec<T>, index: usize) -> &mut T {
    if index >= all.len() {
        all.resize_with(index + 1, T::default);
    }
    &mut all[index]
}

impl Ledger {
    /// Fills in a step that has only its hop and its size.
    #[inline]
    pub fn book(
        &mut self,
        step: &mut Step,
        transfer: &Transfer,
        queues: &Queues,
        threads: &mut Threads,
        capture: &CaptureState,
    ) {
        let (qp, hop) = (&queues[transfer.qp], step.hop);
        let path = qp.info.kind();
        let owner =
            transfer.posted.map(|posted| posted.call.tid).or(transfer.seen.map(|seen| seen.tid));
        let Some(owner) = owner.filter(|_| transfer.bytes != Some(0)) else { return };
        step.causes = capture.sees_scheduler.then_some([0; Cause::COUNT]);
        step.estimated = transfer.guessed;
        step.perturbed = qp.info.probe == Probe::Uprobe;
        let occupancy = threads.get(owner).map(|thread| thread.occupancy).unwrap_or_default();
        let probe_ns = capture.cost(qp.info.probe).map_or(0, |cost| cost.call_ns);
        let mut entries = Entries { step, threads, occupancy, probe_ns };

        if path == PathKind::KernelTcp {
            self.book_tcp(&mut entries, transfer);
            return entries.finish();
        }
        if let Some(posted) = &transfer.posted {
            if let Some(ready) = posted.ready {
                let start = ready.min(posted.call.start);
                entries.book(Phase::Pickup, Span { start, end: posted.call.start, ..posted.call });
            }
            // The data can arrive while the call is still returning, which then delays nothing.
            let end = transfer.seen.map_or(posted.call.end, |seen| seen.time.min(posted.call.end));
            entries.book(Phase::Doorbell, Span { end, ..posted.call });
        }
        if let Some(seen) = transfer.seen.filter(|_| path == PathKind::NcclNet) {
            self.book_message(&mut entries, transfer, &seen);
        } else if let Some(seen) = &transfer.seen {
            self.book_arrival(&mut entries, transfer, seen, qp);
            for (phase, span) in [(Phase::Flush, seen.flush), (Phase::Handoff, seen.handoff)] {
                span.into_iter().for_each(|span| entries.book(phase, span));
            }
        }
        if matches!(path, PathKind::Verbs | PathKind::Tcp) {
            let usual_flight = || slot(&mut self.baselines, hop).get();
            slot(&mut self.port_uses, qp.port).add(transfer, usual_flight);
        }
        if let Some(thread) = entries.threads.get(owner) {
            thread.occupancy = entries.occupancy;
        }
        entries.finish()
    }

    /// How long the port needs for what is outstanding on it, where that can be told.
    pub fn backlog_ns(&self, qp: &Qp, queues: &Queues) -> u64 {
        let learned = self.ports.get(qp.port).and_then(PortHistory::ns_per_byte);
        let nominal =
            qp.info.bytes_per_second.filter(|rate| *rate > 0).map(|rate| 1e9 / rate as f64);
        (learned.or(nominal).unwrap_or(0.0) * queues.outstanding_bytes(qp) as f64) as u64
    }

    #[inline]
    fn book_arrival(&mut self, entries: &mut Entries, transfer: &Transfer, seen: &Seen, qp: &Qp) {
        // A lone receiver has only its own post to measure from.
        let start = if transfer.posted.is_some() { entries.step.end } else { seen.expected };
        let latest = seen.time.max(start);
        let earliest = seen.drained.clamp(start, latest);
        if earliest == Timestamp::NEVER {
            return;
        }
        let is_sized = !qp.info.in_memory && transfer.posted.is_some();
        let transit = Transit {
            start: if start == Timestamp::NEVER { earliest } else { start },
            earliest,
            latest,
            woken: entries
                .threads
                .get(seen.tid)
                .map_or(Timestamp::NEVER, |thread| thread.last_woken),
            bytes: transfer.bytes.filter(|_| is_sized).unwrap_or(0),
            load: transfer.posted.filter(|_| is_sized).map_or(Load::Idle, |posted| posted.load),
            bytes_per_second: qp.info.bytes_per_second.filter(|rate| *rate > 0),
            probe_ns: entries.probe_ns,
        };
        let baseline = slot(&mut self.baselines, entries.step.hop);
        let mut unused = PortHistory::default();
        let port = if is_sized { slot(&mut self.ports, qp.port) } else { &mut unused };
        let split = transit.split(baseline, port);
        if transfer.posted.is_some() {
            entries.book_transit(&split);
        }
        entries.book(Phase::Poll, Span { tid: seen.tid, start: split.arrival, end: latest });
        entries.step.estimated |= split.estimated;
        entries.step.complete = true;
    }

    /// The proxies move a message themselves: the sender's until it has left, and then the
    /// receiver's. No poll is seen, so all that is one flight, in which their stalls count.
    fn book_message(&mut self, entries: &mut Entries, transfer: &Transfer, seen: &Seen) {
        let Some(posted) = transfer.posted else {
            entries.step.end = seen.time;
            return;
        };
        let (hop, sent, end) =
            (entries.step.hop, entries.step.end, seen.time.max(entries.step.end));
        let asked = seen.expected.clamp(sent, end);
        let start = std::mem::replace(slot(&mut self.last_messages, hop), end).clamp(asked, end);
        let last_stall = || Some(entries.threads.get(posted.call.tid)?.timeline.latest());
        let left = Some(posted.left).filter(|time| *time != Timestamp::NEVER).or_else(last_stall);
        let left = left.unwrap_or(start).clamp(start, end);
        let stalled = entries.book_stalls(Span { start, end: left, ..posted.call })
            + entries.book_stalls(Span { tid: seen.tid, start: left, end });

        let (baseline, ran) = (slot(&mut self.baselines, hop), end.since(start) - stalled);
        let is_small = transfer.bytes.is_none_or(|bytes| bytes <= SMALL_BYTES);
        if is_small {
            baseline.learn([ran; 2]);
        }
        let running = if is_small { Some(ran) } else { baseline.get().map(|usual| usual.min(ran)) };
        let flight = running.map(|ns| ns + stalled).or((stalled > 0).then_some(stalled));
        entries.step.phases[Phase::Flight as usize] = flight;
        if let Some(causes) = &mut entries.step.causes {
            causes[Cause::Running as usize] += running.unwrap_or(0);
        }
        entries.advance(start, start + flight.unwrap_or(0), |o| &mut o.alpha_ns);
        let (from, to) = entries.advance(start, end, |o| &mut o.bytes_ns);
        let step = &mut entries.step;
        (step.waited_ns, step.queued_ns, step.size_ns) =
            (asked.since(sent), start.since(asked), to.since(from));
        (step.estimated, step.complete) = (true, true);
    }
}

impl Entries<'_> {
    #[inline(always)]
    fn finish(self) {
        if self.step.culprit.is_some_and(|(.., ns)| ns < self.step.alpha() / 10) {
            self.step.culprit = None;
        }
    }

    // Inlining it at each call makes the report markedly slower.
    #[inline(never)]
    fn book(&mut self, phase: Phase, span: Span) {
        let (start, end) = self.advance(span.start, span.end, |o| &mut o.alpha_ns);
        self.step.phases[phase as usize] = Some(end.since(start));
        let running = end.since(start) - self.book_stalls(Span { start, end, ..span });
        let Some(causes) = &mut self.step.causes else { return };
        let is_probed = matches!(phase, Phase::Doorbell | Phase::Poll);
        let tracer = if is_probed { running.min(self.probe_ns) } else { 0 };
        causes[Cause::Tracer as usize] += tracer;
        causes[Cause::Running as usize] += running - tracer;
    }

    /// Gives for how long the thread was not running.
    #[inline(always)]
    fn book_stalls(&mut self, Span { tid, start, end }: Span) -> u64 {
        let Some((causes, thread)) = self.step.causes.as_mut().zip(self.threads.get(tid)) else {
            return 0;
        };
        let mut stalled = 0;
        thread.timeline.overlaps(start, end, |stretch| {
            let ns = stretch.end.since(stretch.start);
            stalled += ns;
            causes[stretch.cause as usize] += ns;
            if let Some(culprit) = stretch.culprit
                && self.step.culprit.is_none_or(|longest| ns > longest.2)
            {
                self.step.culprit = Some((culprit, stretch.cause, ns));
            }
        });
        stalled
    }

    /// No thread is responsible for a flight, so it counts as `running`. It is booked before the
    /// size term, because in a full pipeline it overlaps the previous step.
    #[inline]
    fn book_transit(&mut self, split: &Split) {
        let start = self.step.end;
        if let Some(flight) = split.flight {
            self.advance(start, start + flight, |o| &mut o.alpha_ns);
            self.step.phases[Phase::Flight as usize] = Some(flight);
            if let Some(causes) = &mut self.step.causes {
                causes[Cause::Running as usize] += flight;
            }
        }
        self.advance(start, split.arrival, |o| &mut o.bytes_ns);
        (self.step.size_ns, self.step.queued_ns) = (split.size, split.queued);
    }

    /// Moves the step's end over an interval, and gives the part of it that was not yet booked.
    #[inline(always)]
    fn advance(
        &mut self,
        start: Timestamp,
        end: Timestamp,
        share: fn(&mut Occupancy) -> &mut u64,
    ) -> (Timestamp, Timestamp) {
        let start = start.max(self.step.end);
        let end = end.max(start);
        self.step.start.get_or_insert(start);
        self.step.end = end;
        self.occupancy.first.get_or_insert(start);
        let uncovered = end.since(start.max(self.occupancy.frontier));
        add(share(&mut self.occupancy), uncovered);
        self.occupancy.frontier = self.occupancy.frontier.max(end);
        (start, end)
    }
}
