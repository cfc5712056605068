//! Stands in for a launched command: passes its signals on, and stops when the terminal stops it.

#![allow(unsafe_code)]

use std::ffi::OsString;
use std::mem::MaybeUninit;
use std::sync::mpsc::Sender;
use std::thread;
use std::time::{Duration, Instant};

use nix::sys::signalfd::siginfo;
use nix::unistd::{Pid, getpgid, getpgrp, getpid};

use super::witness::Witness;

/// For a sender that goes through processes one by one, as systemd does, to reach the witness too.
const GRACE: Duration = Duration::from_millis(20);
/// A command that stops later than this was not stopped by the same signal.
const STOPPING: Duration = Duration::from_secs(2);

pub struct Relay {
    /// It is not reaped while the relay lasts, so no other process can have its pid.
    pid: i32,
    witness: Option<Witness>,
    /// The command's parent thread ends when this is dropped.
    pub lifeline: Option<Sender<()>>,
    asked_to_stop: Option<(i32, Instant)>,
}

/// How a command has ended: with a code, or by a signal.
#[derive(Clone, Copy, PartialEq)]
pub enum End {
    Exited(i32),
    Killed(i32),
}

impl Relay {
    pub fn new(pid: u32, words: &[OsString], lifeline: Sender<()>) -> Self {
        let witness = Witness::start(words).inspect_err(|error| log::debug!("no witness: {error}"));
        Self {
            pid: pid as i32,
            witness: witness.ok(),
            lifeline: Some(lifeline),
            asked_to_stop: None,
        }
    }

    pub fn pass_on(&mut self, signal: &siginfo, arrived: Instant) {
        let number = signal.ssi_signo as i32;
        match number {
            libc::SIGTSTP | libc::SIGTTIN | libc::SIGTTOU => {
                self.asked_to_stop = Some((number, arrived))
            }
            libc::SIGCONT => self.asked_to_stop = None,
            _ => {}
        }
        let mut has_got = |after: Duration| {
            thread::sleep(after.saturating_sub(arrived.elapsed()));
            let answer = self.witness.as_mut().map(|witness| witness.has_got(signal));
            // Its late answer would be taken for the next one.
            self.witness.take_if(|_| matches!(answer, Some(Err(_))));
            matches!(answer, Some(Ok(true)))
        };
        let went_to_many = has_got(Duration::ZERO) || has_got(GRACE);
        // In commprobe's place the command would have led the group, and so could not have left it.
        let has_left =
            getpgrp() == getpid() && getpgid(Some(Pid::from_raw(self.pid))) != Ok(getpid());
        if !went_to_many || has_left {
            self.send(signal);
        }
    }

    pub fn send(&self, signal: &siginfo) {
        let (number, value) =
            (signal.ssi_signo as i32, libc::sigval { sival_ptr: signal.ssi_ptr as _ });
        // SAFETY: neither call follows a pointer.
        unsafe {
            match signal.ssi_code {
                libc::SI_QUEUE => libc::sigqueue(self.pid, number, value),
                _ => libc::kill(self.pid, number),
            }
        };
    }

    /// How the command has changed, and its status, without reaping it.
    fn state(&self, changes: i32) -> Option<(i32, i32)> {
        let (mut info, flags) =
            (MaybeUninit::<libc::siginfo_t>::zeroed(), libc::WNOHANG | libc::WNOWAIT);
        // SAFETY: zeros are a valid struct, and the call fills in a child's fields or none.
        unsafe {
            // One that could not be executed has been reaped already.
            if libc::waitid(libc::P_PID, self.pid as u32, info.as_mut_ptr(), changes | flags) != 0 {
                return Some((libc::CLD_EXITED, 1));
            }
            let info = info.assume_init();
            (info.si_pid() != 0).then(|| (info.si_code, info.si_status()))
        }
    }

    pub fn end(&self) -> Option<End> {
        let (change, status) = self.state(libc::WEXITED)?;
        Some(if change == libc::CLD_EXITED { End::Exited(status) } else { End::Killed(status) })
    }

    /// The signal to stop with, so that a shell sees its job stop. A command that someone stops by
    /// its own pid is woken by it too, which would leave commprobe behind.
    pub fn stop_signal(&mut self) -> Option<i32> {
        let (signal, _) = self.asked_to_stop.filter(|(_, when)| when.elapsed() < STOPPING)?;
        self.state(libc::WSTOPPED).filter(|(change, _)| *change == libc::CLD_STOPPED)?;
        self.asked_to_stop = None;
        Some(signal)
    }
}
