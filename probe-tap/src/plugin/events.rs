//! Turns the plugin's callbacks into records.

#![allow(unsafe_code)]

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use commprobe_abi::call::{Call, flag, kind};
use commprobe_abi::nccl::{FUNCTIONS, event, state};
use commprobe_abi::verbs::Address;

use super::descriptor::Event;
use super::handle::{self, Tag};
use super::{communicators, kernels, old_steps};
use crate::clock::stamp;
use crate::segment::{is_recording, summing};
use crate::sys::read;
use crate::writer::{record, with_writer};

/// The steps whose wait for the peer has been recorded. NCCL repeats that state on every retry.
static AWAITING_PEER: [AtomicU64; 1024] = [const { AtomicU64::new(0) }; _];

/// Gives the event's handle, or 0 if it is of no interest.
#[inline(always)]
pub fn start(context: u64, event: &Event) -> u64 {
    if event.is_captured() {
        kernels::note_capture();
    }
    kernels::note_call(event.kind, || event.is_broadcast());
    match event.kind {
        // Up to 2.27, NCCL starts a group's collectives only if the group has a handle.
        event::GROUP => Tag::Other.handle(0),
        event::COLL | event::P2P => start_collective(context, event).unwrap_or(0),
        _ if !is_recording() => 0,
        event::COLL_API if event.is_broadcast() => {
            note_broadcast(context);
            0
        }
        event::PROXY_OP => start_operation(context, event),
        event::PROXY_STEP => start_step(event).unwrap_or(0),
        event::KERNEL_CHANNEL => kernels::begin(event).unwrap_or(0),
        _ => 0,
    }
}

/// It keeps its counts while dormant too, so that they agree with the peer's whenever each wakes.
#[inline(always)]
fn start_collective(context: u64, event: &Event) -> Option<u64> {
    let (communicator, is_p2p) = (communicators::get(context)?, event.kind == event::P2P);
    if communicator.hash() == 0 {
        communicator.join(event.task().hash?, event.rank);
    }
    if kernels::is_priming() {
        kernels::count_priming(communicator.is_unused.swap(false, Relaxed));
    }
    let identity = communicator.identity_on_this_thread();
    if !is_p2p && !is_recording() {
        return None;
    }
    let (task, hash) = (event.task(), communicator.hash());
    let sends = FUNCTIONS.get(usize::from(task.function)) == Some(&"Send");
    let sequence =
        if is_p2p { communicator.number_transfer(task.number, sends)? } else { task.number };
    is_recording().then(|| {
        let (id, time) = (handle::new_collective(hash, event.rank, is_p2p), stamp());
        let size = Call::new(kind::COLLECTIVE_SIZE, event.bytes().unwrap_or(0), 0, time);
        record(Call { immediate: communicator.ranks(), ..size });
        kernels::count_enqueued();
        record(Call {
            id,
            opcode: task.function,
            flags: task.algorithm << 4 | task.protocol & 0xf,
            bytes: sequence,
            immediate: event.rank,
            ..Call::new(kind::COLLECTIVE, hash, identity, time)
        });
        Tag::Collective.handle(id)
    })
}

fn note_broadcast(context: u64) {
    if let Some(communicator) = communicators::get(context) {
        let identity = communicator.identity_on_this_thread();
        record(Call {
            opcode: FUNCTIONS.len() as u8 - 1,
            flags: u8::MAX,
            immediate: communicator.rank(),
            ..Call::new(kind::COLLECTIVE, communicator.hash(), identity, stamp())
        });
    }
}

fn start_operation(context: u64, event: &Event) -> u64 {
    let (operation, collective) = (event.operation(), Tag::Collective.id_in(event.parent));
    let id = handle::new_operation(operation.is_send != 0);
    let communicator = match collective {
        Some(collective) => communicators::of_collective(context, collective),
        None => communicators::get(context),
    };
    let hash = communicator.map_or(0, communicators::Communicator::hash);
    record(Call {
        id,
        opcode: operation.channel,
        bytes: operation.peer as u32,
        immediate: event.rank,
        ..Call::new(kind::PROXY_OP, collective.unwrap_or(0), hash, stamp())
    });
    Tag::Operation.handle(id)
}

#[inline(always)]
fn start_step(event: &Event) -> Option<u64> {
    let operation = Tag::Operation.id_in(event.parent)?;
    let is_old = event.version <= 3;
    // Its post or its receipt is summed.
    if !is_old && summing().is_some() && with_writer(|writer| writer.posts_steps.get()) {
        return None;
    }
    let number = if is_old { old_steps::next_receive(operation) } else { event.step() };
    let id = handle::step(operation, number);
    // A receive is posted right after its step starts.
    if operation & 1 == 0 {
        with_writer(|writer| writer.step.set((id, 0)));
    }
    (!is_old).then_some(Tag::Step.handle(id))
}

#[inline]
pub fn stop(handle: u64) {
    if let Some(id) = Tag::Step.id_in(handle) {
        enter(id, state::STOPPED, None);
    } else if let Some(id) = Tag::Operation.id_in(handle).filter(|_| is_recording()) {
        record(Call { id, ..Call::new(kind::PROXY_OP_END, 0, 0, stamp()) });
    }
}

/// # Safety
/// `payload` must be null, or what NCCL passes with this state.
#[inline]
pub unsafe fn record_state(handle: u64, state: i32, payload: Address) {
    if let Some(id) = Tag::Step.id_in(handle) {
        // The size is fresh only in these two states.
        let has_size = matches!(state as u8, state::SEND_WAIT | state::RECV_FLUSH_WAIT);
        // SAFETY: a step's payload is its size.
        enter(id, state as u8, (has_size && payload != 0).then(|| unsafe { read(payload) }));
    } else if let Some(id) = Tag::Kernel.id_in(handle)
        && state == state::KERNEL_STOP.into()
        && payload != 0
        && is_recording()
    {
        // SAFETY: this state's payload is the GPU's time.
        kernels::end(id, unsafe { read(payload) });
    }
}

#[inline]
pub fn enter(id: u64, state: u8, bytes: Option<u64>) {
    if !is_recording() {
        return;
    }
    let time = stamp();
    with_writer(|writer| {
        let (posting, began) = writer.step.take();
        if state == state::SEND_PEER_WAIT {
            writer.step.set((id, time));
            match AWAITING_PEER.get(commprobe_abi::place_in_table(id, AWAITING_PEER.len().ilog2()))
            {
                Some(last) if last.load(Relaxed) != id => last.store(id, Relaxed),
                _ => return,
            }
        }
        let since = if state == state::SEND_WAIT && posting == id { began } else { 0 };
        writer.push(Call {
            id,
            opcode: state,
            bytes: bytes.unwrap_or(0) as u32,
            flags: if bytes.is_some() { flag::SIZED } else { 0 },
            ..Call::new(kind::STEP_STATE, 0, since, time)
        });
    });
}
