//! Before version 4, sizes and the wait for the peer are states of the operation, and version 1
//! has several step events for one transfer. So there the steps are counted off the operation's states.

#![allow(unsafe_code)]

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::mem::ManuallyDrop;

use commprobe_abi::nccl::state::*;
use commprobe_abi::verbs::Address;

use super::events;
use super::handle::{self, Tag};
use crate::sys::read;

/// What each state of an operation means for its next step that has not been there.
const MEANINGS: [u8; 8] = [
    SEND_GPU_WAIT,
    SEND_PEER_WAIT,
    SEND_WAIT,
    STOPPED,
    RECV_WAIT,
    RECV_FLUSH_WAIT,
    RECV_GPU_WAIT,
    STOPPED,
];

#[derive(Default)]
struct Progress {
    begun: u32,
    moved: u32,
    flushed: u32,
    ended: u32,
    bytes: u64,
}

thread_local! {
    /// A proxy's operations that have begun a step.
    static OPERATIONS: ManuallyDrop<RefCell<BTreeMap<u64, Progress>>> =
        const { ManuallyDrop::new(RefCell::new(BTreeMap::new())) };
}

fn with_operations<T>(work: impl FnOnce(&mut BTreeMap<u64, Progress>) -> Option<T>) -> Option<T> {
    OPERATIONS.with(|all| work(&mut *all.try_borrow_mut().ok()?))
}

pub fn next_receive(operation: u64) -> u32 {
    with_operations(|all| Some(all.get(&operation)?.begun)).unwrap_or(0)
}

pub fn forget(handle: u64) {
    with_operations(|all| all.remove(&Tag::Operation.id_in(handle)?));
}

/// # Safety
/// `payload` must be null, or what NCCL passes with this state.
pub unsafe fn record_state(version: u32, handle: u64, state: i32, payload: Address) {
    let Some(operation) = Tag::Operation.id_in(handle).filter(|_| payload != 0) else { return };
    let Some(&state) = MEANINGS.get(state as usize) else { return };
    // SAFETY: an operation's payload starts with its bytes so far.
    let total: u64 = unsafe { read(payload) };
    let step = with_operations(|all| {
        let progress = all.entry(operation).or_default();
        let (count, has_size) = match state {
            // It repeats on every retry.
            SEND_PEER_WAIT => return Some((progress.moved, None)),
            SEND_GPU_WAIT | RECV_WAIT => (&mut progress.begun, false),
            // Version 1 adds a send's size only afterwards.
            SEND_WAIT => (&mut progress.moved, version > 1),
            RECV_FLUSH_WAIT => (&mut progress.moved, true),
            RECV_GPU_WAIT => (&mut progress.flushed, false),
            _ => (&mut progress.ended, false),
        };
        let bytes =
            has_size.then(|| total.wrapping_sub(std::mem::replace(&mut progress.bytes, total)));
        Some((std::mem::replace(count, count.wrapping_add(1)), bytes))
    });
    if let Some((number, bytes)) = step {
        events::enter(handle::step(operation, number), state, bytes);
    }
}
