//! Starts a command as it would have started without commprobe, and holds it before its first
//! instruction until the probes are in place.

#![allow(unsafe_code)]

use std::ffi::OsString;
use std::io::{self, ErrorKind, PipeWriter, Read, Write};
use std::os::fd::AsRawFd;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command};
use std::sync::mpsc::{Receiver, channel};
use std::{fs, thread};

use crate::environment::Environment;
use crate::inheritance::{Descriptors, Inheritance};
use crate::job::Job;
use crate::signals;
use crate::sudo::{self, Sudo};
use crate::user::Invoker;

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

pub struct Launch {
    pub command: Command,
    pub environment: Environment,
}

impl Launch {
    fn new(mut command: Command, environment: Environment, limits: sudo::Limits) -> Self {
        let inheritance = Inheritance::get();
        let restore = move || {
            inheritance.restore_limits();
            limits.apply();
            Ok(())
        };
        // SAFETY: the closure only makes system calls, which is safe after a fork.
        unsafe { command.pre_exec(restore) };
        Self { command, environment }
    }

    pub fn of_helper(command: Command) -> Self {
        Self::new(command, Environment::own(), sudo::Limits::default())
    }

    /// The user's command, which runs as the user even under `sudo`.
    pub fn of_user(words: &[OsString]) -> Self {
        let (program, sudo, invoker) =
            (words.first().cloned().unwrap_or_default(), Sudo::find(), Invoker::find());
        let mut environment = sudo.as_ref().and_then(Sudo::environment).unwrap_or_else(|| {
            let mut own = Environment::own();
            invoker
                .iter()
                .flat_map(Invoker::variables)
                .for_each(|(name, value)| own.set(name, value));
            own
        });
        let wrappers = sudo.iter().map(Sudo::program).chain(["/proc/self/exe".into()]);
        let arguments = words.get(1..).unwrap_or_default();
        environment.name_command(&program, arguments, &Vec::from_iter(wrappers));
        let limits = sudo.as_ref().map(Sudo::limits).unwrap_or_default();
        let mut launch = Self::new(Command::new(program), environment, limits);
        launch.command.args(arguments);
        invoker.inspect(|invoker| invoker.apply_to(&mut launch.command));
        launch
    }

    fn program(&self) -> String {
        self.command.get_program().to_string_lossy().into_owned()
    }

    fn into_command(mut self) -> Command {
        self.environment.give_to(&mut self.command);
        let (inheritance, descriptors) = (Inheritance::get(), Descriptors::get());
        let restore = move || {
            inheritance.restore(descriptors);
            Ok(())
        };
        // SAFETY: the closure only makes system calls, which is safe after a fork.
        unsafe { self.command.pre_exec(restore) };
        self.command
    }

    /// Turns this process into the command. It returns only if that fails.
    pub fn run_untraced(self) -> LaunchError {
        LaunchError { program: self.program(), cause: self.into_command().exec() }
    }

    pub fn hold(self) -> Result<Held, LaunchError> {
        let program = self.program();
        self.fork().map_err(|cause| LaunchError { program, cause })
    }

    fn fork(mut self) -> io::Result<Held> {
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
        unsafe { self.command.pre_exec(wait_at_gate) };
        let (program, arguments) = (self.program(), self.command.get_args().map(OsString::from));
        let words = Vec::from_iter([OsString::from(&program)].into_iter().chain(arguments));
        let (mut command, (report, spawned), (lifeline, cut)) =
            (self.into_command(), channel(), channel::<()>());
        thread::Builder::new().spawn(move || {
            // `spawn` returns only once the program has been executed.
            let _ = report.send(command.spawn());
            drop(command);
            // To the kernel this thread is the command's parent, whose end a command can ask to be
            // told of. So it ends when commprobe's own parent does.
            let _ = cut.recv();
        })?;
        let mut pid = [0; 4];
        pid_reader
            .read_exact(&mut pid)
            .map_err(|error| outcome(&spawned).err().unwrap_or(error))?;
        let pid = u32::from_ne_bytes(pid);
        signals::relay_to(pid, &words, lifeline);
        // If memory runs out, the kernel is to pick this process and not the job.
        let _ = fs::write("/proc/self/oom_score_adj", "1000");
        Ok(Held { pid, program, gate, spawned })
    }
}

pub struct Held {
    pub pid: u32,
    program: String,
    gate: PipeWriter,
    spawned: Receiver<io::Result<Child>>,
}

impl Held {
    pub fn release(mut self) -> Result<Job, LaunchError> {
        // It may have been killed at the gate, which its exit status will tell.
        let _ = self.gate.write_all(&[1]);
        outcome(&self.spawned)
            .map(Job::new)
            .map_err(|cause| LaunchError { program: self.program, cause })
    }
}

fn outcome(spawned: &Receiver<io::Result<Child>>) -> io::Result<Child> {
    spawned.recv().unwrap_or_else(|_| Err(io::Error::other("the launching thread stopped")))
}

/// Call it once the command runs, with the streams that commprobe will not use itself.
pub fn leave_pipes_to_command(streams: &[i32]) {
    let _ = Descriptors::get().leave_to_command(streams);
}
