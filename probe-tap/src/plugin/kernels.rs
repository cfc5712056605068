//! When each collective's kernel began and ended on the GPU.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU32, AtomicU64};
use std::time::SystemTime;

use commprobe_abi::call::{Call, kind};

use super::descriptor::Event;
use super::handle::Tag;
use crate::clock::stamp;
use crate::writer::record;

/// To time a kernel, NCCL gives its proxy an operation for each channel. So only the first of each
/// second on the wall clock are timed, which are the same ones on all ranks.
const TIMED_EACH_SECOND: u32 = 1000;

static SECOND: AtomicU64 = AtomicU64::new(0);
static ENQUEUED: AtomicU32 = AtomicU32::new(0);
/// The collectives of which a channel has begun. One is enough, since each has all the ranks.
static BEGUN: [AtomicU64; 256] = [const { AtomicU64::new(0) }; _];

#[inline]
pub fn count_enqueued() {
    let second = SystemTime::UNIX_EPOCH.elapsed().map_or(0, |time| time.as_secs());
    if SECOND.swap(second, Relaxed) != second {
        ENQUEUED.store(0, Relaxed);
    }
    ENQUEUED.fetch_add(1, Relaxed);
}

#[inline]
pub fn are_wanted() -> bool {
    ENQUEUED.load(Relaxed) < TIMED_EACH_SECOND
}

pub fn begin(event: &Event) -> Option<u64> {
    let (id, gpu_time) = (Tag::Collective.id_in(event.parent)?, event.gpu_time()?);
    let begun = BEGUN.get(crate::place_in_table(id, BEGUN.len().ilog2()))?;
    (begun.swap(id, Relaxed) != id).then(|| {
        record(Call { id, ..Call::new(kind::KERNEL, gpu_time, 0, stamp()) });
        Tag::Kernel.handle(id)
    })
}

pub fn end(id: u64, gpu_time: u64) {
    record(Call { id, opcode: 1, ..Call::new(kind::KERNEL, gpu_time, 0, stamp()) });
}
