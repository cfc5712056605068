//! One recording, from starting the job to its end, a time limit or Ctrl-C.

use std::fs::File;
use std::os::fd::OwnedFd;
use std::process::{Child, Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};
use std::{future, io};

use anyhow::{Context, Result};
use commprobe_abi::segment::RECORDER_VARIABLE;
use tokio::io::Interest;
use tokio::io::unix::AsyncFd;
use tokio::signal::unix::{SignalKind, signal};

use super::kernel::Kernel;
use super::launch::{self, Forwarding, Held};
use super::output::BackgroundFile;
use super::sources::Sources;
use super::{Options, ProbeChoice, Span, Target, tap};
use crate::helper;
use crate::trace::{Note, Probe, Source, State};

/// A ring holds several times this at the highest rate that the recorder keeps up with.
pub(super) const DRAIN_EVERY: Duration = Duration::from_millis(5);
/// A command that ends sooner than this did no real work.
const AT_ONCE: Duration = Duration::from_millis(200);

pub struct Recorded {
    /// Why the trace could not be written to its end, if it could not.
    pub write_error: Option<io::Error>,
    pub job: Option<Job>,
}

/// A launched command, which may outlast the recording.
pub struct Job {
    child: Child,
    forwarding: Option<Forwarding>,
    launched: Instant,
    interrupted: bool,
}

impl Job {
    pub fn has_ended(&mut self) -> bool {
        if !matches!(self.child.try_wait(), Ok(None)) {
            self.forwarding = None;
        }
        self.forwarding.is_none()
    }

    /// Kills it if it still runs, and tells whether it did. This is for the built-in collectives.
    pub fn cut_short(&mut self) -> bool {
        !self.has_ended() && self.child.kill().is_ok()
    }

    pub fn wait(mut self) -> io::Result<u8> {
        Ok(launch::exit_code(self.child.wait()?, self.interrupted))
    }
}

/// Someone who reads the trace as it is written, and has the terminal.
#[derive(Default)]
pub struct Watcher {
    /// Ends the recording.
    pub has_left: Arc<AtomicBool>,
    /// Takes the place of a launched command's terminal.
    pub job_output: Option<File>,
}

impl Watcher {
    fn keep_off_terminal(&self, command: &mut Command, target: &Target) -> io::Result<()> {
        if let Some(file) = &self.job_output {
            command.stdin(Stdio::null()).stdout(file.try_clone()?).stderr(file.try_clone()?);
        } else if matches!(target, Target::BuiltIn { .. }) {
            command.stderr(Stdio::null());
        }
        Ok(())
    }
}

pub fn record(options: &Options, file: File, on_start: impl FnOnce()) -> Result<Recorded> {
    record_watched(options, file, None, on_start)
}

pub fn record_watched(
    options: &Options,
    file: File,
    watcher: Option<&Watcher>,
    on_start: impl FnOnce(),
) -> Result<Recorded> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let roots = options.target.roots()?;
        let (subject, output) = (options.target.subject(&roots), BackgroundFile::new(file)?);
        let mut sources = Sources::start(options, subject, Box::new(output), Span::Limited)?;
        let mut stop_signals = StopSignals::listen()?;
        let mut job = match command(&options.target) {
            Some(mut command) => {
                if let Some(watcher) = watcher {
                    watcher.keep_off_terminal(&mut command, &options.target)?;
                }
                Some(launch(command, &mut sources, options)?)
            }
            None => sources.cover_running(&roots).map(|()| None)?,
        };
        on_start();
        let start = Instant::now();
        let is_over = || {
            options.duration.is_some_and(|limit| start.elapsed() >= limit)
                || watcher.is_some_and(|watcher| watcher.has_left.load(Relaxed))
        };
        read_until_done(&mut sources, job.as_mut(), is_over, &mut stop_signals).await?;
        Ok(Recorded { write_error: sources.finish().err(), job })
    })
}

fn command(target: &Target) -> Option<Command> {
    match target {
        Target::BuiltIn { arguments, is_quiet, .. } => {
            let mut command = helper::itself();
            command.args(arguments).stdin(Stdio::null());
            command.stdout(if *is_quiet { Stdio::null() } else { Stdio::inherit() });
            Some(command)
        }
        Target::Command(words) => Some(launch::command(words)),
        Target::Running { .. } => None,
    }
}

fn launch(mut command: Command, sources: &mut Sources, options: &Options) -> Result<Job> {
    if sources.rings.is_some() {
        let is_built_in = matches!(options.target, Target::BuiltIn { .. });
        let source = if is_built_in { Probe::Marks } else { Probe::Tap }.name();
        let library = tap::check_file_size_limit(std::process::id())
            .and_then(|()| (!is_built_in).then(|| tap::install(None)).transpose());
        let recorder = &mut sources.sink.recorder;
        match library {
            Ok(None) => {}
            Ok(Some(library)) => {
                command.envs(tap::environment(&library));
                recorder.note(&Source::note(source, State::On, "preloaded into the command"));
            }
            Err(error) if options.probe == ProbeChoice::Tap => return Err(error),
            Err(error) => recorder.note(&Source::note(source, State::Failed, format!("{error:#}"))),
        }
    }
    match &mut sources.rings {
        Some(rings) => {
            command.env(RECORDER_VARIABLE, rings.open_doorway().context("cannot open a socket")?)
        }
        None => command.env_remove(RECORDER_VARIABLE),
    };
    let held = Held::start(command)?;
    sources.cover_launched(held.pid);
    let forwarding = Some(launch::forward_signals(held.pid)?);
    Ok(Job { child: held.release()?, forwarding, launched: Instant::now(), interrupted: false })
}

pub(super) struct StopSignals([tokio::signal::unix::Signal; 3]);

impl StopSignals {
    pub fn listen() -> io::Result<Self> {
        Ok(Self([
            signal(SignalKind::interrupt())?,
            signal(SignalKind::terminate())?,
            signal(SignalKind::hangup())?,
        ]))
    }

    pub async fn next(&mut self) {
        let [interrupt, terminate, hangup] = &mut self.0;
        tokio::select! {
            _ = interrupt.recv() => {}
            _ = terminate.recv() => {}
            _ = hangup.recv() => {}
        }
    }
}

/// Rings when the kernel has an event that must not wait for the next drain.
pub(super) struct Doorbell(Option<AsyncFd<OwnedFd>>);

impl Doorbell {
    #[allow(unsafe_code)]
    pub fn of(kernel: Option<&Kernel>) -> io::Result<Self> {
        let Some(bell) = kernel.map(Kernel::doorbell).transpose()? else { return Ok(Self(None)) };
        // SAFETY: the descriptor is owned, so it stays the same and open for as long as it is watched.
        Ok(Self(Some(unsafe { AsyncFd::register_with_interest(bell, Interest::READABLE) }?)))
    }

    pub async fn rung(&self) -> io::Result<()> {
        match &self.0 {
            Some(bell) => bell.readable().await.map(|mut ready| ready.clear_ready()),
            None => future::pending().await,
        }
    }
}

async fn read_until_done(
    sources: &mut Sources,
    mut job: Option<&mut Job>,
    is_over: impl Fn() -> bool,
    stop_signals: &mut StopSignals,
) -> Result<()> {
    let doorbell = Doorbell::of(sources.kernel.as_ref())?;
    while !is_over() && !sources.sink.recorder.has_failed() {
        tokio::select! {
            biased;
            () = stop_signals.next() => {
                job.iter_mut().for_each(|job| job.interrupted = true);
                break;
            }
            woken = doorbell.rung() => woken?,
            () = tokio::time::sleep(DRAIN_EVERY) => {}
        }
        sources.drain();
        let Sources { sink, .. } = sources;
        if job
            .as_mut()
            .map_or_else(|| sink.catalogue.pids().next().is_none(), |job| job.has_ended())
        {
            if job.is_some_and(|job| job.launched.elapsed() < AT_ONCE) {
                sink.recorder.note(&Note::ExitedAtOnce);
            }
            break;
        }
    }
    Ok(())
}
