//! One recording, from starting the job to its end, a time limit or Ctrl-C.

use std::fs::File;
use std::io;
use std::path::Path;
use std::process::{Command, Stdio};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};
use commprobe_abi::segment::RECORDER_VARIABLE;
use commprobe_host::helper;
use commprobe_launch::{Job, Launch, signals};
use commprobe_trace::{Note, Probe, Source, State};

use super::output::BackgroundFile;
use super::pace::Pace;
use super::sources::Sources;
use super::uprobes::ATTACH_TIMEOUT;
use super::{Mode, Options, ProbeChoice, Target, tap};

/// A command that ends sooner than this did no real work.
const AT_ONCE: Duration = Duration::from_millis(200);
/// Sources that start within this time do not make a recording longer.
const USUAL_START: Duration = Duration::from_millis(500);
const UNDER_WAY: Duration = Duration::from_secs(2);
const QUIET: Duration = Duration::from_millis(1400);

pub struct Recorded {
    /// Why the trace could not be written to its end, if it could not.
    pub write_error: Option<io::Error>,
    pub job: Option<Job>,
}

/// How far a recording has come.
#[derive(Clone, Copy, PartialEq)]
pub enum Milestone {
    Begun,
    /// What it has by now would be worth keeping if commprobe were killed.
    UnderWay,
    /// For the first time, its ranks have made no call for so long that the trace would show a hang.
    Quiet,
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

/// To launch a command, [`signals::watch`] must have been called for that.
pub fn record(options: &Options, file: File, tell: impl FnMut(Milestone)) -> Result<Recorded> {
    record_watched(options, file, None, tell)
}

pub fn record_watched(
    options: &Options,
    file: File,
    watcher: Option<&Watcher>,
    mut tell: impl FnMut(Milestone),
) -> Result<Recorded> {
    let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
    runtime.block_on(async {
        let roots = options.target.roots()?;
        let (subject, output) = (options.target.subject(&roots), BackgroundFile::new(file)?);
        let mut sources = Sources::start(options, subject, Box::new(output), Mode::Limited)?;
        let mut pace = Pace::of(&sources)?;
        let job = match launch_of(&options.target) {
            Some(mut launch) => {
                if let Some(watcher) = watcher {
                    watcher.keep_off_terminal(&mut launch.command, &options.target)?;
                }
                Some(start(launch, &mut sources, &mut pace, options)?)
            }
            None => sources.cover_running(&roots).map(|()| None)?,
        };
        tell(Milestone::Begun);
        let (start, mut is_under_way, mut was_quiet) = (Instant::now(), false, false);
        let (mut seeing_since, mut last_look) = (start, start);
        let is_over = |sources: &Sources| {
            // The time for which it cannot see yet does not count.
            let since = std::mem::replace(&mut last_look, Instant::now());
            let is_patient = start.elapsed() < ATTACH_TIMEOUT;
            if is_patient && sources.is_attaching() {
                seeing_since = Instant::now();
            } else if is_patient && job.is_none() && sources.was_starting(since) {
                seeing_since += last_look.saturating_duration_since(since.max(start + USUAL_START));
            }
            if start.elapsed() >= UNDER_WAY && !std::mem::replace(&mut is_under_way, true) {
                tell(Milestone::UnderWay);
            }
            if sources.quiet_for() >= QUIET && !std::mem::replace(&mut was_quiet, true) {
                tell(Milestone::Quiet);
            }
            options.duration.is_some_and(|limit| seeing_since.elapsed() >= limit)
                || watcher.is_some_and(|watcher| watcher.has_left.load(Relaxed))
                || signals::is_stop_requested()
        };
        read_until_done(&mut sources, job.as_ref(), is_over, pace).await;
        Ok(Recorded { write_error: sources.finish().err(), job })
    })
}

fn launch_of(target: &Target) -> Option<Launch> {
    match target {
        Target::BuiltIn { arguments, is_quiet, .. } => {
            let mut command = helper::itself();
            command.args(arguments).stdin(Stdio::null());
            command.stdout(if *is_quiet { Stdio::null() } else { Stdio::inherit() });
            Some(Launch::of_helper(command))
        }
        Target::Command(words) => Some(Launch::of_user(words)),
        Target::Running { .. } => None,
    }
}

fn start(
    mut launch: Launch,
    sources: &mut Sources,
    pace: &mut Pace,
    options: &Options,
) -> Result<Job> {
    let environment = &mut launch.environment;
    environment.remove(RECORDER_VARIABLE);
    if let Some(rings) = &mut sources.set.rings {
        let mut note = |state, detail: &str| {
            sources.sink.recorder.note(&Source::note(Probe::Tap.name(), state, detail))
        };
        let library = match matches!(options.target, Target::Command(_)).then(|| tap::install(None))
        {
            Some(Err(error)) if options.probe == ProbeChoice::Tap => return Err(error),
            library => library.and_then(|it| {
                it.inspect_err(|error| note(State::Failed, &format!("{error:#}"))).ok()
            }),
        };
        if let Some(library) = &library {
            tap::variables(library, environment)
                .into_iter()
                .for_each(|(name, value)| environment.set(name, value));
            note(State::On, "preloaded into the command");
        }
        let invitation = rings.open_socket(library.as_deref().and_then(Path::parent));
        environment.set(RECORDER_VARIABLE, invitation.context("cannot open a socket")?);
        pace.listen_for_offers(rings)?;
    }
    let held = launch.hold()?;
    sources.cover_launched(held.pid);
    Ok(held.release()?)
}

async fn read_until_done(
    sources: &mut Sources,
    job: Option<&Job>,
    mut is_over: impl FnMut(&Sources) -> bool,
    mut pace: Pace,
) {
    while !is_over(sources) && !sources.sink.recorder.has_failed() {
        pace.wait(sources).await;
        sources.drain();
        let Sources { sink, .. } = sources;
        if job.map_or_else(|| sink.catalogue.pids().next().is_none(), Job::has_ended) {
            if job.is_some_and(|job| job.launched.elapsed() < AT_ONCE) {
                sink.recorder.note(&Note::ExitedAtOnce);
            }
            break;
        }
    }
}
