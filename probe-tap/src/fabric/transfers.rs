//! Records what an endpoint sends, writes and reads, and the completions of that.

#![allow(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use commprobe_abi::call::{Call, flag, kind};
use commprobe_abi::queue_pair::field;
use commprobe_abi::verbs::Address;

use self::Post::*;
use super::hooks::{Arguments, call};
use super::inside;
use crate::clock::stamp;
use crate::segment::Segment;
use crate::sys::read;
use crate::writer::record;

const QUEUE_BITS: u32 = 10;
const PLACES_TRIED: usize = 16;
const FORMAT_AT: usize = 16;
const TRY_AGAIN: i64 = -11;

/// Which arguments, or which words of a message, have the address and the context.
#[derive(Clone, Copy, PartialEq)]
pub enum Post {
    Buffer(usize, usize),
    Vector(usize, usize),
    Message {
        context: usize,
    },
    /// No completion follows.
    Inject(usize),
}

/// By the offset in an endpoint of its tables for messages, for RMA and for tagged messages.
#[rustfmt::skip]
pub const POSTS: [(usize, &[(usize, Post)]); 3] = [
    (40, &[(4, Buffer(4, 5)), (5, Vector(4, 5)), (6, Message { context: 4 }), (7, Inject(3)), (8, Buffer(5, 6)), (9, Inject(4))]),
    (48, &[(1, Buffer(4, 7)), (2, Vector(4, 7)), (3, Message { context: 6 }),
           (4, Buffer(4, 7)), (5, Vector(4, 7)), (6, Message { context: 6 }), (7, Inject(3)), (8, Buffer(5, 8)), (9, Inject(4))]),
    (56, &[(4, Buffer(4, 6)), (5, Vector(4, 6)), (6, Message { context: 6 }), (7, Inject(3)), (8, Buffer(5, 7)), (9, Inject(4))]),
];

#[repr(align(64))]
struct Queue {
    address: AtomicU64,
    /// Of one completion, or 0 if that is not known.
    bytes: AtomicU64,
    drained: AtomicU64,
}

static QUEUES: [Queue; 1 << QUEUE_BITS] = [const {
    Queue { address: AtomicU64::new(0), bytes: AtomicU64::new(0), drained: AtomicU64::new(0) }
}; _];

#[inline(always)]
fn places(queue: Address) -> impl Iterator<Item = &'static Queue> {
    let home = commprobe_abi::place_in_table(queue, QUEUE_BITS);
    (0..PLACES_TRIED).filter_map(move |attempt| QUEUES.get((home + attempt) % QUEUES.len()))
}

/// # Safety
/// `attributes` must be those with which the queue was opened.
pub unsafe fn add_queue(queue: Address, attributes: Address) -> Option<()> {
    // SAFETY: the caller vouches for them.
    let format = (attributes != 0).then(|| unsafe { read::<u32>(field(attributes, FORMAT_AT)) });
    let bytes = format.and_then(|format| [0, 8, 24, 40, 48].get(format as usize).copied());
    let takes = |it: &&Queue| {
        it.address.compare_exchange(0, queue, Relaxed, Relaxed).unwrap_or_else(|held| held ^ queue)
            == 0
    };
    let Some(place) = places(queue).find(takes) else {
        Segment::get()?.header.has_unseen_calls.store(1, Relaxed);
        return None;
    };
    place.bytes.store(bytes.unwrap_or(0), Relaxed);
    place.drained.store(0, Relaxed);
    Some(())
}

/// # Safety
/// The arguments must be valid for `original`, which has this form.
#[inline(always)]
pub unsafe fn post(form: Post, original: Address, arguments: &Arguments) -> i64 {
    let at = |index: usize| arguments.get(index).copied().unwrap_or(0);
    let began = stamp();
    // SAFETY: the caller vouches for the arguments, and the provider has just accepted them.
    unsafe {
        let result = inside(|| call(original, arguments));
        if result != 0 {
            return result;
        }
        let (time, word) = (stamp(), |base, index: usize| read::<u64>(field(base, 8 * index)));
        let length = |vector, count: u64| {
            (0..count as usize)
                .map(|index| word(vector, 2 * index + 1))
                .fold(0, u64::saturating_add)
        };
        let (bytes, peer, context) = match form {
            Buffer(peer, context) => (at(2), at(peer), Some(at(context))),
            Vector(peer, context) => (length(at(1), at(3)), at(peer), Some(at(context))),
            Message { context } => {
                (length(word(at(1), 0), word(at(1), 2)), word(at(1), 3), Some(word(at(1), context)))
            }
            Inject(peer) => (at(2), at(peer), None),
        };
        record(Call {
            id: context.unwrap_or(0),
            bytes: u32::try_from(bytes).unwrap_or(u32::MAX),
            immediate: (peer ^ peer >> 32) as u32,
            flags: context.map_or(0, |_| flag::SIGNALLED),
            ..Call::new(kind::FABRIC_POST, at(0), began, time)
        });
        result
    }
}

/// # Safety
/// The arguments must be valid for `original`, and begin with a queue, a buffer and its room.
#[inline(always)]
pub unsafe fn read_completions(original: Address, arguments: &Arguments) -> i64 {
    let (&[queue, buffer, room, ..], began) = (arguments, stamp());
    // SAFETY: the caller vouches for the arguments.
    let found = inside(|| unsafe { call(original, arguments) });
    let Some(known) = places(queue).find(|it| it.address.load(Relaxed) == queue) else {
        return found;
    };
    if found > 0 {
        let (time, drained, bytes) =
            (stamp(), known.drained.load(Relaxed), known.bytes.load(Relaxed));
        for index in 0..if bytes == 0 { 1 } else { found as u64 } {
            // SAFETY: the call has filled so many, and every format begins with the context.
            let id = unsafe { read(buffer + index * bytes) };
            record(Call { id, ..Call::new(kind::FABRIC_COMPLETION, 0, drained, time) });
        }
    }
    if room > 0 && (found == TRY_AGAIN || (0..room as i64).contains(&found)) {
        known.drained.store(began, Relaxed);
    }
    found
}
