//! Memory that a recorder can share, and memory that may not be there.

use std::ffi::{CString, c_int, c_long};
use std::fs::File;
use std::io::{self, PipeReader, PipeWriter, Read};
use std::mem::ManuallyDrop;
use std::ops::Range;
use std::os::fd::{AsRawFd, FromRawFd, RawFd};

use commprobe_abi::Plain;
use commprobe_abi::segment::{CHUNKS, MEMFD_NAME, PAGE, chunk_offset};

use super::{number, syscall};

unsafe extern "C" {
    fn close(fd: c_int) -> c_int;
    fn fcntl(fd: c_int, command: c_int, ...) -> c_int;
    safe fn getpagesize() -> c_int;
    fn getrlimit(resource: c_int, limits: &mut [u64; 2]) -> c_int;
    fn madvise(at: usize, length: usize, advice: c_int) -> c_int;
    fn mmap(at: usize, length: usize, access: c_int, how: c_int, fd: c_int, from: i64) -> usize;
    fn mprotect(at: usize, length: usize, access: c_int) -> c_int;
    fn shmat(id: c_int, at: usize, flags: c_int) -> usize;
    fn shmctl(id: c_int, command: c_int, state: usize) -> c_int;
    safe fn shmget(key: c_int, bytes: usize, flags: c_int) -> c_int;
    fn read(descriptor: c_int, address: u64, bytes: usize) -> isize;
    fn write(fd: c_int, bytes: u64, length: usize) -> isize;
}

const FAILED: usize = usize::MAX;
const NO_ACCESS: c_int = 0;
const READ: c_int = 1;
const READ_WRITE: c_int = 3;
/// The least that is worth having as a file.
const SMALLEST_FILE: usize = 32 << 20;
/// It takes at most this fraction of a limited address space.
const ADDRESS_SPACE_SHARES: usize = 32;

/// Memory of a size that nobody can change, so that no access to it can raise SIGBUS. It is mapped
/// for the life of the process, and closed to all access until it is opened up.
pub struct SharedMemory {
    pub address: usize,
    pub bytes: usize,
    /// It is System V's, and so ends with this process even if the descriptor has been sent.
    pub is_fleeting: bool,
    file: ManuallyDrop<File>,
    identity: [u64; 2],
}

fn limit(resource: c_int) -> usize {
    let mut limits = [0; 2];
    // SAFETY: the array has the layout of an `rlimit`.
    unsafe { getrlimit(resource, &mut limits) };
    limits[0] as usize
}

fn sealed_file(name: &str, bytes: usize) -> Option<File> {
    const MEMFD_CREATE: c_long = number(319, 279);
    const CLOEXEC_AND_SEALABLE: c_int = 3;
    const F_ADD_SEALS: c_int = 1033;
    const SEAL_SEALS_AND_SIZE: c_int = 7;
    let name = CString::new(name).ok()?;
    // SAFETY: the name is a C string. glibc gained a wrapper only in 2.27.
    let fd = unsafe { syscall(MEMFD_CREATE, name.as_ptr(), CLOEXEC_AND_SEALABLE) } as c_int;
    // SAFETY: the descriptor is new, and nothing else owns it.
    let file = (fd >= 0).then(|| unsafe { File::from_raw_fd(fd) })?;
    file.set_len(bytes as u64).ok()?;
    // SAFETY: the command takes one integer.
    (unsafe { fcntl(fd, F_ADD_SEALS, SEAL_SEALS_AND_SIZE) } == 0).then_some(file)
}

fn device_and_inode(file: &File) -> Option<[u64; 2]> {
    const FSTAT: c_long = number(5, 80);
    let mut status = [0u64; 18];
    // SAFETY: the array is as large as a `stat`.
    (unsafe { syscall(FSTAT, file.as_raw_fd(), &mut status) } == 0)
        .then_some([status[0], status[1]])
}

/// No file size limit applies to it.
fn system_v_memory(bytes: usize) -> Option<(c_int, usize)> {
    const PRIVATE_AND_UNRESERVED: c_int = 0o10600;
    const IPC_RMID: c_int = 0;
    let id = Some(shmget(0, bytes, PRIVATE_AND_UNRESERVED)).filter(|id| *id >= 0)?;
    // SAFETY: the kernel picks the address. Once removed, the memory lasts while it is attached.
    unsafe {
        let address = shmat(id, 0, 0);
        shmctl(id, IPC_RMID, 0);
        (address != FAILED && mprotect(address, bytes, NO_ACCESS) == 0).then_some((id, address))
    }
}

impl SharedMemory {
    pub fn new() -> Option<Self> {
        const RLIMIT_FSIZE: c_int = 1;
        const RLIMIT_AS: c_int = 9;
        const SHARED: c_int = 1;
        const MADV_DONTDUMP: c_int = 16;
        let share = limit(RLIMIT_AS) / ADDRESS_SPACE_SHARES;
        let wanted = share.clamp(chunk_offset(256), chunk_offset(CHUNKS)) / PAGE * PAGE;
        // Growing a file past this limit kills the process with SIGXFSZ.
        let as_file = wanted.min(limit(RLIMIT_FSIZE) / PAGE * PAGE);
        let is_fleeting = as_file < wanted.min(SMALLEST_FILE);
        let (file, address, bytes) = if is_fleeting {
            let (id, address) = system_v_memory(wanted)?;
            (sealed_file(&format!("{MEMFD_NAME}:{id}"), 0)?, address, wanted)
        } else {
            let file = sealed_file(MEMFD_NAME, as_file)?;
            // SAFETY: the kernel picks the address, so nothing is overwritten.
            let address = unsafe { mmap(0, as_file, NO_ACCESS, SHARED, file.as_raw_fd(), 0) };
            (file, Some(address).filter(|address| *address != FAILED)?, as_file)
        };
        // SAFETY: it only keeps the range out of the job's core dumps.
        unsafe { madvise(address, bytes, MADV_DONTDUMP) };
        let identity = device_and_inode(&file)?;
        Some(Self { address, bytes, is_fleeting, file: ManuallyDrop::new(file), identity })
    }

    /// A job that calls `mlockall` pays for all that is open.
    pub fn open_up(&self, bytes: usize) -> bool {
        // SAFETY: the range is inside the mapping, and only gains access.
        unsafe { mprotect(self.address, bytes.min(self.bytes), READ_WRITE) == 0 }
    }

    /// Frees these bytes, which then read as zeros.
    pub fn give_back(&self, range: Range<usize>) {
        const MADV_REMOVE: c_int = 9;
        let length = range.end.min(self.bytes).saturating_sub(range.start);
        // SAFETY: the range is inside the mapping, which holds only atomics.
        unsafe { madvise(self.address + range.start, length, MADV_REMOVE) };
    }

    /// The job may have closed the descriptor, and opened a file of its own under that number.
    pub fn file(&self) -> Option<&File> {
        (device_and_inode(&self.file) == Some(self.identity)).then_some(&self.file)
    }

    pub fn new_descriptor(&self) -> RawFd {
        self.file.as_raw_fd()
    }

    pub fn close(&self) {
        // SAFETY: the file is never dropped, and `file` checks what the number stands for.
        self.file().map(|file| unsafe { close(file.as_raw_fd()) });
    }
}

/// Has the kernel zero a static page in each child, even one that no fork handler runs in.
///
/// # Safety
/// Zeros must be a valid `T`.
pub unsafe fn wipe_in_forked_children<T>(page: &'static T) {
    const MADV_WIPEONFORK: c_int = 18;
    if size_of::<T>() == getpagesize() as usize {
        // SAFETY: the page holds nothing else, and the caller vouches for `T`.
        unsafe { madvise(std::ptr::from_ref(page) as usize, size_of::<T>(), MADV_WIPEONFORK) };
    }
}

/// # Safety
/// The page of `address` must be one that can be read, and neither written nor run.
pub unsafe fn while_writable(address: u64, work: impl FnOnce()) -> Option<()> {
    let bytes = getpagesize() as usize;
    // SAFETY: the page gains access, and then has what it had.
    let allow = |access| unsafe { mprotect(address as usize & !(bytes - 1), bytes, access) } == 0;
    allow(READ_WRITE).then(work).inspect(|()| _ = allow(READ))
}

/// Reads at addresses that may lead nowhere, by passing the bytes through a pipe.
pub struct Prober(PipeReader, PipeWriter);

impl Prober {
    pub fn new() -> Option<Self> {
        io::pipe().ok().map(|(reader, writer)| Self(reader, writer))
    }

    /// The kernel writes the byte back as it was, so nothing else may be changing it.
    pub fn can_write(self, address: u64) -> bool {
        // SAFETY: the kernel checks the address.
        unsafe {
            write(self.1.as_raw_fd(), address, 1) == 1 && read(self.0.as_raw_fd(), address, 1) == 1
        }
    }

    pub fn read<T: Plain>(&self, address: u64) -> Option<T> {
        let mut bytes = vec![0; size_of::<T>()];
        // SAFETY: the kernel checks the address.
        (unsafe { write(self.1.as_raw_fd(), address, bytes.len()) } > 0).then_some(())?;
        ((&self.0).read(&mut bytes).ok()? == bytes.len()).then(|| T::from_bytes(&bytes))?
    }
}
