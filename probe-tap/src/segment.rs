//! This process's shared memory: making it, offering it to a recorder, and its queue pairs.

use std::fs::File;
use std::os::fd::AsRawFd;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::SocketAddr;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicPtr, AtomicU64};
use std::sync::{Mutex, Once};
use std::{env, ptr};

use commprobe_abi::queue_pair::QueuePair;
use commprobe_abi::segment::{self as layout, Cursor, Declaration, Header, Ring};
use commprobe_abi::{Plain, RANK_VARIABLES};

use crate::{clock, sys, writer};

/// A few seconds on either clock: time for the recorder to take over the lease.
const FIRST_LEASE: u64 = 1 << 33;
/// Later rings take their memory as they fill, or hundreds of threads would cost the job gigabytes.
const PREFAULTED_RINGS: usize = 16;

static SEGMENT: AtomicPtr<Segment> = AtomicPtr::new(ptr::null_mut());
static NO_LEASE: AtomicU64 = AtomicU64::new(0);
/// Points at the header's lease, so that a dormant call costs two loads.
static LEASE: AtomicPtr<AtomicU64> = AtomicPtr::new(ptr::from_ref(&NO_LEASE).cast_mut());

pub struct Segment {
    pub header: &'static Header,
    file: File,
    inode: u64,
    tables: Mutex<Tables>,
}

#[derive(Default)]
struct Tables {
    /// The address of the live queue pair in each slot, or zero.
    queue_pairs: Vec<u64>,
    next_slot: usize,
    rings: Vec<&'static Ring>,
}

#[inline(always)]
#[allow(unsafe_code)]
fn lease() -> &'static AtomicU64 {
    // SAFETY: it points at a static, or into a mapping that is never removed.
    unsafe { &*LEASE.load(Acquire) }
}

#[inline(always)]
pub fn is_recording() -> bool {
    lease().load(Relaxed) != 0
}

/// Goes dormant if the recorder has not renewed its lease by the stamp `now`.
#[inline(always)]
pub fn check_lease(now: u64) {
    let until = lease().load(Relaxed);
    if now > until {
        let _ = lease().compare_exchange(until, 0, Relaxed, Relaxed);
    }
}

/// Tells recorders, present and future, about a queue pair that has connected.
pub fn declare(queue_pair: &QueuePair) {
    declare_with_address(&Declaration { queue_pair: *queue_pair, ..Plain::zeroed() });
}

pub fn declare_with_address(declaration: &Declaration) {
    sys::keeping_errno(|| Segment::get_or_create()?.declare(declaration));
}

pub fn retire(queue_pair: u64) {
    if let Some(segment) = Segment::get()
        && let Ok(mut tables) = segment.tables.lock()
    {
        segment.release(&mut tables, queue_pair);
    }
}

impl Segment {
    #[allow(unsafe_code)]
    pub fn get() -> Option<&'static Self> {
        // SAFETY: it is null, or a segment that was leaked.
        unsafe { SEGMENT.load(Acquire).as_ref() }
    }

    pub fn get_or_create() -> Option<&'static Self> {
        if let Some(segment) = Self::get() {
            return Some(segment);
        }
        static FORK_HANDLER: Once = Once::new();
        FORK_HANDLER.call_once(|| sys::run_in_forked_children(forget_parent));
        // A lock here could be inherited, held, by a forked child. Racing threads compare instead.
        let created: &'static Self = Box::leak(Box::new(Self::create()?));
        let pointer = ptr::from_ref(created).cast_mut();
        if SEGMENT.compare_exchange(ptr::null_mut(), pointer, AcqRel, Acquire).is_err() {
            sys::abandon(&created.file);
            return Self::get();
        }
        LEASE.store(ptr::from_ref(&created.header.lease).cast_mut(), Release);
        created.header.magic.store(layout::MAGIC, Release);
        created.offer_to_recorder();
        Some(created)
    }

    #[allow(unsafe_code)]
    fn create() -> Option<Self> {
        let file = sys::sealed_memory(layout::MEMFD_NAME, layout::SEGMENT_BYTES)?;
        // SAFETY: a header is all atomic integers.
        let header: &Header = unsafe { sys::map(&file, 0, false) }?;
        let rank = RANK_VARIABLES.iter().find_map(|name| env::var(name).ok()?.parse().ok());
        header.rank.store(rank.unwrap_or(layout::NO_RANK), Relaxed);
        header.counts_cycles.store(clock::choose().into(), Relaxed);
        header.clock_offset_ns.store(clock::namespace_offset_ns() as u64, Relaxed);
        Some(Self { header, inode: file.metadata().ok()?.ino(), file, tables: Mutex::default() })
    }

    /// If a recorder launched this job, starts recording without waiting for it.
    fn offer_to_recorder(&self) -> Option<()> {
        let recorder = env::var(layout::RECORDER_VARIABLE).ok()?;
        let (name, token) = recorder.split_once(':')?;
        let socket = sys::connect(&SocketAddr::from_abstract_name(name).ok()?)?;
        self.header.lease.store(clock::stamp().saturating_add(FIRST_LEASE), Relaxed);
        // If this fails, the recorder finds the memory on its next scan.
        sys::send_descriptor(&socket, token.as_bytes(), self.file.as_raw_fd()).then_some(())
    }

    /// The job may have closed the descriptor, and opened a file of its own under that number.
    fn still_owns_descriptor(&self) -> bool {
        self.file.metadata().is_ok_and(|file| {
            file.ino() == self.inode && file.len() == layout::SEGMENT_BYTES as u64
        })
    }

    fn declare(&self, declaration: &Declaration) -> Option<()> {
        let queue_pair = &declaration.queue_pair;
        let mut tables = self.tables.lock().ok()?;
        self.release(&mut tables, queue_pair.address);
        let slot = tables.free_slot()?;
        *tables.queue_pairs.get_mut(slot)? = queue_pair.address;
        let serial = self.header.last_serial.load(Relaxed).wrapping_add(1);
        self.header.queue_pairs.get(slot)?.publish(serial, clock::stamp(), declaration);
        self.header.last_serial.store(serial, Release);
        Some(())
    }

    fn release(&self, tables: &mut Tables, address: u64) {
        let mut slots = tables.queue_pairs.iter_mut().zip(&self.header.queue_pairs);
        if let Some((owner, slot)) = slots.find(|(owner, _)| **owner == address) {
            *owner = 0;
            slot.retired.store(1, Relaxed);
        }
    }

    /// Takes the first free ring.
    #[allow(unsafe_code)]
    pub fn claim_ring(&self) -> Option<(&'static Cursor, &'static Ring)> {
        let mut tables = self.tables.lock().ok()?;
        let (index, cursor) =
            self.header.cursors.iter().enumerate().find(|(_, it)| it.is_free())?;
        if index == tables.rings.len() && self.still_owns_descriptor() {
            let (offset, prefault) = (layout::ring_offset(index), index < PREFAULTED_RINGS);
            // SAFETY: a ring is all atomic integers.
            tables.rings.push(unsafe { sys::map(&self.file, offset, prefault) }?);
        }
        let ring = *tables.rings.get(index)?;
        cursor.claim(sys::thread_id());
        self.header.rings_used.store(tables.rings.len() as u32, Release);
        Some((cursor, ring))
    }
}

impl Tables {
    /// Slots are reused as late as possible, so that a recorder sees even a short-lived queue pair.
    fn free_slot(&mut self) -> Option<usize> {
        let used = self.queue_pairs.len();
        if used < layout::QUEUE_PAIRS {
            self.queue_pairs.push(0);
            return Some(used);
        }
        let mut slots = (self.next_slot..used).chain(0..self.next_slot);
        let slot = slots.find(|&slot| self.queue_pairs.get(slot) == Some(&0))?;
        self.next_slot = slot + 1;
        Some(slot)
    }
}

/// A forked child must not write to its parent's rings. It makes its own if it ever connects.
extern "C" fn forget_parent() {
    LEASE.store(ptr::from_ref(&NO_LEASE).cast_mut(), Relaxed);
    let inherited = Segment::get();
    SEGMENT.store(ptr::null_mut(), Relaxed);
    writer::forget_ring();
    if let Some(segment) = inherited.filter(|segment| segment.still_owns_descriptor()) {
        sys::abandon(&segment.file);
    }
}
