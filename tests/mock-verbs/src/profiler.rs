//! Stands for a user's own profiler plugin, of ABI version 4. Its handles are pointers that it
//! follows, so a wrong one shows. It prints what it saw as each communicator ends.

use std::ffi::c_char;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use commprobe_abi::nccl::{Descriptor, ProxyOp, event};

const CONTEXT: u32 = 0xc0;

static CALLS: [AtomicU64; 3] = [const { AtomicU64::new(0) }; _];

#[repr(C)]
pub struct Profiler {
    name: &'static c_char,
    init: extern "C" fn(&mut &'static u32, &mut u32, u64, u64, i32, i32, i32) -> i32,
    start: unsafe extern "C" fn(*const u32, &mut &'static u32, *const Descriptor) -> i32,
    stop: extern "C" fn(&u32) -> i32,
    record_state: extern "C" fn(&u32) -> i32,
    finalize: extern "C" fn(&u32) -> i32,
}

#[unsafe(export_name = "ncclProfiler_v4")]
pub static PROFILER: Profiler =
    Profiler { name: unsafe { &*c"mock".as_ptr() }, init, start, stop, record_state, finalize };

extern "C" fn init(
    context: &mut &'static u32,
    mask: &mut u32,
    _: u64,
    hash: u64,
    _: i32,
    ranks: i32,
    _: i32,
) -> i32 {
    assert_eq!((hash, ranks), (0xabc_def0_1234, 2));
    *context = Box::leak(Box::new(CONTEXT));
    *mask = std::env::var("MOCK_PROFILER_MASK").unwrap().parse().unwrap();
    0
}

unsafe extern "C" fn start(
    context: *const u32,
    handle: &mut &'static u32,
    descriptor: *const Descriptor,
) -> i32 {
    unsafe {
        let (kind, parent) =
            ((*descriptor).kind as u8 as u32, ((*descriptor).parent as *const u32));
        let is_foreign =
            kind == event::PROXY_OP && (*descriptor.add(1).cast::<ProxyOp>()).pid != libc::getpid();
        match kind {
            _ if is_foreign => {}
            event::PROXY_STEP => assert_eq!(*parent, event::PROXY_OP),
            event::PROXY_OP => assert_eq!((*context, *parent), (CONTEXT, event::COLL)),
            event::COLL => assert_eq!((*context, *parent), (CONTEXT, event::GROUP)),
            _ => assert_eq!(kind, event::GROUP),
        }
        *handle = Box::leak(Box::new(kind));
    }
    CALLS[0].fetch_add(1, Relaxed);
    0
}

extern "C" fn stop(handle: &u32) -> i32 {
    assert!(handle.is_power_of_two());
    CALLS[1].fetch_add(1, Relaxed);
    0
}

extern "C" fn record_state(handle: &u32) -> i32 {
    assert!(matches!(*handle, event::PROXY_OP | event::PROXY_STEP));
    CALLS[2].store(1, Relaxed);
    0
}

/// How often a state repeats is a matter of timing, so only whether there were any is printed.
extern "C" fn finalize(context: &u32) -> i32 {
    assert_eq!(*context, CONTEXT);
    println!("own plugin: {CALLS:?}");
    0
}
