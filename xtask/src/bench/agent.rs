//! The agent: what it costs while idle, how soon it logs a fault, and whether it stays flat.

use std::fs;
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{Child, Command, Stdio};
use std::sync::mpsc::{Receiver, channel};
use std::thread::{self, sleep};
use std::time::{Duration, Instant, SystemTime};

use anyhow::{Context, Result, ensure};
use nix::sys::signal::{Signal, killpg};
use nix::unistd::Pid;
use procfs::process::{FDTarget, Process, all_processes};
use serde_json::Value;

use super::jobs::{Bench, Endless, JOB_CPU, TRACER_CPU};
use super::{median, note, show};
use crate::shell::Run;
use crate::workloads;

const IDLE_FOR: Duration = Duration::from_secs(30);
const FAULTS: u32 = 5;
const JOB_EVERY: Duration = Duration::from_secs(1);
/// For the last job to be killed, and for the agent to let go of it.
const SETTLE: Duration = Duration::from_secs(12);
const PATIENCE: Duration = Duration::from_secs(30);

/// A process group that is killed when this is dropped.
struct Group(Child);

impl Group {
    fn start(command: &mut Command) -> Result<Self> {
        Ok(Self(command.process_group(0).spawn()?))
    }
}

impl Drop for Group {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.0.id() as i32), Signal::SIGKILL);
        let _ = self.0.wait();
    }
}

struct Agent {
    group: Group,
    address: String,
    lines: Receiver<Value>,
}

/// What the agent and its holder of uprobes have open.
#[derive(Debug, PartialEq)]
struct Held {
    descriptors: usize,
    probes: usize,
    rings: usize,
}

impl Agent {
    fn start(bench: &Bench, flags: &str) -> Result<Self> {
        let mut command = bench.on_cpu(TRACER_CPU);
        command.arg(&bench.commprobe).args(["agent", "--listen", "0"]).args(flags.split(' '));
        let mut group = Group::start(command.stdout(Stdio::piped()))?;
        let (log, (sender, lines)) =
            (BufReader::new(group.0.stdout.take().context("no pipe")?), channel());
        thread::spawn(move || {
            let mut all =
                log.lines().map_while(|line| serde_json::from_str::<Value>(&line.ok()?).ok());
            all.try_for_each(|line| sender.send(line))
        });
        let first = lines.recv_timeout(PATIENCE).context("the agent did not start")?;
        let address = first["address"].as_str().context("no address")?.to_owned();
        Ok(Self { group, address, lines })
    }

    fn logged(&self, what: &str, is_it: impl Fn(&Value) -> bool) -> Result<Value> {
        let deadline = Instant::now() + PATIENCE;
        let next =
            || self.lines.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok();
        std::iter::from_fn(next)
            .find(is_it)
            .with_context(|| format!("the agent did not log {what}"))
    }

    fn metrics(&self) -> Result<Vec<(String, f64)>> {
        let (mut stream, mut page) = (TcpStream::connect(&self.address)?, String::new());
        stream.write_all(b"GET /metrics HTTP/1.0\r\n\r\n")?;
        stream.read_to_string(&mut page)?;
        let series = page.lines().filter_map(|line| {
            let (name, value) = line.strip_prefix("commprobe_")?.rsplit_once(' ')?;
            Some((name.to_owned(), value.parse().ok()?))
        });
        Ok(series.collect())
    }

    fn sum(&self, prefix: &str) -> Result<f64> {
        let all = self.metrics()?.into_iter();
        Ok(all
            .filter(|series| series.0.starts_with(prefix))
            .fold(0.0, |sum, series| sum + series.1))
    }

    fn process(&self) -> Result<Process> {
        Ok(Process::new(self.group.0.id() as i32)?)
    }

    fn held(&self) -> Result<Held> {
        let own = self.process()?.pid;
        let is_own = |it: &Process| it.pid == own || it.stat().is_ok_and(|stat| stat.ppid == own);
        let processes = all_processes()?.flatten().filter(is_own);
        let open: Vec<_> = processes.filter_map(|it| it.fd().ok()).flatten().flatten().collect();
        let is_probe = |target: &FDTarget| matches!(target, FDTarget::AnonInode(kind) if kind.contains("bpf") || kind.contains("perf_event"));
        Ok(Held {
            descriptors: open.len(),
            probes: open.iter().filter(|file| is_probe(&file.target)).count(),
            rings: fs::read_to_string(format!("/proc/{own}/maps"))?
                .matches("commprobe-rings")
                .count(),
        })
    }
}

pub fn all(bench: &Bench) -> Result<()> {
    idle(bench)?;
    time_to_log(bench)?;
    soak(bench)
}

/// No process is in this Slurm job, so the agent searches the whole host and traces nothing.
fn idle(bench: &Bench) -> Result<()> {
    let agent = Agent::start(bench, &format!("--job {}", u32::MAX))?;
    sleep(Duration::from_secs(2));
    let (start, before) = (Instant::now(), agent.sum("agent_cpu")?);
    sleep(IDLE_FOR);
    let percent = (agent.sum("agent_cpu")? - before) / start.elapsed().as_secs_f64() * 100.0;
    let measured = format!("{percent:.2} % among {} processes", all_processes()?.count());
    show("agent, idle: share of a core", measured, "under 0.5 %", percent < 0.5);
    Ok(())
}

fn time_to_log(bench: &Bench) -> Result<()> {
    let (mut delays, mut whole_dumps) = (Vec::new(), 0);
    for trial in 0..FAULTS {
        let job = Endless::start(bench.with_dormant_tap(), "calls flood --rate 20000")?;
        let agent = Agent::start(
            bench,
            &format!("-p {} --dump-dir dumps --dump-every 0 --spike 1h", job.pid()),
        )?;
        // The trials are spread over the second that the agent takes from one look to the next.
        sleep(Duration::from_secs(2) + Duration::from_secs(1) * trial / FAULTS);
        let (began, began_ns) =
            (Instant::now(), SystemTime::UNIX_EPOCH.elapsed()?.as_nanos() as u64);
        let hog = "printf hog >/proc/$$/comm; while :; do :; done";
        let _hog = Group::start(bench.on_cpu(JOB_CPU).args(["sh", "-c", hog]))?;
        let is_the_fault = |it: &Value| it["cause"] == "cpu-contention" && it["culprit"] == "hog";
        agent.logged("the fault", is_the_fault)?;
        delays.push(began.elapsed().as_secs_f64());
        let dump = agent.logged("a dump", |line| line["event"] == "dump")?;
        let mut reading = Command::new(&bench.commprobe);
        reading.args(["report", "--json", dump["path"].as_str().context("no path")?]);
        let report: Value = serde_json::from_str(&reading.text()?)?;
        let begins_before =
            report["capture"]["started_unix_ns"].as_u64().is_some_and(|ns| ns < began_ns);
        let culprits = report["threads"][0]["scheduling"]["culprits"].as_array();
        whole_dumps += u32::from(
            begins_before && culprits.is_some_and(|all| all.iter().any(|it| it["name"] == "hog")),
        );
    }
    let worst = delays.iter().copied().fold(0.0, f64::max);
    let measured = format!("median {:.2} s, worst {worst:.2} s", median(delays));
    show("agent: time to log a busy loop", measured, "within 2 s", worst < 2.0);
    show(
        "agent: dumps that hold its beginning",
        format!("{whole_dumps} of {FAULTS}"),
        "all",
        whole_dumps == FAULTS,
    );
    Ok(())
}

/// A shell line for a job that is killed within seconds. The busy ones give way to other work.
fn job_line(number: u32) -> String {
    let file = |name: &str| {
        shell_words::quote(&workloads::folder().join(name).to_string_lossy()).into_owned()
    };
    let nccl =
        format!("transport {} --collectives 0 --channels 4 --plugin 4", file("libnccl-2.27.5.so"));
    let (seconds, settings, words) = match number % 10 {
        0 => (3, "NCCL_IB_HCA=mock NCCL_SOCKET_IFNAME=lo NCCL_IB_MERGE_NICS=0", &*nccl),
        1 | 6 => (5, "LD_PRELOAD=", "calls bypass"),
        2 | 7 => (1, "", "calls lifecycle"),
        _ => (4, "", "calls bypass"),
    };
    // Those without a number all belong to one job, which never ends.
    let job =
        if number.is_multiple_of(2) { format!("SLURM_JOB_ID={number}") } else { String::new() };
    let driver = file("nccl-driver");
    format!(
        "{job} {settings} timeout --foreground -s KILL {seconds} nice -n 19 {driver} {words} <>input >/dev/null 2>&1 &\n"
    )
}

fn soak(bench: &Bench) -> Result<()> {
    let mut shell = bench.with_dormant_tap();
    let mut launcher = Group::start(shell.args(["sh", "-s"]).stdin(Stdio::piped()))?;
    let mut script = launcher.0.stdin.take().context("no pipe")?;
    script.write_all(b"rm -f input; mkfifo input\n")?;
    let flags = format!(
        "-p {} --budget 1% --dump-dir soak --dump-every 20s --dump-quota 20M",
        launcher.0.id()
    );
    let agent = Agent::start(bench, &flags)?;

    let (mut jobs, mut quarters, mut most_series, mut most_rings) = (0, Vec::new(), 0, 0);
    let (start, cpu_before) = (Instant::now(), agent.sum("agent_cpu")?);
    for _ in 0..4 {
        let (began, mut resident) = (Instant::now(), Vec::new());
        while began.elapsed() < bench.soak / 4 {
            script.write_all(job_line(jobs).as_bytes())?;
            jobs += 1;
            sleep(JOB_EVERY);
            resident.push(agent.sum("agent_resident")? / 1e6);
            most_series = most_series.max(agent.metrics()?.len());
            most_rings = most_rings.max(agent.held()?.rings);
        }
        sleep(SETTLE);
        quarters.push((median(resident), agent.held()?));
    }
    let steps = agent.sum("steps_total")?;
    ensure!(steps > 0.0 && most_rings > 0, "the agent saw nothing of the soak's jobs");

    let length = humantime::format_duration(bench.soak);
    note(&format!("agent, soak of {length}"), format!("{jobs} jobs, up to {most_series} series"));
    let percent = (agent.sum("agent_cpu")? - cpu_before) / start.elapsed().as_secs_f64() * 100.0;
    note(
        "  share of a core, and lost events",
        format!("{percent:.1} %, {}", agent.sum("lost_events")?),
    );
    let peak = agent.process()?.status()?.vmhwm.context("no peak")? as f64 * 1024.0 / 1e6;
    show("  resident at most", format!("{peak:.0} MB"), "under 100 MB", peak < 100.0);
    let listed = |pick: &dyn Fn(&(f64, Held)) -> String| {
        Vec::from_iter(quarters.iter().map(pick)).join(", ")
    };
    let resident = listed(&|quarter| format!("{:.0}", quarter.0)) + " MB";
    show(
        "  median resident, by quarter",
        resident,
        "last within 10 % of second",
        quarters[3].0 <= quarters[1].0 * 1.1,
    );
    type Count = fn(&Held) -> usize;
    let counts: [(&str, Count); 3] = [
        ("descriptors", |held| held.descriptors),
        ("BPF links, programs and maps", |held| held.probes),
        ("mapped rings", |held| held.rings),
    ];
    for (name, count) in counts {
        let measured = listed(&|quarter| count(&quarter.1).to_string());
        show(
            &format!("  {name}, at rest"),
            measured,
            "last no more than first",
            count(&quarters[3].1) <= count(&quarters[0].1),
        );
    }
    let on_disk = agent.sum("dump_bytes")?;
    let measured = format!("{}, {:.1} MB on disk", agent.sum("dumps_total")?, on_disk / 1e6);
    show("  dumps", measured, "within 20 MiB", on_disk <= f64::from(20 << 20));
    Ok(())
}
