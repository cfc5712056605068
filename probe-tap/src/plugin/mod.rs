//! The NCCL profiler plugin, for ABI versions 1 to 8.
//!
//! Its contexts and handles are integers and never pointers, because under PXN a proxy is given
//! those of another process.

#![allow(unsafe_code)]

mod communicators;
mod descriptor;
mod discovery;
mod events;
mod forward;
mod groups;
mod handle;
mod kernels;
mod old_steps;

use std::ffi::{CStr, c_char};
use std::ptr;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicPtr, AtomicU32};

use commprobe_abi::nccl::event;
use commprobe_abi::verbs::Address;

use self::descriptor::Event;
use self::forward::Forwarder;
use crate::segment::{Segment, is_recording};
use crate::sys;
use crate::writer::setting_up;

const NAME: &CStr = c"commprobe";
const SUCCESS: i32 = 0;

/// Every version's `init` takes integers and pointers, and none more than these.
type Init = unsafe extern "C" fn(*mut u64, u64, u64, u64, u64, u64, u64, u64, u64) -> i32;

#[repr(C)]
#[derive(Clone, Copy)]
pub struct Profiler {
    name: Option<&'static c_char>,
    init: Init,
    start: unsafe extern "C" fn(u64, *mut u64, Address) -> i32,
    /// Only version 8 has the second argument.
    stop: unsafe extern "C" fn(u64, Address) -> i32,
    record_state: unsafe extern "C" fn(u64, i32, Address) -> i32,
    finalize: unsafe extern "C" fn(u64) -> i32,
}

macro_rules! tables {
    ($($table:ident = $version:literal as $symbol:literal),*) => {$(
        #[cfg_attr(preload, unsafe(export_name = $symbol))]
        pub static $table: Profiler = Profiler {
            // SAFETY: a C string has at least one character, and this one is static.
            name: Some(unsafe { &*NAME.as_ptr() }),
            init: init::<$version>,
            start: start::<$version>,
            stop: stop::<$version>,
            record_state: record_state::<$version>,
            finalize,
        };
    )*};
}

tables!(
    V1 = 1 as "ncclProfiler_v1",
    V2 = 2 as "ncclProfiler_v2",
    V3 = 3 as "ncclProfiler_v3",
    V4 = 4 as "ncclProfiler_v4",
    V5 = 5 as "ncclProfiler_v5",
    V6 = 6 as "ncclProfiler_v6",
    V7 = 7 as "ncclProfiler_v7",
    V8 = 8 as "ncclProfiler_v8"
);

/// NCCL's activation mask, which it reads for each collective that is enqueued.
static MASK: AtomicPtr<u32> = AtomicPtr::new(ptr::null_mut());

/// What `init` is told about a communicator. Before version 4 that is nothing.
#[derive(Clone, Copy, Default)]
struct Introduction {
    hash: u64,
    name: Address,
    nodes: u32,
    ranks: u32,
    rank: u32,
    logger: Address,
    config: Address,
}

impl Introduction {
    /// Also gives the address of the mask.
    fn from_arguments(version: u32, arguments: [u64; 8]) -> (Self, Address) {
        let [a, b, c, nodes, ranks, rank, logger, config] = arguments;
        let (mask, name, hash) = match version {
            ..=3 => return (Self::default(), a),
            4 => (a, b, c),
            _ => (b, c, a),
        };
        let [nodes, ranks, rank] = [nodes, ranks, rank].map(|number| number as u32);
        let config = if version >= 8 { config } else { 0 };
        (Self { hash, name, nodes, ranks, rank, logger, config }, mask)
    }

    fn arguments(self, version: u32, mask: Address) -> [u64; 8] {
        let Self { hash, name, nodes, ranks, rank, logger, config } = self;
        let [a, b, c] = if version <= 4 { [mask, name, hash] } else { [hash, mask, name] };
        [a, b, c, nodes.into(), ranks.into(), rank.into(), logger, config]
    }
}

/// Arguments that the version lacks hold whatever the registers and the caller's stack did.
unsafe extern "C" fn init<const VERSION: u32>(
    context: *mut u64,
    a: u64,
    b: u64,
    c: u64,
    d: u64,
    e: u64,
    f: u64,
    g: u64,
    h: u64,
) -> i32 {
    let (introduction, mask) = Introduction::from_arguments(VERSION, [a, b, c, d, e, f, g, h]);
    setting_up(Segment::get_or_create)
        .inspect(|it| it.header.plugin_version.store(VERSION, Relaxed));
    let own = sys::keeping_errno(|| {
        let communicator = communicators::add(&introduction)?;
        Forwarder::load(VERSION).inspect(|others| others.init(communicator, introduction));
        Some(communicator.context)
    });
    // SAFETY: NCCL passes a place for the context.
    unsafe { *context = own.unwrap_or(0) };
    kernels::add_communicator();
    MASK.store(mask as *mut u32, Relaxed);
    update_mask(VERSION);
    SUCCESS
}

/// While dormant the proxies get no callbacks, once the job has started up. Those for each collective notice a recorder.
#[inline]
fn update_mask(version: u32) {
    let steps = if is_recording() { event::PROXY_OP | event::PROXY_STEP } else { 0 };
    let timed = kernels::decide(version).map(|is_on| if is_on { event::KERNEL_CHANNEL } else { 0 });
    let others = event::COLL | event::P2P | steps | Forwarder::get().map_or(0, Forwarder::mask);
    let mask = MASK.load(Relaxed);
    if !mask.is_null() {
        // SAFETY: it is a static of NCCL, which is calling, and reads it atomically.
        let mask = unsafe { AtomicU32::from_ptr(mask) };
        let _ = mask.fetch_update(Relaxed, Relaxed, |old| {
            Some(others | timed.unwrap_or(old & event::KERNEL_CHANNEL)).filter(|new| *new != old)
        });
    }
}

unsafe extern "C" fn start<const VERSION: u32>(
    context: u64,
    handle: *mut u64,
    descriptor: Address,
) -> i32 {
    // SAFETY: NCCL passes a descriptor of this version.
    let event = unsafe { Event::at(VERSION, descriptor) };
    groups::follow(VERSION, event.kind);
    let own = events::start(context, &event);
    if event.kind & (event::GROUP | event::COLL | event::P2P | event::COLL_API) != 0 {
        update_mask(VERSION);
    }
    let own = Forwarder::get().map_or(own, |others| others.start(context, &event, own));
    // SAFETY: NCCL passes a place for the handle.
    unsafe { *handle = own };
    SUCCESS
}

unsafe extern "C" fn stop<const VERSION: u32>(handle: u64, descriptor: Address) -> i32 {
    events::stop(handle);
    if VERSION <= 3 {
        old_steps::forget(handle);
    }
    Forwarder::get().inspect(|others| others.stop(handle, descriptor));
    SUCCESS
}

unsafe extern "C" fn record_state<const VERSION: u32>(
    handle: u64,
    state: i32,
    arguments: Address,
) -> i32 {
    let payload = descriptor::payload_of(VERSION, arguments);
    // SAFETY: NCCL passes the arguments of that state, or null.
    unsafe {
        match VERSION {
            ..=3 => old_steps::record_state(VERSION, handle, state, payload),
            _ => events::record_state(handle, state, payload),
        }
    }
    Forwarder::get().inspect(|others| others.record_state(handle, state, arguments));
    SUCCESS
}

unsafe extern "C" fn finalize(context: u64) -> i32 {
    if let Some(communicator) = communicators::get(context) {
        Forwarder::get().inspect(|others| others.finalize(communicator));
        communicator.remove();
    }
    SUCCESS
}
