//! Records polls. An empty one only notes its time, and is counted.

#![allow(unsafe_code)]

use std::mem::offset_of;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use commprobe_abi::call::{Call, kind};
use commprobe_abi::queue_pair::field;
use commprobe_abi::verbs::{Address, CqEx, Wc};

use super::wrappers::{Function, Wrapper, originals};
use crate::clock::stamp;
use crate::sys::read;
use crate::writer::{record, with_writer};

const TABLE_BITS: u32 = 13;
const PLACES_TRIED: usize = 8;
/// Between 30 and 130 ms on the clocks of x86.
const SUMMARY_STAMPS: u64 = 1 << 27;

/// Threads that poll one CQ at once may lose a count. Each time that they store is still true.
#[repr(align(64))]
struct Polled {
    cq: AtomicU64,
    drained: AtomicU64,
    empty_polls: AtomicU64,
    next_summary: AtomicU64,
}

static POLLED: [Polled; 1 << TABLE_BITS] = [const {
    Polled {
        cq: AtomicU64::new(0),
        drained: AtomicU64::new(0),
        empty_polls: AtomicU64::new(0),
        next_summary: AtomicU64::new(0),
    }
}; _];

#[inline(always)]
#[allow(clippy::indexing_slicing, reason = "the index is in range")]
fn place(cq: Address, attempt: usize) -> &'static Polled {
    let home = crate::place_in_table(cq, TABLE_BITS);
    &POLLED[(home + attempt) % POLLED.len()]
}

impl Polled {
    #[inline(always)]
    fn of(cq: Address) -> &'static Self {
        let home = place(cq, 0);
        if home.cq.load(Relaxed) == cq { home } else { Self::elsewhere(cq) }
    }

    #[inline(never)]
    fn elsewhere(cq: Address) -> &'static Self {
        let places = || (0..PLACES_TRIED).map(|attempt| place(cq, attempt));
        places().find(|polled| polled.cq.load(Relaxed) == cq).unwrap_or_else(|| {
            // The place that was polled longest ago is free, or most likely a destroyed CQ's.
            let age = |polled: &&Self| (polled.cq.load(Relaxed) != 0, polled.drained.load(Relaxed));
            let oldest = places().min_by_key(age).unwrap_or(place(cq, 0));
            oldest.drained.store(0, Relaxed);
            oldest.cq.store(cq, Relaxed);
            oldest
        })
    }

    #[inline(always)]
    fn found_nothing(&self, began: u64) {
        self.drained.store(began, Relaxed);
        self.empty_polls.store(self.empty_polls.load(Relaxed).wrapping_add(1), Relaxed);
        if began >= self.next_summary.load(Relaxed) {
            self.summarise(began);
        }
    }

    #[cold]
    fn summarise(&self, now: u64) {
        self.next_summary.store(now.saturating_add(SUMMARY_STAMPS), Relaxed);
        record(Call {
            id: self.empty_polls.swap(0, Relaxed),
            ..Call::new(kind::EMPTY_POLLS, 0, 0, now)
        });
    }
}

pub struct PollCq;

impl Wrapper for PollCq {
    originals!();

    unsafe extern "C" fn recorded(
        cq: u64,
        room: u64,
        wcs: u64,
        d: u64,
        e: u64,
        original: Function,
    ) -> u64 {
        let began = stamp();
        // SAFETY: these are the arguments of `poll_cq`.
        let result = unsafe { original(cq, room, wcs, d, e) };
        match result as i32 {
            0 if room as i32 > 0 => Polled::of(cq).found_nothing(began),
            // SAFETY: the call has filled this many completions.
            found @ 1.. => unsafe {
                record_completions(cq, wcs, found as usize, found < room as i32, began)
            },
            _ => {}
        }
        result
    }
}

#[inline(never)]
unsafe fn record_completions(cq: Address, wcs: Address, found: usize, drains: bool, began: u64) {
    let (time, polled) = (stamp(), Polled::of(cq));
    let drained = polled.drained.load(Relaxed);
    if drains {
        polled.drained.store(began, Relaxed);
    }
    with_writer(|writer| {
        for index in 0..found {
            // SAFETY: a CQ starts with its context, and the caller vouches for the completions.
            let (context, wc) =
                unsafe { (read(cq), read::<Wc>(field(wcs, index * size_of::<Wc>()))) };
            writer.push(Call::completion(context, &wc, drained, time));
        }
    });
}

/// `start_poll` and `next_poll`. The completion's other fields sit behind functions that only the
/// job knows it may call.
pub struct PollExtended;

impl Wrapper for PollExtended {
    originals!();

    unsafe extern "C" fn recorded(
        cq: u64,
        b: u64,
        c: u64,
        d: u64,
        e: u64,
        original: Function,
    ) -> u64 {
        let began = stamp();
        // SAFETY: the first argument is an extended CQ.
        unsafe {
            let result = original(cq, b, c, d, e);
            if result as i32 == 0 {
                let call = Call::new(
                    kind::BARE_COMPLETION,
                    cq,
                    Polled::of(cq).drained.load(Relaxed),
                    stamp(),
                );
                let status: u32 = read(field(cq, offset_of!(CqEx, status)));
                record(Call {
                    id: read(field(cq, offset_of!(CqEx, wr_id))),
                    flags: status as u8,
                    ..call
                });
            } else {
                Polled::of(cq).found_nothing(began);
            }
            result
        }
    }
}
