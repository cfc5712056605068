//! A FIFO's buffers, which a peer or a NIC also reads or writes.

#![allow(unsafe_code)]

use std::sync::atomic::{AtomicU32, Ordering};

pub const SLOTS: u64 = 4;

/// `SLOTS` buffers in memory that lasts as long as the process.
#[derive(Clone, Copy)]
pub struct Slots {
    pub address: u64,
    pub elements: usize,
}

impl Slots {
    pub fn bytes(elements: usize) -> usize {
        SLOTS as usize * elements * size_of::<u32>()
    }

    pub fn offset(&self, transfer: u64) -> u64 {
        transfer % SLOTS * (self.elements * size_of::<u32>()) as u64
    }

    /// Lends out the slot of `transfer`. Between its credit and its doorbell a slot is the
    /// sender's alone, and from its arrival to its next credit the receiver's.
    pub fn with<T>(&self, transfer: u64, work: impl FnOnce(&mut [u32]) -> T) -> T {
        let start = (self.address + self.offset(transfer)) as *mut u32;
        // SAFETY: the memory is never freed, and the protocol gives a slot one user at a time.
        work(unsafe { std::slice::from_raw_parts_mut(start, self.elements) })
    }

    /// The first element of the slot of `transfer`, which may be changing.
    pub fn peek(&self, transfer: u64) -> u32 {
        let first = (self.address + self.offset(transfer)) as *mut u32;
        // SAFETY: the memory is aligned and never freed.
        unsafe { AtomicU32::from_ptr(first) }.load(Ordering::Acquire)
    }
}
