//! A launched command, which may outlast the recording.

use std::io;
use std::os::unix::process::ExitStatusExt;
use std::process::Child;
use std::time::Instant;

use crate::signals;

pub struct Job {
    child: Child,
    pub launched: Instant,
}

impl Job {
    pub fn new(child: Child) -> Self {
        Self { child, launched: Instant::now() }
    }

    pub fn has_ended(&self) -> bool {
        signals::has_command_ended()
    }

    /// Kills it if it still runs, and tells whether it did. This is for the built-in collectives.
    pub fn cut_short(&mut self) -> bool {
        !self.has_ended() && self.child.kill().is_ok()
    }

    pub fn await_end(&self) {
        signals::await_command_end();
    }

    /// Gives the code that a shell would. Ctrl-C is a normal finish.
    pub fn wait(mut self) -> io::Result<u8> {
        self.await_end();
        let status = self.child.wait()?;
        Ok(match status.signal() {
            Some(libc::SIGINT) if signals::is_stop_requested() => 0,
            Some(signal) => 128 + signal as u8,
            None => status.code().unwrap_or(1) as u8,
        })
    }

    /// If a signal has killed it, so does this process end, for a launcher tells that from an exit.
    pub fn wait_as_rank(mut self) -> io::Result<u8> {
        self.await_end();
        self.child.wait()?.signal().inspect(|signal| signals::die_of(*signal));
        self.wait()
    }
}
