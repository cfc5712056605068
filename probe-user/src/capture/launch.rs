//! Starts a command, and holds it before its first instruction until the probes are in place.

#![allow(unsafe_code)]

use std::ffi::OsString;
use std::io::{self, ErrorKind, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::{CommandExt, ExitStatusExt};
use std::process::{Child, Command, ExitStatus};
use std::thread::{self, JoinHandle};

use super::user::Invoker;

/// Those that end a job, and those with which launchers and batch systems warn it, as Slurm's
/// `--signal` does. Most would otherwise kill commprobe, which a launcher takes for the rank's death.
const FORWARDED: [i32; 9] = [
    libc::SIGINT,
    libc::SIGTERM,
    libc::SIGHUP,
    libc::SIGQUIT,
    libc::SIGUSR1,
    libc::SIGUSR2,
    libc::SIGALRM,
    libc::SIGURG,
    libc::SIGXCPU,
];

#[derive(Debug, thiserror::Error)]
#[error("cannot run {program}: {cause}")]
pub struct LaunchError {
    program: String,
    cause: io::Error,
}

impl LaunchError {
    /// As a shell would give.
    pub fn exit_code(&self) -> u8 {
        if self.cause.kind() == ErrorKind::NotFound { 127 } else { 126 }
    }
}

/// The user's command, which runs as the user even under `sudo`.
pub fn command(words: &[OsString]) -> Command {
    let mut command = Command::new(words.first().cloned().unwrap_or_default());
    command.args(words.iter().skip(1));
    Invoker::find().inspect(|invoker| invoker.apply_to(&mut command));
    command
}

/// Turns this process into the command. It returns only if that fails.
pub fn run_untraced(words: &[OsString]) -> LaunchError {
    let mut command = command(words);
    let cause = command.exec();
    LaunchError { program: command.get_program().to_string_lossy().into_owned(), cause }
}

pub struct Held {
    pub pid: u32,
    program: String,
    gate: PipeWriter,
    spawning: JoinHandle<io::Result<Child>>,
}

impl Held {
    pub fn start(mut command: Command) -> Result<Self, LaunchError> {
        let program = command.get_program().to_string_lossy().into_owned();
        let hold = || {
            let ((mut pid_reader, mut pid_writer), (mut gate_reader, gate)) =
                (io::pipe()?, io::pipe()?);
            let gate_descriptor = gate.as_raw_fd();
            let wait_at_gate = move || {
                // SAFETY: this copy is never used, and would keep the gate shut if commprobe died.
                unsafe { libc::close(gate_descriptor) };
                pid_writer.write_all(&std::process::id().to_ne_bytes())?;
                // If commprobe has died meanwhile, the command still runs.
                gate_reader.read_exact(&mut [0]).or(Ok(()))
            };
            // SAFETY: the closure only makes system calls, which is safe after a fork.
            unsafe { command.pre_exec(wait_at_gate) };
            // `spawn` returns only once the program has been executed.
            let spawning = thread::Builder::new().spawn(move || command.spawn())?;
            let mut pid = [0; 4];
            match pid_reader.read_exact(&mut pid) {
                Ok(()) => Ok((u32::from_ne_bytes(pid), gate, spawning)),
                Err(error) => Err(joined(spawning).err().unwrap_or(error)),
            }
        };
        match hold() {
            Ok((pid, gate, spawning)) => Ok(Self { pid, program, gate, spawning }),
            Err(cause) => Err(LaunchError { program, cause }),
        }
    }

    pub fn release(mut self) -> Result<Child, LaunchError> {
        let child = self.gate.write_all(&[1]).and_then(|()| joined(self.spawning));
        child.map_err(|cause| LaunchError { program: self.program, cause })
    }
}

fn joined(spawning: JoinHandle<io::Result<Child>>) -> io::Result<Child> {
    spawning.join().unwrap_or_else(|_| Err(io::Error::other("the launching thread stopped")))
}

/// Passes on signals that were sent to commprobe alone. A terminal's reach the command anyway.
pub fn forward_signals(pid: u32) -> io::Result<Forwarding> {
    let forward = move |signal: &libc::siginfo_t| {
        if signal.si_code == libc::SI_USER {
            // SAFETY: `kill` is safe in a signal handler.
            unsafe { libc::kill(pid as i32, signal.si_signo) };
        }
    };
    let signals = FORWARDED.into_iter();
    // SAFETY: the handler makes one system call.
    let handlers =
        signals.map(|signal| unsafe { signal_hook_registry::register_sigaction(signal, forward) });
    Ok(Forwarding(handlers.collect::<io::Result<_>>()?))
}

/// Drop it once the command has been reaped, as its pid may then be reused.
pub struct Forwarding(Vec<signal_hook_registry::SigId>);

impl Drop for Forwarding {
    fn drop(&mut self) {
        self.0.iter().for_each(|handler| _ = signal_hook_registry::unregister(*handler));
    }
}

/// The code that a shell would give. Ctrl-C is a normal finish.
pub fn exit_code(status: ExitStatus, interrupted: bool) -> u8 {
    match status.signal() {
        Some(libc::SIGINT) if interrupted => 0,
        Some(signal) => 128 + signal as u8,
        None => status.code().unwrap_or(1) as u8,
    }
}
