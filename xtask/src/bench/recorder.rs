//! How many events the recorder and the report get through.

use std::fs;
use std::time::{Duration, Instant};

use anyhow::{Context, Result};

use super::jobs::{Bench, Endless, JOB_CPU, TRACER_CPU, numbers, quietly};
use super::{least, show};

const EVENTS_PER_SECOND: f64 = 5.1e6;
const SECONDS: u64 = 20;

/// The seconds of CPU that a running process has used.
fn cpu_seconds(pid: u32) -> Result<f64> {
    let stat = fs::read_to_string(format!("/proc/{pid}/stat"))?;
    let fields = numbers(stat.rsplit_once(") ").context("no stat")?.1);
    Ok(fields.iter().skip(10).take(2).sum::<f64>() / 100.0)
}

pub fn throughput(bench: &Bench) -> Result<()> {
    let job = Endless::start(
        bench.with_dormant_tap(),
        &format!("calls flood --rate {}", EVENTS_PER_SECOND / 2.0),
    )?;
    let mut tracer = bench.on_cpu(TRACER_CPU);
    tracer.args(bench.trace_words(&format!("-p {} -d {SECONDS}", job.pid())));
    let mut tracer =
        tracer.stdout(std::process::Stdio::null()).stderr(std::process::Stdio::null()).spawn()?;
    std::thread::sleep(Duration::from_secs(SECONDS));
    let busy = 100.0 * cpu_seconds(tracer.id())? / SECONDS as f64;
    tracer.wait()?;
    drop(job);

    let timed_report = |_| {
        let (start, mut command) =
            (Instant::now(), bench.on_cpu(&format!("{TRACER_CPU},{JOB_CPU}")));
        command.args(["time", "--format=%M", "--output=memory"]).arg(&bench.commprobe);
        let json = quietly(command.args(["report", "bench.trace", "--json"]))?;
        Ok((start.elapsed().as_secs_f64(), json))
    };
    let runs = (0..3).map(timed_report).collect::<Result<Vec<_>>>()?;
    let seconds = least(runs.iter().map(|run| run.0));
    let report: serde_json::Value = serde_json::from_str(&runs[0].1)?;
    let megabytes =
        numbers(&fs::read_to_string(bench.scratch.join("memory"))?).first().context("no size")?
            / 1000.0;

    let proxy = &report["threads"][0];
    let events = ["posts", "completions"].iter().filter_map(|key| proxy[key].as_f64()).sum::<f64>();
    let (rate, lost) = (events / SECONDS as f64 / 1e6, &report["capture"]["lost_events"]);
    show(
        "recorder: on one core",
        format!("{rate:.1} M/s, {lost} lost, {busy:.0} % busy"),
        "5 M events/s, none lost",
        rate >= 5.0 && lost == 0,
    );
    let rate = events / seconds / 1e6;
    show("report", format!("{rate:.1} M events/s"), "10 M events/s", rate >= 10.0);
    show(
        "report: memory",
        format!("{megabytes:.0} MB for {:.0} M events", events / 1e6),
        "256 MB for 100 M",
        megabytes < 256.0 && events >= 1e8,
    );
    size_on_disk(bench)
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
