//! The agent beside real jobs: its metrics, its log, its dumps, and clients that misbehave.

use std::collections::BTreeSet;
use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read, Write};
use std::net::TcpStream;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::{Duration, SystemTime};

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::command_line::outcome;
use super::scheduler::pinned_ring;
use crate::support::driver::{self, Endless};
use crate::support::needs::allowed_cpus;
use crate::support::{Background, Scratch, commprobe, succeeded, wait_for};
use crate::workloads;

trials! {
    a_job_that_comes_and_goes_is_measured_dumped_and_let_go [workloads, ebpf],
    a_busy_loop_and_a_stop_are_logged_and_the_dump_has_the_beginning [ebpf, two_cpus],
    it_lends_a_jobs_tap_to_another_recorder_and_takes_it_back [workloads],
    it_lets_go_of_queue_pairs_that_are_destroyed [workloads],
    a_hang_is_found_beside_another_job_that_moves_data [workloads, ebpf, two_cpus],
    bad_clients_a_closed_log_and_a_full_disk_do_not_stop_it,
    bad_settings_name_their_flag,
}

pub struct Agent<'a> {
    scratch: &'a Scratch,
    process: Background,
    address: String,
}

impl<'a> Agent<'a> {
    pub fn start(scratch: &'a Scratch, flags: &str) -> Self {
        Self::start_by(scratch, &mut scratch.command(""), flags)
    }

    /// `command` runs commprobe.
    pub fn start_by(scratch: &'a Scratch, command: &mut Command, flags: &str) -> Self {
        command.args(["agent", "--listen", "0"]).args(flags.split_whitespace());
        command.process_group(0).stdout(File::create(scratch.path("log")).unwrap());
        let process = Background(command.spawn().unwrap());
        let agent = Self { scratch, process, address: String::new() };
        let first = wait_for("the agent's first line", || agent.lines().into_iter().next());
        Self { address: address_in(&first), ..agent }
    }

    fn lines(&self) -> Vec<Value> {
        let log = fs::read_to_string(self.scratch.path("log")).unwrap();
        let whole = log.split_inclusive('\n').filter(|line| line.ends_with('\n'));
        whole.map(|line| serde_json::from_str(line).unwrap()).collect()
    }

    #[track_caller]
    pub fn logged(&self, what: &str, is_it: impl Fn(&Value) -> bool) -> Value {
        wait_for(what, || self.lines().into_iter().find(&is_it))
    }

    /// Gives the whole answer, which is empty if the connection was cut.
    fn ask(&self, request: &str) -> String {
        let (mut stream, mut answer) = (TcpStream::connect(&self.address).unwrap(), String::new());
        stream.set_read_timeout(Some(Duration::from_secs(90))).unwrap();
        let _ = stream.write_all(request.as_bytes());
        let _ = stream.read_to_string(&mut answer);
        answer
    }

    fn get(&self, path: &str) -> String {
        self.ask(&format!("GET {path} HTTP/1.1\r\nHost: agent\r\n\r\n"))
    }

    /// The sum of the series that hold this text, if there are any.
    pub fn value(&self, series: &str) -> Option<f64> {
        let page = self.get("/metrics");
        let lines =
            page.lines().filter(|line| line.starts_with("commprobe_") && line.contains(series));
        lines.map(|line| line.rsplit_once(' ').unwrap().1.parse().unwrap()).reduce(|a, b| a + b)
    }

    #[track_caller]
    pub fn wait_until(&self, series: &str, holds: impl Fn(f64) -> bool) {
        wait_for(series, || self.value(series).filter(|value| holds(*value)));
    }

    fn maps_rings(&self) -> bool {
        let maps = fs::read_to_string(format!("/proc/{}/maps", self.process.pid())).unwrap();
        maps.contains("commprobe-rings")
    }

    fn report_of(&self, dump: &Value) -> Value {
        let mut command = self.scratch.command("report --json");
        let output = command.arg(dump["path"].as_str().unwrap()).output().unwrap();
        serde_json::from_str(&succeeded(output)).unwrap()
    }

    pub fn terminate(mut self) {
        self.process.signal(Signal::SIGTERM);
        assert_eq!(self.process.0.wait().unwrap().code(), Some(0));
    }
}

fn address_in(first_line: &Value) -> String {
    let address = first_line["address"].as_str().unwrap();
    assert!(
        first_line["event"] == "listening" && address.starts_with("127.0.0.1:"),
        "{first_line}"
    );
    address.to_owned()
}

/// Dashboards and alert rules depend on these.
const FAMILIES: [&str; 18] = [
    "agent_cpu_seconds_total counter",
    "agent_open_fds gauge",
    "agent_resident_memory_bytes gauge",
    "alpha_seconds histogram slurm_job pod_uid basis phase le",
    "build_info gauge version",
    "dump_bytes gauge",
    "dumps_skipped_total counter reason",
    "dumps_total counter trigger",
    "findings_total counter slurm_job pod_uid cause severity",
    "jobs gauge",
    "lost_events_total counter",
    "lost_seconds_total counter slurm_job pod_uid cause",
    "migrations_total counter slurm_job pod_uid scope",
    "remote_posts_total counter slurm_job pod_uid",
    "source_up gauge source",
    "stall_seconds_total counter slurm_job pod_uid",
    "steps_total counter slurm_job pod_uid",
    "tracer_seconds_total counter slurm_job pod_uid",
];

/// Each one's name and type, and the labels of its first series.
fn families(page: &str) -> BTreeSet<String> {
    let family = |(line, first): (&str, &str)| {
        let labels = first.split_once('{').map_or("", |parts| parts.1).split(',');
        let labels = labels.filter_map(|label| Some(label.split_once('=')?.0));
        Some(
            Vec::from_iter([line.strip_prefix("# TYPE commprobe_")?].into_iter().chain(labels))
                .join(" "),
        )
    };
    page.lines().zip(page.lines().skip(1)).filter_map(family).collect()
}

fn a_job_that_comes_and_goes_is_measured_dumped_and_let_go() {
    let scratch = Scratch::new();
    let mut shell = scratch.program("sh", "-c");
    shell.arg("read go; SLURM_JOB_ID=41 \"$0\" \"$@\"; read end").envs(scratch.tap_environment());
    driver::add_to(shell.stdin(Stdio::piped()), "", "calls flood --rate 5000");
    let mut launcher = Background::start(&mut shell);
    let agent = Agent::start(&scratch, &format!("-p {} --dump-dir dumps", launcher.pid()));
    assert_eq!(agent.value("slurm_job=\"41\""), None);

    launcher.0.stdin.as_mut().unwrap().write_all(b"go\n").unwrap();
    agent.wait_until("alpha_seconds_count{slurm_job=\"41\"", |steps| steps > 0.0);
    let mut expected = BTreeSet::from(FAMILIES.map(str::to_owned));
    // The mock's NIC is on no node, so only a host with one knows that no post is remote.
    let has_nodes = std::path::Path::new("/sys/devices/system/node/node1").exists();
    expected.retain(|family| !has_nodes || !family.starts_with("remote_posts"));
    assert_eq!(families(&agent.get("/metrics")), expected);
    let sources = ["sched", "tap", "uprobe"].map(|name| agent.value(&format!("source=\"{name}\"")));
    assert_eq!(sources, [Some(1.0), Some(1.0), Some(0.0)]);
    assert!(agent.maps_rings() && agent.value("commprobe_jobs") >= Some(1.0));

    agent.process.signal(Signal::SIGUSR1);
    let dump = agent.logged("a dump", |line| line["trigger"] == "signal");
    let report = agent.report_of(&dump);
    assert!(
        report["hops"][0]["steps"].as_u64() > Some(0) && report["capture"]["truncated"] == false
    );
    assert!(agent.value("dump_bytes") >= dump["bytes"].as_f64());

    agent.process.signal(Signal::SIGUSR1);
    kill(Pid::from_raw(launcher.descendant("nccl-driver") as i32), Signal::SIGKILL).unwrap();
    agent.logged("a refusal", |line| line["trigger"] == "signal" && line["reason"] == "rate");
    agent.wait_until("commprobe_jobs", |jobs| jobs == 0.0);
    wait_for("the rings to be let go", || (!agent.maps_rings()).then_some(()));
    assert!(agent.value("steps_total{slurm_job=\"41\"") > Some(0.0));
    agent.terminate();
}

fn it_lends_a_jobs_tap_to_another_recorder_and_takes_it_back() {
    let scratch = Scratch::new();
    let job = Endless::with_dormant_tap(&scratch, &driver::transport("2.27.5", "--collectives 0"));
    let agent = Agent::start(&scratch, &format!("-p {}", job.pid()));
    agent.wait_until("steps_total", |steps| steps > 0.0);
    let (report, _) = scratch.record(&mut scratch.tracer(&format!("-p {} -d 4", job.pid())));
    assert!(
        report.capture.unrecorded.is_empty() && report.hops[0].steps > 1000,
        "{:?}",
        report.capture
    );
    let before = agent.value("steps_total").unwrap();
    agent.wait_until("steps_total", |steps| steps > before);
    assert!(
        agent.lines().iter().all(|line| line["cause"] != "stalled-rank"),
        "{:?}",
        agent.lines()
    );
    agent.terminate();
    job.finish();
}

fn it_lets_go_of_queue_pairs_that_are_destroyed() {
    let scratch = Scratch::new();
    let job = Endless::with_dormant_tap(&scratch, "calls churn");
    let agent = Agent::start(
        &scratch,
        &format!("-p {} --dump-dir dumps --keep 2s --host node07", job.pid()),
    );
    agent.wait_until("steps_total", |steps| steps > 8000.0);
    agent.process.signal(Signal::SIGUSR1);
    let dump = agent.logged("the dump", |line| line["trigger"] == "signal");
    assert_eq!(agent.report_of(&dump)["capture"]["host"], "node07");
    let notes = succeeded(
        scratch.command("internal dump").arg(dump["path"].as_str().unwrap()).output().unwrap(),
    );
    let has = |number| notes.contains(&format!("number: {number},"));
    assert!(has(100) && !has(101) && has(8000));
    agent.terminate();
    job.finish();
}

fn a_hang_is_found_beside_another_job_that_moves_data() {
    let scratch = Scratch::new();
    let (ring, victim) = pinned_ring(&scratch);
    let other = Endless::with_dormant_tap(&scratch, "calls churn");
    let agent = Agent::start(&scratch, &format!("-p {},{}", ring.pid(), other.pid()));
    agent
        .wait_until("alpha_seconds_count{slurm_job=\"\",pod_uid=\"\",basis=\"one-way\"", |steps| {
            steps > 0.0
        });
    kill(Pid::from_raw(victim as i32), Signal::SIGSTOP).unwrap();
    agent.wait_until("cause=\"stalled-rank\"}", |seconds| seconds > 2.1);
    agent.logged("the hang", |line| line["cause"] == "stalled-rank" && line["pid"] == victim);
    agent.terminate();
    other.finish();
}

fn a_busy_loop_and_a_stop_are_logged_and_the_dump_has_the_beginning() {
    let scratch = Scratch::new();
    let (ring, victim) = pinned_ring(&scratch);
    let flags = format!("-p {} --dump-dir dumps --dump-every 0 --spike 1h --keep 1m", ring.pid());
    let agent = Agent::start(&scratch, &flags);
    agent.wait_until("steps_total", |steps| steps > 0.0);

    let began_ns = SystemTime::UNIX_EPOCH.elapsed().unwrap().as_nanos() as u64;
    let hog = workloads::spinner(&scratch, "data_loader", allowed_cpus()[1]);
    let is_the_fault = |finding: &Value| {
        finding["cause"] == "cpu-contention"
            && finding["culprit"] == "data_loader"
            && finding["pid"] == victim
    };
    agent.logged("the finding", |line| line["event"] == "finding" && is_the_fault(line));
    // On a noisy host, earlier stalls have dumps too.
    agent.logged("a dump of the fault", |line| {
        line["event"] == "dump" && line["trigger"] == "stall" && {
            let report = agent.report_of(line);
            let threads = report["threads"].as_array().unwrap();
            let proxy = threads.iter().find(|thread| thread["tid"] == victim).unwrap();
            let mut culprits = proxy["scheduling"]["culprits"].as_array().unwrap().iter();
            report["capture"]["started_unix_ns"].as_u64().unwrap() < began_ns
                && culprits.any(|culprit| culprit["name"] == "data_loader")
        }
    });
    assert!(agent.value("cause=\"cpu-contention\"}") > Some(0.0));

    drop(hog);
    kill(Pid::from_raw(victim as i32), Signal::SIGSTOP).unwrap();
    let is_the_stop = |line: &Value| {
        line["cause"] == "stalled-rank" && line["pid"] == victim && line["severity"] == "critical"
    };
    agent.wait_until("cause=\"stalled-rank\"}", |seconds| seconds > 1.1);
    agent.logged("the stop", is_the_stop);
    assert_eq!(agent.lines().into_iter().filter(is_the_stop).count(), 1);
    agent.terminate();
}

fn bad_clients_a_closed_log_and_a_full_disk_do_not_stop_it() {
    let scratch = Scratch::new();
    let job = Background::start(Command::new("sleep").arg("600"));
    let mut shell = scratch.program("sh", "-c");
    shell.arg("ulimit -f 0; exec \"$0\" agent --listen 0 --dump-dir dumps -p $1");
    shell.args([commprobe(), &job.pid().to_string()]).process_group(0).stdout(Stdio::piped());
    let (mut process, mut line) = (Background(shell.spawn().unwrap()), String::new());
    BufReader::new(process.0.stdout.take().unwrap()).read_line(&mut line).unwrap();
    let address = address_in(&serde_json::from_str(&line).unwrap());
    let agent = Agent { scratch: &scratch, process, address };
    agent.process.signal(Signal::SIGUSR1);

    let descriptors = agent.value("open_fds").unwrap();
    let slow = (0..120).map(|_| {
        let mut stream = TcpStream::connect(&agent.address).unwrap();
        let _ = stream.write_all(b"GET /metrics HTTP/1.1\r\nHost");
        stream
    });
    let _slow: Vec<_> = slow.collect();
    assert!(agent.get("/healthz").starts_with("HTTP/1.1 200"));
    assert!(agent.value("open_fds").unwrap() < descriptors + 80.0);
    let oversized =
        agent.ask(&format!("GET /metrics HTTP/1.1\r\nX: {}\r\n\r\n", "x".repeat(1 << 20)));
    assert!(oversized.is_empty() || oversized.starts_with("HTTP/1.1 431"), "{oversized}");
    let post = agent.ask("POST /metrics HTTP/1.1\r\nContent-Length: 99999999999\r\n\r\n");
    assert!(post.starts_with("HTTP/1.1 405") && agent.get("/dump").starts_with("HTTP/1.1 404"));

    agent.wait_until("reason=\"error\"", |skipped| skipped == 1.0);
    assert_eq!(fs::read_dir(scratch.path("dumps")).unwrap().count(), 0);
    agent.terminate();
}

fn bad_settings_name_their_flag() {
    let scratch = Scratch::new();
    let job = Background::start(Command::new("sleep").arg("600"));
    let taken = std::net::TcpListener::bind("127.0.0.1:0").unwrap();
    fs::write(scratch.path("file"), "").unwrap();
    for (flags, expected) in [
        (&*format!("--listen {}", taken.local_addr().unwrap()), "--listen"),
        ("--listen 0 --dump-dir file", "--dump-dir"),
        ("--listen 0 --probe sched --budget 1%", "--budget"),
        ("--listen 0 -p 4194305", "no such process"),
    ] {
        let (code, stdout, stderr) =
            outcome(&mut scratch.command(&format!("agent -p {} {flags}", job.pid())));
        assert!(code == 1 && stdout.is_empty() && stderr.contains(expected), "{flags}: {stderr}");
    }
}
