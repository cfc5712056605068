//! Records posts. Requests are read after the call, so that reading them delays no doorbell.

#![allow(unsafe_code)]

use std::iter;
use std::mem::offset_of;

use commprobe_abi::call::{Call, kind, queue_key};
use commprobe_abi::nccl::STEP_BITS;
use commprobe_abi::queue_pair::field;
use commprobe_abi::verbs::{self, Address, Qp, QpEx, RecvWr, SendWrHead, Sge};

use super::sums;
use super::wrappers::{Function, Wrapper, originals, wrap};
use crate::clock::stamp;
use crate::segment::summing;
use crate::sys::read;
use crate::writer::{Writer, record, with_writer};

#[inline(always)]
unsafe fn key(qp: Address) -> u64 {
    // SAFETY: the caller passes a live queue pair.
    unsafe { queue_key(read(qp), read(field(qp, offset_of!(Qp, qp_num)))) }
}

/// Sums a list of `ibv_sge` or `ibv_data_buf`, which both keep their length at the same place.
#[inline(always)]
unsafe fn total_length(list: Address, count: usize) -> u32 {
    // SAFETY: the provider has just read the same list.
    let length =
        |index| unsafe { read(field(list, index * size_of::<Sge>() + offset_of!(Sge, length))) };
    (0..count).map(length).fold(0, u32::wrapping_add)
}

/// Says which of NCCL's steps the next request belongs to, if the plugin knows.
#[inline(always)]
fn label(writer: &Writer, key: u64, is_send: bool, time: u64) {
    let (step, _) = writer.step.get();
    if step != 0 && (step >> STEP_BITS & 1 == 1) == is_send {
        writer.posts_steps.set(true);
        writer.push(Call { id: step, ..Call::new(kind::LABEL, key, 0, time) });
    }
}

/// The first request that a call did not post, or null.
#[inline(always)]
unsafe fn refused(result: u64, first: Address, bad_wr: Address) -> Address {
    match (result as i32, bad_wr) {
        (0, _) => 0,
        (_, 0) => first,
        // SAFETY: the caller passed a place for the pointer.
        _ => unsafe { read(bad_wr) },
    }
}

/// Each request from `next` up to `end`, with its length.
#[inline(always)]
unsafe fn sends(mut next: Address, end: Address) -> impl Iterator<Item = (SendWrHead, u32)> {
    iter::from_fn(move || {
        // SAFETY: the provider has just read the same requests.
        (next != end && next != 0).then(|| unsafe {
            let request: SendWrHead = read(next);
            next = request.next;
            (request, total_length(request.sg_list, request.num_sge.max(0) as usize))
        })
    })
}

pub struct PostSend;

impl Wrapper for PostSend {
    originals!();

    unsafe extern "C" fn recorded(
        qp: u64,
        first: u64,
        bad_wr: u64,
        d: u64,
        e: u64,
        original: Function,
    ) -> u64 {
        // SAFETY: these are the arguments of `post_send`, which leaves the requests as they were.
        unsafe {
            if let Some(segment) = summing()
                && let Some(sum) = segment.header.sums.of(key(qp))
            {
                let result = original(qp, first, bad_wr, d, e);
                sums::add_post(segment, sum, sends(first, refused(result, first, bad_wr)));
                return result;
            }
            let since = stamp();
            let result = original(qp, first, bad_wr, d, e);
            let (time, key, end) = (stamp(), key(qp), refused(result, first, bad_wr));
            with_writer(|writer| {
                label(writer, key, true, time);
                let call = Call::new(kind::POST, key, since, time);
                for (request, bytes) in sends(first, end) {
                    writer.push(call.with_send(&request, bytes, end));
                }
            });
            result
        }
    }
}

pub struct PostRecv;

impl Wrapper for PostRecv {
    originals!();

    unsafe extern "C" fn recorded(
        qp: u64,
        first: u64,
        bad_wr: u64,
        d: u64,
        e: u64,
        original: Function,
    ) -> u64 {
        // SAFETY: these are the arguments of `post_recv`, which leaves the requests as they were.
        unsafe {
            if summing().is_some() {
                return original(qp, first, bad_wr, d, e);
            }
            let time = stamp();
            let result = original(qp, first, bad_wr, d, e);
            let (key, end) = (key(qp), refused(result, first, bad_wr));
            with_writer(|writer| {
                label(writer, key, false, time);
                let mut next = first;
                while next != end && next != 0 {
                    let request: RecvWr = read(next);
                    let call = Call::new(kind::POST_RECV, key, 0, time);
                    writer.push(Call { id: request.wr_id, bytes: request.num_sge as u32, ..call });
                    next = request.next;
                }
            });
            result
        }
    }
}

/// A function of the `ibv_wr_*` API that begins a request with this opcode.
pub struct Begin<const OPCODE: u32>;

impl<const OPCODE: u32> Wrapper for Begin<OPCODE> {
    #[inline(always)]
    fn originals() -> &'static super::wrappers::Originals {
        // A static in a generic function would be shared by all the opcodes.
        static BY_OPCODE: [super::wrappers::Originals; 10] =
            [const { [const { std::sync::atomic::AtomicU64::new(0) }; _] }; _];
        BY_OPCODE.get(OPCODE as usize).unwrap_or(&BY_OPCODE[0])
    }

    unsafe extern "C" fn recorded(
        qp: u64,
        b: u64,
        c: u64,
        d: u64,
        e: u64,
        original: Function,
    ) -> u64 {
        let immediate = if OPCODE == verbs::WR_SEND_WITH_IMM { b } else { d } as u32;
        // SAFETY: the first argument is an extended queue pair.
        unsafe {
            // mlx5 replaces this entry as the queue pair gets ready to send, after the last hook.
            wrap::<Complete>(field(qp, offset_of!(QpEx, wr_complete)));
            let wr_id = read(field(qp, offset_of!(QpEx, wr_id)));
            let flags = read(field(qp, offset_of!(QpEx, wr_flags)));
            record(
                Call::new(kind::STAGE, key(qp), 0, stamp())
                    .with_request(wr_id, OPCODE, flags, immediate),
            );
            original(qp, b, c, d, e)
        }
    }
}

/// The functions of the `ibv_wr_*` API whose record holds at most a length.
macro_rules! staging {
    ($($name:ident = $kind:ident, |$b:pat_param, $c:pat_param, $d:pat_param| $bytes:expr;)*) => {$(
        pub struct $name;

        impl Wrapper for $name {
            originals!();

            unsafe extern "C" fn recorded(qp: u64, b: u64, c: u64, d: u64, e: u64, original: Function) -> u64 {
                let ($b, $c, $d) = (b, c, d);
                // SAFETY: the first argument is an extended queue pair, and a list has its length.
                unsafe {
                    record(Call { bytes: $bytes, ..Call::new(kind::$kind, key(qp), 0, stamp()) });
                    original(qp, b, c, d, e)
                }
            }
        }
    )*};
}

staging! {
    SetSge = STAGE_BYTES, |_, _, length| length as u32;
    SetInline = STAGE_BYTES, |_, length, _| length as u32;
    SetList = STAGE_BYTES, |count, list, _| total_length(list, count as usize);
    Abort = ABORT, |_, _, _| 0;
}

pub struct Complete;

impl Wrapper for Complete {
    originals!();

    unsafe extern "C" fn recorded(
        qp: u64,
        b: u64,
        c: u64,
        d: u64,
        e: u64,
        original: Function,
    ) -> u64 {
        // SAFETY: the argument is an extended queue pair.
        unsafe {
            let since = stamp();
            let result = original(qp, b, c, d, e);
            let (time, kind) =
                (stamp(), if result as i32 == 0 { kind::COMMIT } else { kind::ABORT });
            with_writer(|writer| {
                label(writer, key(qp), true, time);
                writer.push(Call::new(kind, key(qp), since, time));
            });
            result
        }
    }
}
