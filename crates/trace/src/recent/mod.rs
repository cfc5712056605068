//! Keeps the last seconds of a trace in bounded memory, and gives them out as a whole trace.

mod earlier;
mod excerpt;
mod notes;
mod renumbering;
mod split;
mod threads;

use std::collections::VecDeque;
use std::io;
use std::sync::Arc;

pub use self::earlier::Earlier;
pub use self::excerpt::Excerpt;
use self::excerpt::Slice;
pub use self::notes::Totals;
pub use self::split::{Lane, MAX_JOBS, Split};
use super::{Block, Note};
use crate::Timestamp;

/// A note takes about as much memory as this many packed events.
const NOTE_WEIGHT: usize = 64;
/// What is kept from before a job's last transfer, so that its steps can be paired.
const LEAD_IN_NS: u64 = 500_000_000;

#[derive(Clone, Copy)]
pub struct Limits {
    pub span_ns: u64,
    /// Only a hung job's last transfers tell who owes whom, so they are kept for this long.
    pub silent_span_ns: u64,
    /// This overrides both spans. An event takes about two bytes.
    pub events: usize,
}

pub struct Recent {
    limits: Limits,
    slices: VecDeque<Arc<Slice>>,
    weight: usize,
    /// What the slices that have gone left standing.
    earlier: Earlier,
    /// The whole trace's start, and where the kept part begins if that is later.
    origin: Timestamp,
    cut: Option<Timestamp>,
    now: Timestamp,
    last_transfer: Timestamp,
    has_progress: bool,
    has_ended: bool,
}

impl Recent {
    pub fn new(limits: Limits) -> Self {
        Self {
            limits,
            slices: VecDeque::new(),
            weight: 0,
            earlier: Earlier::default(),
            origin: Timestamp::NEVER,
            cut: None,
            now: Timestamp::NEVER,
            last_transfer: Timestamp::NEVER,
            has_progress: false,
            has_ended: false,
        }
    }

    /// How much of the whole trace has come.
    pub fn elapsed_ns(&self) -> u64 {
        self.now.since(self.origin)
    }

    /// How far the trace has come, on its own clock.
    pub fn now(&self) -> Timestamp {
        self.now
    }

    pub fn has_ended(&self) -> bool {
        self.has_ended
    }

    /// Takes the trace's next block.
    pub fn push(&mut self, block: &Block) -> io::Result<()> {
        self.follow_time(block);
        let slice = Slice::pack(block, self.now)?;
        self.weight += slice.weight;
        self.slices.push_back(slice.into());
        while self.slices.len() > 1
            && self.slices.front().is_some_and(|oldest| self.can_do_without(oldest))
            && let Some(oldest) = self.slices.pop_front()
        {
            self.forget(&oldest)?;
        }
        Ok(())
    }

    pub fn excerpt(&self) -> Excerpt {
        let opening = self.cut.map(|start| self.earlier.restated(start));
        Excerpt {
            start: self.cut.unwrap_or(self.origin),
            end: self.now,
            elapsed_ns: self.elapsed_ns(),
            closing: Vec::new(),
            opening,
            totals: self.earlier.totals(),
            slices: self.slices.iter().cloned().collect(),
        }
    }

    fn follow_time(&mut self, block: &Block) {
        self.has_progress |= block.notes.iter().any(|note| matches!(note, Note::Progress { .. }));
        for note in &block.notes {
            let reached = match *note {
                Note::Start(ref start) => {
                    self.origin = start.time;
                    start.time
                }
                Note::End { time } => {
                    self.has_ended = true;
                    time
                }
                Note::Progress { watermark, .. } => watermark,
                // The clock runs ahead of the events, so it serves only while there is none.
                Note::Clock { time, .. } if !self.has_progress => time,
                _ => continue,
            };
            self.now = self.now.max(reached);
        }
        for event in &block.events {
            self.now = self.now.max(event.time);
            if event.kind.moves_a_transfer() {
                self.last_transfer = event.time;
            }
        }
    }

    fn can_do_without(&self, oldest: &Slice) -> bool {
        let age = self.now.since(oldest.end);
        let leads_into_silence = self.last_transfer > self.cut.unwrap_or(Timestamp::NEVER)
            && self.last_transfer < oldest.end + LEAD_IN_NS;
        let Limits { span_ns, silent_span_ns, events } = self.limits;
        self.weight > events || age >= span_ns && (!leads_into_silence || age >= silent_span_ns)
    }

    fn forget(&mut self, slice: &Slice) -> io::Result<()> {
        (self.weight, self.cut) = (self.weight - slice.weight, Some(slice.end));
        slice.notes.iter().for_each(|note| self.earlier.note(note));
        slice.unpack(&mut Block::default(), |block| {
            block.events.iter().for_each(|event| self.earlier.event(event));
            Ok(())
        })?;
        self.earlier.expire(slice.end);
        Ok(())
    }
}
