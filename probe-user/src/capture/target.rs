//! Which processes to trace.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::path::Path;

use anyhow::{Result, bail};
use procfs::process::{Process, all_processes};

pub enum Target {
    /// commprobe's own arguments for running the built-in collective.
    BuiltIn(Vec<OsString>),
    Command(Vec<OsString>),
    Running(Vec<u32>),
}

/// Whether the process has a thread that has not exited.
pub fn is_alive(pid: u32) -> bool {
    let stat = Process::new(pid as i32).and_then(|process| process.stat());
    stat.is_ok_and(|stat| !matches!(stat.state, 'Z' | 'X') || stat.num_threads > 1)
}

/// The process of a pid, or of a thread's id as `top -H` shows it.
fn process_of(id: u32) -> Result<u32> {
    match Process::new(id as i32).and_then(|process| process.status()) {
        Ok(status) if is_alive(status.tgid as u32) => Ok(status.tgid as u32),
        _ => bail!(
            "no such process: {id}. Give the pid as this host sees it, not as a container does"
        ),
    }
}

/// `roots` and all their descendants, but for commprobe's own processes.
pub fn family(roots: impl IntoIterator<Item = u32>) -> BTreeSet<u32> {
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
    family
}

impl Target {
    /// The running processes that were asked for, without their descendants.
    pub fn roots(&self) -> Result<Vec<u32>> {
        match self {
            Self::Running(ids) => ids.iter().map(|id| process_of(*id)).collect(),
            _ => Ok(Vec::new()),
        }
    }

    pub fn subject(&self, roots: &[u32]) -> String {
        let name = |pid: &u32| Some(Process::new(*pid as i32).ok()?.stat().ok()?.comm);
        match (self, roots) {
            (Self::BuiltIn(_), _) => "all-reduce, ring".to_owned(),
            (Self::Command(words), _) => {
                let program = words.first().and_then(|word| Path::new(word).file_name());
                program.unwrap_or_default().to_string_lossy().into_owned()
            }
            (_, [pid]) => format!("{} (pid {pid})", name(pid).unwrap_or_default()),
            _ => format!("{} processes", roots.len()),
        }
    }
}
