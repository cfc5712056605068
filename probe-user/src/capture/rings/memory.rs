//! Opening and mapping the memory that a job shares.

use std::fs::{self, File};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt};
use std::path::Path;

use anyhow::{Context, Result, ensure};
use commprobe_abi::segment::{self as layout, Header, Ring};
use memmap2::{MmapRaw, UncheckedAdvice};
use nix::sys::statfs::{TMPFS_MAGIC, fstatfs};

use crate::readers::untrusted;

pub const OTHER_VERSION: &str = "they were made by another version of commprobe";

/// Whether a descriptor's `/proc` link has the name of the rings.
pub fn is_named_so(link: &Path) -> bool {
    let wanted = format!("/memfd:{} (deleted)", layout::MEMFD_NAME.to_string_lossy());
    fs::read_link(link).is_ok_and(|name| name.as_os_str() == wanted.as_str())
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

pub struct Mapping(MmapRaw);

#[allow(unsafe_code)]
impl Mapping {
    /// The file must be sealed against shrinking.
    pub fn of(file: &File) -> Result<Self> {
        ensure!(file.metadata()?.len() == layout::SEGMENT_BYTES as u64, OTHER_VERSION);
        Ok(Self(MmapRaw::map_raw(file)?))
    }

    pub fn header(&self) -> &Header {
        // SAFETY: the file is sealed at its full size, and a header is all atomics.
        unsafe { &*self.0.as_ptr().cast() }
    }

    pub fn ring(&self, index: usize) -> &Ring {
        // SAFETY: as above, and the offset is that of a ring.
        unsafe { &*self.0.as_ptr().add(layout::ring_offset(index % layout::RINGS)).cast() }
    }

    /// Takes a ring's pages out of this process's resident memory, until they are read again.
    pub fn unmap_pages(&self, index: usize) {
        let (advice, offset) = (UncheckedAdvice::DontNeed, layout::ring_offset(index));
        // SAFETY: the mapping is shared, so its contents stay as they are.
        let _ = unsafe { self.0.unchecked_advise_range(advice, offset, layout::RING_BYTES) };
    }
}
