//! When each collective's kernel began and ended on the GPU.

use std::cell::Cell;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};
use std::time::SystemTime;

use commprobe_abi::call::{Call, kind};
use commprobe_abi::nccl::event;

use super::descriptor::Event;
use super::groups::{self, Allowed};
use super::handle::Tag;
use crate::clock::stamp;
use crate::segment::is_recording;
use crate::writer::record;

/// To time a kernel, NCCL gives its proxy an operation for each channel. So only the first of each
/// second on the wall clock are timed, which are the same ones on all ranks.
const TIMED_EACH_SECOND: u32 = 100;

static SECOND: AtomicU64 = AtomicU64::new(0);
static ENQUEUED: AtomicU32 = AtomicU32::new(0);
/// The collectives of which a channel has begun. One is enough, since each has all the ranks.
static BEGUN: [AtomicU64; 256] = [const { AtomicU64::new(0) }; _];

/// Before it times a communicator's first kernel, NCCL makes 256 calls to its proxy. Where the two
/// share a CPU that takes a second, so it is brought about at start-up, and not at an attach.
/// A communicator that takes no part in the next so many collectives is given up on.
const PRIMING_COLLECTIVES: u32 = 16;
static UNPRIMED: AtomicU32 = AtomicU32::new(0);
static PRIMING_LEFT: AtomicU32 = AtomicU32::new(0);

pub fn add_communicator() {
    UNPRIMED.fetch_add(1, Relaxed);
    PRIMING_LEFT.store(PRIMING_COLLECTIVES, Relaxed);
}

/// NCCL counts a collective that is captured untimed as if it had run. Its proxy would then wait for
/// later kernels to be timed, and might never end.
static IS_BARRED: AtomicBool = AtomicBool::new(false);
static IS_ON: AtomicBool = AtomicBool::new(false);

#[cold]
pub fn note_capture() {
    IS_BARRED.fetch_or(!IS_ON.load(Relaxed), Relaxed);
}

thread_local! {
    static GROUP_HAS_BROADCAST: Cell<bool> = const { Cell::new(false) };
}

/// NCCL 2.29 may fuse a group's broadcasts into one kernel, which its GPU counts and its proxy does
/// not. That has the same effect as an untimed capture.
#[inline]
pub fn note_call(kind: u32, is_broadcast: impl FnOnce() -> bool) {
    match kind {
        event::GROUP_API => GROUP_HAS_BROADCAST.set(false),
        event::COLL_API if is_broadcast() && GROUP_HAS_BROADCAST.replace(true) => {
            IS_BARRED.store(true, Relaxed);
        }
        _ => {}
    }
}

/// Whether to have the next collective's kernel timed. Absent if that may not change now.
#[inline]
pub fn decide(version: u32) -> Option<bool> {
    match groups::allowed() {
        Allowed::Nothing => return None,
        Allowed::TurningOffAtTheEnd if is_recording() || is_priming() => return None,
        Allowed::TurningOffForGood if !IS_BARRED.load(Relaxed) => IS_BARRED.store(true, Relaxed),
        _ => {}
    }
    let is_due = is_recording() && ENQUEUED.load(Relaxed) < TIMED_EACH_SECOND;
    let is_wanted = match version {
        // They come without the GPU's time.
        ..=3 => false,
        // It does not tell of a capture, so any time without timing may have had one.
        4 if !is_due => {
            IS_BARRED.store(true, Relaxed);
            false
        }
        _ => is_due || is_priming(),
    };
    let is_on = is_wanted && !IS_BARRED.load(Relaxed);
    IS_ON.store(is_on, Relaxed);
    Some(is_on)
}

#[inline]
pub fn is_priming() -> bool {
    PRIMING_LEFT.load(Relaxed) > 0
}

#[cold]
pub fn count_priming(is_its_first: bool) {
    let less_one =
        |count: &AtomicU32| count.fetch_update(Relaxed, Relaxed, |it| it.checked_sub(1)) == Ok(1);
    if less_one(&PRIMING_LEFT) || is_its_first && less_one(&UNPRIMED) {
        PRIMING_LEFT.store(0, Relaxed);
        UNPRIMED.store(0, Relaxed);
    }
}

#[inline]
pub fn count_enqueued() {
    let second = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs());
    if SECOND.swap(second, Relaxed) != second {
        ENQUEUED.store(0, Relaxed);
    }
    ENQUEUED.fetch_add(1, Relaxed);
}

pub fn begin(event: &Event) -> Option<u64> {
    let (id, gpu_time) = (Tag::Collective.id_in(event.parent)?, event.gpu_time()?);
    let begun = BEGUN.get(commprobe_abi::place_in_table(id, BEGUN.len().ilog2()))?;
    (begun.swap(id, Relaxed) != id).then(|| {
        record(Call { id, ..Call::new(kind::KERNEL, gpu_time, 0, stamp()) });
        Tag::Kernel.handle(id)
    })
}

pub fn end(id: u64, gpu_time: u64) {
    record(Call { id, opcode: 1, ..Call::new(kind::KERNEL, gpu_time, 0, stamp()) });
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn timing_ends_with_a_groups_second_broadcast() {
        for kind in [event::GROUP_API, event::COLL_API, event::GROUP_API, event::COLL_API] {
            note_call(kind, || true);
        }
        note_call(event::COLL_API, || false);
        assert!(!IS_BARRED.load(Relaxed));
        note_call(event::COLL_API, || true);
        assert!(IS_BARRED.load(Relaxed));
    }
}
