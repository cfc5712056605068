//! Reads the blocks of formats 1 and 2 as those of format 3.
//!
//! Those wrote a connection that only NCCL's profiler showed as a pair of made-up queue pairs, and
//! its messages as verbs calls. Each such call follows the step's state that it was made from.

use commprobe_abi::verbs::WC_RECV;
use rustc_hash::{FxHashMap, FxHashSet};

use super::{Block, Event, Message, NetEnd, Note, Probe, QpId, QueuePair, Stage, What};

const LIMIT: usize = 1 << 17;

#[derive(Default)]
pub struct Migration {
    net_ends: FxHashSet<QpId>,
    /// Each thread's latest operation and step.
    steps: FxHashMap<u32, (u32, u32)>,
}

impl Migration {
    pub fn apply(&mut self, block: &mut Block) {
        for note in &mut block.notes {
            if let Note::QueuePair(declared) = note {
                self.declare(declared);
            }
        }
        if !self.net_ends.is_empty() {
            block.events.retain_mut(|event| self.convert(event));
        }
    }

    fn declare(&mut self, declared: &mut QueuePair) {
        declared.pairs_by_number = declared.address.is_none();
        if declared.probe == Probe::Plugin && self.net_ends.len() < LIMIT {
            let (number, _) = (std::mem::take(&mut declared.number), declared.peer_number.take());
            let connection = format!("{}/{}", NetEnd::DEVICE, number >> 1);
            declared.net = Some(NetEnd { connection, sends: number & 1 == 1 });
            self.net_ends.insert(declared.id);
        }
    }

    /// Gives whether the event stays.
    fn convert(&mut self, event: &mut Event) -> bool {
        let (end, stage, bytes, since) = match event.what {
            What::StepState { op, step, .. } if self.steps.len() < LIMIT => {
                self.steps.insert(event.tid, (op, step));
                return true;
            }
            What::Label { qp, .. } | What::Flush { qp, .. } => return !self.net_ends.contains(&qp),
            What::Post(post) => (post.qp, Stage::Sent, Some(post.bytes), post.since),
            What::PostRecv { qp, .. } => (qp, Stage::Expected, None, 0),
            What::Completion(done) if u32::from(done.opcode) & WC_RECV != 0 => {
                (done.qp, Stage::Received, Some(done.bytes), 0)
            }
            What::Completion(done) => (done.qp, Stage::Left, None, 0),
            _ => return true,
        };
        if self.net_ends.contains(&end) {
            let (op, step) = self.steps.get(&event.tid).copied().unwrap_or_default();
            event.what = What::Message(Message { end, stage, op, step, bytes, since });
        }
        true
    }
}
