//! Has the profiler code of NCCL 2.27.5 itself announce collectives, as its launches do.

use std::path::Path;
use std::sync::atomic::{AtomicU32, Ordering};
use std::time::Duration;

use crate::library::Nccl;

/// Offsets in that release's structs, from its debug information.
const COMM_BYTES: usize = 0x107c00;
const COMM_HASH: usize = 0x1044b0;
const COMM_RANKS: usize = 0x1044bc;
const PLAN_COMM: usize = 0x10;
const PLAN_TASKS: usize = 0x98;
const TASK_FUNCTION: usize = 0x8;
const TASK_MASK: usize = 0xb8;
const ALL_REDUCE: u32 = 4;

fn zeroed(bytes: usize) -> u64 {
    vec![0u64; bytes / 8].leak().as_mut_ptr() as u64
}

fn set<T>(base: u64, offset: usize, value: T) {
    unsafe { ((base as usize + offset) as *mut T).write(value) };
}

/// Goes on until standard input ends if `count` is 0. Prints every bit that the mask has had.
pub fn all_reduces(library: &Path, count: u32) {
    let (nccl, comm) = (Nccl::load(library), zeroed(COMM_BYTES));
    assert_eq!(nccl.release, 22705);
    set(comm, COMM_HASH, 0xab_cdefu64);
    set(comm, COMM_RANKS, 2u32);
    nccl.call("ncclProfilerPluginInit", &[comm]);
    let mask = unsafe { AtomicU32::from_ptr(nccl.address("ncclProfilerEventMask") as *mut u32) };
    let ended = (count == 0).then(crate::end_of_input);
    println!("ready");
    let mut all_masks = 0;
    for _ in (0..).take_while(|done| ended.map_or(*done < count, |it| !it.load(Ordering::Relaxed)))
    {
        let (plan, task) = (zeroed(4096), zeroed(4096));
        set(plan, PLAN_COMM, comm);
        set(plan, PLAN_TASKS, task);
        set(task, TASK_FUNCTION, ALL_REDUCE);
        set(task, TASK_MASK, mask.load(Ordering::Relaxed));
        all_masks |= mask.load(Ordering::Relaxed);
        nccl.call("ncclProfilerStartGroupEvent", &[plan]);
        nccl.call("ncclProfilerStartTaskEvents", &[plan]);
        std::thread::sleep(Duration::from_millis(1));
    }
    println!("{all_masks}");
}
