//! The CPUs on which a live thread may run.

use commprobe_topology::cpu_list::CpuSet;
use nix::sched::{self, sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;

pub const THIS_THREAD: u32 = 0;

pub fn mask(tid: u32) -> Option<CpuSet> {
    let mask = sched_getaffinity(Pid::from_raw(tid as i32)).ok()?;
    let cpus = (0..sched::CpuSet::count()).filter(|cpu| mask.is_set(*cpu) == Ok(true));
    Some(cpus.map(|cpu| cpu as u16).collect())
}

pub fn set_mask(tid: u32, cpus: &CpuSet) -> nix::Result<()> {
    let mut mask = sched::CpuSet::new();
    cpus.iter().try_for_each(|cpu| mask.set(cpu.into()))?;
    sched_setaffinity(Pid::from_raw(tid as i32), &mask)
}
