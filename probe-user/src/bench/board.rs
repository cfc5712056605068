//! The memory that the ranks share: where they meet, and the FIFOs of the `shm` transport.

#![allow(unsafe_code)]

use std::fs::File;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed};
use std::sync::atomic::{AtomicU8, AtomicU64};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use commprobe_abi::segment::CacheLine;
use memmap2::MmapRaw;
use nix::sys::memfd::{MFdFlags, memfd_create};
use serde::Serialize;
use serde::de::DeserializeOwned;

use super::slots::Slots;
use super::{MAX_RANKS, Plan, Transport};

#[repr(C, align(4096))]
pub struct Control {
    pub stopping: AtomicU64,
    /// How many all-reduces to run. Rank 0 sets it before it starts the last. Zero until then.
    pub last_iteration: AtomicU64,
    arrivals: CacheLine<AtomicU64>,
    seats: [Seat; MAX_RANKS as usize],
}

#[repr(C)]
pub struct Seat {
    /// How many transfers have been posted to this rank.
    pub doorbell: CacheLine<AtomicU64>,
    /// How many transfers this rank has room for.
    pub credits: CacheLine<AtomicU64>,
    pub iterations: AtomicU64,
    pub elapsed_ns: AtomicU64,
    pub wrong_elements: AtomicU64,
    card: [AtomicU8; 1024],
}

pub struct Board {
    memory: MmapRaw,
    ranks: u32,
    slot_elements: usize,
}

fn length(plan: &Plan) -> usize {
    let fifos = if plan.transport == Transport::Shm { plan.ranks as usize } else { 0 };
    size_of::<Control>() + fifos * Slots::bytes(plan.slot_elements())
}

impl Board {
    pub fn create(plan: &Plan) -> Result<(Self, File)> {
        let file = File::from(memfd_create(c"commprobe-bench", MFdFlags::MFD_CLOEXEC)?);
        file.set_len(length(plan) as u64)?;
        Ok((Self::open(&file, plan)?, file))
    }

    pub fn open(file: &File, plan: &Plan) -> Result<Self> {
        let memory = MmapRaw::map_raw(file).context("cannot map the ranks' shared memory")?;
        ensure!(memory.len() == length(plan), "this is not the ranks' shared memory");
        Ok(Self { memory, ranks: plan.ranks, slot_elements: plan.slot_elements() })
    }

    pub fn control(&self) -> &Control {
        // SAFETY: the mapping is page-aligned and long enough, and a `Control` is all atomics.
        unsafe { &*self.memory.as_ptr().cast() }
    }

    /// Ranks wrap around, as the ring does.
    pub fn seat(&self, rank: u32) -> &Seat {
        &self.control().seats[(rank % self.ranks) as usize]
    }

    /// The FIFO into `rank`.
    pub fn slots(&'static self, rank: u32) -> Slots {
        let bytes = Slots::bytes(self.slot_elements);
        let offset = size_of::<Control>() + (rank % self.ranks) as usize * bytes;
        assert!(offset + bytes <= self.memory.len(), "only the shm transport has FIFOs here");
        Slots { address: self.memory.as_ptr() as u64 + offset as u64, elements: self.slot_elements }
    }

    /// Waits for all ranks. If one dies, the launcher ends the others.
    pub fn barrier(&self) {
        let (arrivals, ranks) = (&self.control().arrivals.0, u64::from(self.ranks));
        let everyone = (arrivals.fetch_add(1, AcqRel) / ranks + 1) * ranks;
        while arrivals.load(Acquire) < everyone {
            std::thread::sleep(Duration::from_micros(50));
        }
    }

    /// Shows this rank's card to the others, and gives those of the previous and the next rank.
    pub fn exchange<T: Serialize + DeserializeOwned>(&self, rank: u32, card: &T) -> Result<[T; 2]> {
        let text = serde_json::to_vec(card)?;
        self.seat(rank).card.iter().zip(text).for_each(|(slot, byte)| slot.store(byte, Relaxed));
        self.barrier();
        let read = |rank| {
            let bytes = self.seat(rank).card.iter().map(|byte| byte.load(Relaxed));
            serde_json::from_slice(&bytes.take_while(|byte| *byte != 0).collect::<Vec<_>>())
        };
        Ok([read(rank + self.ranks - 1)?, read(rank + 1)?])
    }
}
