//! Reads the blocks of older formats as those of the present one.
//!
//! Formats 1 to 3 wrote the built-in collectives' marks as verbs calls. Formats 1 and 2 also wrote
//! a connection that only NCCL's profiler showed as a pair of made-up queue pairs, and its messages
//! as verbs calls. Each such call follows the step's state that it was made from.

use rustc_hash::{FxHashMap, FxHashSet};

use super::{
    Block, Connection, ConnectionId, Event, EventKind, Mark, MarkKind, Message, NetEnd, Note, Post,
    Probe, Stage,
};
use crate::{Tid, Timestamp};

const MAX_ENTRIES: usize = 1 << 17;

/// Before version 4, only this detail told that a source had been ready.
const STANDING_BY: &str = "no process needed them";

#[derive(Default)]
pub struct Migration {
    version: usize,
    marked: FxHashSet<ConnectionId>,
    net_ends: FxHashSet<ConnectionId>,
    /// Each thread's latest operation and step.
    steps: FxHashMap<Tid, (u32, u32)>,
}

impl Migration {
    pub fn from_version(version: usize) -> Option<Self> {
        (version < 4).then(|| Self { version, ..Self::default() })
    }

    pub fn is_before_3(&self) -> bool {
        self.version < 3
    }

    pub fn apply(&mut self, block: &mut Block) {
        for note in &mut block.notes {
            match note {
                Note::Connection(declared) => self.declare(declared),
                Note::Source(source) => source.is_standing_by = source.detail == STANDING_BY,
                _ => {}
            }
        }
        if !self.net_ends.is_empty() {
            block.events.retain_mut(|event| self.convert(event));
        }
        if !self.marked.is_empty() {
            for event in &mut block.events {
                event.kind = self.as_mark(event.kind).map_or(event.kind, EventKind::Mark);
            }
        }
    }

    fn as_mark(&self, kind: EventKind) -> Option<Mark> {
        let mark = match kind {
            EventKind::Post(Post { qp: end, wr_id: number, bytes, since, signalled, .. }) => {
                let kind = if signalled { MarkKind::SentWithAck } else { MarkKind::Sent };
                Mark { end, kind, number, bytes, since }
            }
            EventKind::Completion(done) => {
                let kind =
                    if done.is_receive() { MarkKind::Received } else { MarkKind::Acknowledged };
                Mark {
                    end: done.qp,
                    kind,
                    number: done.wr_id,
                    bytes: done.bytes,
                    since: done.drained,
                }
            }
            _ => return None,
        };
        self.marked.contains(&mark.end).then_some(mark)
    }

    fn declare(&mut self, declared: &mut Connection) {
        if declared.probe == Probe::Marks && self.marked.len() < MAX_ENTRIES {
            self.marked.insert(declared.id);
        }
        if !self.is_before_3() {
            return;
        }
        declared.pairs_by_number = declared.address.is_none();
        if declared.probe == Probe::Plugin && self.net_ends.len() < MAX_ENTRIES {
            let (number, _) = (std::mem::take(&mut declared.number), declared.peer_number.take());
            let connection = format!("{}/{}", NetEnd::DEVICE, number >> 1);
            declared.net = Some(NetEnd { connection, sends: number & 1 == 1 });
            self.net_ends.insert(declared.id);
        }
    }

    /// Gives whether the event stays.
    fn convert(&mut self, event: &mut Event) -> bool {
        let (end, stage, bytes, since) = match event.kind {
            EventKind::StepState { op, step, .. } if self.steps.len() < MAX_ENTRIES => {
                self.steps.insert(event.tid, (op, step));
                return true;
            }
            EventKind::Label { qp, .. } | EventKind::Flush { qp, .. } => {
                return !self.net_ends.contains(&qp);
            }
            EventKind::Post(post) => (post.qp, Stage::Sent, Some(post.bytes), post.since),
            EventKind::PostRecv { qp, .. } => (qp, Stage::Expected, None, Timestamp::NEVER),
            EventKind::Completion(done) if done.is_receive() => {
                (done.qp, Stage::Received, Some(done.bytes), Timestamp::NEVER)
            }
            EventKind::Completion(done) => (done.qp, Stage::Left, None, Timestamp::NEVER),
            _ => return true,
        };
        if self.net_ends.contains(&end) {
            let (op, step) = self.steps.get(&event.tid).copied().unwrap_or_default();
            event.kind = EventKind::Message(Message { end, stage, op, step, bytes, since });
        }
        true
    }
}
