//! A thread's end of its ring. After the first record it takes no lock and makes no system call.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;

use commprobe_abi::call::Call;
use commprobe_abi::segment::{Cursor, RING_RECORDS, Ring};

use crate::segment::{self, Segment};
use crate::sys;

/// A thread that got no ring asks again after dropping this many records.
const RETRY_AFTER: u32 = 1 << 16;

pub struct Writer {
    ring: Cell<Option<(&'static Cursor, &'static Ring)>>,
    written: Cell<u64>,
    /// The ring has room up to here. A copy, as the recorder's cursor is in its own cache.
    room_until: Cell<u64>,
    retry_in: Cell<u32>,
    /// The step that NCCL is about to post on this thread, or 0, and since when.
    pub step: Cell<(u64, u64)>,
}

/// Kept apart from [`Writer`], because a thread-local with a destructor is slower to reach.
struct ReleaseOnExit;

thread_local! {
    static WRITER: Writer = const { Writer::new() };
    static RELEASE_ON_EXIT: ReleaseOnExit = const { ReleaseOnExit };
}

impl Drop for ReleaseOnExit {
    fn drop(&mut self) {
        if let Some((cursor, _)) = WRITER.with(|writer| writer.ring.get()) {
            forget_ring();
            cursor.disown();
        }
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

/// Takes the cost of mapping this thread's ring now, and not at its first record.
pub fn prepare_thread() {
    if segment::is_recording() {
        WRITER.with(Writer::find_room);
    }
}

pub fn forget_ring() {
    WRITER.with(|writer| {
        writer.ring.set(None);
        writer.room_until.set(writer.written.get());
    });
}

impl Writer {
    const fn new() -> Self {
        Self {
            ring: Cell::new(None),
            written: Cell::new(0),
            room_until: Cell::new(0),
            retry_in: Cell::new(0),
            step: Cell::new((0, 0)),
        }
    }

    #[inline(always)]
    pub fn push(&self, mut call: Call) {
        segment::check_lease(call.time);
        if self.written.get() == self.room_until.get() && !self.find_room() {
            return self.count_dropped();
        }
        if let Some((cursor, ring)) = self.ring.get() {
            call.cpu = sys::current_cpu();
            ring.store(self.written.get(), &call);
            self.written.set(self.written.get().wrapping_add(1));
            cursor.publish(self.written.get());
        }
    }

    #[cold]
    fn find_room(&self) -> bool {
        let Some((cursor, _)) = self.ring.get().or_else(|| self.claim_ring()) else { return false };
        self.room_until.set(cursor.room_until(RING_RECORDS as u64));
        self.room_until.get() != self.written.get()
    }

    fn claim_ring(&self) -> Option<(&'static Cursor, &'static Ring)> {
        if let Some(remaining) = self.retry_in.get().checked_sub(1) {
            self.retry_in.set(remaining);
            return None;
        }
        self.retry_in.set(RETRY_AFTER);
        let (cursor, ring) = sys::keeping_errno(|| {
            RELEASE_ON_EXIT.try_with(|_| ()).ok()?;
            Segment::get()?.claim_ring()
        })?;
        self.retry_in.set(0);
        self.written.set(cursor.written());
        self.ring.set(Some((cursor, ring)));
        self.ring.get()
    }

    #[cold]
    fn count_dropped(&self) {
        let own = self.ring.get().map(|(cursor, _)| cursor.dropped());
        if let Some(dropped) = own.or_else(|| Some(&Segment::get()?.header.dropped)) {
            dropped.fetch_add(1, Relaxed);
        }
    }
}
