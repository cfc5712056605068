//! What the threads of a rank tell one another.

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicBool, AtomicU32, AtomicU64};

use commprobe_abi::segment::CacheLine;

pub static SIGNALS: Signals = Signals {
    is_interrupted: AtomicBool::new(false),
    is_cancelled: AtomicBool::new(false),
    is_done: AtomicBool::new(false),
    last_iteration: AtomicU32::new(0),
    iterations: CacheLine(AtomicU64::new(0)),
    transfers: CacheLine(AtomicU64::new(0)),
};

pub struct Signals {
    /// The user wants the run to end, after a whole collective.
    pub is_interrupted: AtomicBool,
    /// The present order cannot succeed, and every wait ends in an error.
    pub is_cancelled: AtomicBool,
    /// The device has no more for the proxy in this run.
    pub is_done: AtomicBool,
    /// The [`tag`] of the run's last iteration, or 0 until it is known. The first rank decides it,
    /// and transfers spread it. No rank can finish an iteration without the first rank's data, so
    /// all learn it in time.
    pub last_iteration: AtomicU32,
    pub iterations: CacheLine<AtomicU64>,
    pub transfers: CacheLine<AtomicU64>,
}

pub const TAG_BITS: u32 = u32::MAX >> 1;

pub fn tag(iteration: u64) -> u32 {
    (iteration % u64::from(TAG_BITS)) as u32 + 1
}

/// Only one thread counts on each.
#[inline]
pub fn count(counter: &CacheLine<AtomicU64>) {
    counter.0.store(counter.0.load(Relaxed) + 1, Relaxed);
}

impl Signals {
    /// Grows for as long as the rank gets anything done.
    pub fn progress(&self) -> u64 {
        self.iterations.0.load(Relaxed) + self.transfers.0.load(Relaxed)
    }
}

#[allow(unsafe_code)]
pub fn note_interrupts() -> std::io::Result<()> {
    for signal in [libc::SIGINT, libc::SIGTERM] {
        // SAFETY: an atomic store is safe in a signal handler.
        unsafe {
            signal_hook_registry::register(signal, || SIGNALS.is_interrupted.store(true, Relaxed))
        }?;
    }
    Ok(())
}
