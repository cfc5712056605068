//! What `/proc` says of a running process. Each answer is absent once the process has gone.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::{self, Read};
use std::path::Path;
use std::time::Duration;

use anyhow::{Result, bail};
use commprobe_abi::launcher;
use nix::time::ClockId;
use procfs::process::{Process, Stat, StatFlags, all_processes};

use crate::untrusted;

/// A job can make its environment as long as its stack.
const MAX_ENVIRONMENT_BYTES: u64 = 1 << 20;

/// A process that has loaded one of these may be a rank.
pub const COLLECTIVE_LIBRARIES: [&str; 4] = ["libnccl", "librccl", "libibverbs", "libfabric"];

/// The variables that a process was started with. Those of one that is ending read as empty.
#[derive(Default)]
pub struct Environment(Vec<u8>);

impl Environment {
    pub fn of(pid: u32) -> io::Result<Self> {
        let (file, mut bytes) = (File::open(format!("/proc/{pid}/environ"))?, Vec::new());
        file.take(MAX_ENVIRONMENT_BYTES).read_to_end(&mut bytes)?;
        Ok(Self(bytes))
    }

    /// Those that are text.
    pub fn iter(&self) -> impl Iterator<Item = (&str, &str)> {
        let entries = self.0.split(|byte| *byte == 0);
        entries.filter_map(|entry| str::from_utf8(entry).ok()?.split_once('='))
    }

    pub fn get(&self, name: &str) -> Option<&str> {
        self.iter().find(|entry| entry.0 == name).map(|entry| entry.1)
    }

    pub fn number(&self, name: &str) -> Option<u32> {
        self.get(name)?.parse().ok()
    }
}

/// The number that a launcher gave it, which its helpers inherit.
pub fn rank(pid: u32) -> Option<u32> {
    let environment = Environment::of(pid).ok()?;
    launcher::rank(|name| environment.number(name)).map(|found| found.1)
}

/// How many ranks that launcher has started.
pub fn job_size(pid: u32) -> Option<u32> {
    let environment = Environment::of(pid).ok()?;
    environment.number(launcher::rank(|name| environment.number(name))?.0.ranks?)
}

pub fn slurm_job(pid: u32) -> Option<u32> {
    Environment::of(pid).ok()?.number(launcher::SLURM_JOB_ID)
}

pub fn stat(pid: u32) -> Option<Stat> {
    Process::new(pid as i32).and_then(|process| process.stat()).ok()
}

/// The ids of its threads.
pub fn tids(pid: u32) -> impl Iterator<Item = u32> {
    let entries = std::fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    entries.filter_map(|entry| entry.file_name().to_str()?.parse().ok())
}

/// Each of its threads' own, in which `pid` is the thread's id.
pub fn thread_stats(pid: u32) -> impl Iterator<Item = Stat> {
    let tasks = Process::new(pid as i32).and_then(|process| process.tasks());
    tasks.into_iter().flatten().filter_map(|task| task.ok()?.stat().ok())
}

/// What the calling thread has used.
pub fn cpu_time() -> Duration {
    ClockId::CLOCK_THREAD_CPUTIME_ID.now().map(Duration::from).unwrap_or_default()
}

/// Whether a signal or a debugger holds its main thread.
pub fn is_stopped(pid: u32) -> bool {
    stat(pid).is_some_and(|stat| matches!(stat.state, 'T' | 't'))
}

/// Whether it was forked, and has executed no program since.
pub fn is_fork(pid: u32) -> bool {
    stat(pid).is_some_and(|stat| stat.flags & StatFlags::PF_FORKNOEXEC.bits() != 0)
}

pub fn parent_of(pid: u32) -> Option<u32> {
    Some(stat(pid)?.ppid as u32)
}

/// Whether the process has a thread that has not exited.
pub fn is_alive(pid: u32) -> bool {
    stat(pid).is_some_and(|stat| !matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1)
}

/// Whether any task has this id.
pub fn exists(tid: u32) -> bool {
    Path::new(&format!("/proc/{tid}")).exists()
}

/// The process of a pid, or of a thread's id as `top -H` shows it.
pub fn process_of(id: u32) -> Result<u32> {
    match untrusted::status(id) {
        Some(status) if is_alive(status.tgid as u32) => Ok(status.tgid as u32),
        _ => bail!(
            "no such process: {id}. Give the pid as this host sees it, not as a container does"
        ),
    }
}

/// `roots` and all their descendants, the oldest first, but for commprobe's own processes.
pub fn family(roots: impl IntoIterator<Item = u32>) -> Vec<u32> {
    let stats =
        all_processes().into_iter().flatten().flatten().filter_map(|process| process.stat().ok());
    let mut children: Vec<_> = stats.map(|stat| (stat.ppid as u32, stat.pid as u32)).collect();
    children.sort_unstable();
    let (mut family, mut pending) = (BTreeSet::new(), Vec::from_iter(roots));
    while let Some(pid) = pending.pop() {
        if pid != std::process::id() && family.insert(pid) {
            let first = children.partition_point(|pair| pair.0 < pid);
            pending.extend(
                children[first..].iter().take_while(|pair| pair.0 == pid).map(|pair| pair.1),
            );
        }
    }
    let mut family = Vec::from_iter(family);
    family.sort_by_cached_key(|pid| stat(*pid).map(|stat| stat.starttime));
    family
}
