//! Opening and mapping the memory that a job shares.

#![allow(unsafe_code)]

use std::fs::{self, File};
use std::mem::MaybeUninit;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;
use std::{io, ptr};

use anyhow::{Context, Result, ensure};
use commprobe_abi::segment::{
    CHUNK_BYTES, CHUNKS, Chunk, HEADER_BYTES, Header, MEMFD_NAME, chunk_offset,
};
use commprobe_host::untrusted;
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

pub const OTHER_VERSION: &str = "they were made by another version of commprobe";

/// What follows the name of the rings in a descriptor's `/proc` link, if it has that name.
fn name_suffix(link: &Path) -> Option<String> {
    let name = fs::read_link(link).ok()?;
    let name = name.to_str()?.strip_prefix("/memfd:")?.strip_suffix(" (deleted)")?;
    name.strip_prefix(MEMFD_NAME).map(str::to_owned)
}

pub fn is_named_so(link: &Path) -> bool {
    name_suffix(link).is_some()
}

/// Opens the memfd behind a `/proc` link, after making sure that it is nothing else. The new
/// descriptor has a lock of its own, which ends with this process.
pub fn reopen(link: &Path) -> Result<File> {
    let pinned = untrusted::pin(link).context("it has gone")?;
    let (metadata, system) = (pinned.metadata()?, fstatfs(&pinned)?.filesystem_type());
    ensure!(metadata.is_file() && metadata.nlink() == 0 && system == TMPFS_MAGIC, "not a memfd");
    // The job could block the opening with a lease.
    let mut options = File::options();
    options.read(true).write(true).custom_flags(libc::O_NONBLOCK);
    Ok(options.open(untrusted::path_of(&pinned))?)
}

pub struct Mapping {
    start: *mut u8,
    bytes: usize,
}

// SAFETY: the memory is all atomics, and is shared with another process anyway.
unsafe impl Send for Mapping {}
// SAFETY: as above.
unsafe impl Sync for Mapping {}

impl Mapping {
    /// The file must be sealed against shrinking.
    pub fn of(file: &File, pid: u32) -> Result<Self> {
        let suffix = name_suffix(untrusted::path_of(file).as_ref()).unwrap_or_default();
        let mapping = match suffix.strip_prefix(':') {
            Some(id) => Self::of_system_v(id.parse()?, pid).context(
                "under a file size limit below 32 MiB, they can be read only while the process \
                 runs, and from its own IPC namespace",
            )?,
            None => Self::of_file(file)?,
        };
        ensure!((chunk_offset(1)..=chunk_offset(CHUNKS)).contains(&mapping.bytes), OTHER_VERSION);
        Ok(mapping)
    }

    fn of_file(file: &File) -> io::Result<Self> {
        let (bytes, access) = (file.metadata()?.len() as usize, libc::PROT_READ | libc::PROT_WRITE);
        // SAFETY: the kernel picks the address, so nothing is overwritten.
        let start = unsafe {
            libc::mmap(ptr::null_mut(), bytes, access, libc::MAP_SHARED, file.as_raw_fd(), 0)
        };
        Self::at(start, bytes)
    }

    fn of_system_v(id: i32, pid: u32) -> Result<Self> {
        let mut state = MaybeUninit::<libc::shmid_ds>::zeroed();
        // SAFETY: as above, and zeros are a valid state. While the memory is attached, its id is not reused.
        let (start, state) = unsafe {
            let start = libc::shmat(id, ptr::null(), 0);
            libc::shmctl(id, libc::IPC_STAT, state.as_mut_ptr());
            (start, state.assume_init())
        };
        let mapping = Self::at(start, state.shm_segsz)?;
        ensure!(state.shm_cpid as u32 == pid, "it is another process's memory");
        Ok(mapping)
    }

    fn at(start: *mut libc::c_void, bytes: usize) -> io::Result<Self> {
        let mapping = (start != libc::MAP_FAILED).then(|| Self { start: start.cast(), bytes });
        mapping.ok_or_else(io::Error::last_os_error)
    }

    pub fn header(&self) -> &Header {
        // SAFETY: the memory holds a header and cannot shrink, and a header is all atomics.
        unsafe { &*self.start.cast() }
    }

    pub fn chunks(&self) -> &[Chunk] {
        let count = (self.bytes - HEADER_BYTES) / CHUNK_BYTES;
        // SAFETY: as above, for the chunks that follow it.
        unsafe { std::slice::from_raw_parts(self.start.add(HEADER_BYTES).cast(), count) }
    }

    /// Frees these chunks, in the job too.
    pub fn give_back(&self, chunks: Range<usize>) {
        let [start, end] = [chunks.start, chunks.end].map(|it| chunk_offset(it).min(self.bytes));
        // SAFETY: the range is inside the mapping, and its atomics only turn to zero.
        unsafe { libc::madvise(self.start.add(start).cast(), end - start, libc::MADV_REMOVE) };
    }
}

impl Drop for Mapping {
    fn drop(&mut self) {
        // SAFETY: nothing borrows from it any longer.
        unsafe { libc::munmap(self.start.cast(), self.bytes) };
    }
}
