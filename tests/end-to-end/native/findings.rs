//! Findings on real jobs: their cost, their evidence and their exit code.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::command_line::outcome;
use super::scheduler::pinned_ring;
use crate::support::driver::{Endless, traced, transport};
use crate::support::needs::allowed_cpus;
use crate::support::{Background, Scratch, median, pin, succeeded};
use crate::workloads;

trials! {
    one_short_preemption_is_found_among_the_steps [workloads, ebpf, two_cpus],
    the_cost_is_the_rings_slowdown [ebpf, two_cpus],
    the_cost_is_a_pipelined_jobs_slowdown [workloads, ebpf, two_cpus],
    a_findings_steps_can_be_looked_up_and_it_sets_the_exit_code [ebpf, two_cpus],
    a_rank_that_stopped_before_the_trace_is_named [ebpf, two_cpus],
    a_fast_port_is_slow_only_if_its_rate_is_low [workloads],
    a_job_with_no_network_hop_gets_a_fix_for_its_launcher [ebpf],
}

/// Records from the CPU that the job does not have, and gives the JSON report.
fn record(scratch: &Scratch, pid: u32, seconds: f32) -> Value {
    let mut tracer = scratch.attach(&format!("-p {pid} -d {seconds}"));
    pin(tracer.pid(), allowed_cpus()[0]);
    assert!(tracer.0.wait().unwrap().success());
    scratch.json()
}

fn one_short_preemption_is_found_among_the_steps() {
    let scratch = Scratch::new();
    let job = Endless::with_dormant_tap(
        &scratch,
        &transport("2.27.5", "--collectives 0 --sizes 131072 --depth 2 --steps 1000"),
    );
    pin(job.pid(), allowed_cpus()[1]);
    let _blip = workloads::bursts(&scratch, "blip", allowed_cpus()[1], "50 1200000 1");
    record(&scratch, job.pid(), 2.0);
    let steps = succeeded(scratch.command("report job.trace --steps").output().unwrap());
    let preempted_ns =
        |line: &str| line.split_once("preempted ")?.1.split([' ', ',']).next()?.parse::<u64>().ok();
    let hit: Vec<_> =
        steps.lines().filter(|line| line.contains("(blip)")).filter_map(preempted_ns).collect();
    assert!(hit.len() <= 4 && hit.iter().any(|ns| (25_000..200_000).contains(ns)), "{hit:?}");
    job.finish();
}

/// In per cent of the slowdown, which the steps of a clean run just before give.
fn cost_against_slowdown(scratch: &Scratch, pid: u32) -> u64 {
    let steps_per_ns = |report: &Value| {
        let steps =
            report["hops"].as_array().unwrap().iter().map(|hop| hop["steps"].as_f64().unwrap());
        steps.sum::<f64>() / report["capture"]["duration_ns"].as_f64().unwrap()
    };
    median((0..3).map(|_| {
        let clean = record(scratch, pid, 0.7);
        let _task = workloads::bursts(scratch, "bursts", allowed_cpus()[1], "3000 4000 1000000");
        let slowed = record(scratch, pid, 0.7);
        let finding = &slowed["findings"][0];
        assert!(
            finding["cause"] == "cpu-contention" && finding["culprit"] == "bursts",
            "{finding:#}"
        );
        let lost_ns = slowed["capture"]["duration_ns"].as_f64().unwrap()
            * (1.0 - steps_per_ns(&slowed) / steps_per_ns(&clean));
        (finding["cost_ns"].as_f64().unwrap() * 100.0 / lost_ns) as u64
    }))
}

fn the_cost_is_the_rings_slowdown() {
    let scratch = Scratch::new();
    let ring = pinned_ring(&scratch).0;
    let percent = cost_against_slowdown(&scratch, ring.pid());
    assert!(percent.abs_diff(100) <= 20, "{percent} %");
}

/// Its port has 1.3 ms of work queued, so a stall of 3 ms loses little more than half of that time.
fn the_cost_is_a_pipelined_jobs_slowdown() {
    let scratch = Scratch::new();
    let words =
        transport("2.27.5", "--collectives 0 --sizes 1048576 --channels 4 --depth 4 --steps 1000");
    let job = Endless::with_dormant_tap(&scratch, &words);
    pin(job.pid(), allowed_cpus()[1]);
    let percent = cost_against_slowdown(&scratch, job.pid());
    assert!(percent.abs_diff(100) <= 20, "{percent} %");
    job.finish();
}

fn a_findings_steps_can_be_looked_up_and_it_sets_the_exit_code() {
    let scratch = Scratch::new();
    let ring = pinned_ring(&scratch).0;
    let _task = workloads::bursts(&scratch, "bursts", allowed_cpus()[1], "3000 20000 1000000");
    let mut tracer = scratch.tracer(&format!("-p {} -d 0.5 --fail-on warning", ring.pid()));
    let (code, text, _) = outcome(&mut tracer);
    assert!(
        code == 3 && text.starts_with("Rank 1 ") && text.contains("[cpu-contention, warning]"),
        "{text}"
    );
    let code_with =
        |flags: &str| outcome(&mut scratch.command(&format!("report job.trace {flags}"))).0;
    assert_eq!(["", "--fail-on critical", "--fail-on info --json"].map(code_with), [0, 0, 3]);

    let report: Value =
        serde_json::from_str(&outcome(&mut scratch.command("report job.trace --json --steps")).1)
            .unwrap();
    let cited = report["findings"][0]["steps"].as_array().unwrap();
    assert_eq!(cited.len(), 3);
    for cited in cited {
        let is_it = |step: &&Value| {
            ["hop", "start_ns", "alpha_ns"].iter().all(|key| step[key] == cited[key])
        };
        assert_eq!(
            report["steps"].as_array().unwrap().iter().find(is_it).unwrap()["culprit"],
            "bursts"
        );
    }
}

fn a_rank_that_stopped_before_the_trace_is_named() {
    let scratch = Scratch::new();
    let (ring, victim) = pinned_ring(&scratch);
    kill(Pid::from_raw(victim as i32), Signal::SIGSTOP).unwrap();
    let finding = record(&scratch, ring.pid(), 0.3)["findings"][0].take();
    assert!(
        finding["cause"] == "stalled-rank"
            && finding["rank"] == 1
            && finding["severity"] == "critical",
        "{finding:#}"
    );

    succeeded(scratch.fix_now(&finding).output().unwrap());
    sleep(Duration::from_millis(50));
    let report = record(&scratch, ring.pid(), 0.3);
    assert!(
        report["hops"][0]["steps"].as_u64() > Some(100)
            && report["findings"][0]["cause"] != "stalled-rank"
    );
}

fn a_job_with_no_network_hop_gets_a_fix_for_its_launcher() {
    let (scratch, cpu) = (Scratch::new(), allowed_cpus()[0]);
    let job = Background::start(
        workloads::command(&scratch, "spin")
            .arg("inference")
            .env("KUBERNETES_SERVICE_HOST", "secret-address"),
    );
    pin(job.descendant("inference"), cpu);
    let _hog = workloads::spinner(&scratch, "`a`\nFix now: b", cpu);
    let text = scratch.record(&mut scratch.tracer(&format!("-p {} -d 0.5", job.pid()))).1;
    let finding = scratch.json()["findings"][0].take();
    assert!(
        finding["cause"] == "cpu-contention"
            && finding["tid"] == job.pid()
            && finding["culprit"] == "`a`\nFix now: b",
        "{finding:#}"
    );
    assert!(finding["fix"].as_str().unwrap().contains("CPU manager"), "{finding:#}");
    assert!(
        !text.lines().any(|line| line.starts_with("Fix now")) && !text.contains("Healthy"),
        "{text}"
    );
    assert!(!outcome(&mut scratch.command("internal dump job.trace")).1.contains("secret-address"));
}

/// One transfer at a time spends most of its time in flight, and many at once take turns.
fn a_fast_port_is_slow_only_if_its_rate_is_low() {
    let is_slow = |picoseconds_per_byte: u32, shape: &str| {
        let scratch = Scratch::new();
        let settings =
            format!("NCCL_IB_HCA=fast_0 MOCK_PICOSECONDS_PER_BYTE={picoseconds_per_byte}");
        traced(
            &scratch,
            "--probe tap",
            &settings,
            &transport("2.27.5", &format!("--collectives 400 --spin {shape}")),
        );
        let report = scratch.json();
        assert_eq!(report["ports"][0]["nominal_bytes_per_second"], 50_000_000_000u64);
        report["findings"].as_array().unwrap().iter().any(|finding| finding["cause"] == "slow-link")
    };
    for shape in [
        "--sizes 131072",
        "--sizes 262144",
        "--sizes 131072 --channels 7",
        "--sizes 524288 --channels 7 --depth 2",
    ] {
        assert!(!is_slow(20, shape), "{shape}");
    }
    assert!(is_slow(80, "--sizes 524288 --channels 7 --depth 2"));
}
