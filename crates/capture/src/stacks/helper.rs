//! The process that samples stacks. A job's memory and files can hang it or crash it, and the
//! recorder then starts another.

#![allow(unsafe_code)]

use std::fs::File;
use std::io::{self, Read, Seek, Write};
use std::os::fd::{AsFd, AsRawFd, FromRawFd, OwnedFd};
use std::os::unix::fs::FileExt;
use std::os::unix::process::CommandExt;
use std::process::{Child, ChildStdin, Stdio};
use std::sync::mpsc::Receiver;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use commprobe_host::helper;
use commprobe_stacks::{Sampler, Wanted};
use commprobe_trace::{Stacks, Timestamp};
use nix::fcntl::{FcntlArg, FdFlag, OFlag, fcntl};
use nix::poll::{PollFd, PollFlags, ppoll};
use nix::sys::memfd::{MFdFlags, memfd_create};
use nix::sys::resource::{Resource, setrlimit};

use super::threads::KernelThreads;
use crate::{clock, messages};

const BATCH_EVERY: Duration = Duration::from_millis(200);
/// A recorder that has been stopped costs the job nothing after this.
const LEASE: Duration = Duration::from_secs(2);
const MAX_HEAP_BYTES: u64 = 1 << 30;

pub struct Helper {
    process: Child,
    pub requests: Option<ChildStdin>,
    pub batches: Receiver<Vec<Stacks>>,
    /// Its standard error. It begins with the pid of the process that it last turned to.
    last_words: File,
}

impl Helper {
    pub fn start(programs: &[OwnedFd; 3], hertz: u32) -> Result<Self> {
        let mut last_words = File::from(memfd_create("commprobe-stacks", MFdFlags::MFD_CLOEXEC)?);
        last_words.write_all(&0u32.to_ne_bytes())?;
        let (mut command, numbers) =
            (helper::command("sample-stacks"), programs.each_ref().map(AsRawFd::as_raw_fd));
        command.arg(hertz.to_string()).args(numbers.map(|number| number.to_string()));
        command.stdin(Stdio::piped()).stdout(Stdio::piped()).stderr(last_words.try_clone()?);
        // SAFETY: it only makes system calls, on descriptors that stay open until the spawn is done.
        unsafe {
            command.pre_exec(move || {
                numbers
                    .iter()
                    .for_each(|it| _ = libc::fcntl(*it, libc::F_SETFD, FdFlag::empty().bits()));
                // Ctrl-C and Ctrl-Z are for the recorder.
                Ok(nix::unistd::setsid().map(drop)?)
            })
        };
        let mut process = command.spawn()?;
        let (requests, replies) =
            process.stdin.take().zip(process.stdout.take()).context("no pipe")?;
        fcntl(&requests, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
        Ok(Self {
            process,
            requests: Some(requests),
            batches: messages::listen(replies)?,
            last_words,
        })
    }

    pub fn pid(&self) -> u32 {
        self.process.id()
    }

    /// Gives the pid that it was reading, or 0, and what it said.
    pub fn end(mut self) -> (u32, String) {
        let _ = self.process.kill();
        // A job's file system can keep it from dying.
        let _ = std::thread::Builder::new().spawn(move || self.process.wait());
        let mut words = Vec::new();
        let _ = self
            .last_words
            .rewind()
            .and_then(|()| self.last_words.take(4096).read_to_end(&mut words));
        let (pid, said) = words.split_first_chunk().unwrap_or((&[0; 4], &[]));
        (u32::from_ne_bytes(*pid), String::from_utf8_lossy(said).trim().to_owned())
    }
}

/// The latest request, read without a thread that would wake for each.
struct Requests {
    pipe: File,
    unread: Vec<u8>,
    has_ended: bool,
}

impl Requests {
    fn latest(&mut self) -> Option<Vec<Wanted>> {
        // `take` saves the two system calls with which a `File` asks for its size.
        self.has_ended = (&self.pipe).take(u64::MAX).read_to_end(&mut self.unread).is_ok();
        let end = self.unread.iter().rposition(|byte| *byte == b'\n')?;
        let lines = Vec::from_iter(self.unread.drain(..=end));
        serde_json::from_slice(lines[..end].rsplit(|byte| *byte == b'\n').next()?).ok()
    }

    /// Without a time, until there is a request. The recorder's end ends either wait.
    fn wait(&self, time: Option<Duration>) {
        let events = if time.is_some() { PollFlags::empty() } else { PollFlags::POLLIN };
        let _ = ppoll(&mut [PollFd::new(self.pipe.as_fd(), events)], time.map(Into::into), None);
    }
}

/// `programs` are the descriptors that [`Helper::start`] has left open.
pub fn sample_stacks(hertz: u32, programs: [i32; 3]) -> Result<()> {
    helper::name_thread("commprobe-stack");
    setrlimit(Resource::RLIMIT_DATA, MAX_HEAP_BYTES, MAX_HEAP_BYTES).ok();
    setrlimit(Resource::RLIMIT_CORE, 0, 0)?;
    // SAFETY: nothing else in this process knows of them.
    let mut threads = KernelThreads::new(programs.map(|it| unsafe { OwnedFd::from_raw_fd(it) }))?;
    let pipe = File::from(io::stdin().as_fd().try_clone_to_owned()?);
    fcntl(&pipe, FcntlArg::F_SETFL(OFlag::O_NONBLOCK))?;
    let last_words = File::from(io::stderr().as_fd().try_clone_to_owned()?);
    let begin = |pid: u32| _ = last_words.write_at(&pid.to_ne_bytes(), 0);
    let (mut requests, mut sampler) =
        (Requests { pipe, unread: Vec::new(), has_ended: false }, Sampler::default());
    let (mut lease_end, mut batch_end) = (Instant::now(), Instant::now() + BATCH_EVERY);
    let period = Duration::from_secs(1) / hertz.max(1);
    while !requests.has_ended {
        if let Some(wanted) = requests.latest() {
            sampler.want(&wanted, begin);
            lease_end = Instant::now() + if wanted.is_empty() { Duration::ZERO } else { LEASE };
        }
        let is_leased = Instant::now() < lease_end;
        if is_leased {
            sampler.tick(&mut threads, begin);
        }
        if Instant::now() >= batch_end || requests.has_ended {
            batch_end = Instant::now() + BATCH_EVERY;
            messages::send(&mut io::stdout(), &sampler.batches(Timestamp(clock::now()), begin));
        }
        // At a steady pace it could fall in step with the job's iterations.
        let pause = sampler.time_to_credit().min(BATCH_EVERY).max(period / 2)
            + period.mul_f64(fastrand::f64());
        requests.wait(is_leased.then_some(pause));
    }
    Ok(())
}
