//! `commprobe top`.

mod feed;
mod terminal;

use std::ffi::OsString;
use std::io::{self, BufWriter, Write};
use std::path::PathBuf;
use std::sync::mpsc::Receiver;
use std::time::Duration;

use anyhow::{Context, Result, bail};
use commprobe_capture::{Options, Output, ProbeChoice, Recorded, Target};
use commprobe_launch::signals::Scope;
use commprobe_launch::{Job, signals};
use commprobe_trace::recent::Limits;
use commprobe_views::top::{Origin, plain};

use self::feed::{Recording, Update};
use super::targets::Targets;
use super::{fail, say, values};

/// Bounds the time that a refresh takes, and the memory.
const MAX_EVENTS: usize = 3_000_000;
const SILENT_SPAN: Duration = Duration::from_secs(120);
/// The ring spins, and would outlive a `top` that was killed.
const BUILT_IN_DURATION: Duration = Duration::from_secs(600);

/// Watch a job's hops, proxies and findings live, or replay a trace. With no target, watch the built-in ring
#[derive(clap::Args)]
#[command(after_help = "Examples:
  sudo commprobe top -p 4113
  commprobe top job.trace
  sudo commprobe top --all -d 1m > top.log")]
pub struct Arguments {
    /// Replay this trace. Needs no root
    #[arg(conflicts_with_all = ["running", "command", "probe", "budget", "duration"])]
    file: Option<PathBuf>,
    #[command(flatten)]
    targets: Targets,
    /// The figures, the findings and a saved trace cover this much of the past
    #[arg(long, value_name = "TIME", default_value = "5s", value_parser = span)]
    last: Duration,
    /// How long to watch [default: until the job ends, or 10m of the built-in ring]
    #[arg(short, long, value_name = "TIME", value_parser = values::duration)]
    duration: Option<Duration>,
    /// How to see the job's posts and polls
    #[arg(long, default_value = "auto")]
    probe: ProbeChoice,
    /// The share of time for which uprobes may be on. 100% traces every call [default: 1%, or 100% for a launch with --probe uprobe]
    #[arg(long, value_name = "PERCENT", value_parser = values::budget)]
    budget: Option<f64>,
    /// Launch and watch this command. While the view fills the terminal, its output goes to a file
    #[arg(last = true, conflicts_with = "running")]
    command: Vec<OsString>,
}

fn span(text: &str) -> Result<Duration, String> {
    let is_in_range = |span: &Duration| (Duration::from_secs(1)..=SILENT_SPAN).contains(span);
    values::duration(text).ok().filter(is_in_range).ok_or("give a time from 1s to 2m".to_owned())
}

impl Arguments {
    fn options(&self) -> Options {
        let (target, duration) = match self.targets.running() {
            Some(running) => (running, self.duration),
            None if !self.command.is_empty() => {
                (Target::Command(self.command.clone()), self.duration)
            }
            None => (super::trace::built_in(self.duration.unwrap_or(BUILT_IN_DURATION)), None),
        };
        let budget = self.budget.unwrap_or(super::trace::default_budget(self.probe, &target));
        Options { target, duration, probe: self.probe, budget, stacks: true, inject: false }
    }
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    let launches = arguments.file.is_none() && arguments.targets.running().is_none();
    // A replay into a pipe has nothing to put in order.
    if arguments.file.is_none() || terminal::is_usable() {
        signals::watch(if launches { Scope::AllButResizing } else { Scope::Stops })?;
    }
    let limits = Limits {
        span_ns: arguments.last.as_nanos() as u64,
        silent_span_ns: SILENT_SPAN.as_nanos() as u64,
        events: MAX_EVENTS,
    };
    let fills_terminal = terminal::is_usable();
    let show = |updates, origin| match fills_terminal {
        true => terminal::show(updates, origin),
        false => print(updates),
    };
    if let Some(path) = &arguments.file {
        let updates = feed::replay(path, limits, fills_terminal)
            .with_context(|| format!("cannot replay {}", path.display()))?;
        return show(updates, Origin::Replay).map(|()| 0);
    }
    let is_launched = !arguments.command.is_empty();
    let log = (is_launched && fills_terminal).then(create_log).transpose()?;
    let job_output = log.as_ref().map(|log| log.file.try_clone()).transpose()?;
    let (recording, updates) = Recording::start(arguments.options(), job_output, limits)
        .inspect_err(|_| log.iter().for_each(Output::discard))?;
    // Nothing that goes wrong with the view may cut a launched command short.
    let own_code = show(updates, Origin::Live).map_or_else(|error| fail(&error), |()| 0);
    log.inspect(|log| say(&format!("the command's output is in {}", log.path.display())));
    let Recorded { job, .. } = recording.stop()?;
    match job {
        Some(job) if is_launched => {
            Ok(Some(outwait(job)?).filter(|it| *it != 0).unwrap_or(own_code))
        }
        Some(ring) => end_ring(ring).map(|()| own_code),
        None => Ok(own_code),
    }
}

fn create_log() -> Result<Output> {
    let name = format!("commprobe-top-{}.log", std::process::id());
    Output::create(name.as_ref(), false)
        .or_else(|_| Output::create(&std::env::temp_dir().join(&name), false))
        .context("the command's output needs a file: run this in a folder that you may write to")
}

fn outwait(job: Job) -> io::Result<u8> {
    if !job.has_ended() {
        say("the view has ended, and the command is still running");
    }
    job.wait()
}

fn end_ring(mut ring: Job) -> Result<()> {
    let was_cut_short = ring.cut_short();
    if ring.wait()? != 0 && !was_cut_short {
        bail!("the built-in ring failed: `commprobe bench all-reduce` says why");
    }
    Ok(())
}

fn print(updates: Receiver<Result<Update>>) -> Result<()> {
    let mut out = BufWriter::new(io::stdout().lock());
    for update in updates {
        plain::write(&mut out, &update?.snapshot)?;
        out.flush()?;
    }
    Ok(())
}
