//! What the agent itself takes from the host.

use std::time::Duration;

use commprobe_views::metrics::OwnCost;
use nix::time::ClockId;
use procfs::process::Process;

pub fn measure() -> Option<OwnCost> {
    let own = Process::myself().ok()?;
    Some(OwnCost {
        cpu_seconds: Duration::from(ClockId::CLOCK_PROCESS_CPUTIME_ID.now().ok()?).as_secs_f64(),
        resident_bytes: own.statm().ok()?.resident * procfs::page_size(),
        descriptors: own.fd_count().ok()?,
    })
}

/// glibc otherwise raises this threshold as large blocks are freed, and then holds on to tens of
/// megabytes at the top of each thread's heap, which no trimming reaches.
#[allow(unsafe_code)]
pub fn map_large_blocks() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes integers.
    unsafe {
        libc::mallopt(libc::M_MMAP_THRESHOLD, 128 << 10);
    }
}

/// glibc otherwise keeps what the busiest moment needed.
#[allow(unsafe_code)]
pub fn give_back_memory() {
    #[cfg(target_env = "gnu")]
    // SAFETY: it takes no pointer, and any thread may call it.
    unsafe {
        libc::malloc_trim(0);
    }
}
