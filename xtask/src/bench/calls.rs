//! What each probe adds to a call, and whether the report owns up to it.

use std::process::Stdio;

use anyhow::{Context, Result};

use super::jobs::{Bench, Endless, JOB_CPU, TRACER_CPU, driver, numbers, quietly};
use super::{median, note, show};
use crate::workloads;

/// The last line's nanoseconds of a post, a poll that finds a completion, and an empty poll.
fn call_times(printed: &str) -> Result<[f64; 3]> {
    let times = printed.lines().map(numbers).find_map(|line| line.try_into().ok());
    times.with_context(|| format!("no times in {printed}"))
}

/// An entry and a return probe on both functions, with a histogram of their durations. The kernel
/// steps over their first instruction, and emulates the `push` that comes this many bytes in.
fn under_bpftrace(bench: &Bench, skipped: f64) -> Result<String> {
    let mock = workloads::folder().join("mock/libibverbs.so.1");
    let mut program = String::new();
    for offset in numbers(&quietly(bench.on_cpu(JOB_CPU).args(driver("calls offsets")))?) {
        let site = format!("{}:{}", mock.display(), offset + skipped);
        program += &format!(
            "uprobe:{site} {{ @start[tid] = nsecs; }} uretprobe:{site} {{ @ns = hist(nsecs - @start[tid]); }}"
        );
    }
    let command = format!("/usr/bin/env {}", driver("calls time").join(" "));
    quietly(
        bench
            .on_cpu(TRACER_CPU)
            .args(["bpftrace", "--unsafe", "-q", "-e", &program, "-c", &command]),
    )
}

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code)]
fn against_the_counter(pair_ns: f64) {
    const READS: u32 = 10_000;
    let batch = |_| {
        let start = std::time::Instant::now();
        // SAFETY: every x86-64 processor has the instruction.
        (0..READS).for_each(|_| _ = std::hint::black_box(unsafe { std::arch::x86_64::_rdtsc() }));
        start.elapsed().as_nanos() as f64 / f64::from(READS)
    };
    let reads = pair_ns / median((0..100).map(batch).collect());
    let measured = format!("{pair_ns:.1} ns, {reads:.1} counter reads");
    show("tap: added to a post and its poll", measured, "4 counter reads", reads <= 4.0);
}

pub fn added_time(bench: &Bench) -> Result<()> {
    let timing = driver("calls time");
    let bare = call_times(&quietly(bench.on_cpu(JOB_CPU).args(&timing))?)?;
    let added = |printed: String| {
        call_times(&printed).map(|times| [0, 1, 2].map(|call| times[call] - bare[call]))
    };
    let stepping = added(under_bpftrace(bench, 0.0)?)?;
    let bpftrace =
        added(under_bpftrace(bench, if cfg!(target_arch = "x86_64") { 4.0 } else { 0.0 })?)?;
    let tap = added(bench.trace("--probe tap --", &timing)?)?;
    let lost = bench.report(&[])?["capture"]["lost_events"].clone();
    anyhow::ensure!(
        lost == 0,
        "the tap dropped {lost} events, which is cheaper than recording them"
    );
    let dormant = added(quietly(bench.with_dormant_tap().args(&timing))?)?;
    let uprobes = added(bench.trace("--probe uprobe --", &timing)?)?;

    let both = format!("{:.0} ns at a push, {:.0} ns at endbr64", bpftrace[0], stepping[0]);
    note("bpftrace: added to a post", both);
    let against_bpftrace = |figure, ns: f64, theirs: f64, fraction: f64| {
        show(
            figure,
            format!("{ns:.1} ns, 1/{:.1} of bpftrace", theirs / ns),
            &format!("1/{fraction} of bpftrace"),
            ns <= theirs / fraction,
        );
    };
    note("tap: added to a post", format!("{:.1} ns", tap[0]));
    note("tap: added to a poll that finds a completion", format!("{:.1} ns", tap[1]));
    let (ours, theirs) = (tap[0] + tap[1], bpftrace[0] + bpftrace[1]);
    against_bpftrace("tap: added to a post and its poll", ours, theirs, 100.0);
    #[cfg(target_arch = "x86_64")]
    against_the_counter(ours);
    against_bpftrace("tap: added to an empty poll", tap[2], bpftrace[2], 100.0);
    let worst = dormant.into_iter().fold(0.0, f64::max);
    show("tap: added to any call while dormant", format!("{worst:.1} ns"), "3 ns", worst <= 3.0);
    let callback = *numbers(&bench.trace("--probe tap --", &driver("callbacks"))?)
        .first()
        .context("no time")?;
    show("plugin: a callback", format!("{callback:.1} ns"), "50 ns", callback <= 50.0);
    against_bpftrace("uprobes: added to a post at endbr64", uprobes[0], stepping[0], 2.0);
    Ok(())
}

/// The share of the job's time that a recording takes. The job's work without transfers runs
/// microseconds apart from its work with them, and so cancels the machine's changes of speed.
fn slowdown_percent(bench: &Bench, job: &mut Endless, flags: &str) -> Result<f64> {
    let mut tracer = bench.on_cpu(TRACER_CPU);
    tracer.args(bench.trace_words(&format!("-p {} -d 2.6 {flags}", job.pid())));
    let mut spent_in = |tenths| {
        let times: Vec<_> =
            job.lines.by_ref().take(tenths).flatten().map(|line| numbers(&line)).collect();
        [0, 1].map(|kind| times.iter().filter_map(|pair| pair.get(kind)).sum::<f64>())
    };
    let [control_before, transferring_before] = spent_in(10);
    let mut tracer = tracer.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
    spent_in(5);
    let [control, transferring] = spent_in(20);
    tracer.wait()?;
    let untraced = control * transferring_before / control_before;
    Ok(100.0 * (transferring - untraced) / (transferring + control))
}

pub fn stated_overhead(bench: &Bench) -> Result<()> {
    for (name, has_tap, flags) in [
        ("tap", true, ""),
        ("uprobes at 1 %", false, ""),
        ("uprobes at 20 %", false, "--budget 20%"),
        ("uprobes at 100 %", false, "--budget 100%"),
    ] {
        let (mut measured, mut stated) = (Vec::new(), Vec::new());
        for _ in 0..3 {
            let command = if has_tap { bench.with_dormant_tap() } else { bench.on_cpu(JOB_CPU) };
            measured.push(slowdown_percent(
                bench,
                &mut Endless::start(command, "calls work")?,
                flags,
            )?);
            stated.extend(bench.report(&[])?["capture"]["overhead_percent"].as_f64());
        }
        let (measured, stated) = (median(measured), median(stated));
        let agrees = (measured - stated).abs() <= (measured / 4.0).max(0.5);
        let figures = format!("{measured:.1} % measured, {stated:.1} % stated");
        show(&format!("slowdown: {name}"), figures, "a quarter, or half a point", agrees);
    }
    Ok(())
}
