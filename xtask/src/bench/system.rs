//! What tracing costs the rest of the host, and how long attaching takes.

use std::process::{Child, Command, Stdio};
use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};

use super::jobs::{Bench, Endless, JOB_CPU, TRACER_CPU, numbers, quietly};
use super::{least, median, note, show};

/// Two processes on one CPU that do nothing but wake each other.
fn pipe_microseconds(bench: &Bench) -> Result<f64> {
    let run = || {
        let printed = quietly(
            bench.on_cpu(JOB_CPU).args(["perf", "bench", "sched", "pipe", "--loop", "10000"]),
        )?;
        let line = printed.lines().find(|line| line.contains("usecs/op"));
        line.and_then(|line| numbers(line).first().copied()).context("perf printed no time")
    };
    Ok(least((0..3).map(|_| run()).collect::<Result<Vec<_>>>()?))
}

fn beside(bench: &Bench, tracer: &mut Command) -> Result<f64> {
    let mut tracer: Child =
        tracer.stdin(Stdio::piped()).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    std::thread::sleep(Duration::from_millis(500));
    anyhow::ensure!(tracer.try_wait()?.is_none(), "the tracer did not start");
    let time = pipe_microseconds(bench);
    tracer.wait()?;
    time
}

/// The median over rounds, each against the untraced runs just before and after it.
fn slowdown_percent(bench: &Bench, rounds: usize, tracer: &mut Command) -> Result<f64> {
    let (mut before, mut slowdowns) = (pipe_microseconds(bench)?, Vec::new());
    for _ in 0..rounds {
        let (traced, after) = (beside(bench, tracer)?, pipe_microseconds(bench)?);
        slowdowns.push(100.0 * (traced / before.midpoint(after) - 1.0));
        before = after;
    }
    Ok(median(slowdowns))
}

pub fn scheduler(bench: &Bench) -> Result<()> {
    // perf needs tracefs, which is mounted only for it.
    let perf =
        "mount -t tracefs none /sys/kernel/tracing; exec perf sched record -o perf.data -- cat";
    let ours = slowdown_percent(
        bench,
        31,
        bench.on_cpu(TRACER_CPU).args(bench.trace_words("--probe sched -- cat")),
    )?;
    let theirs = slowdown_percent(
        bench,
        5,
        bench.on_cpu(TRACER_CPU).args(["unshare", "--mount", "sh", "-c", perf]),
    )?;
    note("perf sched record: slows an untraced pipe by", format!("{theirs:.1} %"));
    show(
        "scheduler probes: slow an untraced pipe by",
        format!("{ours:.1} %"),
        "2 %, and less than perf",
        ours <= 2.0 && ours < theirs,
    );
    Ok(())
}

pub fn attach(bench: &Bench) -> Result<()> {
    let job = Endless::start(bench.on_cpu(JOB_CPU), "calls flood --rate 200000 --resident 10")?;
    let mut slowest: f64 = 0.0;
    for _ in 0..7 {
        let command_ns = SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as f64;
        bench.trace(&format!("-p {} -d 1.1", job.pid()), &[])?;
        let report = bench.report(&["--steps"])?;
        let first_step = report["steps"][0]["start_ns"]
            .as_f64()
            .zip(report["capture"]["started_unix_ns"].as_f64());
        slowest = slowest.max(
            first_step.map_or(f64::INFINITY, |(step, start)| (start + step - command_ns) / 1e9),
        );
    }
    show(
        "attach: command to first step, 10 GB resident",
        format!("{slowest:.2} s at worst"),
        "1 s",
        slowest <= 1.0,
    );
    Ok(())
}
