//! `commprobe pin`.

use std::io::{self, Seek};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use commprobe_analysis::series;
use commprobe_analysis::series::Series;
use commprobe_capture::{Options, ProbeChoice};
use commprobe_diagnosis::comparison::Comparison;
use commprobe_host::process;
use commprobe_launch::signals;
use commprobe_trace::Reader;
use commprobe_views::json;

use super::targets::Targets;
use super::{conclude, say, values};
use crate::pin::change::Stores;
use crate::pin::plan::{Plan, Situation};
use crate::pin::view::{Outcome, Pinning};
use crate::pin::{plan, survey};

/// A starved proxy may miss a short window, so the search has long ones, and few.
const SEARCH: (Duration, f64) = (Duration::from_secs(1), 0.2);
const GLANCE: Duration = Duration::from_millis(500);
/// A passing task can fill a CPU for a whole glance.
const LONG_LOOK: Duration = Duration::from_secs(2);
const VERIFYING_BUDGET: f64 = 0.05;

/// Plan where each proxy thread should run, and move it there or back
#[derive(clap::Args)]
#[command(
    mut_group("running", |group| group.required(true)),
    after_help = "Examples:
  commprobe pin -p 4113
  sudo commprobe pin -p 4113 --verify
  commprobe pin -p 4113 --undo

Exit codes: 0 done, 3 --verify undid the change, 1 it failed, 2 wrong arguments"
)]
pub struct Arguments {
    #[command(flatten)]
    targets: Targets,
    /// Place these threads, as a finding names them, and do not look for the proxies of their processes
    #[arg(long = "thread", value_name = "TID", value_delimiter = ',', conflicts_with = "undo")]
    threads: Vec<u32>,
    /// Save the threads' masks, and change them as planned
    #[arg(long)]
    apply: bool,
    /// Apply, trace before and after, and keep the change only if the job lost no speed
    #[arg(long)]
    verify: bool,
    /// Restore the saved masks
    #[arg(long, conflicts_with_all = ["apply", "verify"])]
    undo: bool,
    /// How long each of --verify's two traces lasts
    #[arg(short, long, value_name = "TIME", value_parser = values::duration, default_value = "4s", requires = "verify")]
    duration: Duration,
    /// Print one JSON object
    #[arg(long)]
    json: bool,
}

pub fn run(arguments: &Arguments) -> Result<u8> {
    let roots = arguments.targets.running().context("name a job, as with -p PID")?.roots()?;
    note_interruptions()?;
    let pinning = if arguments.undo { undo(&roots)? } else { pin(arguments, &roots)? };
    conclude(io::stdout().lock(), pinning.outcome == Outcome::Reverted, |out| {
        match arguments.json {
            true => json::write(out, &pinning),
            false => pinning.write_text(out),
        }
    })
}

/// A signal must not end the program between a change and its undoing.
#[allow(unsafe_code)]
fn note_interruptions() -> Result<()> {
    for signal in [libc::SIGINT, libc::SIGTERM, libc::SIGHUP] {
        // SAFETY: the handler only stores to an atomic.
        unsafe { signal_hook_registry::register(signal, signals::request_stop) }?;
    }
    Ok(())
}

fn go_on() -> Result<()> {
    ensure!(!signals::is_stop_requested(), "interrupted");
    Ok(())
}

fn record(targets: &Targets, (duration, budget): (Duration, f64)) -> Result<Series> {
    go_on()?;
    let target = targets.running().context("no job was named")?;
    let options = Options {
        target,
        duration: Some(duration),
        probe: ProbeChoice::Auto,
        budget,
        stacks: true,
        inject: false,
    };
    let mut file = tempfile::tempfile().context("cannot create a trace in the temporary folder")?;
    if let Some(error) = commprobe_capture::record(&options, file.try_clone()?, |_| ())?.write_error
    {
        return Err(error).context("cannot write a trace to the temporary folder");
    }
    go_on()?;
    file.rewind()?;
    Ok(series::read(Reader::open(file)?)?)
}

fn undo(roots: &[u32]) -> Result<Pinning> {
    let family = process::family(roots.iter().copied());
    let restored = Stores::open(family.iter().copied(), false)?.undo(&family)?;
    Ok(Pinning { restored, ..Pinning::new(Outcome::Undone) })
}

fn plan_for(situation: &Situation, changes: bool) -> Result<(Plan, Option<Stores>)> {
    let threads = situation.proxies.iter().map(|proxy| &proxy.thread).chain(&situation.others);
    let active =
        threads.enumerate().filter(|(at, it)| *at < situation.proxies.len() || it.demand() > 0.0);
    let stores = Stores::open(active.map(|(_, thread)| thread.pid), changes);
    let stores = if changes { Some(stores?) } else { stores.ok() };
    let pinned_before = stores.as_ref().map(Stores::pinned_proxies).unwrap_or_default();
    Ok((plan::plan(situation, &pinned_before), stores))
}

fn pin(arguments: &Arguments, roots: &[u32]) -> Result<Pinning> {
    let verifying = (arguments.duration, VERIFYING_BUDGET);
    let search = record(&arguments.targets, SEARCH);
    let before = arguments.verify.then(|| {
        let length = humantime::format_duration(arguments.duration);
        say(&format!("recording for {length} before the change, and as long after it"));
        record(&arguments.targets, verifying).context("cannot verify, so nothing was changed")
    });
    let before = before.transpose()?;
    let recording = search.as_ref().ok().map(|series| &series.report);
    let changes = arguments.apply || arguments.verify;
    let plan_after = |watching| -> Result<_> {
        let situation = survey::situation(roots, &arguments.threads, recording, watching);
        go_on().context("nothing was changed")?;
        plan_for(&situation?, changes)
    };
    let mut planned = plan_after(GLANCE)?;
    if planned.0.lacks_room() {
        // Its stores are locked.
        drop(planned);
        say("found no better CPU at a glance, so watching for longer");
        planned = plan_after(LONG_LOOK)?;
    }
    let (plan, stores) = planned;
    let mut pinning = Pinning {
        plan,
        not_recorded: search.err().map(|error| format!("{error:#}")),
        ..Pinning::new(Outcome::Planned)
    };
    if pinning.plan.moves.is_empty() {
        pinning.outcome = Outcome::Unchanged;
    } else if let Some(stores) = stores.filter(|_| changes) {
        let applied = stores.apply(&pinning.plan.moves)?;
        drop(stores);
        pinning.outcome = Outcome::Applied;
        let Some(before) = before else { return Ok(pinning) };
        let compared = record(&arguments.targets, verifying).map(|it| Comparison::of(&before, &it));
        let compared = compared.and_then(|comparison| go_on().map(|()| comparison));
        if !compared.as_ref().is_ok_and(Comparison::shows_no_loss) {
            pinning.restored = Stores::open(applied.pids(), true)?.take_back(&applied)?;
            pinning.outcome = Outcome::Reverted;
        }
        pinning.verification = Some(compared.context("cannot verify, so the change was undone")?);
    }
    Ok(pinning)
}
