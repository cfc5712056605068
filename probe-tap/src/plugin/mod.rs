//! The NCCL profiler plugin, for ABI versions 4 to 6.
//!
//! Its handles are integers and never pointers, because under PXN a proxy is given the handles of
//! another process.

#![allow(unsafe_code)]

mod events;
mod next;

use std::ffi::c_char;
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU32};

use commprobe_abi::nccl::{Descriptor, event};
use commprobe_abi::verbs::Address;

use self::next::Next;
use crate::segment::{Segment, is_recording};
use crate::sys;

const SUCCESS: i32 = 0;

type InitV4 = unsafe extern "C" fn(*mut u64, *mut u32, Address, u64, i32, i32, i32, Address) -> i32;
type InitV5 = unsafe extern "C" fn(*mut u64, u64, *mut u32, Address, i32, i32, i32, Address) -> i32;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Profiler<Init> {
    name: &'static c_char,
    init: Init,
    start: unsafe extern "C" fn(u64, *mut u64, Address) -> i32,
    stop: unsafe extern "C" fn(u64) -> i32,
    record_state: unsafe extern "C" fn(u64, i32, Address) -> i32,
    finalize: unsafe extern "C" fn(u64) -> i32,
}

const fn profiler<Init: Copy, const VERSION: u32>(init: Init) -> Profiler<Init> {
    // SAFETY: a C string has at least one character, and this one is static.
    let name = unsafe { &*c"commprobe".as_ptr() };
    Profiler { name, init, start: start::<VERSION>, stop, record_state, finalize }
}

#[cfg_attr(preload, unsafe(export_name = "ncclProfiler_v4"))]
pub static V4: Profiler<InitV4> = profiler::<InitV4, 4>(init_v4);
#[cfg_attr(preload, unsafe(export_name = "ncclProfiler_v5"))]
pub static V5: Profiler<InitV5> = profiler::<InitV5, 5>(init_v5::<5>);
#[cfg_attr(preload, unsafe(export_name = "ncclProfiler_v6"))]
pub static V6: Profiler<InitV5> = profiler::<InitV5, 6>(init_v5::<6>);

/// NCCL's activation mask, which it reads for each collective that is enqueued.
static MASK: AtomicPtr<u32> = AtomicPtr::new(ptr::null_mut());

/// What NCCL tells a plugin about a communicator.
#[derive(Clone, Copy)]
struct Communicator {
    hash: u64,
    name: Address,
    nodes: i32,
    ranks: i32,
    rank: i32,
    logger: Address,
}

unsafe extern "C" fn init_v4(
    context: *mut u64,
    mask: *mut u32,
    name: Address,
    hash: u64,
    nodes: i32,
    ranks: i32,
    rank: i32,
    logger: Address,
) -> i32 {
    // SAFETY: NCCL passes a place for the context.
    unsafe { *context = init(4, mask, Communicator { hash, name, nodes, ranks, rank, logger }) };
    SUCCESS
}

unsafe extern "C" fn init_v5<const VERSION: u32>(
    context: *mut u64,
    hash: u64,
    mask: *mut u32,
    name: Address,
    nodes: i32,
    ranks: i32,
    rank: i32,
    logger: Address,
) -> i32 {
    // SAFETY: NCCL passes a place for the context.
    unsafe {
        *context = init(VERSION, mask, Communicator { hash, name, nodes, ranks, rank, logger })
    };
    SUCCESS
}

/// Gives the communicator's context: its hash, unless the next plugin has a context of its own.
fn init(version: u32, mask: *mut u32, communicator: Communicator) -> u64 {
    sys::keeping_errno(|| {
        let loaded = Next::load(version);
        if let Some(Segment { header, .. }) = Segment::get_or_create() {
            header.plugin_version.store(version, Relaxed);
            header.plugin_displaced.store(loaded.is_err().into(), Relaxed);
        }
        events::start_numbering();
        let context = loaded.ok().flatten().and_then(|next| next.init(communicator));
        MASK.store(mask, Relaxed);
        update_mask();
        context.unwrap_or(communicator.hash)
    })
}

/// While dormant the proxies get no callbacks at all. The one for each collective notices a recorder.
#[inline]
fn update_mask() {
    let steps = if is_recording() { event::PROXY_OP | event::PROXY_STEP } else { 0 };
    let wanted = event::COLL | event::P2P | steps | Next::get().map_or(0, Next::mask);
    let mask = MASK.load(Relaxed);
    if !mask.is_null() {
        // SAFETY: it is a static of NCCL, which is calling, and reads it atomically.
        let mask = unsafe { AtomicU32::from_ptr(mask) };
        if mask.load(Relaxed) != wanted {
            mask.store(wanted, Relaxed);
        }
    }
}

unsafe extern "C" fn start<const VERSION: u32>(
    context: u64,
    handle: *mut u64,
    descriptor: Address,
) -> i32 {
    // SAFETY: NCCL passes a descriptor of this version, and a place for the handle.
    unsafe {
        let mut head: Descriptor = sys::read(descriptor);
        if VERSION == 4 {
            head.kind &= 0xff;
        }
        if head.kind as u32 & (event::COLL | event::P2P) != 0 {
            update_mask();
        }
        let body = descriptor + size_of::<Descriptor>() as u64;
        *handle = match Next::get() {
            None => events::start(context, &head, body),
            Some(next) => {
                next.start(context, &head, descriptor, |hash, head| events::start(hash, head, body))
            }
        };
    }
    SUCCESS
}

unsafe extern "C" fn stop(handle: u64) -> i32 {
    events::stop(Next::get().map_or(handle, |next| next.stop(handle)));
    SUCCESS
}

unsafe extern "C" fn record_state(handle: u64, state: i32, arguments: Address) -> i32 {
    let own = Next::get().map_or(handle, |next| next.record_state(handle, state, arguments));
    // SAFETY: NCCL passes the arguments of a step's state, or null.
    unsafe { events::record_state(own, state, arguments) };
    SUCCESS
}

unsafe extern "C" fn finalize(context: u64) -> i32 {
    Next::get().inspect(|next| next.finalize(context));
    SUCCESS
}
