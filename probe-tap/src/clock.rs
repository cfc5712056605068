//! The job's clock: the CPU's cycle counter where the kernel trusts it, else `CLOCK_MONOTONIC`.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use crate::sys::read_text;
pub use crate::sys::{cycles, monotonic_ns};

static COUNTS_CYCLES: AtomicBool = AtomicBool::new(false);

/// Picks the clock for [`stamp`], and tells whether that is the cycle counter.
pub fn choose() -> bool {
    let source = read_text("/sys/devices/system/clocksource/clocksource0/current_clocksource");
    count_cycles(matches!(source.trim(), "tsc" | "arch_sys_counter"))
}

pub(crate) fn count_cycles(is_trusted: bool) -> bool {
    COUNTS_CYCLES.store(is_trusted, Relaxed);
    is_trusted
}

#[inline(always)]
pub fn stamp() -> u64 {
    if COUNTS_CYCLES.load(Relaxed) { cycles() } else { monotonic_ns() }
}

/// How far this process's time namespace sets `CLOCK_MONOTONIC` ahead of the host's.
pub fn namespace_offset_ns() -> i64 {
    let offsets = read_text("/proc/self/timens_offsets");
    let line = offsets.lines().find_map(|line| line.strip_prefix("monotonic")).unwrap_or_default();
    let mut numbers = line.split_whitespace().map(|word| word.parse::<i64>().unwrap_or(0));
    let mut next = || numbers.next().unwrap_or(0);
    next().saturating_mul(1_000_000_000).saturating_add(next())
}
