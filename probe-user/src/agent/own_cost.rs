//! What the agent itself takes from the host.

use std::time::Duration;

use nix::time::ClockId;
use procfs::process::Process;

use crate::views::metrics::OwnCost;

pub fn measure() -> Option<OwnCost> {
    let own = Process::myself().ok()?;
    Some(OwnCost {
        cpu_seconds: Duration::from(ClockId::CLOCK_PROCESS_CPUTIME_ID.now().ok()?).as_secs_f64(),
        resident_bytes: own.statm().ok()?.resident * procfs::page_size(),
        descriptors: own.fd_count().ok()?,
    })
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
