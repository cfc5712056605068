//! Stands for a user's own NCCL profiler plugin. Its contexts and handles are pointers that it
//! follows, so a wrong one shows. As each communicator ends, it prints a summary of what it saw.
//!
//! | Variable | Effect |
//! |---|---|
//! | `MOCK_PROFILER_MASK` | The events that it asks for |
//! | `MOCK_PROFILER_RELAY` | It passes every call on to this library, which NCCL then uses in that version |

use std::collections::{BTreeMap, BTreeSet};
use std::ffi::{CStr, CString, c_char};
use std::sync::{Mutex, OnceLock};

use commprobe_abi::nccl::{Descriptor, ProxyOp, event, layout, state};

const CONTEXT: u32 = 0xc0;

#[repr(C)]
pub struct Table {
    name: &'static c_char,
    init: unsafe extern "C" fn(*mut &u32, u64, u64, u64, u64, u64, u64, u64, u64) -> i32,
    start: unsafe extern "C" fn(*const u32, *mut &u32, *const Descriptor) -> i32,
    stop: unsafe extern "C" fn(*const u32, u64) -> i32,
    record_state: unsafe extern "C" fn(*const u32, i32, *const u8) -> i32,
    finalize: unsafe extern "C" fn(*const u32) -> i32,
}

macro_rules! tables {
    ($($table:ident = $version:literal),*) => {$(
        #[unsafe(export_name = concat!("ncclProfiler_v", $version))]
        pub static $table: Table = Table {
            name: unsafe { &*c"mock".as_ptr() },
            init: init::<$version>,
            start: start::<$version>,
            stop: stop::<$version>,
            record_state: record_state::<$version>,
            finalize: finalize::<$version>,
        };
    )*};
}

tables!(V1 = 1, V2 = 2, V3 = 3, V4 = 4, V5 = 5, V6 = 6, V7 = 7, V8 = 8);

static SUMS: Mutex<BTreeMap<String, u64>> = Mutex::new(BTreeMap::new());
/// How often a state repeats is a matter of timing.
static STATES: Mutex<BTreeSet<(u32, i32)>> = Mutex::new(BTreeSet::new());

fn add(what: String, amount: u64) {
    *SUMS.lock().unwrap().entry(what).or_default() += amount;
}

fn relay(version: u32) -> Option<&'static Table> {
    static RELAY: OnceLock<Option<&Table>> = OnceLock::new();
    *RELAY.get_or_init(|| unsafe {
        let path = CString::new(std::env::var("MOCK_PROFILER_RELAY").ok()?).unwrap();
        let name = CString::new(format!("ncclProfiler_v{version}")).unwrap();
        let table = libc::dlsym(libc::dlopen(path.as_ptr(), libc::RTLD_NOW), name.as_ptr());
        Some(table.cast::<Table>().as_ref().unwrap())
    })
}

unsafe extern "C" fn init<const VERSION: u32>(
    context: *mut &u32,
    a: u64,
    b: u64,
    c: u64,
    d: u64,
    ranks: u64,
    f: u64,
    g: u64,
    h: u64,
) -> i32 {
    if let Some(other) = relay(VERSION) {
        return unsafe { (other.init)(context, a, b, c, d, ranks, f, g, h) };
    }
    if VERSION >= 4 {
        add(format!("communicators of {}", ranks as u32), 1);
    }
    let mask = if VERSION <= 4 { a } else { b } as *mut u32;
    unsafe {
        context.write(Box::leak(Box::new(CONTEXT)));
        *mask = std::env::var("MOCK_PROFILER_MASK").unwrap().parse().unwrap();
    }
    0
}

/// Version 1 numbers what later ones name.
unsafe fn name(version: u32, field: *const u8) -> String {
    unsafe {
        match version {
            1 => (*field).to_string(),
            _ => CStr::from_ptr(*field.cast()).to_str().unwrap().to_owned(),
        }
    }
}

unsafe extern "C" fn start<const VERSION: u32>(
    context: *const u32,
    handle: *mut &u32,
    descriptor: *const Descriptor,
) -> i32 {
    unsafe {
        if let Some(other) = relay(VERSION) {
            return (other.start)(context, handle, descriptor);
        }
        let Descriptor { kind, parent, .. } = *descriptor;
        let kind = if VERSION <= 4 { (kind as u8).into() } else { kind as u32 };
        let at = |offset| descriptor.add(1).cast::<u8>().add(layout::stamp_bytes(VERSION) + offset);
        let (coll, p2p) = (layout::coll(VERSION), layout::p2p(VERSION));
        let is_foreign =
            kind == event::PROXY_OP && (*at(0).cast::<ProxyOp>()).pid != libc::getpid();
        if !is_foreign && kind != event::PROXY_STEP {
            assert_eq!(*context, CONTEXT);
        }
        let parent = (parent as *const u32).as_ref().filter(|_| !is_foreign);
        add(format!("{kind} in {parent:?}"), 1);
        match kind {
            event::COLL => {
                let names =
                    [coll.function, coll.algorithm, coll.protocol].map(|it| name(VERSION, at(it)));
                add(names.join(" "), *at(coll.sequence).cast::<u64>());
            }
            event::P2P => add(
                format!("{} {}", name(VERSION, at(p2p.function)), *at(p2p.peer).cast::<i32>()),
                1,
            ),
            _ => {}
        }
        handle.write(Box::leak(Box::new(kind)));
    }
    0
}

unsafe extern "C" fn stop<const VERSION: u32>(handle: *const u32, descriptor: u64) -> i32 {
    if let Some(other) = relay(VERSION) {
        return unsafe { (other.stop)(handle, descriptor) };
    }
    if let Some(kind) = unsafe { handle.as_ref() } {
        add(format!("stopped {kind}"), 1);
    }
    0
}

unsafe extern "C" fn record_state<const VERSION: u32>(
    handle: *const u32,
    state: i32,
    arguments: *const u8,
) -> i32 {
    if let Some(other) = relay(VERSION) {
        return unsafe { (other.record_state)(handle, state, arguments) };
    }
    let Some(kind) = (unsafe { handle.as_ref() }) else { return 0 };
    STATES.lock().unwrap().insert((*kind, state));
    if VERSION >= 4 && state == state::SEND_WAIT.into() {
        add("bytes".to_owned(), unsafe { *arguments.add(layout::stamp_bytes(VERSION)).cast() });
    }
    0
}

unsafe extern "C" fn finalize<const VERSION: u32>(context: *const u32) -> i32 {
    if let Some(other) = relay(VERSION) {
        return unsafe { (other.finalize)(context) };
    }
    assert_eq!(unsafe { *context }, CONTEXT);
    // One write, since the ranks share their output.
    let line =
        format!("own plugin v{VERSION}: {:?} {:?}\n", SUMS.lock().unwrap(), STATES.lock().unwrap());
    unsafe { libc::write(libc::STDOUT_FILENO, line.as_ptr().cast(), line.len()) };
    0
}
