//! How long each process of one trace spent in each collective that NCCL's profiler named.

use std::collections::{BTreeMap, VecDeque};

use commprobe_analysis::ledger::Step;
use commprobe_analysis::nccl::Nccl;
use commprobe_trace::{CollectiveKind, Pid};
use rustc_hash::FxHashMap;

use super::store::{List, Stamp, Store};

/// For each process. Collectives of different communicators run at the same time.
const OPEN_AT_ONCE: usize = 16;

struct Open {
    kind: u32,
    sequence: u32,
    first_post: Option<u64>,
    last_receipt: Option<u64>,
    bytes: u64,
}

/// Collectives of one process that should take about equally long.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub struct Shape {
    pub pid: Pid,
    pub kind: u32,
    /// Grows by one for each 9 % more bytes.
    pub size_class: u16,
}

#[derive(Default)]
pub struct Spans {
    /// Each stamp has the last receipt, the time since the first post, and the sequence number.
    pub ended: BTreeMap<Shape, List>,
    pub kinds: Vec<CollectiveKind>,
    open: FxHashMap<Pid, VecDeque<Open>>,
}

impl Spans {
    #[inline]
    pub fn post(&mut self, pid: Pid, step: &Step, time: u64, store: &Store) {
        if let Some(open) = self.open(pid, step, store) {
            open.first_post = Some(open.first_post.map_or(time, |first| first.min(time)));
            open.bytes = open.bytes.saturating_add(step.bytes.unwrap_or(0));
        }
    }

    #[inline]
    pub fn receipt(&mut self, pid: Pid, step: &Step, time: u64, store: &Store) {
        if let Some(open) = self.open(pid, step, store) {
            open.last_receipt = open.last_receipt.max(Some(time));
        }
    }

    #[inline]
    fn open(&mut self, pid: Pid, step: &Step, store: &Store) -> Option<&mut Open> {
        let (kind, sequence) = step.origin.and_then(|origin| origin.kind.zip(origin.sequence))?;
        let own = self.open.entry(pid).or_default();
        if let Some(at) = own.iter().rposition(|it| (it.kind, it.sequence) == (kind, sequence)) {
            return own.get_mut(at);
        }
        if own.len() == OPEN_AT_ONCE {
            end(&mut self.ended, pid, &own.pop_front()?, store);
        }
        own.push_back(Open { kind, sequence, first_post: None, last_receipt: None, bytes: 0 });
        own.back_mut()
    }

    pub fn close(&mut self, nccl: &Nccl, store: &Store) {
        for (pid, own) in self.open.drain() {
            own.iter().for_each(|open| _ = end(&mut self.ended, pid, open, store));
        }
        self.kinds = nccl.kinds.iter().map(|kind| kind.description.clone()).collect();
    }
}

fn end(ended: &mut BTreeMap<Shape, List>, pid: Pid, open: &Open, store: &Store) -> Option<()> {
    let time = open.last_receipt?;
    let length = u32::try_from(time.saturating_sub(open.first_post?)).unwrap_or(u32::MAX);
    let shape =
        Shape { pid, kind: open.kind, size_class: (8.0 * (open.bytes as f64).log2()) as u16 };
    ended.entry(shape).or_default().push(Stamp { time, extras: [length, open.sequence] }, store);
    Some(())
}
