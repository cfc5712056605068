//! The few C library calls that `std` lacks. The values hold on both x86_64 and aarch64.

#![allow(unsafe_code)]

use std::ffi::{CStr, OsStr, c_char, c_int, c_long, c_uint, c_void};
use std::fs::File;
use std::os::fd::{AsRawFd, FromRawFd, OwnedFd, RawFd};
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::PathBuf;
use std::ptr::{self, NonNull};

use commprobe_abi::Plain;

#[repr(C)]
struct MessageHeader {
    name: *const c_void,
    name_length: c_uint,
    parts: *const [usize; 2],
    part_count: usize,
    control: *const Rights,
    control_length: usize,
    flags: c_int,
}

#[repr(C)]
struct Rights {
    length: usize,
    level: c_int,
    kind: c_int,
    descriptor: [c_int; 2],
}

unsafe extern "C" {
    fn clock_gettime(clock: c_int, time: &mut [i64; 2]) -> c_int;
    fn close(fd: c_int) -> c_int;
    fn dladdr(address: u64, found: &mut [usize; 4]) -> c_int;
    fn dlclose(library: usize) -> c_int;
    fn dlopen(name: *const c_char, flags: c_int) -> usize;
    fn dlsym(library: usize, name: *const c_char) -> u64;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    fn getpwuid_r(
        uid: c_uint,
        entry: &mut [usize; 6],
        texts: *mut u8,
        room: usize,
        found: &mut usize,
    ) -> c_int;
    safe fn getuid() -> c_uint;
    fn getrlimit(resource: c_int, limits: &mut [u64; 2]) -> c_int;
    fn memfd_create(name: *const c_char, flags: c_uint) -> c_int;
    fn mmap(at: *mut c_void, len: usize, prot: c_int, how: c_int, fd: c_int, from: i64) -> isize;
    fn pthread_atfork(before: usize, parent: usize, child: extern "C" fn()) -> c_int;
    fn sendmsg(socket: c_int, message: &MessageHeader, flags: c_int) -> isize;
    fn syscall(number: c_long, ...) -> c_long;
    fn write(fd: c_int, bytes: u64, length: usize) -> isize;
    safe fn sched_getcpu() -> c_int;
    safe fn socket(domain: c_int, kind: c_int, protocol: c_int) -> c_int;
    safe fn __errno_location() -> *mut c_int;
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
        std::arch::asm!("isb", "mrs {}, cntvct_el0", out(reg) count, options(nostack));
        count
    }
}

/// A failure, -1, becomes `UNKNOWN_CPU`.
#[inline(always)]
pub fn current_cpu() -> u16 {
    sched_getcpu() as u16
}

pub fn thread_id() -> u32 {
    const GETTID: c_long = if cfg!(target_arch = "x86_64") { 186 } else { 178 };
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

/// Memory of a size that nobody can change, so that no access to it can raise SIGBUS.
pub fn sealed_memory(name: &CStr, bytes: usize) -> Option<File> {
    const RLIMIT_FSIZE: c_int = 1;
    const CLOEXEC_AND_SEALABLE: c_uint = 3;
    const F_ADD_SEALS: c_int = 1033;
    const SEAL_SEALS_AND_SIZE: c_int = 7;
    let mut limits = [0; 2];
    // SAFETY: the array has the layout of an `rlimit`.
    if unsafe { getrlimit(RLIMIT_FSIZE, &mut limits) } != 0 || limits[0] < bytes as u64 {
        // Growing a file past this limit kills the process with SIGXFSZ.
        return None;
    }
    // SAFETY: the name is a C string.
    let fd = unsafe { memfd_create(name.as_ptr(), CLOEXEC_AND_SEALABLE) };
    // SAFETY: the descriptor is new, and nothing else owns it.
    let file = (fd >= 0).then(|| unsafe { File::from_raw_fd(fd) })?;
    file.set_len(bytes as u64).ok()?;
    // SAFETY: the command takes one integer.
    (unsafe { fcntl(fd, F_ADD_SEALS, SEAL_SEALS_AND_SIZE) } == 0).then_some(file)
}

/// Maps a `T` of atomic integers from sealed memory, for the life of the process.
///
/// # Safety
/// Any bytes must be a valid `T`, which may change under a shared reference.
pub unsafe fn map<T>(file: &File, offset: usize, prefault: bool) -> Option<&'static T> {
    const READ_WRITE: c_int = 3;
    const SHARED: c_int = 1;
    const POPULATE: c_int = 0x8000;
    let how = if prefault { SHARED | POPULATE } else { SHARED };
    // SAFETY: the kernel picks the address, so nothing is overwritten.
    let address = unsafe {
        mmap(ptr::null_mut(), size_of::<T>(), READ_WRITE, how, file.as_raw_fd(), offset as i64)
    };
    let mapped = NonNull::new(address as *mut T).filter(|_| address != -1)?;
    // SAFETY: the mapping is never removed, and the caller vouches for `T`.
    Some(unsafe { mapped.as_ref() })
}

/// Connects to a listener without ever blocking.
pub fn connect(address: &SocketAddr) -> Option<OwnedFd> {
    const AF_UNIX: c_int = 1;
    const STREAM_NONBLOCK_AND_CLOEXEC: c_int = 0x8_0801;
    let fd = socket(AF_UNIX, STREAM_NONBLOCK_AND_CLOEXEC, 0);
    // Only this type of `std` can connect a socket that already exists.
    // SAFETY: the descriptor is new, and nothing else owns it.
    let socket = (fd >= 0).then(|| unsafe { UnixDatagram::from_raw_fd(fd) })?;
    socket.connect_addr(address).ok()?;
    Some(socket.into())
}

/// Sends `text` and a descriptor without ever blocking.
pub fn send_descriptor(socket: &OwnedFd, text: &[u8], fd: RawFd) -> bool {
    const DONTWAIT_AND_NOSIGNAL: c_int = 0x4040;
    let rights = Rights { length: 20, level: 1, kind: 1, descriptor: [fd, 0] };
    let message = MessageHeader {
        name: ptr::null(),
        name_length: 0,
        parts: &[text.as_ptr() as usize, text.len()],
        part_count: 1,
        control: &rights,
        control_length: size_of::<Rights>(),
        flags: 0,
    };
    // SAFETY: the structs have the kernel's layouts, and all that they point to outlives the call.
    unsafe { sendmsg(socket.as_raw_fd(), &message, DONTWAIT_AND_NOSIGNAL) >= 0 }
}

pub fn run_in_forked_children(handler: extern "C" fn()) {
    // SAFETY: the two zeros are null pointers, which stand for no handler.
    unsafe { pthread_atfork(0, 0, handler) };
}

const RTLD_NOW: c_int = 2;
const LAZY_AND_NOLOAD: c_int = 5;

/// The name and the base of the loaded file that holds `address`.
fn file_at(address: u64) -> Option<(*const c_char, usize)> {
    let mut found = [0; 4];
    // SAFETY: the array has the layout of a `Dl_info`, and the address is only compared.
    (unsafe { dladdr(address, &mut found) } != 0).then_some((found[0] as *const c_char, found[1]))
}

pub fn in_same_file(one: u64, other: u64) -> bool {
    file_at(one).is_some_and(|file| Some(file) == file_at(other))
}

/// Looks a symbol up in the library that holds `address` and in those that it depends on. Unlike
/// `RTLD_NEXT`, this reaches a library that was opened with `RTLD_LOCAL`.
pub fn symbol_seen_from(address: u64, name: &CStr) -> Option<u64> {
    // SAFETY: the names are C strings, and the library stays loaded, since the job holds it too.
    unsafe {
        let library =
            Some(dlopen(file_at(address)?.0, LAZY_AND_NOLOAD)).filter(|found| *found != 0)?;
        let symbol = dlsym(library, name.as_ptr());
        dlclose(library);
        Some(symbol).filter(|symbol| *symbol != 0)
    }
}

pub fn next_symbol(name: &CStr) -> Option<u64> {
    const RTLD_NEXT: usize = usize::MAX;
    Library(RTLD_NEXT).symbol(name)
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

/// A library that is never closed.
#[derive(PartialEq)]
pub struct Library(usize);

impl Library {
    /// All that the program has loaded globally.
    pub const PROGRAM: Self = Self(0);

    pub fn if_loaded(name: &CStr) -> Option<Self> {
        // SAFETY: the name is a C string, and nothing is loaded.
        Some(Self(unsafe { dlopen(name.as_ptr(), LAZY_AND_NOLOAD) })).filter(|it| it.0 != 0)
    }

    pub fn open(name: &CStr) -> Option<Self> {
        // SAFETY: the job would have loaded this library itself.
        Some(Self(unsafe { dlopen(name.as_ptr(), RTLD_NOW) })).filter(|library| library.0 != 0)
    }

    pub fn symbol(&self, name: &CStr) -> Option<u64> {
        // SAFETY: the handle is live, and the name is a C string.
        Some(unsafe { dlsym(self.0, name.as_ptr()) }).filter(|symbol| *symbol != 0)
    }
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

/// Copies a struct from an address that may lead nowhere, by passing it through a socket.
pub fn read_if_mapped<T: Plain>(address: u64) -> Option<T> {
    let ((sender, receiver), mut bytes) = (UnixDatagram::pair().ok()?, vec![0; size_of::<T>()]);
    // SAFETY: the kernel checks the address.
    (unsafe { write(sender.as_raw_fd(), address, bytes.len()) } > 0).then_some(())?;
    receiver.recv(&mut bytes).ok()?;
    T::from_bytes(&bytes)
}

/// Closes the descriptor of a file that will never be used or dropped.
pub fn abandon(file: &'static File) {
    // SAFETY: the caller has made the file unreachable.
    unsafe { close(file.as_raw_fd()) };
}
