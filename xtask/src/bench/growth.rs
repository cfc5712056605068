//! What a launch costs short-lived processes and new threads, and how the report grows with a job.

use std::time::Instant;

use anyhow::{Context, Result};

use super::jobs::{Bench, JOB_CPU, TRACER_CPU, driver, numbers, quietly};
use super::{least, median, note, show};

const CHILDREN: u32 = 400;
const ROUNDS: usize = 15;

pub fn short_lives(bench: &Bench) -> Result<()> {
    let job = driver(&format!("calls children {CHILDREN}"));
    let ns = |printed: String| numbers(&printed).pop().context("the driver gave no time");
    let (mut bare, mut ratios, mut without_tap) = (Vec::new(), Vec::new(), Vec::new());
    for _ in 0..ROUNDS {
        let untraced = ns(quietly(bench.on_cpu(JOB_CPU).args(&job))?)?;
        ratios.push(ns(bench.trace("--", &job)?)? / untraced);
        without_tap.push(ns(bench.trace("--probe sched --", &job)?)? / untraced);
        bare.push(untraced / f64::from(CHILDREN) / 1e3);
    }
    let ratio = median(ratios);
    let figures = format!("{ratio:.2} times {:.0} µs each", median(bare));
    show("400 short-lived children", figures, "1.2 times", ratio <= 1.2);
    note("  with the scheduler's probes alone", format!("{:.2} times", median(without_tap)));

    bench.trace("--", &driver("calls threads 60"))?;
    let report = bench.report(&[])?;
    let threads = report["threads"].as_array().context("no threads")?.iter();
    let proxies = threads.filter(|thread| thread["role"] == "proxy");
    let held = proxies.filter_map(|it| it["scheduling"]["lost_ns"]["tracer"].as_f64());
    let us = held.fold(0.0, f64::max) / 1e3;
    show(
        "a thread's first call is held up by",
        format!("{us:.0} µs at worst"),
        "100 µs",
        us <= 100.0,
    );
    Ok(())
}

pub fn of_the_report(bench: &Bench) -> Result<()> {
    for (things, job, few) in [
        ("queue pairs", "churn", 5000),
        ("threads", "threads", 3000),
        ("processes", "children", 1000),
    ] {
        let cost = |count: u32| -> Result<[f64; 2]> {
            bench.trace("--", &driver(&format!("calls {job} {count}")))?;
            let timed = |_| {
                let (start, mut command) = (Instant::now(), bench.on_cpu(TRACER_CPU));
                command.args(["time", "--format=%M", "--output=memory"]).arg(&bench.commprobe);
                quietly(command.args(["report", "bench.trace"]))
                    .map(|_| start.elapsed().as_secs_f64())
            };
            let seconds = least((0..3).map(timed).collect::<Result<Vec<_>>>()?);
            let kilobytes = numbers(&std::fs::read_to_string(bench.scratch.join("memory"))?).pop();
            Ok([seconds, kilobytes.context("no size")?])
        };
        let (small, large) = (cost(few)?, cost(10 * few)?);
        let (ratio, each) = (large[0] / small[0], (large[1] - small[1]) / f64::from(9 * few));
        let figures = format!("{ratio:.1} times as long, {each:.1} kB each");
        show(&format!("report: ten times the {things}"), figures, "15 times", ratio <= 15.0);
    }
    Ok(())
}
