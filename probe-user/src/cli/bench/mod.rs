//! `commprobe bench`.

mod arguments;
mod views;

use std::ffi::OsString;
use std::io;
use std::path::Path;

use anyhow::{Result, ensure};
use commprobe_bench::{Launch, Pairs, Plan, Ranks};
use commprobe_capture::{Options, Output, ProbeChoice, Target};
use commprobe_launch::signals;
use commprobe_launch::signals::Scope;
use commprobe_text::progress::Progress;
use commprobe_views::json;

pub use self::arguments::Arguments;
use super::trace_name::{Instance, Pattern};
use super::{conclude, say};

pub fn run(arguments: &Arguments) -> Result<u8> {
    let variable = |name: &str| std::env::var(name).ok().filter(|_| !arguments.local);
    let launch = Launch::find(variable, arguments.meet.as_deref())?;
    let (plan, ranks) = arguments.plan(launch)?;
    match &arguments.output {
        Some(path) if !arguments.is_recorded => record(path, arguments.force, &plan, &ranks),
        _ if arguments.pairs => test_pairs(arguments, &plan, &ranks),
        _ => sweep(arguments, &plan, &ranks),
    }
}

fn sweep(arguments: &Arguments, plan: &Plan, ranks: &Ranks) -> Result<u8> {
    let mut result = None;
    let ran = commprobe_bench::run(plan, ranks, |coordinator| {
        let progress = Progress::default();
        commprobe_bench::sweep::run(coordinator, &mut result, |text| progress.show(text))
    });
    let Some(sweep) = result.filter(|sweep| ran.is_ok() || !sweep.rows.is_empty()) else {
        return ran.map(|()| 0);
    };
    conclude(io::stdout().lock(), false, |out| match arguments.json {
        true => json::write(out, &sweep),
        false => out.write_all(crate::cli::bench::views::sweep(&sweep).as_bytes()),
    })?;
    let wrong: u64 = sweep.rows.iter().map(|row| row.wrong).sum();
    ensure!(wrong == 0, "{wrong} elements came out wrong");
    ran.map(|()| 0)
}

fn test_pairs(arguments: &Arguments, plan: &Plan, ranks: &Ranks) -> Result<u8> {
    let mut pairs = Pairs { threshold_gb_s: arguments.min_bandwidth, ..Pairs::default() };
    let ran = commprobe_bench::run(plan, ranks, |coordinator| {
        let progress = Progress::default();
        commprobe_bench::pairs::run(coordinator, &mut pairs, |text| progress.show(text))
    });
    if ran.is_err() && pairs.tests.is_empty() {
        return ran.map(|()| 0);
    }
    let code = conclude(io::stdout().lock(), pairs.has_fault(), |out| match arguments.json {
        true => json::write(out, &pairs),
        false => out.write_all(crate::cli::bench::views::pairs(&pairs).as_bytes()),
    })?;
    ran.map(|()| code)
}

/// Runs the same command again under the recorder.
fn record(path: &Path, force: bool, plan: &Plan, ranks: &Ranks) -> Result<u8> {
    signals::watch(Scope::All)?;
    let (pattern, instance) = (Pattern::new(path), Instance::this());
    let is_launched = matches!(ranks, Ranks::Launched(_));
    let is_one_of_many = is_launched || instance.is_one_of_many() && pattern.varies();
    let path = match is_one_of_many {
        true => pattern.expand_among_many(&instance),
        false => pattern.expand(&instance),
    };
    let mut output = Output::create_with_folders(&path, force)?;
    let target = Target::BuiltIn {
        arguments: std::env::args_os().skip(1).chain([OsString::from("--recorded")]).collect(),
        subject: format!("{}, {}", plan.operation.name(), plan.algorithm.name()),
        is_quiet: false,
    };
    let options = Options {
        target,
        duration: None,
        probe: ProbeChoice::Auto,
        budget: 1.0,
        stacks: false,
        inject: false,
    };
    let (written, job) = super::trace::record_to(&mut output, &options, || {})?;
    let code = job.map(commprobe_launch::Job::wait).transpose()?.unwrap_or(0);
    written?;
    match is_one_of_many {
        true => super::trace::point_to_report(&output, &pattern),
        false => say(&format!("the trace is in {}", output.path.display())),
    }
    Ok(code)
}
