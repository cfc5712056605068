//! State that the placement families share: sums for each thread, and calls in progress.

use aya_ebpf::bindings::BPF_NOEXIST;
use aya_ebpf::helpers::bpf_get_current_pid_tgid;
use aya_ebpf::macros::map;
use aya_ebpf::maps::HashMap;
use commprobe_abi::kernel::lost;
use commprobe_abi::placement::{Tally, TallyKey};

use crate::output;
use crate::task::is_traced;

/// The recorder reads it on a timer, and removes the threads that have ended.
#[map]
static TALLIES: HashMap<TallyKey, Tally> = HashMap::with_max_entries(16_384, 0);

/// The calls that a thread can be inside at the same time.
#[derive(Clone, Copy)]
pub enum Call {
    NumaScan,
    PageMigration,
    Registration,
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Begun {
    pub since: u64,
    pub arguments: [u64; 2],
}

/// An LRU map would evict calls in progress, unseen, on a host with many CPUs.
#[map]
static BEGUN: HashMap<[u32; 2], Begun> = HashMap::with_max_entries(4096, 0);

/// The pid and tid of the running thread, if it is traced.
#[inline(always)]
pub fn traced_thread() -> Option<(u32, u32)> {
    let ids = bpf_get_current_pid_tgid();
    is_traced((ids >> 32) as u32).then_some(((ids >> 32) as u32, ids as u32))
}

#[inline(always)]
pub fn add((pid, tid): (u32, u32), kind: u32, amount: u64, ns: u64) {
    let key = TallyKey { pid, tid, kind };
    match TALLIES.get_ptr_mut(key) {
        // SAFETY: the pointer is to a map value, and a thread adds only to its own.
        Some(tally) => unsafe {
            (*tally).count += 1;
            (*tally).amount += amount;
            (*tally).ns += ns;
        },
        None => {
            if TALLIES.insert(key, Tally { count: 1, amount, ns }, BPF_NOEXIST as u64).is_err() {
                output::count_lost(lost::PLACEMENT);
            }
        }
    }
}

/// Notes that the running thread enters `call`, if it is traced.
#[inline(always)]
pub fn begin(call: Call, argument: u64) {
    if let Some((_, tid)) = traced_thread() {
        let begun = Begun { since: output::now(), arguments: [argument, 0] };
        if BEGUN.insert([tid, call as u32], begun, 0).is_err() {
            output::count_lost(lost::PLACEMENT);
        }
    }
}

#[inline(always)]
pub fn inside(call: Call) -> Option<&'static mut Begun> {
    let (_, tid) = traced_thread()?;
    // SAFETY: only this thread uses its entry.
    BEGUN.get_ptr_mut([tid, call as u32]).map(|begun| unsafe { &mut *begun })
}

#[inline(always)]
pub fn end(call: Call) -> Option<Begun> {
    let begun = *inside(call)?;
    let _ = BEGUN.remove([bpf_get_current_pid_tgid() as u32, call as u32]);
    Some(begun)
}
