//! The table in which a process tells recorders, present and future, about its queue pairs.

use std::collections::{BTreeMap, VecDeque};
use std::sync::atomic::Ordering::{Relaxed, Release};

use commprobe_abi::segment::{Declaration, Header, QUEUE_PAIRS};

use crate::clock;

#[derive(Default)]
pub struct Slots {
    by_address: BTreeMap<u64, usize>,
    /// Slots are reused as late as possible, so that a recorder sees even a short-lived queue pair.
    retired: VecDeque<usize>,
}

impl Slots {
    pub fn declare(&mut self, header: &Header, declaration: &Declaration) -> Option<()> {
        let address = match declaration.stream.key {
            0 => declaration.queue_pair.address,
            key => key,
        };
        self.retire(header, address);
        let unused =
            Some(self.by_address.len() + self.retired.len()).filter(|it| *it < QUEUE_PAIRS);
        let slot = unused.or_else(|| self.retired.pop_front())?;
        self.by_address.insert(address, slot);
        let serial = header.last_serial.load(Relaxed).wrapping_add(1);
        header.queue_pairs.get(slot)?.publish(serial, clock::stamp(), declaration);
        header.last_serial.store(serial, Release);
        Some(())
    }

    pub fn retire(&mut self, header: &Header, address: u64) -> Option<()> {
        let slot = self.by_address.remove(&address)?;
        self.retired.push_back(slot);
        header.queue_pairs.get(slot)?.retired.store(1, Relaxed);
        Some(())
    }
}
