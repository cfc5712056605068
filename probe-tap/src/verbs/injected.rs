//! Catches up with a process that had connected before the tap was loaded into it.
//!
//! It runs on a thread of its own while the job goes on, so each change is one store of a pointer.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Relaxed, Release};

use commprobe_abi::Plain;
use commprobe_abi::injection::{HOOKS, Handover, Import, JOIN, outcome};
use commprobe_abi::queue_pair::{QueuePair, field};
use commprobe_abi::segment::Declaration;
use commprobe_abi::verbs::{Address, Context, Qp};

use super::{ibv_cmd_destroy_qp, ibv_cmd_modify_qp, ibv_cmd_modify_qp_ex, take_up};
use crate::segment::Segment;
use crate::sys::{self, Library, Prober};

/// # Safety
/// The handover must lead to lists of these lengths.
#[cfg_attr(preload, unsafe(no_mangle))]
pub unsafe extern "C" fn commprobe_join(handover: &Handover) -> u64 {
    // Of two taps that were injected at once, the first to be loaded does the work.
    let first = Library::PROGRAM.symbol(JOIN);
    if first.is_some_and(|first| !sys::in_same_file(first, hook as *const () as Address)) {
        return outcome::JOINED;
    }
    let Some((segment, prober)) = Segment::get_or_create().zip(Prober::new()) else {
        return outcome::NO_RINGS;
    };
    segment.header.is_injected.store(1, Relaxed);
    // SAFETY: the caller vouches for the lists.
    unsafe {
        // These come first, so that a queue pair that is destroyed from now on is also forgotten.
        let mut imports = list::<Import>(handover.imports, handover.import_count);
        if imports.try_for_each(|import| hook(&import)).is_none() {
            segment.header.has_unseen_calls.store(1, Relaxed);
        }
        for queue_pair in list(handover.queue_pairs, handover.queue_pair_count) {
            if is_alive(&queue_pair, &prober) {
                take_up(&Declaration { queue_pair, ..Plain::zeroed() });
            }
        }
    }
    outcome::JOINED
}

unsafe fn list<T: Plain>(start: Address, count: u64) -> impl Iterator<Item = T> {
    // SAFETY: the caller vouches for the list.
    (0..count as usize).map(move |index| unsafe { sys::read(field(start, index * size_of::<T>())) })
}

/// Seconds may have passed since the recorder found it.
fn is_alive(found: &QueuePair, prober: &Prober) -> bool {
    let is_same = |qp: Qp| {
        (qp.context, qp.qp_num, qp.send_cq, qp.recv_cq)
            == (found.context, found.number, found.send_cq, found.recv_cq)
    };
    prober.read(found.address).is_some_and(is_same)
        && prober.read(found.context).is_some_and(|it: Context| sys::is_loaded(it.post_send))
}

/// Points a provider's call of libibverbs at the tap, as preloading would have.
unsafe fn hook(import: &Import) -> Option<()> {
    let hooks: [*const (); HOOKS.len()] =
        [ibv_cmd_modify_qp as _, ibv_cmd_modify_qp_ex as _, ibv_cmd_destroy_qp as _];
    let own = *hooks.get(import.hook as usize)? as Address;
    // Asking the loader also waits for a library that it is still relocating.
    let real = sys::symbol_seen_from(import.address, HOOKS.get(import.hook as usize)?)?;
    // SAFETY: it is an aligned word of a loaded library, which other threads may be calling through.
    let word = unsafe { AtomicU64::from_ptr(import.address as *mut u64) };
    let held = word.load(Relaxed);
    let is_unbound = sys::in_same_file(held, import.address);
    (held == real || held == own || is_unbound).then_some(())?;
    let store = || word.store(own, Release);
    match import.is_read_only {
        0 => store(),
        // SAFETY: the loader has left that page readable only.
        _ => unsafe { sys::while_writable(import.address, store)? },
    }
    Some(())
}
