//! The CPU time that sampling DDP's stacks takes, beside py-spy's at the same rate.
//!
//! The ranks use both CPUs, so whatever a sampler takes is lost to them.

use std::fs;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};

use super::jobs::Bench;
use super::training::{BOTH_CPUS, Job, ddp, family};
use super::{median, note, show};
use crate::shell::target;

pub const PY_SPY: &str = "py-spy";
const ROUNDS: usize = 3;
/// For a sampler to read the job's symbols.
const SETTLING: Duration = Duration::from_secs(5);
const WINDOW: Duration = Duration::from_secs(5);
const SECONDS: &str = "11";

pub fn cpu_ns(pids: &[u32]) -> f64 {
    let threads = pids.iter().flat_map(|pid| fs::read_dir(format!("/proc/{pid}/task"))).flatten();
    let each = threads.filter_map(|thread| {
        let stats = fs::read_to_string(thread.ok()?.path().join("schedstat")).ok()?;
        stats.split(' ').next()?.parse::<f64>().ok()
    });
    each.sum()
}

/// Their milliseconds until they have settled, and then their percentage of the ranks' CPU time.
fn cost(ranks: &[u32], samplers: impl Iterator<Item = Command>) -> Result<[f64; 2]> {
    let each = samplers.map(|mut it| it.stdout(Stdio::null()).stderr(Stdio::null()).spawn());
    let mut samplers = each.collect::<Result<Vec<Child>, _>>()?;
    sleep(SETTLING);
    let own = Vec::from_iter(samplers.iter().flat_map(|sampler| family(sampler.id())));
    let before = [&own[..], ranks].map(cpu_ns);
    sleep(WINDOW);
    let after = [&own[..], ranks].map(cpu_ns);
    for sampler in &mut samplers {
        ensure!(sampler.wait()?.success(), "a sampler failed");
    }
    Ok([before[0] / 1e6, 100.0 * (after[0] - before[0]) / (after[1] - before[1])])
}

pub fn beside_py_spy(bench: &Bench) -> Result<()> {
    let job = Job::start(bench, &mut ddp(bench))?;
    let ranks = &family(job.launcher.id())[1..];
    let commprobe = |flag: &str| {
        let mut tracer = bench.on_cpu(BOTH_CPUS);
        tracer.args(bench.trace_words(&format!("-p {} -d {SECONDS} {flag}", job.launcher.id())));
        cost(ranks, [tracer].into_iter())
    };
    let samples = |key: &str| {
        let count = bench.report(&[])?["capture"]["stack_samples"][key].as_f64();
        let count = count.context("no stack was sampled")?;
        anyhow::Ok(count / SECONDS.parse::<f64>()? / ranks.len() as f64)
    };
    let py_spy = |hertz: f64| {
        let each = ranks.iter().map(|pid| {
            let mut spy = bench.on_cpu(BOTH_CPUS);
            spy.arg(target().join(PY_SPY).join("packages/bin/py-spy"));
            spy.args("record --nonblocking --idle -f raw".split(' '));
            spy.args(["-r", &format!("{hertz:.0}"), "-d", SECONDS]);
            spy.args(["-o", &format!("{pid}.txt"), "-p", &pid.to_string()]);
            spy
        });
        cost(ranks, each)
    };
    let rounds = (0..ROUNDS).map(|_| {
        let (without, with) = (commprobe("--no-stacks")?, commprobe("")?);
        let ([first, own], hertz) = ([0, 1].map(|it| with[it] - without[it]), samples("taken")?);
        Ok([own, first, py_spy(hertz)?[1], hertz, samples("torn")?])
    });
    let rounds = rounds.collect::<Result<Vec<_>>>()?;
    let [own, first, theirs, rate, torn] =
        [0, 1, 2, 3, 4].map(|side| median(rounds.iter().map(|round| round[side]).collect()));
    show("stacks: CPU time beside DDP's", format!("{own:.2} %"), "under 0.5 %", own < 0.5);
    note("stacks: CPU time in the first 5 s, for all ranks", format!("{first:.0} ms"));
    note("stacks: py-spy's, not blocking, Python only", format!("{theirs:.2} %"));
    note("stacks: samples of a rank", format!("{rate:.0} a second, and {torn:.1} torn"));
    Ok(())
}
