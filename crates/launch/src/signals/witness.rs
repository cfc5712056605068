//! Tells a signal that was sent to commprobe alone from one that the command has got too.
//!
//! Nothing in a signal says whether it went to a whole process group, cgroup or tree. So a third
//! process stands beside the command, and says what it has got.

use std::ffi::OsString;
use std::io::{self, Read, Write};
use std::os::fd::{AsFd, OwnedFd};
use std::os::unix::net::UnixStream;
use std::os::unix::process::CommandExt;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::Result;
use commprobe_host::helper;
use nix::poll::{PollFd, PollFlags, PollTimeout, poll};
use nix::sys::signal::SigSet;
use nix::sys::signalfd::{SfdFlags, SignalFd, siginfo};

/// `pkill commprobe` must miss it, as it misses the command.
const NAME: &str = "signal-witness";
/// An older signal was not sent to commprobe at all.
const MEMORY: Duration = Duration::from_secs(2);
const PATIENCE: Duration = Duration::from_secs(2);

/// A signal's number, and how and by whom it was sent.
type Mark = [[u8; 4]; 3];

fn mark(signal: &siginfo) -> Mark {
    [signal.ssi_signo, signal.ssi_code as u32, signal.ssi_pid].map(u32::to_ne_bytes)
}

pub struct Witness(UnixStream);

impl Witness {
    /// It has the command's words, so that `pkill -f` finds both or neither. It inherits the mask.
    pub fn start(words: &[OsString]) -> io::Result<Self> {
        let (own, its) = UnixStream::pair()?;
        own.set_read_timeout(Some(PATIENCE))?;
        let mut command = helper::command("witness");
        command.arg0(NAME).arg("--").args(words).stdin(OwnedFd::from(its));
        command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        Ok(Self(own))
    }

    pub fn has_got(&mut self, signal: &siginfo) -> io::Result<bool> {
        let mut answer = [0];
        self.0.write_all(mark(signal).as_flattened())?;
        self.0.read_exact(&mut answer).map(|()| answer == [1])
    }
}

/// The witness's own life, which ends with commprobe's.
pub fn bear_witness() -> Result<()> {
    helper::name_thread(NAME);
    SigSet::all().thread_block()?;
    let signals = SignalFd::with_flags(&SigSet::all(), SfdFlags::SFD_NONBLOCK)?;
    let mut asker = UnixStream::from(io::stdin().as_fd().try_clone_to_owned()?);
    let mut got: Vec<(Mark, Instant)> = Vec::new();
    loop {
        let mut watched =
            [asker.as_fd(), signals.as_fd()].map(|it| PollFd::new(it, PollFlags::POLLIN));
        let is_asked =
            poll(&mut watched, PollTimeout::NONE).is_ok() && watched[0].any() == Some(true);
        got.retain(|(_, when)| when.elapsed() < MEMORY);
        while let Some(signal) = signals.read_signal()? {
            got.push((mark(&signal), Instant::now()));
        }
        if is_asked {
            let mut wanted = Mark::default();
            asker.read_exact(wanted.as_flattened_mut())?;
            let found = got.iter().position(|it| it.0 == wanted).map(|at| got.remove(at));
            asker.write_all(&[found.is_some().into()])?;
        }
    }
}
