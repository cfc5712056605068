//! This process's shared memory: making it, offering it to a recorder, and the lease on it.

mod queue_pairs;
mod ring_socket;

use std::sync::Mutex;
use std::sync::atomic::Ordering::{AcqRel, Acquire, Relaxed, Release};
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicU64, AtomicUsize};
use std::time::Duration;
use std::{env, ptr, thread};

use commprobe_abi::launcher;
use commprobe_abi::segment::{
    self as layout, CHUNK_BYTES, Chunk, Cursor, Declaration, HEADER_BYTES, Header, Invitation,
    RECORDER_VARIABLE, SUMMING,
};

use self::queue_pairs::Slots;
use crate::clock;
use crate::sys::{self, SharedMemory};

/// A few seconds on either clock: time for the recorder to take over the lease.
const FIRST_LEASE: u64 = 1 << 33;
const FIRST_OPEN_CHUNKS: usize = 256;
/// For a recorder to take up memory that would otherwise end with this process.
const PAUSE: Duration = Duration::from_millis(1);
const MAX_PAUSES: u32 = 100;

/// A forked child finds both null, and so never writes to its parent's rings.
#[repr(align(4096))]
struct Process {
    /// Points at the header's lease, so that a dormant call costs two loads.
    lease: AtomicPtr<AtomicU64>,
    segment: AtomicPtr<Segment>,
}

static PROCESS: Process =
    Process { lease: AtomicPtr::new(ptr::null_mut()), segment: AtomicPtr::new(ptr::null_mut()) };
/// The last that this process or an ancestor made.
static LATEST: AtomicPtr<Segment> = AtomicPtr::new(ptr::null_mut());
static NO_LEASE: AtomicU64 = AtomicU64::new(0);

pub struct Segment {
    pub header: &'static Header,
    memory: SharedMemory,
    open_chunks: AtomicUsize,
    slots: Mutex<Slots>,
    invitation: Option<String>,
}

/// Also true in a process that has yet to find out, as a forked child has at its first call.
#[inline(always)]
#[allow(unsafe_code)]
pub fn is_recording() -> bool {
    // SAFETY: it is null, or points at a static or into a mapping that is never removed.
    unsafe { PROCESS.lease.load(Acquire).as_ref() }.is_none_or(|lease| lease.load(Relaxed) != 0)
}

/// The segment, while its transfers are to be summed.
#[inline(always)]
pub fn summing() -> Option<&'static Segment> {
    Segment::get().filter(|segment| segment.header.in_full_until.load(Relaxed) == SUMMING)
}

/// Tells recorders, present and future, about a new connection.
pub fn declare(declaration: &Declaration) {
    sys::keeping_errno(|| {
        let segment = Segment::get_or_create()?;
        segment.slots.lock().ok()?.declare(segment.header, declaration)
    });
}

pub fn retire(queue_pair: u64) -> Option<()> {
    let segment = Segment::get()?;
    segment.slots.lock().ok()?.retire(segment.header, queue_pair)
}

#[allow(unsafe_code)]
fn segment_in(place: &AtomicPtr<Segment>) -> Option<&'static Segment> {
    // SAFETY: it is null, or a segment that was leaked.
    unsafe { place.load(Acquire).as_ref() }
}

extern "C" fn forget_parent() {
    PROCESS.lease.store(ptr::null_mut(), Relaxed);
    PROCESS.segment.store(ptr::null_mut(), Relaxed);
    sys::keeping_errno(|| segment_in(&LATEST).map(|inherited| inherited.memory.close()));
}

#[allow(unsafe_code)]
fn prepare_for_forks() {
    static IS_PREPARED: AtomicBool = AtomicBool::new(false);
    if !IS_PREPARED.swap(true, Relaxed) {
        sys::run_in_forked_children(forget_parent);
        // SAFETY: it holds two pointers, which may be null.
        unsafe { sys::wipe_in_forked_children(&PROCESS) };
    }
}

impl Segment {
    #[inline(always)]
    pub fn get() -> Option<&'static Self> {
        segment_in(&PROCESS.segment)
    }

    #[inline(always)]
    pub fn is_this_process(&self) -> bool {
        ptr::eq(self, PROCESS.segment.load(Relaxed))
    }

    #[inline]
    pub fn get_or_create() -> Option<&'static Self> {
        Self::get().or_else(Self::set_up)
    }

    #[cold]
    fn set_up() -> Option<&'static Self> {
        let text = env::var(RECORDER_VARIABLE).ok();
        let invitation = text.as_deref().and_then(Invitation::parse);
        let counts_cycles =
            invitation.map_or_else(clock::choose, |it| clock::count_cycles(it.counts_cycles));
        let began = (clock::stamp(), counts_cycles);
        prepare_for_forks();
        let socket = invitation.as_ref().and_then(ring_socket::reach);
        let recorder = socket.as_ref().zip(invitation.as_ref());
        let Some(created) = Self::create(began, recorder.map(|it| it.1), text.clone()) else {
            recorder.map(|(socket, invitation)| ring_socket::offer(socket, invitation, None));
            let no_lease = ptr::from_ref(&NO_LEASE).cast_mut();
            let _ = PROCESS.lease.compare_exchange(ptr::null_mut(), no_lease, AcqRel, Acquire);
            return None;
        };
        // A lock here could be inherited, held, by a forked child. Racing threads compare instead.
        let created: &'static Self = Box::leak(Box::new(created));
        let (pointer, header) = (ptr::from_ref(created).cast_mut(), created.header);
        if PROCESS.segment.compare_exchange(ptr::null_mut(), pointer, AcqRel, Acquire).is_err() {
            created.memory.close();
            return Self::get();
        }
        PROCESS.lease.store(ptr::from_ref(&header.lease).cast_mut(), Release);
        header.magic.store(layout::MAGIC, Release);
        let rings = Some(created.memory.new_descriptor());
        if recorder
            .is_some_and(|(socket, invitation)| ring_socket::offer(socket, invitation, rings))
        {
            created.await_recorder();
        } else if let Some(parent) = segment_in(&LATEST).filter(|parent| parent.has_lease()) {
            parent.header.unrecorded_children.fetch_add(1, Relaxed);
        }
        LATEST.store(pointer, Release);
        Some(created)
    }

    /// With a recorder that has launched this job, it records without waiting for it.
    #[allow(unsafe_code)]
    fn create(
        (now, counts_cycles): (u64, bool),
        recorder: Option<&Invitation>,
        invitation: Option<String>,
    ) -> Option<Self> {
        let memory = SharedMemory::new()?;
        memory.open_up(layout::chunk_offset(FIRST_OPEN_CHUNKS)).then_some(())?;
        // SAFETY: the memory is open and never unmapped, and a header is all atomic integers.
        let header = unsafe { &*(memory.address as *const Header) };
        let rank = launcher::rank(|name| env::var(name).ok()?.parse().ok()).map(|found| found.1);
        header.rank.store(rank.unwrap_or(layout::NO_RANK), Relaxed);
        if counts_cycles {
            header.counts_cycles.store(1, Relaxed);
        } else {
            header.clock_offset_ns.store(clock::namespace_offset_ns() as u64, Relaxed);
        }
        header.created.store(now, Relaxed);
        if let Some(recorder) = recorder {
            header.chunks_allowed.store(recorder.chunks, Relaxed);
            header.lease.store(now.saturating_add(FIRST_LEASE), Relaxed);
            header.is_on_offer.store(1, Relaxed);
        }
        let open_chunks = FIRST_OPEN_CHUNKS.into();
        Some(Self { header, memory, open_chunks, slots: Mutex::default(), invitation })
    }

    fn await_recorder(&self) {
        let pauses = if self.memory.is_fleeting { MAX_PAUSES } else { 0 };
        let pauses = (0..pauses).take_while(|_| self.header.is_on_offer.load(Relaxed) != 0);
        pauses.for_each(|_| thread::sleep(PAUSE));
    }

    #[inline(always)]
    pub fn has_plugin(&self) -> bool {
        self.header.plugin_version.load(Relaxed) != 0
    }

    pub fn has_lease(&self) -> bool {
        self.header.lease.load(Relaxed) != 0
    }

    /// Goes dormant, or begins to sum, if the recorder is not back by the stamp `now`.
    #[inline(always)]
    pub fn check_lease(&self, now: u64) {
        let until = self.header.lease.load(Relaxed);
        if now > until {
            self.lapse(until);
        }
        let deadline = self.header.in_full_until.load(Relaxed);
        if deadline > SUMMING && now > deadline {
            self.header.has_summed.store(1, Relaxed);
            let _ = self.header.in_full_until.compare_exchange(deadline, SUMMING, Relaxed, Relaxed);
        }
    }

    #[cold]
    fn lapse(&self, until: u64) {
        if until != 0 {
            self.header.lapsed.store(until, Relaxed);
            if self.header.lease.compare_exchange(until, 0, Release, Relaxed).is_ok() {
                sys::keeping_errno(|| self.give_back_if_abandoned());
            }
        }
    }

    /// A recorder that is only held up still has its lock or its socket, and will read the records.
    fn give_back_if_abandoned(&self) -> Option<()> {
        let (header, file) = (self.header, self.memory.file()?);
        let invitation = self.invitation.as_deref().and_then(Invitation::parse);
        let is_on_offer = header.is_on_offer.load(Relaxed) != 0;
        if is_on_offer && invitation.as_ref().and_then(ring_socket::reach).is_some() {
            return None;
        }
        file.try_lock().ok()?;
        header.is_on_offer.store(0, Relaxed);
        header.chunks_touched.store(0, Relaxed);
        self.memory.give_back(HEADER_BYTES..layout::chunk_offset(self.open_chunks.load(Relaxed)));
        file.unlock().ok()
    }

    pub fn claim_ring(&self) -> Option<&'static Cursor> {
        let cursor = self.header.cursors.get(self.header.rings.claim(layout::RINGS)?)?;
        cursor.begin(sys::thread_id());
        Some(cursor)
    }

    #[allow(unsafe_code)]
    pub fn claim_chunk(&self) -> Option<(usize, &'static Chunk)> {
        let (pool, all) = (&self.header.pool, (self.memory.bytes - HEADER_BYTES) / CHUNK_BYTES);
        let index =
            pool.chunks.claim(all.min(self.header.chunks_allowed.load(Relaxed) as usize))?;
        if index >= self.open_chunks.load(Acquire) {
            let open = (index + 1).next_power_of_two();
            if !self.memory.open_up(layout::chunk_offset(open)) {
                pool.chunks.release(index);
                return None;
            }
            self.open_chunks.fetch_max(open, Release);
        }
        // SAFETY: the chunk is in the open part of the memory, and is all atomic integers.
        Some((index, unsafe {
            &*((self.memory.address + layout::chunk_offset(index)) as *const _)
        }))
    }
}
