//! The FIFO of one connection: slots that a peer, a NIC or a GPU also reads or writes, and the
//! mailbox through which the device and the proxy take turns at them.

#![allow(unsafe_code)]

use std::any::Any;
use std::fs::File;
use std::sync::Arc;
use std::sync::atomic::{AtomicU32, AtomicU64};

use anyhow::{Context, Result, ensure};
use commprobe_abi::segment::CacheLine;
use memmap2::{MmapOptions, MmapRaw};

pub const SLOTS: u64 = 8;
pub const ELEMENT_BYTES: usize = size_of::<u32>();
/// Keeps what two writers write out of each other's way.
pub const LINE_BYTES: usize = 128;

/// Memory that stays where it is for as long as this value lives.
pub struct Memory {
    address: u64,
    bytes: usize,
    is_on_gpu: bool,
    _keeper: Box<dyn Any + Send + Sync>,
}

impl Memory {
    pub fn private(bytes: usize) -> Result<Arc<Self>> {
        let mapping = MmapOptions::new().len(bytes.max(1)).populate().map_anon();
        Ok(Self::of(mapping.context("cannot allocate a connection's buffers")?.into()))
    }

    pub fn shared(file: &File, bytes: usize) -> Result<Arc<Self>> {
        let mapping = MmapOptions::new().populate().map_raw(file);
        let mapping = mapping.context("cannot map a connection's buffers")?;
        ensure!(mapping.len() == bytes, "the peer's buffers have another size");
        Ok(Self::of(mapping))
    }

    fn of(mapping: MmapRaw) -> Arc<Self> {
        let (address, bytes) = (mapping.as_mut_ptr() as u64, mapping.len());
        Arc::new(Self { address, bytes, is_on_gpu: false, _keeper: Box::new(mapping) })
    }

    pub fn on_gpu(address: u64, bytes: usize, keeper: impl Any + Send + Sync) -> Arc<Self> {
        Arc::new(Self { address, bytes, is_on_gpu: true, _keeper: Box::new(keeper) })
    }

    pub fn address(&self) -> u64 {
        self.address
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn is_on_gpu(&self) -> bool {
        self.is_on_gpu
    }

    #[inline]
    fn reach<T>(&self, offset: usize, count: usize) -> *mut T {
        let is_inside = offset + count * size_of::<T>() <= self.bytes;
        assert!(is_inside && !self.is_on_gpu && offset.is_multiple_of(align_of::<T>()));
        (self.address as usize + offset) as *mut T
    }

    #[inline]
    pub fn word(&self, offset: usize) -> &AtomicU64 {
        // SAFETY: it is aligned, and inside the mapping, which outlives the reference.
        unsafe { AtomicU64::from_ptr(self.reach(offset, 1)) }
    }
}

/// The size of a FIFO's slots, each of which may begin with a header.
#[derive(Clone, Copy)]
pub struct Shape {
    pub header_bytes: usize,
    pub elements: usize,
}

impl Shape {
    #[inline]
    pub fn stride(&self) -> usize {
        (self.header_bytes + self.elements * ELEMENT_BYTES).next_multiple_of(LINE_BYTES)
    }

    pub fn bytes(&self) -> usize {
        SLOTS as usize * self.stride()
    }

    #[inline]
    pub fn header_offset(&self, transfer: u64) -> usize {
        (transfer % SLOTS) as usize * self.stride()
    }

    #[inline]
    pub fn data_offset(&self, transfer: u64) -> usize {
        self.header_offset(transfer) + self.header_bytes
    }
}

/// The mailboxes and the credits give each slot one user at a time, so a slot may be lent out
/// through a shared reference.
#[derive(Clone)]
pub struct Slots {
    pub memory: Arc<Memory>,
    pub shape: Shape,
}

impl Slots {
    pub fn private(shape: Shape) -> Result<Self> {
        Ok(Self { memory: Memory::private(shape.bytes())?, shape })
    }

    #[inline]
    pub fn header(&self, transfer: u64) -> &AtomicU64 {
        self.memory.word(self.shape.header_offset(transfer))
    }

    /// The first `count` elements of the slot of `transfer`.
    #[inline]
    #[allow(clippy::mut_from_ref, reason = "the protocol, and not the borrow, makes it exclusive")]
    pub fn data(&self, transfer: u64, count: usize) -> &mut [u32] {
        let start = self.memory.reach(self.shape.data_offset(transfer), count);
        // SAFETY: it is inside the mapping, and only the slot's present user asks for it.
        unsafe { std::slice::from_raw_parts_mut(start, count) }
    }

    /// The header of the slot of `transfer`, and `bytes` of its data.
    #[allow(clippy::mut_from_ref, reason = "the protocol, and not the borrow, makes it exclusive")]
    pub fn frame(&self, transfer: u64, bytes: usize) -> &mut [u8] {
        let length = self.shape.header_bytes + bytes;
        let start = self.memory.reach(self.shape.header_offset(transfer), length);
        // SAFETY: as for `data`.
        unsafe { std::slice::from_raw_parts_mut(start, length) }
    }
}

/// Both sides count transfers. The device may fill, or take, those below `allowed`.
#[repr(C)]
pub struct Mailbox {
    pub from_device: CacheLine<FromDevice>,
    pub allowed: CacheLine<AtomicU64>,
}

#[repr(C)]
pub struct FromDevice {
    pub done: AtomicU64,
    /// When each slot was filled, or a GPU took it, by the device's clock.
    pub stamps: [AtomicU64; SLOTS as usize],
    pub bytes: [AtomicU32; SLOTS as usize],
}

impl Mailbox {
    /// Gives the memory too, for a GPU to map. It is a few pages at most, and is never freed.
    pub fn allocate(count: usize) -> Result<(Arc<Memory>, &'static [Self])> {
        let memory = Memory::private(count * size_of::<Self>())?;
        std::mem::forget(memory.clone());
        // SAFETY: the mapping is zeroed and stays for good, and a mailbox is all atomics.
        let all = unsafe { std::slice::from_raw_parts(memory.reach(0, count), count) };
        Ok((memory, all))
    }
}

#[inline]
pub fn slot_of(transfer: u64) -> usize {
    (transfer % SLOTS) as usize
}

/// One end of a connection, as the device sees it.
#[derive(Clone)]
pub struct Port {
    pub mailbox: &'static Mailbox,
    pub slots: Slots,
    /// Names it in marks.
    pub key: u64,
    /// The rank at the other end.
    pub peer: u32,
}
