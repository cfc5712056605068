//! From events to a report, in one pass and bounded memory. `docs/ledger.md` gives the rules.
//!
//! `pairing` turns calls into transfers, `threads` turns the scheduler's events into timelines,
//! and `ledger` joins the two into steps. `placement` adds where each thing was, and `impact`
//! what each delay cost. Nothing here
//! touches the system.

mod capture_state;
pub mod cluster;
pub mod detail;
mod flight;
mod histogram;
mod hops;
mod impact;
pub mod jobs;
mod latest;
mod ledger;
pub mod live;
mod names;
mod nccl;
mod pairing;
mod placement;
mod port_use;
mod ranks;
pub mod replay;
pub mod report;
mod scheduler;
pub mod series;
mod summary;
mod terms;
#[cfg(test)]
mod tests;
mod threads;
mod timeline;

use std::io::{self, Read};

use commprobe_abi::nccl::state::RECV_FLUSH_WAIT;

use self::capture_state::CaptureState;
pub use self::histogram::{LONGEST_NS, SIGNIFICANT_DIGITS};
use self::hops::Hops;
use self::impact::Impact;
use self::ledger::{Ledger, Step};
use self::names::Names;
use self::nccl::Nccl;
use self::pairing::{Pairing, Transfer};
use self::placement::Placement;
use self::ranks::Ranks;
use self::report::{Report, StepEntry};
use self::scheduler::Scheduler;
pub use self::scheduler::TICK;
pub use self::terms::{Basis, Cause, Phase};
use self::threads::Threads;
use crate::trace::{Block, Completion, Event, Note, Probe, Reader, What};

#[derive(Default)]
pub struct Analyser {
    capture: CaptureState,
    names: Names,
    ranks: Ranks,
    threads: Threads,
    scheduler: Scheduler,
    nccl: Nccl,
    pairing: Pairing,
    ledger: Ledger,
    hops: Hops,
    placement: Placement,
    impact: Impact,
    /// Holds each finished step until the caller takes it, if the caller wants them.
    listed: Option<Vec<(Step, Transfer)>>,
}

impl Analyser {
    /// One that keeps each finished step until it is taken.
    fn listing() -> Self {
        Self { listed: Some(Vec::new()), ..Self::default() }
    }

    pub fn note(&mut self, note: &Note) {
        self.capture.note(note);
        self.names.note(note);
        self.ranks.note(note);
        self.nccl.note(note);
        if let Note::QueuePair(queue_pair) = note {
            self.pairing.declare(queue_pair, self.capture.start.time);
        }
        self.impact.note(note, self.pairing.queues());
        self.placement.note(note, self.pairing.queues().qps.len());
    }

    #[inline]
    pub fn event(&mut self, event: &Event) {
        self.capture.last_event = self.capture.last_event.max(event.time);
        match event.what {
            What::Switch { .. }
            | What::Wake { .. }
            | What::Migrate { .. }
            | What::Irq { .. }
            | What::Hiccup { .. }
            | What::Exit
            | What::Found { .. }
            | What::SchedGap { .. } => self.scheduler.event(event, &mut self.threads, &self.names),
            What::Setup { since } => {
                self.threads.get_or_add(event.tid, &self.names).set_up(since, event.time)
            }
            What::Spawn => {
                self.impact.spawned(event);
                self.scheduler.event(event, &mut self.threads, &self.names);
            }
            What::Collective(_) | What::ProxyOp(_) | What::StepState { .. } => {
                let pid = self.threads.count_callback(event, &self.names);
                self.nccl.event(event, pid, &mut self.ranks);
                if let What::StepState { op, step, state: RECV_FLUSH_WAIT, bytes } = event.what {
                    self.pairing.tell_size(event.tid, (op, step), bytes);
                    self.book_transfers();
                }
            }
            What::Allowed { .. }
            | What::NumaScan { .. }
            | What::NumaMove { .. }
            | What::Registration { .. }
            | What::Sum { .. } => self.placement.event(event, &mut self.threads, &self.names),
            What::Window { open } => {
                let opened =
                    std::mem::replace(&mut self.capture.window_opened, open.then_some(event.time));
                self.impact.forget_debts();
                self.pairing.forget_uprobes(event.time);
                self.book_transfers();
                self.threads.pause_probed(self.pairing.queues(), opened);
            }
            _ if self.is_outside_window(event) => {}
            What::VerbsGap { .. } => {
                self.impact.forget_debts();
                self.pairing.event(event, &mut self.nccl);
                self.book_transfers();
            }
            _ => {
                let Self { threads, impact, pairing, ledger, .. } = self;
                let thread = threads.get_or_add(event.tid, &self.names);
                scheduler::seen_running(thread, event.time);
                if thread.losses.has_unjudged() {
                    impact.resume(event, thread, pairing.queues(), ledger);
                }
                thread.count_call(event, &self.names);
                self.placement.count_call(event);
                pairing.event(event, &mut self.nccl);
                impact.call(event, threads, pairing.queues());
                self.book_transfers();
            }
        }
    }

    /// While probes are being attached or detached, only some of a transfer's calls are seen.
    #[inline]
    fn is_outside_window(&self, event: &Event) -> bool {
        let (qp, since) = match event.what {
            _ if self.capture.windows.is_none() => return false,
            What::Post(post) => (post.qp, post.since),
            What::PostRecv { qp, .. } | What::Completion(Completion { qp, .. }) => (qp, event.time),
            _ => return false,
        };
        let qp = self.pairing.queues().qps.get(qp as usize);
        qp.is_some_and(|qp| qp.info.probe == Probe::Uprobe)
            && self.capture.window_opened.is_none_or(|opened| since < opened)
    }

    #[inline]
    fn book_transfers(&mut self) {
        while let Some(transfer) = self.pairing.next_transfer() {
            let queues = self.pairing.queues();
            let hop = self.hops.index(transfer.qp, transfer.basis);
            let mut step =
                self.ledger.step(hop, &transfer, queues, &mut self.threads, &self.capture);
            step.origin =
                transfer.label.and_then(|label| self.nccl.book(label, &step, transfer.basis));
            self.impact.step(&step, &transfer, &mut self.threads, queues);
            self.hops.add(&step, self.placement.side(&transfer, queues));
            if let Some(listed) = &mut self.listed {
                listed.push((step, transfer));
            }
        }
    }

    /// Ends the trace: books the transfers and stalls that are still open.
    fn close(&mut self) {
        self.scheduler.close(self.capture.end(), &mut self.threads, &self.names);
        self.threads.iter_mut().for_each(|thread| thread.losses.close(self.capture.end()));
        self.pairing.close();
        self.book_transfers();
    }

    fn feed(&mut self, block: &Block) {
        block.notes.iter().for_each(|note| self.note(note));
        block.events.iter().for_each(|event| self.event(event));
    }
}

pub fn report(mut reader: Reader<impl Read + Send>) -> io::Result<Report> {
    let mut analyser = Analyser::default();
    reader.each_block(|block| analyser.feed(block))?;
    analyser.close();
    Ok(summary::report(&analyser, reader.damage()))
}

/// The steps of notes and events that are in no trace.
pub fn steps_of(block: &Block) -> Vec<StepEntry> {
    let mut analyser = Analyser::listing();
    analyser.feed(block);
    analyser.close();
    analyser.listed.iter().flatten().map(|(step, _)| summary::step(&analyser, step)).collect()
}

/// Gives every step to `visit`, in the order in which they ended.
pub fn each_step(
    mut reader: Reader<impl Read>,
    mut visit: impl FnMut(StepEntry) -> io::Result<()>,
) -> io::Result<()> {
    let mut analyser = Analyser::listing();
    let (mut block, mut more) = (Block::default(), true);
    while more {
        more = reader.next_block(&mut block)?;
        if more {
            analyser.feed(&block)
        } else {
            analyser.close()
        }
        for (step, _) in analyser.listed.replace(Vec::new()).unwrap_or_default() {
            visit(summary::step(&analyser, &step))?;
        }
    }
    Ok(())
}
