//! A seccomp filter may kill a process for a call that loading makes. So the whole of it is first
//! tried on a child of this process that has the same filters.

#![allow(unsafe_code)]

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use commprobe_host::process;
use nix::sys::prctl;
use nix::sys::resource::{Resource, setrlimit};
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::waitpid;
use nix::unistd::{ForkResult, fork};

use super::{BETWEEN_LOOKS, load_under};
use crate::Request;

/// Its instructions.
pub type Filter = Vec<u64>;

const TO_START: Duration = Duration::from_secs(2);

fn wait_under(filters: &[Filter]) -> ! {
    let _ = prctl::set_pdeathsig(Signal::SIGKILL);
    let _ = setrlimit(Resource::RLIMIT_CORE, 0, 0);
    let _ = prctl::set_no_new_privs();
    // SAFETY: each program is as long as it says, and the poll has no descriptors.
    unsafe {
        let are_set = filters.iter().all(|filter| {
            let (len, filter) = (filter.len() as u16, filter.as_ptr().cast_mut().cast());
            let program = libc::sock_fprog { len, filter };
            libc::prctl(libc::PR_SET_SECCOMP, libc::SECCOMP_MODE_FILTER as libc::c_ulong, &program)
                == 0
        });
        if are_set {
            libc::poll(std::ptr::null_mut(), 0, -1);
        }
        libc::_exit(1)
    }
}

fn is_waiting(pid: u32) -> bool {
    let line = fs::read_to_string(format!("/proc/{pid}/syscall")).unwrap_or_default();
    line.split(' ').next().and_then(|call| call.parse().ok()) == Some(libc::SYS_poll)
}

fn load_into(pid: u32, filters: &[Filter]) -> Result<()> {
    let await_poll = || {
        let deadline = Instant::now() + TO_START;
        while !is_waiting(pid) {
            ensure!(process::is_alive(pid) && Instant::now() < deadline, "a trial under it died");
            std::thread::sleep(BETWEEN_LOOKS);
        }
        Ok(())
    };
    await_poll()?;
    load_under(&Request { pid, queue_pairs: Vec::new(), proxy: None }, filters.to_vec())?;
    // The thread that loaded the tap has yet to end.
    std::thread::sleep(10 * BETWEEN_LOOKS);
    await_poll()
}

pub fn rehearse(filters: &[Filter]) -> Result<()> {
    // SAFETY: this process has one thread.
    let ForkResult::Parent { child } = unsafe { fork() }? else { wait_under(filters) };
    let outcome = load_into(child.as_raw() as u32, filters);
    let _ = kill(child, Signal::SIGKILL).and_then(|()| waitpid(child, None));
    outcome.context("its seccomp filter does not allow it")
}
