//! What whole jobs lose to a tool that is there from their start. Such a tool cannot be switched off,
//! so a second copy of the job runs without it, and the two take turns.

use std::fs;
use std::process::Command;
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::Result;
use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;

use super::jobs::Bench;
use super::stacks::cpu_ns;
use super::training::{BOTH_CPUS, Job, add_ddp, add_nccl, family, file};
use super::{median, note, show};

const ROUNDS: usize = 41;
const WARMING: Duration = Duration::from_millis(50);
/// For a tracer to read the job's symbols.
const SETTLING: Duration = Duration::from_secs(5);

fn signal(job: &Job, signal: Signal) {
    family(job.launcher.id())
        .into_iter()
        .for_each(|pid| _ = kill(Pid::from_raw(pid as i32), signal));
}

fn start_stopped(bench: &Bench, folder: &str, mut command: Command) -> Result<Job> {
    let folder = bench.scratch.join(folder);
    fs::create_dir_all(&folder)?;
    let job = Job::start(bench, command.current_dir(folder))?;
    sleep(SETTLING);
    signal(&job, Signal::SIGSTOP);
    Ok(job)
}

fn turn(job: &Job) -> Result<f64> {
    signal(job, Signal::SIGCONT);
    sleep(WARMING);
    let seconds = job.iteration_s();
    signal(job, Signal::SIGSTOP);
    seconds
}

fn is_a_tool(pid: &u32) -> bool {
    let name = fs::read_to_string(format!("/proc/{pid}/comm")).unwrap_or_default();
    name.starts_with("commprobe") || name.starts_with("perf")
}

/// Percentages: the median slowdown, half the width of its 95 % interval, and what the tool's own
/// processes take of both CPUs.
fn cost(bench: &Bench, bare: &Job, command: Command) -> Result<[f64; 3]> {
    let job = start_stopped(bench, "watched", command)?;
    let tool = Vec::from_iter(family(job.launcher.id()).into_iter().filter(is_a_tool));
    let (mut before, mut slowdowns) = (turn(bare)?, Vec::new());
    let (cpu_before, mut ran) = (cpu_ns(&tool), Duration::ZERO);
    for _ in 0..ROUNDS {
        let (start, watched) = (Instant::now(), turn(&job)?);
        ran += start.elapsed();
        let after = turn(bare)?;
        slowdowns.push(100.0 * (watched / before.midpoint(after) - 1.0));
        before = after;
    }
    let cpu = 100.0 * (cpu_ns(&tool) - cpu_before) / (2 * ran.as_nanos()) as f64;
    slowdowns.sort_by(f64::total_cmp);
    let ranks = ROUNDS.isqrt();
    let width = slowdowns[ROUNDS / 2 + ranks] - slowdowns[ROUNDS / 2 - ranks];
    Ok([median(slowdowns), width / 2.0, cpu.abs()])
}

fn agent(bench: &Bench) -> Command {
    let mut command = bench.with_dormant_tap_on(BOTH_CPUS);
    command.args(["sh", "-c", "\"$@\" & \"$0\" agent --listen 0 -p $!"]).arg(&bench.commprobe);
    command
}

fn inspector(bench: &Bench) -> Command {
    let mut command = bench.on_cpu(BOTH_CPUS);
    command.env("NCCL_PROFILER_PLUGIN", file("inspector/inspector.so")).envs([
        ("NCCL_INSPECTOR_ENABLE", "1"),
        ("NCCL_INSPECTOR_DUMP_DIR", "inspector"),
        // As its README suggests.
        ("NCCL_INSPECTOR_DUMP_THREAD_INTERVAL_MICROSECONDS", "500"),
    ]);
    command
}

fn perf(bench: &Bench) -> Command {
    let mut command = bench.on_cpu(BOTH_CPUS);
    command.args(["perf", "record", "-g", "--"]);
    command
}

pub fn slowdowns(bench: &Bench) -> Result<()> {
    let jobs: [(_, fn(_) -> _, _); 2] = [
        ("the whole NCCL job", add_nccl, ("NCCL's Inspector", inspector(bench))),
        ("DDP over Gloo", add_ddp, ("perf record -g", perf(bench))),
    ];
    for (name, add_job, (other_tool, other)) in jobs {
        let bare = start_stopped(bench, "bare", add_job(bench.on_cpu(BOTH_CPUS)))?;
        let mut tracer = bench.on_cpu(BOTH_CPUS);
        tracer.args(bench.trace_words("--"));
        let dormant = bench.with_dormant_tap_on(BOTH_CPUS);
        let tools = [
            ("launched", tracer, Some(1.0)),
            ("dormant tap", dormant, Some(0.1)),
            ("agent", agent(bench), Some(0.1)),
            (other_tool, other, None),
        ];
        for (tool, command, limit) in tools {
            let [percent, margin, cpu] = cost(bench, &bare, add_job(command))?;
            let figure = format!("{name}: {tool}");
            let measured = format!("{percent:.2} ± {margin:.2} %, CPU {cpu:.2} %");
            // Where the clock is too noisy, CPU time decides, if the tool has a process.
            let decisive = |limit| {
                if margin <= limit { Some(percent) } else { Some(cpu).filter(|cpu| *cpu > 0.0) }
            };
            match limit.zip(limit.and_then(decisive)) {
                Some((limit, it)) => {
                    show(&figure, measured, &format!("under {limit} %"), it < limit)
                }
                None => note(&figure, measured),
            }
        }
    }
    Ok(())
}
