//! The ring buffer to the recorder, and the count of what did not fit.

use aya_ebpf::bindings::{BPF_RB_FORCE_WAKEUP, BPF_RB_NO_WAKEUP};
use aya_ebpf::helpers::{bpf_get_smp_processor_id, bpf_ktime_get_ns};
use aya_ebpf::macros::map;
use aya_ebpf::maps::{PerCpuArray, RingBuf};
use commprobe_abi::Plain;
use commprobe_abi::kernel::lost;

#[map]
static EVENTS: RingBuf = RingBuf::with_byte_size(32 << 20, 0);

#[map]
static LOST: PerCpuArray<u64> = PerCpuArray::with_max_entries(lost::COUNT, 0);

/// The recorder reads on a timer, because waking it would interrupt the traced thread's CPU.
pub const QUIETLY: u64 = BPF_RB_NO_WAKEUP as u64;
/// For the rare events that the recorder must act on at once.
pub const URGENTLY: u64 = BPF_RB_FORCE_WAKEUP as u64;

/// Sends a zeroed event that `fill` completes in place, or counts it against `source`.
#[inline(always)]
pub fn send<T: Plain>(source: u32, urgency: u64, fill: impl FnOnce(&mut T)) {
    match EVENTS.reserve::<T>(0) {
        Some(mut entry) => {
            const { assert!(size_of::<T>().is_multiple_of(8)) };
            // A plain zeroing would become a call to a `memset` that stores a byte at a time.
            for word in 0..size_of::<T>() / 8 {
                // SAFETY: the word lies inside the entry, which the kernel aligns.
                unsafe { entry.as_mut_ptr().cast::<u64>().add(word).write_volatile(0) };
            }
            // SAFETY: zeros are a valid `T`.
            fill(unsafe { entry.assume_init_mut() });
            entry.submit(urgency);
        }
        None => count_lost(source),
    }
}

#[inline(always)]
pub fn count_lost(source: u32) {
    if let Some(count) = LOST.get_ptr_mut(source) {
        // SAFETY: the pointer is to this CPU's own entry.
        unsafe { *count += 1 };
    }
}

#[inline(always)]
pub fn now() -> u64 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_ktime_get_ns() }
}

#[inline(always)]
pub fn cpu() -> u32 {
    // SAFETY: the helper takes no arguments.
    unsafe { bpf_get_smp_processor_id() }
}
