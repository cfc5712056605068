//! `commprobe trace collective`.

use std::ffi::OsString;
use std::io::{self, IsTerminal, Seek, Write};
use std::path::{Path, PathBuf};
use std::time::Duration;

use anyhow::{Context, Result};
use commprobe_capture::{Milestone, Options, Output, ProbeChoice, Recorded, Target};
use commprobe_launch::signals::Scope;
use commprobe_launch::{Job, Launch, LaunchError, signals};
use commprobe_text::terminal;

use super::report::{self, Format};
use super::targets::Targets;
use super::trace_name::{Instance, Pattern};
use super::{early_word, fail, say, values};

const BUILT_IN_DURATION: Duration = Duration::from_secs(2);
const DEFAULT_BUDGET: f64 = 0.01;
const ATTACH_DURATION: Duration = Duration::from_secs(10);
/// Leaves the recorder room to keep up, on a machine that has no CPU to spare for it.
const BUILT_IN_COMPUTE: &str = "50us";

#[derive(clap::Subcommand)]
pub enum Subject {
    Collective(Arguments),
}

/// Record a job's steps and print its report. With no target, trace the built-in ring all-reduce
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo commprobe trace collective
  sudo commprobe trace collective -p 4113 -d 5s -o job.trace
  sudo commprobe trace collective -- ib_write_lat node07
  srun commprobe trace collective -o 'run/%h.trace' -- python train.py")]
pub struct Arguments {
    #[command(flatten)]
    targets: Targets,
    /// How long to record [default: 10s of a running job, 2s of the built-in ring, all of a command]
    #[arg(short, long, value_name = "TIME", value_parser = values::duration)]
    duration: Option<Duration>,
    /// Where to keep the trace. %h is the host, %p this pid and %r the launcher's rank [default: commprobe-TIME.trace]
    #[arg(short, long, value_name = "FILE")]
    output: Option<PathBuf>,
    /// Replace the output file if it exists
    #[arg(long, requires = "output")]
    force: bool,
    /// How to see the job's posts and polls
    #[arg(long, default_value = "auto")]
    probe: ProbeChoice,
    /// The share of time for which uprobes may be on. 100% traces every call [default: 1%, or 100% for a launch with --probe uprobe]
    #[arg(long, value_name = "PERCENT", value_parser = values::budget)]
    budget: Option<f64>,
    /// Load the tap into the running job, to see every step. It stays there, dormant, until the job ends
    #[arg(long, requires = "running", conflicts_with = "probe")]
    inject: bool,
    /// Take no samples of the ranks' stacks, so that no function's or source file's name is kept
    #[arg(long)]
    no_stacks: bool,
    #[command(flatten)]
    format: Format,
    /// Launch and trace this command. It keeps standard output, so the text report goes to standard error
    #[arg(last = true, conflicts_with = "running")]
    command: Vec<OsString>,
}

impl Arguments {
    fn options(&self) -> Options {
        let (target, duration) = if !self.command.is_empty() {
            (Target::Command(self.command.clone()), self.duration)
        } else if let Some(running) = self.targets.running() {
            (running, self.duration.or(Some(ATTACH_DURATION)))
        } else {
            (built_in(self.duration.unwrap_or(BUILT_IN_DURATION)), None)
        };
        let budget = self.budget.unwrap_or(default_budget(self.probe, &target));
        Options {
            target,
            duration,
            probe: self.probe,
            budget,
            stacks: !self.no_stacks,
            inject: self.inject,
        }
    }
}

pub fn built_in(duration: Duration) -> Target {
    let seconds = duration.as_secs_f64();
    let words =
        format!("bench all-reduce --local -b 1K -w 0 --compute {BUILT_IN_COMPUTE} -d {seconds}");
    let arguments = words.split(' ').map(OsString::from).collect();
    Target::BuiltIn { arguments, subject: "all-reduce, ring".into(), is_quiet: true }
}

pub fn default_budget(probe: ProbeChoice, target: &Target) -> f64 {
    let wants_every_call =
        probe == ProbeChoice::Uprobe && !matches!(target, Target::Running { .. });
    if wants_every_call { 1.0 } else { DEFAULT_BUDGET }
}

/// An old file is replaced only by a whole trace. A write error comes with what to do about it.
pub fn record_to(
    output: &mut Output,
    options: &Options,
    mut announce: impl FnMut(),
) -> Result<(Result<()>, Option<Job>)> {
    let recorded =
        commprobe_capture::record(options, output.file.try_clone()?, |milestone| match milestone {
            Milestone::Begun => announce(),
            Milestone::UnderWay => _ = output.keep(),
            Milestone::Quiet => early_word::start(&output.file, options),
        });
    let Recorded { write_error, job } = recorded.inspect_err(|_| output.discard())?;
    let written = write_error.map_or_else(|| output.commit(), Err).with_context(|| {
        let path = output.path.display();
        let what = match output.place() {
            Some(place) if place == output.path => format!("cannot write all of {path}"),
            Some(place) => format!("cannot finish {}, so {path} is as it was", place.display()),
            None => format!("cannot write the new trace, so {path} is as it was"),
        };
        what + ": make room, or choose another place with -o"
    });
    signals::note_end_of_recording();
    Ok((written, job))
}

/// The one line that each of a job's instances prints.
pub fn point_to_report(output: &Output, pattern: &Pattern) {
    let (path, folders) = (output.path.display(), pattern.folders());
    say(&format!("the trace is in {path}. For the whole job, run `commprobe report {folders}`"));
}

/// A job may have queued for hours, so its rank takes another file rather than fail.
fn create_for_rank(path: &Path, force: bool) -> Result<Output> {
    Output::create_with_folders(path, force).or_else(|error| {
        let Ok(output) = Output::create_near(path) else { return Err(error) };
        // A number in the name speaks for itself, and another folder does not.
        if output.path.parent() != path.parent() {
            say(&format!("{error:#}. Recording to {} on this host", output.path.display()));
        }
        Ok(output)
    })
}

pub fn run(arguments: Arguments) -> Result<u8> {
    let instance = Instance::this();
    let is_rank = instance.has_launcher() && !arguments.command.is_empty();
    let mut has_begun = false;
    match trace(&arguments, &instance, is_rank, &mut has_begun) {
        Err(error) if is_rank && !has_begun && !error.is::<LaunchError>() => {
            say(&format!("{error:#}. The command runs untraced"));
            Err(Launch::of_user(&arguments.command).run_untraced().into())
        }
        outcome => outcome,
    }
}

/// `is_rank` says that a launcher would take this process's failure for its command's.
fn trace(
    arguments: &Arguments,
    instance: &Instance,
    is_rank: bool,
    has_begun: &mut bool,
) -> Result<u8> {
    let options = arguments.options();
    let is_launched = matches!(options.target, Target::Command(_));
    signals::watch(if matches!(options.target, Target::Running { .. }) {
        Scope::Stops
    } else {
        Scope::All
    })?;
    let pattern = arguments.output.as_deref().map(Pattern::new);
    // A shell in a pod has a launcher's variables too, so they alone do not make an attach one of many.
    let is_one_of_many =
        instance.is_one_of_many() && (is_rank || pattern.as_ref().is_some_and(Pattern::varies));
    let pattern = pattern.or_else(|| is_one_of_many.then(|| Pattern::default_for(instance)));
    let path = pattern.as_ref().map(|pattern| match is_one_of_many {
        true => pattern.expand_among_many(instance),
        false => pattern.expand(instance),
    });
    let mut output = match &path {
        Some(path) if is_rank => create_for_rank(path, arguments.force)?,
        Some(path) => Output::create_with_folders(path, arguments.force)?,
        None => Output::create_default()?,
    };
    arguments.format.check_page(path.as_deref()).inspect_err(|_| output.discard())?;
    let (written, job) = record_to(&mut output, &options, || {
        *has_begun = true;
        if is_launched {
            commprobe_launch::leave_pipes_to_command(if arguments.format.json {
                &[0]
            } else {
                &[0, 1]
            });
        }
        if let (Target::Running { .. }, Some(duration)) = (&options.target, options.duration)
            && !is_one_of_many
        {
            let duration = humantime::format_duration(duration);
            say(&format!("recording for {duration}, or until Ctrl-C"));
        }
    })?;
    let show = || -> Result<u8> {
        if let Some(pattern) = pattern.filter(|_| is_one_of_many && arguments.format.is_plain()) {
            return written.map(|()| point_to_report(&output, &pattern)).map(|()| 0);
        }
        (&output.file).rewind()?;
        let out: &mut dyn Write = if is_launched && !arguments.format.json {
            terminal::show_on_standard_error();
            &mut io::stderr().lock()
        } else {
            &mut io::stdout().lock()
        };
        if is_launched && (arguments.format.json || io::stderr().is_terminal()) {
            job.iter().filter(|_| arguments.format.json).for_each(Job::await_end);
            // The command's last line may be unfinished.
            let _ = out.write_all(b"\n");
        }
        let printed = report::print(&output.file, &arguments.format, out);
        written?;
        say(&format!("the trace is in {}", output.path.display()));
        printed
    };
    // Nothing that goes wrong with the report may cut a launched command short, or hide its failure.
    let own_code = show().unwrap_or_else(|error| {
        let code = fail(&error);
        // A launcher answers one rank's failure by killing the others.
        if is_rank { 0 } else { code }
    });
    let Some(job) = job else { return Ok(own_code) };
    if is_launched && !is_one_of_many && !job.has_ended() {
        say("the recording has ended, and the command is still running");
    }
    let code = if is_rank { job.wait_as_rank() } else { job.wait() }?;
    Ok(Some(code).filter(|code| *code != 0).unwrap_or(own_code))
}
