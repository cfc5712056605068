//! The few C library calls that `std` lacks. The values hold on both x86_64 and aarch64.
//!
//! The preloaded library binds to whichever glibc it meets, from 2.17 on, and what that lacks is a
//! null pointer. So `std` is not asked for a file's metadata, or for a thread-local with a destructor.

#![allow(unsafe_code)]

mod loader;
mod memory;
mod socket;

use std::arch::asm;
use std::ffi::{CStr, OsStr, c_char, c_int, c_long, c_uint};
use std::fs::File;
use std::hint::black_box;
use std::io::Read;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use commprobe_abi::Plain;

pub use self::loader::{Library, in_same_file, is_loaded, next_symbol, symbol_seen_from};
pub use self::memory::{Prober, SharedMemory, while_writable, wipe_in_forked_children};
pub use self::socket::{connect, send};

unsafe extern "C" {
    fn clock_gettime(clock: c_int, time: &mut [i64; 2]) -> c_int;
    fn getpwuid_r(
        uid: c_uint,
        entry: &mut [usize; 6],
        texts: *mut u8,
        room: usize,
        found: &mut usize,
    ) -> c_int;
    safe fn getuid() -> c_uint;
    fn pthread_key_create(key: &mut c_uint, destructor: extern "C" fn(usize)) -> c_int;
    fn pthread_setspecific(key: c_uint, value: usize) -> c_int;
    fn syscall(number: c_long, ...) -> c_long;
    safe fn sched_getcpu() -> c_int;
    safe fn __errno_location() -> *mut c_int;
    fn __register_atfork(
        before: usize,
        parent: usize,
        child: extern "C" fn(),
        file: usize,
    ) -> c_int;
}

/// Whether the program had this function when the tap was loaded.
fn is_bound(function: *const ()) -> bool {
    !black_box(function).is_null()
}

/// A system call's number on this architecture.
const fn number(x86_64: c_long, aarch64: c_long) -> c_long {
    if cfg!(target_arch = "x86_64") { x86_64 } else { aarch64 }
}

#[inline]
pub fn monotonic_ns() -> u64 {
    const CLOCK_MONOTONIC: c_int = 1;
    let mut time = [0; 2];
    // SAFETY: the array has the layout of a `timespec`.
    unsafe { clock_gettime(CLOCK_MONOTONIC, &mut time) };
    (time[0] as u64).wrapping_mul(1_000_000_000).wrapping_add(time[1] as u64)
}

#[inline(always)]
pub fn cycles() -> u64 {
    #[cfg(target_arch = "x86_64")]
    // SAFETY: reading the counter has no side effect.
    unsafe {
        std::arch::x86_64::_rdtsc()
    }
    #[cfg(target_arch = "aarch64")]
    // SAFETY: Linux lets user space read the virtual counter.
    unsafe {
        let count;
        asm!("isb", "mrs {}, cntvct_el0", out(reg) count, options(nostack));
        count
    }
}

/// Asks for the cache line of `value` ahead of a store to it.
#[inline(always)]
pub fn prefetch_for_write<T>(value: &T) {
    // SAFETY: it is only a hint. The intrinsic would fetch the line for reading.
    unsafe {
        #[cfg(target_arch = "x86_64")]
        asm!("prefetchw [{}]", in(reg) value, options(nostack, readonly, preserves_flags));
        #[cfg(target_arch = "aarch64")]
        asm!("prfm pstl1keep, [{}]", in(reg) value, options(nostack, readonly, preserves_flags));
    }
}

/// A failure, -1, becomes `UNKNOWN_CPU`.
#[inline(always)]
pub fn current_cpu() -> u16 {
    sched_getcpu() as u16
}

pub fn thread_id() -> u32 {
    const GETTID: c_long = number(186, 178);
    // SAFETY: the call takes no arguments. glibc gained a wrapper only in 2.30.
    unsafe { syscall(GETTID) as u32 }
}

/// Runs `work` without changing the `errno` that the job will read next.
pub fn keeping_errno<T>(work: impl FnOnce() -> T) -> T {
    // SAFETY: the location is this thread's, and lives as long as it does.
    let saved = unsafe { *__errno_location() };
    let result = work();
    // SAFETY: as above.
    unsafe { *__errno_location() = saved };
    result
}

/// A short file's text, or nothing.
pub fn read_text(path: impl AsRef<Path>) -> String {
    let mut bytes = Vec::with_capacity(128);
    let _ = File::open(path).and_then(|file| file.take(1 << 20).read_to_end(&mut bytes));
    String::from_utf8_lossy(&bytes).into_owned()
}

pub fn run_in_forked_children(handler: extern "C" fn()) {
    if is_bound(__register_atfork as _) {
        // SAFETY: the zeros are null pointers, for no handler and for a library that stays.
        unsafe { __register_atfork(0, 0, handler, 0) };
    }
}

/// Runs `hook` as this thread ends. It must always be the same function.
pub fn run_at_thread_exit(hook: extern "C" fn(usize)) {
    const NONE: c_uint = c_uint::MAX;
    // A lock could be inherited, held, by a forked child. Racing threads only waste a key.
    static KEY: AtomicU32 = AtomicU32::new(NONE);
    let mut key = KEY.load(Relaxed);
    // SAFETY: the hook lasts for ever, and any value but zero runs it.
    unsafe {
        if key != NONE
            || is_bound(pthread_key_create as _) && pthread_key_create(&mut key, hook) == 0
        {
            KEY.store(key, Relaxed);
            pthread_setspecific(key, 1);
        }
    }
}

/// Replaces the program, for when the C library's function cannot be looked up.
///
/// # Safety
/// As for `execve`.
pub unsafe fn execute(path: usize, arguments: usize, environment: usize) -> c_int {
    const EXECVE: c_long = number(59, 221);
    // SAFETY: the caller vouches for the arguments.
    unsafe { syscall(EXECVE, path, arguments, environment) as c_int }
}

/// Where NCCL looks for its settings, whatever `HOME` says.
pub fn home_in_user_database() -> Option<PathBuf> {
    const HOME: usize = 4;
    let (mut entry, mut texts, mut found) = ([0; 6], vec![0; 1 << 14], 0);
    // SAFETY: the array has the layout of a `passwd`, whose texts lie in the buffer.
    let home = unsafe {
        getpwuid_r(getuid(), &mut entry, texts.as_mut_ptr(), texts.len(), &mut found);
        (found != 0 && entry[HOME] != 0).then(|| CStr::from_ptr(entry[HOME] as *const c_char))?
    };
    Some(OsStr::from_bytes(home.to_bytes()).into())
}

/// Copies a struct that the job has passed.
///
/// # Safety
/// `address` must point at a live `T`.
#[inline(always)]
pub unsafe fn read<T: Plain>(address: u64) -> T {
    // SAFETY: the caller vouches for the address.
    unsafe { (address as *const T).read_unaligned() }
}
