//! Turns the plugin's callbacks into records.

#![allow(unsafe_code)]

use std::ffi::{CStr, c_char};
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use commprobe_abi::call::{Call, kind};
use commprobe_abi::nccl::{
    ALGORITHMS, Coll, Descriptor, FUNCTIONS, P2p, PROTOCOLS, ProxyOp, STEP_BITS, event, state,
};
use commprobe_abi::verbs::Address;

use crate::clock::stamp;
use crate::segment::is_recording;
use crate::sys::read;
use crate::writer::{record, with_writer};

/// A handle is one of these tags and an id. No pointer has its top bits.
const TAG_SHIFT: u32 = 60;
const COLLECTIVE: u64 = 0xc;
const OPERATION: u64 = 0xd;
const STEP: u64 = 0xe;

static COLLECTIVES: AtomicU64 = AtomicU64::new(0);
static OPERATIONS: AtomicU64 = AtomicU64::new(1);

/// The steps whose wait for the peer has been recorded. NCCL repeats that state on every retry.
static AWAITING_PEER: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; _];

/// Makes the ids of collectives differ between the processes of a host, which PXN mixes.
pub fn start_numbering() {
    let _ = COLLECTIVES.compare_exchange(0, u64::from(std::process::id()) << 36, Relaxed, Relaxed);
}

#[inline(always)]
pub fn is_own(handle: u64) -> bool {
    (COLLECTIVE..=STEP).contains(&(handle >> TAG_SHIFT))
}

#[inline(always)]
fn handle(tag: u64, id: u64) -> u64 {
    tag << TAG_SHIFT | id & ((1 << TAG_SHIFT) - 1)
}

#[inline(always)]
fn id_in(tag: u64, handle: u64) -> Option<u64> {
    (handle >> TAG_SHIFT == tag).then_some(handle & ((1 << TAG_SHIFT) - 1))
}

/// The index of a C string among `names`.
unsafe fn code(names: &[&str], name: Address) -> u8 {
    // SAFETY: NCCL passes a static string, or null.
    let name = (name != 0).then(|| unsafe { CStr::from_ptr(name as *const c_char) }.to_bytes());
    names.iter().position(|known| Some(known.as_bytes()) == name).unwrap_or(names.len()) as u8
}

/// Gives the event's handle, or 0 if it is of no interest.
///
/// # Safety
/// `body` must be the part of the descriptor that follows `head`.
#[inline]
pub unsafe fn start(communicator: u64, head: &Descriptor, body: Address) -> u64 {
    if !is_recording() {
        return 0;
    }
    // SAFETY: the kind says which struct the body is.
    unsafe {
        match u32::try_from(head.kind) {
            Ok(event::PROXY_STEP) => start_step(head.parent, read(body)),
            Ok(event::PROXY_OP) => start_operation(communicator, head, &read(body)),
            Ok(event::COLL) => {
                let coll: Coll = read(body);
                let flags =
                    code(&ALGORITHMS, coll.algorithm) << 4 | code(&PROTOCOLS, coll.protocol);
                start_collective(
                    communicator,
                    code(&FUNCTIONS, coll.function),
                    flags,
                    Some(coll.sequence),
                )
            }
            Ok(event::P2P) => start_collective(
                communicator,
                code(&FUNCTIONS, read::<P2p>(body).function),
                0xff,
                None,
            ),
            _ => 0,
        }
    }
}

fn start_collective(communicator: u64, opcode: u8, flags: u8, sequence: Option<u64>) -> u64 {
    let id = COLLECTIVES.fetch_add(2, Relaxed) | u64::from(sequence.is_none());
    let bytes = sequence.unwrap_or(0) as u32;
    record(Call {
        id,
        opcode,
        flags,
        bytes,
        ..Call::new(kind::COLLECTIVE, communicator, 0, stamp())
    });
    handle(COLLECTIVE, id)
}

fn start_operation(communicator: u64, head: &Descriptor, operation: &ProxyOp) -> u64 {
    let number = OPERATIONS.fetch_add(1, Relaxed) << 1 | u64::from(operation.is_send != 0);
    let id = number & ((1 << (TAG_SHIFT - STEP_BITS)) - 1);
    let collective = id_in(COLLECTIVE, head.parent).unwrap_or(0);
    let call = Call::new(kind::PROXY_OP, collective, communicator, stamp());
    record(Call {
        id,
        opcode: operation.channel,
        bytes: operation.peer as u32,
        immediate: head.rank as u32,
        ..call
    });
    handle(OPERATION, id)
}

#[inline]
fn start_step(parent: u64, number: u32) -> u64 {
    let Some(operation) = id_in(OPERATION, parent) else { return 0 };
    let id = operation << STEP_BITS | u64::from(number) & ((1 << STEP_BITS) - 1);
    // A receive is posted right after its step starts.
    if operation & 1 == 0 {
        with_writer(|writer| writer.step.set((id, 0)));
    }
    handle(STEP, id)
}

#[inline]
pub fn stop(handle: u64) {
    let ended =
        |kind, id| record(Call { id, opcode: state::STOPPED, ..Call::new(kind, 0, 0, stamp()) });
    match (id_in(STEP, handle), id_in(OPERATION, handle)) {
        _ if !is_recording() => {}
        (Some(id), _) => ended(kind::STEP_STATE, id),
        (_, Some(id)) => ended(kind::PROXY_OP_END, id),
        _ => {}
    }
}

/// # Safety
/// `arguments` must be null, or what NCCL passes with this state.
#[inline]
pub unsafe fn record_state(handle: u64, state: i32, arguments: Address) {
    let Some(id) = id_in(STEP, handle).filter(|_| is_recording()) else { return };
    let (time, state) = (stamp(), state as u8);
    with_writer(|writer| {
        let (posting, began) = writer.step.take();
        if state == state::SEND_PEER_WAIT {
            writer.step.set((id, time));
            match AWAITING_PEER.get(crate::place_in_table(id, AWAITING_PEER.len().ilog2())) {
                Some(last) if last.load(Relaxed) != id => last.store(id, Relaxed),
                _ => return,
            }
        }
        // The size is fresh only in these two states.
        let has_size = matches!(state, state::SEND_WAIT | state::RECV_FLUSH_WAIT) && arguments != 0;
        // SAFETY: a step's arguments are its size.
        let bytes = if has_size { unsafe { read::<u64>(arguments) } } else { 0 };
        let since = if state == state::SEND_WAIT && posting == id { began } else { 0 };
        writer.push(Call {
            id,
            opcode: state,
            bytes: bytes as u32,
            ..Call::new(kind::STEP_STATE, 0, since, time)
        });
    });
}
