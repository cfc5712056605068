//! Records polls. An empty one only notes its time, and is counted.

#![allow(unsafe_code)]

use std::mem::offset_of;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use commprobe_abi::call::{Call, kind, queue_key};
use commprobe_abi::queue_pair::field;
use commprobe_abi::verbs::{Address, CqEx, WC_RECV, Wc};

use super::sums;
use super::wrappers::{Function, Wrapper, originals};
use crate::clock::stamp;
use crate::segment::{Segment, summing};
use crate::sys::read;
use crate::writer::{record, with_writer};

const TABLE_BITS: u32 = 13;
const PLACES_TRIED: usize = 8;
/// Between 30 and 130 ms on the clocks of x86.
const SUMMARY_STAMPS: u64 = 1 << 27;
/// About 200 ns. ARM's counter may tick as slowly as 25 MHz, where this is longer.
const BACK_TO_BACK_STAMPS: u64 = if cfg!(target_arch = "x86_64") { 512 } else { 16 };

/// Threads that poll one CQ at once may lose a count. Each time that they store is still true.
#[repr(align(64))]
struct Polled {
    cq: AtomicU64,
    drained: AtomicU64,
    empty_polls: AtomicU64,
    next_summary: AtomicU64,
    /// The end of the last poll that found something.
    found: AtomicU64,
    /// The same while such polls come back to back, and else 0. The next cannot have begun before
    /// it, which saves a reading of the clock where they cost most.
    next_began: AtomicU64,
}

static POLLED: [Polled; 1 << TABLE_BITS] = [const {
    Polled {
        cq: AtomicU64::new(0),
        drained: AtomicU64::new(0),
        empty_polls: AtomicU64::new(0),
        next_summary: AtomicU64::new(0),
        found: AtomicU64::new(0),
        next_began: AtomicU64::new(0),
    }
}; _];

#[inline(always)]
#[allow(clippy::indexing_slicing, reason = "the index is in range")]
fn place(cq: Address, attempt: usize) -> &'static Polled {
    let home = commprobe_abi::place_in_table(cq, TABLE_BITS);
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
            oldest.next_began.store(0, Relaxed);
            oldest.cq.store(cq, Relaxed);
            oldest
        })
    }

    #[inline(always)]
    fn found_nothing(&self, began: u64) {
        self.drained.store(began, Relaxed);
        self.next_began.store(0, Relaxed);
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
        if let Some(segment) = summing() {
            // SAFETY: these are the arguments of `poll_cq`, which fills as many completions as it says.
            unsafe {
                let result = original(cq, room, wcs, d, e);
                sum_completions(segment, read(cq), completions(wcs, result as i32));
                return result;
            }
        }
        let polled = Polled::of(cq);
        let began =
            Some(polled.next_began.load(Relaxed)).filter(|it| *it != 0).unwrap_or_else(stamp);
        // SAFETY: these are the arguments of `poll_cq`.
        let result = unsafe { original(cq, room, wcs, d, e) };
        match result as i32 {
            0 if room as i32 > 0 => polled.found_nothing(began),
            // SAFETY: the call has filled this many completions, and a CQ starts with its context.
            found @ 1.. => unsafe {
                let drained = (found < room as i32).then_some(began);
                record_completions(polled, read(cq), completions(wcs, found), drained)
            },
            _ => {}
        }
        result
    }
}

#[inline(always)]
unsafe fn completions(wcs: Address, found: i32) -> impl Iterator<Item = Wc> {
    // SAFETY: the caller vouches for them.
    (0..found.max(0) as usize)
        .map(move |index| unsafe { read(field(wcs, index * size_of::<Wc>())) })
}

/// `drained` is when this poll began, if it left the queue empty.
#[inline(never)]
fn record_completions(
    polled: &Polled,
    context: Address,
    found: impl Iterator<Item = Wc>,
    drained: Option<u64>,
) {
    let (time, drained_before) = (stamp(), polled.drained.load(Relaxed));
    drained.into_iter().for_each(|began| polled.drained.store(began, Relaxed));
    let is_back_to_back = time.wrapping_sub(polled.found.load(Relaxed)) <= BACK_TO_BACK_STAMPS;
    polled.found.store(time, Relaxed);
    polled.next_began.store(if is_back_to_back { time } else { 0 }, Relaxed);
    with_writer(|writer| {
        found.for_each(|wc| writer.push(Call::completion(context, &wc, drained_before, time)))
    });
}

/// A failure is always recorded.
#[inline(always)]
fn sum_completions(segment: &Segment, context: Address, found: impl Iterator<Item = Wc>) {
    for wc in found.filter(|wc| wc.status != 0 || wc.opcode & WC_RECV != 0) {
        match segment.header.sums.of(queue_key(context, wc.qp_num)) {
            Some(sum) if wc.status == 0 => sums::count(segment, &sum.received, 1),
            _ => record(Call::completion(context, &wc, 0, stamp())),
        }
    }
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
