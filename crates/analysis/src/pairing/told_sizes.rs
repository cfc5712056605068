//! Takes a lone receiver's sizes from NCCL's profiler, where its completions do not show them.
//!
//! NCCL tells a step's size just after its last completion, so the transfer waits for it.

use std::collections::VecDeque;

use commprobe_abi::chain::MAX_GROUP;
use commprobe_trace::Tid;
use rustc_hash::FxHashMap;

use super::{Label, Transfer};
use crate::latest::Latest;

/// NCCL splits a transfer over its queue pairs at multiples of this.
const ALIGNMENT: u64 = 128;
const MAX_HELD: usize = 256;
const MAX_THREADS: usize = 1 << 12;

/// The latest first.
type Sizes = [Option<u32>; MAX_GROUP];

#[derive(Clone, Copy, Default)]
struct Receive {
    /// One for each queue pair that it was posted on.
    parts: u32,
    /// How many steps it takes at once. It is labelled as the last of them.
    steps: usize,
    sizes: Option<Sizes>,
}

impl Receive {
    fn bytes_in(&self, parts: u32) -> Option<u64> {
        let share = |size: u64| {
            let chunk = size.div_ceil(self.parts.into()).next_multiple_of(ALIGNMENT);
            let own = (0..self.parts).filter(|part| parts >> part & 1 == 1);
            own.map(|part| size.saturating_sub(chunk * u64::from(part)).min(chunk)).sum::<u64>()
        };
        (self.parts <= u32::BITS).then_some(())?;
        self.sizes?.iter().take(self.steps.max(1)).map(|size| Some(share((*size)?.into()))).sum()
    }
}

#[derive(Default)]
pub struct ToldSizes {
    /// By operation and step.
    receives: Latest<(u32, u32), Receive>,
    by_thread: FxHashMap<Tid, Sizes>,
    held: VecDeque<Transfer>,
    is_closed: bool,
}

impl ToldSizes {
    pub fn add_part(&mut self, label: Label) -> Label {
        let key = (label.op, label.step);
        if self.receives.get(&key).is_none_or(|known| known.sizes.is_some()) {
            self.receives.insert(key, Receive::default());
        }
        let Some(receive) = self.receives.get(&key) else { return label };
        let parts = 1u32.checked_shl(receive.parts).unwrap_or(u32::MAX);
        receive.parts = receive.parts.saturating_add(1);
        Label { parts, ..label }
    }

    pub fn group(&mut self, label: Label, steps: u32) {
        if let Some(receive) = self.receives.get(&(label.op, label.step)) {
            receive.steps = steps as usize;
        }
    }

    #[inline]
    pub fn tell(
        &mut self,
        tid: Tid,
        key: (u32, u32),
        bytes: Option<u32>,
        done: &mut VecDeque<Transfer>,
    ) {
        if self.by_thread.len() == MAX_THREADS {
            self.by_thread.clear();
        }
        let sizes = self.by_thread.entry(tid).or_default();
        sizes.rotate_right(1);
        sizes[0] = bytes;
        let Some(receive) = self.receives.get(&key) else { return };
        receive.sizes = Some(*sizes);
        self.held.retain(|held| {
            let is_told = held.label.is_some_and(|label| (label.op, label.step) == key);
            done.extend(is_told.then_some(*held));
            !is_told
        });
    }

    /// Gives a transfer that is to be booked now.
    pub fn size_or_hold(&mut self, transfer: Transfer) -> Option<Transfer> {
        let Some(label) = transfer.label.filter(|label| label.parts != 0) else {
            return Some(transfer);
        };
        match self.receives.get(&(label.op, label.step)) {
            Some(Receive { sizes: None, .. }) if !self.is_closed => {
                self.held.push_back(transfer);
                let is_full = self.held.len() > MAX_HELD;
                self.held.pop_front_if(|_| is_full)
            }
            receive => Some(Transfer {
                bytes: receive.and_then(|it| it.bytes_in(label.parts)),
                ..transfer
            }),
        }
    }

    pub fn close(&mut self, done: &mut VecDeque<Transfer>) {
        self.is_closed = true;
        done.append(&mut self.held);
    }
}
