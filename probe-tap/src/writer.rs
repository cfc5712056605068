//! A thread's end of its ring. After the first record it takes no lock, and makes a system call only
//! when all of the process's rings together have doubled.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use commprobe_abi::call::{Call, kind};
use commprobe_abi::segment::{Cursor, Record};

use crate::clock::stamp;
use crate::segment::{self, Segment};
use crate::sys;

/// A thread that found no room looks again after dropping this many records.
const RETRY_AFTER: u32 = 63;
/// The recorder read a chunk last, perhaps from another die. Its lines are fetched this many records early.
const PREFETCHED: usize = 8;

pub struct Writer {
    ring: Cell<Option<(&'static Segment, &'static Cursor)>>,
    chunk: Cell<Option<usize>>,
    /// What is left of that chunk.
    room: Cell<&'static [Record]>,
    written: Cell<u64>,
    /// Since when it has been dropping records, and how many more it will.
    dropping: Cell<Option<(u64, u32)>>,
    /// The step that NCCL is about to post on this thread, or 0, and since when.
    pub step: Cell<(u64, u64)>,
    /// NCCL's steps on this thread are seen as verbs calls.
    pub posts_steps: Cell<bool>,
}

thread_local! {
    static WRITER: Writer = const { Writer::new() };
}

extern "C" fn end_ring(_: usize) {
    if let Some((segment, cursor)) = WRITER.with(|writer| writer.ring.take())
        && segment.is_this_process()
    {
        cursor.end();
    }
}

/// Hands `call` to the recorder, or counts it as dropped. It never waits.
#[inline(always)]
pub fn record(call: Call) {
    WRITER.with(|writer| writer.push(call));
}

/// Reaches the thread's writer once for several records.
#[inline(always)]
pub fn with_writer<T>(work: impl FnOnce(&Writer) -> T) -> T {
    WRITER.with(work)
}

/// Runs the tap's own `work`, and books its time to the tracer.
pub fn setting_up<T>(work: impl FnOnce() -> T) -> T {
    // Without a segment, the job's clock has yet to be chosen.
    let began = Segment::get().map(|_| stamp());
    let result = sys::keeping_errno(work);
    if let Some(segment) = Segment::get().filter(|segment| segment.has_lease()) {
        let since = began.unwrap_or(segment.header.created.load(Relaxed));
        record(Call::new(kind::SETUP, 0, since, stamp()));
    }
    result
}

/// Takes the cost of this thread's ring now, and not at its first record.
pub fn prepare_thread() {
    if segment::is_recording() {
        setting_up(|| ());
    }
}

impl Writer {
    const fn new() -> Self {
        Self {
            ring: Cell::new(None),
            chunk: Cell::new(None),
            room: Cell::new(&[]),
            written: Cell::new(0),
            dropping: Cell::new(None),
            step: Cell::new((0, 0)),
            posts_steps: Cell::new(false),
        }
    }

    #[inline(always)]
    pub fn push(&self, call: Call) {
        let has_room = self.ring.get().is_some_and(|(segment, _)| segment.is_this_process())
            && !self.room.get().is_empty();
        if has_room || self.find_room(call.time) {
            self.write(call);
        }
    }

    #[inline(always)]
    fn write(&self, mut call: Call) {
        if let (Some((segment, cursor)), [record, rest @ ..]) = (self.ring.get(), self.room.get()) {
            call.cpu = sys::current_cpu();
            record.store(&call);
            if let Some(later) = rest.get(PREFETCHED - 1) {
                sys::prefetch_for_write(later);
            }
            self.room.set(rest);
            self.written.set(self.written.get() + 1);
            cursor.publish(self.written.get());
            segment.check_lease(call.time);
        }
    }

    /// For a record of this time, which is counted as dropped if there is none.
    #[cold]
    fn find_room(&self, time: u64) -> bool {
        sys::keeping_errno(|| {
            let Some(segment) = Segment::get_or_create() else { return false };
            self.ring.set(self.ring.get().filter(|ring| ring.0.is_this_process()));
            let (since, skips) = self.dropping.get().unwrap_or((time, 0));
            if skips == 0 && segment.has_lease() && self.extend(segment, time).is_some() {
                return true;
            }
            if segment.has_lease() {
                self.dropping.set(Some((since, skips.checked_sub(1).unwrap_or(RETRY_AFTER))));
                let own = self.ring.get().map(|(_, cursor)| cursor.dropped());
                own.unwrap_or(&segment.header.dropped).fetch_add(1, Relaxed);
                segment.check_lease(time);
            }
            false
        })
    }

    fn extend(&self, segment: &'static Segment, time: u64) -> Option<()> {
        let is_first = self.ring.get().is_none();
        let cursor = self.ring.get().map(|ring| ring.1).or_else(|| self.begin(segment))?;
        let (header, (index, chunk)) = (segment.header, segment.claim_chunk()?);
        header.pool.append(cursor, self.chunk.replace(Some(index)), index);
        self.room.set(&chunk.0);
        chunk.0[..PREFETCHED].iter().for_each(sys::prefetch_for_write);
        let is_untouched = index >= header.chunks_touched.load(Relaxed) as usize;
        if is_untouched {
            header.chunks_touched.fetch_max(index as u32 + 1, Relaxed);
        }
        if is_first || is_untouched {
            // The page fault is the greater part.
            chunk.0[0].store(&Call::new(0, 0, 0, 0));
            self.write(Call::new(kind::SETUP, 0, time, stamp()));
        }
        if let Some((since, _)) = self.dropping.take() {
            self.write(Call::new(kind::GAP, 0, since, time));
        }
        Some(())
    }

    fn begin(&self, segment: &'static Segment) -> Option<&'static Cursor> {
        let cursor = segment.claim_ring()?;
        sys::run_at_thread_exit(end_ring);
        self.ring.set(Some((segment, cursor)));
        self.chunk.set(None);
        self.room.set(&[]);
        self.written.set(0);
        Some(cursor)
    }
}
