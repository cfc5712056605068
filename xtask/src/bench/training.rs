//! What the default sources cost whole jobs: DDP over Gloo, and NCCL with compute between its collectives.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::process::{Child, Command, Stdio};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};

use super::jobs::{Bench, quietly};
use super::{least, median, note, show};
use crate::shell::Run;
use crate::workloads;

const ROUNDS: usize = 41;
const WINDOW: Duration = Duration::from_millis(500);
/// For a tracer to find the libraries, and put its probes in place.
const SETTLING: Duration = Duration::from_millis(900);
/// Where the jobs count their iterations, in the file `plan`.
const COUNT_AT: u64 = 32;
pub const BOTH_CPUS: &str = "0,1";

pub struct Job {
    pub launcher: Child,
    plan: File,
}

pub fn file(name: &str) -> String {
    workloads::folder().join(name).display().to_string()
}

pub fn family(pid: u32) -> Vec<u32> {
    let threads = fs::read_dir(format!("/proc/{pid}/task")).into_iter().flatten().flatten();
    let lists =
        threads.filter_map(|thread| fs::read_to_string(thread.path().join("children")).ok());
    let children = Vec::from_iter(lists.flat_map(|list| super::jobs::numbers(&list)));
    [pid].into_iter().chain(children.into_iter().flat_map(|child| family(child as u32))).collect()
}

impl Job {
    pub fn start(bench: &Bench, command: &mut Command) -> Result<Self> {
        let path = command.get_current_dir().unwrap_or(&bench.scratch).join("plan");
        fs::write(&path, [0; COUNT_AT as usize + 8])?;
        let launcher = command.stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
        let mut job = Self { launcher, plan: File::open(path)? };
        while job.iterations()? < 100.0 {
            ensure!(job.launcher.try_wait()?.is_none(), "{command:?} has ended");
            sleep(WINDOW);
        }
        Ok(job)
    }

    fn iterations(&self) -> Result<f64> {
        let mut count = [0; 8];
        self.plan.read_exact_at(&mut count, COUNT_AT)?;
        Ok(i64::from_ne_bytes(count) as f64)
    }

    fn next_iteration(&self) -> Result<(f64, Instant)> {
        let before = self.iterations()?;
        while self.iterations()? == before {
            sleep(Duration::from_micros(100));
        }
        Ok((self.iterations()?, Instant::now()))
    }

    pub fn iteration_s(&self) -> Result<f64> {
        let (first, start) = self.next_iteration()?;
        sleep(WINDOW);
        let (last, end) = self.next_iteration()?;
        Ok((end - start).as_secs_f64() / (last - first))
    }

    /// The median over rounds, each against the untraced time just before and after it.
    fn slowdown_percent(&self, bench: &Bench) -> Result<f64> {
        let seconds = (SETTLING + WINDOW).as_secs_f64() + 0.1;
        let words = bench.trace_words(&format!("-p {} -d {seconds}", self.launcher.id()));
        let (mut before, mut slowdowns) = (self.iteration_s()?, Vec::new());
        for _ in 0..ROUNDS {
            let mut tracer = bench.on_cpu(BOTH_CPUS);
            let mut tracer =
                tracer.args(&words).stdout(Stdio::null()).stderr(Stdio::null()).spawn()?;
            sleep(SETTLING);
            let traced = self.iteration_s()?;
            ensure!(tracer.wait()?.success(), "the tracer failed");
            let after = self.iteration_s()?;
            slowdowns.push(100.0 * (traced / before.midpoint(after) - 1.0));
            before = after;
        }
        ensure!(bench.report(&[])?["ranks"][1].is_object(), "the ranks' calls were not traced");
        Ok(median(slowdowns))
    }
}

/// torchrun puts its ranks in sessions of their own.
impl Drop for Job {
    fn drop(&mut self) {
        let pids = family(self.launcher.id()).into_iter().map(|pid| pid.to_string());
        let _ = Command::new("kill").arg("-KILL").args(pids).run();
        let _ = self.launcher.wait();
    }
}

/// With a profiler that asks for these kinds of event, and does next to nothing with them.
fn collective_us(bench: &Bench, mask: u32) -> Result<f64> {
    const COLLECTIVES: f64 = 20_000.0;
    let mut job = bench.on_cpu(BOTH_CPUS);
    job.env("NCCL_PROFILER_PLUGIN", file("profilers/libnccl-profiler-v5.so"))
        .env("MOCK_PROFILER_MASK", mask.to_string());
    job.arg(file("nccl-job")).args(["--cpus", BOTH_CPUS, "--rounds", &COLLECTIVES.to_string()]);
    let start = Instant::now();
    quietly(&mut job)?;
    Ok(start.elapsed().as_secs_f64() * 1e6 / COLLECTIVES)
}

pub fn ddp(bench: &Bench) -> Command {
    add_ddp(bench.on_cpu(BOTH_CPUS))
}

pub fn add_ddp(mut start: Command) -> Command {
    start.envs([("GLOO_SOCKET_IFNAME", "lo"), ("OMP_NUM_THREADS", "1")]).arg(file("torchrun"));
    start.args("--standalone --local-addr 127.0.0.1 --nproc-per-node 2".split(' '));
    start.args([&file("ddp.py"), BOTH_CPUS, "25", "4096"]);
    start.env("PYTHONDONTWRITEBYTECODE", "1");
    start
}

pub fn add_nccl(mut start: Command) -> Command {
    start.arg(file("nccl-job")).args(["--cpus", BOTH_CPUS]);
    start.args("--rounds 0 --compute 10ms --plan plan".split(' '));
    start
}

pub fn slowdowns(bench: &Bench) -> Result<()> {
    let mut nccl = add_nccl(bench.with_dormant_tap());
    for (name, command) in [("DDP over Gloo", &mut ddp(bench)), ("the whole NCCL job", &mut nccl)] {
        let job = Job::start(bench, command)?;
        let (iteration_ms, percent) = (job.iteration_s()? * 1e3, job.slowdown_percent(bench)?);
        let measured = format!("{percent:.1} % of {iteration_ms:.1} ms");
        show(&format!("{name}: attached"), measured, "under 1 %", percent < 1.0);
    }
    let (collectives, kernels) = (1 << 1, 1 << 6);
    let rounds = (0..7).map(|_| {
        Ok([collective_us(bench, collectives)?, collective_us(bench, collectives | kernels)?])
    });
    let rounds = rounds.collect::<Result<Vec<_>>>()?;
    let [without, with] = [0, 1].map(|side| least(rounds.iter().map(|round| round[side])));
    note("NCCL: timing a kernel adds", format!("{:.1} µs to {without:.1} µs", with - without));
    Ok(())
}
