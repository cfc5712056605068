//! Starting, placing and ending the suite's own processes.

use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use nix::sched::{CpuSet, sched_getaffinity, sched_setaffinity};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;
use procfs::process::{Process, all_processes};

pub fn allowed_cpus() -> Result<Vec<usize>> {
    let allowed = sched_getaffinity(Pid::from_raw(0))?;
    Ok((0..CpuSet::count()).filter(|cpu| allowed.is_set(*cpu) == Ok(true)).collect())
}

pub fn pin(tid: u32, cpu: usize) -> Result<()> {
    let mut only = CpuSet::new();
    only.set(cpu)?;
    Ok(sched_setaffinity(Pid::from_raw(tid as i32), &only)?)
}

pub fn signal(pid: u32, signal: Signal) -> Result<()> {
    Ok(kill(Pid::from_raw(pid as i32), signal)?)
}

/// Each thread's id and name.
pub fn threads(pid: u32) -> Vec<(u32, String)> {
    let tasks = Process::new(pid as i32)
        .and_then(|process| process.tasks())
        .into_iter()
        .flatten()
        .flatten();
    tasks.filter_map(|task| Some((task.tid as u32, task.stat().ok()?.comm))).collect()
}

pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> Result<T> {
    let deadline = Instant::now() + Duration::from_secs(60);
    loop {
        if let Some(found) = look() {
            return Ok(found);
        }
        ensure!(Instant::now() < deadline, "gave up waiting for {what}");
        std::thread::sleep(Duration::from_millis(20));
    }
}

/// A process group that is killed when this is dropped.
pub struct Group(pub Child);

impl Group {
    pub fn start(command: &mut Command) -> Result<Self> {
        let child = command.process_group(0).spawn();
        Ok(Self(
            child.with_context(|| format!("cannot start {}", command.get_program().display()))?,
        ))
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    /// The pid of its member with this name, once there is one.
    pub fn member(&self, name: &str) -> Result<u32> {
        wait_for(name, || {
            let mut stats =
                all_processes().ok()?.flatten().filter_map(|process| process.stat().ok());
            stats
                .find(|stat| stat.pgrp == self.pid() as i32 && stat.comm == name)
                .map(|stat| stat.pid as u32)
        })
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.pid() as i32), Signal::SIGKILL);
        let _ = self.0.wait();
    }
}
