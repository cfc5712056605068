//! How long the report of a simulated cluster takes, and whether it finds the one starved proxy.

use std::fs;
use std::time::Instant;

use anyhow::{Context, Result};
use commprobe_simulator::Plan;
use serde_json::Value;

use super::jobs::{Bench, JOB_CPU, TRACER_CPU, numbers, quietly};
use super::show;

const STARVED_RANK: u32 = 613;
/// Each has 254 steps on each of 1,024 ranks, and a step is five events.
const COLLECTIVES: u32 = 77;

struct Measured {
    events: f64,
    seconds: f64,
    megabytes: f64,
    is_found: bool,
}

fn measure(bench: &Bench, collectives: u32) -> Result<Measured> {
    let on_two_cores = || bench.on_cpu(&format!("{TRACER_CPU},{JOB_CPU}"));
    let plan = Plan::of(&format!(
        "--hosts 128 --rails 8 --steps 254 --collectives {collectives} --starved {STARVED_RANK}"
    ));
    let truth = commprobe_simulator::write(&bench.scratch.join("cluster"), &plan)?;
    let (start, mut command) = (Instant::now(), on_two_cores());
    command.args(["time", "--format=%M", "--output=memory"]).arg(&bench.commprobe);
    let json = quietly(command.args(["report", "cluster", "--json"]))?;
    let seconds = start.elapsed().as_secs_f64();
    fs::remove_dir_all(bench.scratch.join("cluster"))?;
    let report: Value = serde_json::from_str(&json)?;
    let memory = numbers(&fs::read_to_string(bench.scratch.join("memory"))?);
    let findings = report["findings"].as_array().context("no findings")?;
    let named = findings.iter().chain([&report["cluster"]["critical_path"][0]]);
    Ok(Measured {
        events: truth.events as f64,
        seconds,
        megabytes: memory.first().context("no size")? / 1000.0,
        is_found: named
            .map(|it| it["rank"] == STARVED_RANK && it["culprit"] == "hog")
            .eq([true; 2]),
    })
}

pub fn merged_report(bench: &Bench) -> Result<()> {
    let described = |Measured { events, seconds, megabytes, is_found }: &Measured| {
        let outcome = if *is_found { "found" } else { "NOT FOUND" };
        format!("{:.0} M events: {outcome}, {seconds:.1} s, {megabytes:.0} MB", events / 1e6)
    };
    let base = measure(bench, COLLECTIVES)?;
    show(
        "cluster: 1,024 simulated ranks, one starved",
        described(&base),
        "100 M: 30 s, 2,000 MB",
        base.is_found && base.events >= 1e8 && base.seconds < 30.0 && base.megabytes < 2000.0,
    );
    let tenfold = measure(bench, 10 * COLLECTIVES)?;
    let ratio = tenfold.seconds / base.seconds;
    show(
        "cluster: ten times the events",
        format!("{}, {ratio:.1} times", described(&tenfold)),
        "12 times as long",
        tenfold.is_found && ratio <= 12.0,
    );
    Ok(())
}
