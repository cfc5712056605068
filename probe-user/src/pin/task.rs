//! A live thread and its CPU mask.

use commprobe_host::untrusted;
use procfs::process::Process;

#[derive(Clone, Debug)]
pub struct Task {
    pub pid: u32,
    pub tid: u32,
    pub name: String,
    /// In clock ticks since boot. With the id, it tells a thread from a later one.
    pub started: u64,
    pub cpu: u16,
    pub run_ns: u64,
    pub wait_ns: u64,
    pub kernel_ns: u64,
}

pub fn ticks_to_ns(ticks: u64) -> u64 {
    ticks.saturating_mul(1_000_000_000 / procfs::ticks_per_second().max(1))
}

impl Task {
    pub fn read(pid: u32, tid: u32) -> Option<Self> {
        let task = Process::new(pid as i32).ok()?.task_from_tid(tid as i32).ok()?;
        let stat = task.stat().ok()?;
        let by_ticks = (ticks_to_ns(stat.utime + stat.stime), 0);
        let times = task.schedstat().ok().filter(|times| times.sum_exec_runtime > 0);
        let (run_ns, wait_ns) = times.map_or(by_ticks, |it| (it.sum_exec_runtime, it.run_delay));
        let (cpu, kernel_ns) = (stat.processor? as u16, ticks_to_ns(stat.stime));
        Some(Self {
            pid,
            tid,
            name: stat.comm,
            started: stat.starttime,
            cpu,
            run_ns,
            wait_ns,
            kernel_ns,
        })
    }

    pub fn all_of(pid: u32) -> impl Iterator<Item = Self> {
        commprobe_host::process::tids(pid).filter_map(move |tid| Self::read(pid, tid))
    }
}

pub fn owner(pid: u32) -> Option<u32> {
    Some(untrusted::status(pid)?.euid)
}
