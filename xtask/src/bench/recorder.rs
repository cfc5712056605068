//! How many events the recorder and the report get through.

use std::fs;
use std::process::Stdio;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};

use super::jobs::{Bench, Endless, JOB_CPU, TRACER_CPU, driver, numbers, quietly};
use super::{least, median, show};

const EVENTS_PER_SECOND: f64 = 5.1e6;
const SECONDS: u64 = 20;
const RUNS: usize = 10;

/// The seconds of CPU that a running process has used.
fn cpu_seconds(pid: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields = numbers(stat.rsplit_once(") ").context("no stat")?.1);
    Ok(fields.iter().skip(10).take(2).sum::<f64>() / 100.0)
}

/// Gives the recorder's share of its core, the events that it recorded, and those that it lost.
fn record(bench: &Bench) -> Result<[f64; 3]> {
    let job = Endless::start(
        bench.with_dormant_tap(),
        &format!("calls flood --rate {}", EVENTS_PER_SECOND / 2.0),
    )?;
    let mut tracer = bench.on_cpu(TRACER_CPU);
    tracer.args(bench.trace_words(&format!("-p {} -d {SECONDS} --json", job.pid())));
    let tracer = tracer.stdout(Stdio::piped()).stderr(Stdio::null()).spawn()?;
    std::thread::sleep(Duration::from_secs(SECONDS));
    let busy = 100.0 * cpu_seconds(tracer.id())? / SECONDS as f64;
    let report: serde_json::Value = serde_json::from_slice(&tracer.wait_with_output()?.stdout)?;
    let (proxy, capture) = (&report["threads"][0], &report["capture"]);
    ensure!(capture["unrecorded"] == serde_json::json!([]), "the recorder paused: {capture}");
    let events = ["posts", "completions"].iter().filter_map(|key| proxy[key].as_f64()).sum();
    Ok([busy, events, capture["lost_events"].as_f64().context("no count")?])
}

pub fn throughput(bench: &Bench) -> Result<()> {
    let runs = (0..RUNS).map(|_| record(bench)).collect::<Result<Vec<_>>>()?;
    let all = |figure: usize| Vec::from_iter(runs.iter().map(|run| run[figure]));
    let (rate, lost) = (least(all(1)) / SECONDS as f64 / 1e6, all(2).into_iter().sum::<f64>());
    show(
        "recorder: on one core, in ten runs",
        format!("{rate:.1} M/s, {lost} lost, {:.0} % busy", median(all(0))),
        "5 M events/s, none lost",
        rate >= 5.0 && lost == 0.0,
    );

    let events = runs[RUNS - 1][1];
    let timed_report = |_| {
        let (start, mut command) =
            (Instant::now(), bench.on_cpu(&format!("{TRACER_CPU},{JOB_CPU}")));
        command.args(["time", "--format=%M", "--output=memory"]).arg(&bench.commprobe);
        quietly(command.args(["report", "bench.trace", "--json"]))?;
        Ok(start.elapsed().as_secs_f64())
    };
    let seconds = least((0..3).map(timed_report).collect::<Result<Vec<_>>>()?);
    let megabytes =
        numbers(&fs::read_to_string(bench.scratch.join("memory"))?).first().context("no size")?
            / 1000.0;

    let rate = events / seconds / 1e6;
    show("report", format!("{rate:.1} M events/s"), "20 M events/s", rate >= 20.0);
    show(
        "report: memory",
        format!("{megabytes:.0} MB for {:.0} M events", events / 1e6),
        "256 MB for 100 M",
        megabytes < 256.0 && events >= 1e8,
    );
    size_on_disk(bench)
}

/// Eight ranks each send and receive 400 Gb/s in steps of 128 KiB.
pub fn all_to_all(bench: &Bench) -> Result<()> {
    const ROUNDS: u64 = 68_000;
    const STEPS: u64 = ROUNDS * 8 * 7 * 2 * 8;
    let words = format!("all-to-all --ranks 8 --rounds {ROUNDS} --within 10s");
    let seconds =
        numbers(&bench.trace("--", &driver(&words))?).into_iter().take(8).fold(0.0, f64::max);
    let report = bench.report(&[])?;
    let hops = report["hops"].as_array().context("no hops")?;
    let [steps, summed] = ["steps", "summed_steps"]
        .map(|key| hops.iter().filter_map(|hop| hop[key].as_u64()).sum::<u64>());
    let (rate, lost) = (steps as f64 / seconds / 1e6, STEPS.abs_diff(steps));
    show(
        "recorder: eight ranks' all-to-all, on one core",
        format!("{rate:.1} M/s, {lost} lost, {} % summed", 100 * summed / STEPS),
        "6 M steps/s, none lost",
        rate >= 6.0 && lost == 0 && report["capture"]["lost_events"] == 0,
    );
    Ok(())
}

/// The flood is so regular that it compresses to almost nothing, so the built-in ring stands in.
fn size_on_disk(bench: &Bench) -> Result<()> {
    const EVENTS_PER_STEP: f64 = 5.0;
    let mut command = bench.on_cpu(&format!("{TRACER_CPU},{JOB_CPU}"));
    quietly(command.env_remove("LD_LIBRARY_PATH").args(bench.trace_words("")))?;
    let report = bench.report(&[])?;
    let steps: f64 = report["hops"]
        .as_array()
        .context("no hops")?
        .iter()
        .filter_map(|hop| hop["steps"].as_f64())
        .sum();
    let bytes =
        fs::metadata(bench.scratch.join("bench.trace"))?.len() as f64 / steps / EVENTS_PER_STEP;
    show("recorder: an event on disk", format!("{bytes:.2} B"), "8 B", bytes <= 8.0);
    Ok(())
}
