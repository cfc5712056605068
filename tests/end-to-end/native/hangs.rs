//! Real NCCL, DDP and MPI jobs that hang before the attach. `--thorough` attaches 20 times to each kind.

use std::fs;
use std::io::{BufRead, BufReader};
use std::process::Stdio;
use std::time::{Duration, Instant};

use nix::sys::signal::{Signal, kill};
use serde_json::{Value, json};

use super::agent::Agent;
use crate::support::cluster::Merged;
use crate::support::late_job::{How, LateJob, Program, own_frame};
use crate::support::needs::{allowed_cpus, is_thorough};
use crate::support::whole_job::list;
use crate::support::{Scratch, succeeded};

trials! {
    each_hang_of_nccl_is_named [workloads, ebpf, two_cpus],
    each_hang_of_ddp_is_named [ebpf, two_cpus, torchrun, late_jobs],
    each_hang_of_mpi_is_named [ebpf, two_cpus, late_jobs],
    a_long_phase_of_all_ranks_is_no_hang [workloads, ebpf, two_cpus, torchrun, late_jobs],
    nccl_of_an_unknown_layout_is_judged_by_its_stacks [workloads, ebpf, two_cpus],
    a_rank_that_is_a_thread_is_named [workloads, ebpf, two_cpus],
    different_sizes_are_named_where_they_were_seen [workloads, ebpf, two_cpus],
    a_trace_for_each_rank_names_the_hung_one [workloads, ebpf, two_cpus, late_jobs],
    a_hang_is_told_while_the_recording_goes_on [ebpf, two_cpus, late_jobs],
    the_agent_names_a_job_that_hung_before_it_came [workloads, ebpf, two_cpus, late_jobs],
}

const RANKS: u32 = 3;
/// With starting and reporting, that is within 3 s.
const SECONDS: f64 = 1.8;
const NCCL: Program = Program::NcclWithoutTap("all-reduce");
pub const MPI: Program = Program::OpenMpiOnTcp(3000);

#[derive(Clone, Copy, Debug)]
pub enum Hang {
    NeverEnters,
    MakesOtherCall,
    IsCutOff,
    Ends,
    IsStopped,
}

/// RAS is on, as it is by default, and listens on a port of loopback.
fn start(program: Program) -> LateJob {
    let starter =
        |scratch: &Scratch| scratch.program("env", "NCCL_RAS_ENABLE=1 NCCL_RAS_ADDR=127.0.0.1:0");
    LateJob::start_by(starter, &program.words(RANKS, &allowed_cpus()[..2]))
}

impl Hang {
    pub fn provoke(self, program: Program, victim: u32) -> LateJob {
        let job = start(program);
        match self {
            Self::NeverEnters => job.strike(How::Sleeps, Some(victim)),
            Self::MakesOtherCall => job.strike(How::MakesOtherCall, Some(victim)),
            Self::IsCutOff => job.strike(How::IsCutOff, Some(victim)),
            Self::Ends => job.strike(How::Ends, Some(victim)),
            Self::IsStopped => kill(job.pid_of(victim), Signal::SIGSTOP).unwrap(),
        }
        job
    }

    pub fn is_named(self, victim: u32, finding: &Value) -> bool {
        let (cause, words) = match self {
            Self::NeverEnters => ("stalled-rank", "has not entered"),
            Self::MakesOtherCall => ("call-mismatch", "different"),
            Self::IsCutOff => ("stalled-rank", "is cut off"),
            Self::Ends => ("stalled-rank", "no longer runs"),
            Self::IsStopped => ("stalled-rank", "is stopped"),
        };
        let function = own_frame(finding)["function"].as_str().unwrap_or_default();
        let is_placed = !matches!(self, Self::NeverEnters)
            || function.ends_with("doze") && finding["reason"] == "sleep";
        // If only one pair of ranks has data outstanding, both ways, either may be at fault.
        let is_an_end = || {
            let ends = list(finding, "affected");
            matches!(self, Self::IsCutOff)
                && ends.len() == 2
                && ends.iter().any(|end| end["rank"] == victim)
        };
        finding["cause"] == cause
            && finding["severity"] == "critical"
            && (finding["rank"] == victim || is_an_end())
            && finding["evidence"].as_str().unwrap().contains(words)
            && is_placed
    }
}

fn assert_each_is_named(program: Program) {
    let (jobs, attaches) = if is_thorough() { (4, 5) } else { (1, 1) };
    let mut are_all_named = true;
    for hang in
        [Hang::NeverEnters, Hang::MakesOtherCall, Hang::IsCutOff, Hang::Ends, Hang::IsStopped]
    {
        let (mut right, mut by_hop, mut longest) = (0, 0, Duration::ZERO);
        for victim in (1..=jobs).map(|run| run % RANKS) {
            let job = hang.provoke(program, victim);
            for _ in 0..attaches {
                let (began, mut tracer) = (
                    Instant::now(),
                    job.scratch.tracer(&format!("-p {} -d {SECONDS} --json", job.group.pid())),
                );
                let report: Value =
                    serde_json::from_str(&succeeded(tracer.output().unwrap())).unwrap();
                longest = longest.max(began.elapsed());
                let first = &report["findings"][0];
                match hang.is_named(victim, first) {
                    true => {
                        (right, by_hop) = (right + 1, by_hop + u32::from(first["rank"].is_null()))
                    }
                    false => eprintln!(
                        "\n{hang:?} of rank {victim}: {} {}",
                        first["evidence"], report["verdict"]
                    ),
                }
            }
        }
        eprint!(
            "{hang:?}: {right} of {} ({by_hop} by its hop) within {longest:.1?}. ",
            jobs * attaches
        );
        are_all_named &= right >= jobs * attaches - jobs * attaches / 20;
    }
    assert!(are_all_named);
}

fn each_hang_of_nccl_is_named() {
    assert_each_is_named(NCCL);
}

fn each_hang_of_ddp_is_named() {
    assert_each_is_named(Program::Ddp(25.0));
}

fn each_hang_of_mpi_is_named() {
    assert_each_is_named(MPI);
}

fn a_long_phase_of_all_ranks_is_no_hang() {
    for (program, how) in [
        (NCCL, How::HasSlowGpu),
        (NCCL, How::Computes),
        (Program::Ddp(25.0), How::WaitsForIo),
        (MPI, How::Computes),
    ] {
        let job = start(program);
        job.strike(how, None);
        let report = job.sample(SECONDS);
        let is_hang = |it: &&Value| it["cause"] == "stalled-rank" || it["cause"] == "call-mismatch";
        assert_eq!(list(&report, "findings").iter().find(is_hang), None, "{program:?}, {how:?}");
        assert!(
            report["capture"]["stack_samples"]["taken"].as_u64() > Some(50),
            "{}",
            report["capture"]
        );
    }
}

fn nccl_of_an_unknown_layout_is_judged_by_its_stacks() {
    let report = Hang::NeverEnters
        .provoke(Program::NcclWithoutTap("all-reduce --stable"), 2)
        .sample(SECONDS);
    let first = &report["findings"][0];
    assert!(Hang::NeverEnters.is_named(2, first) && first["counts"].is_null(), "{first}");
    assert!(first["evidence"].as_str().unwrap().contains("goes by the stacks"), "{first}");
}

fn a_rank_that_is_a_thread_is_named() {
    let report =
        Hang::NeverEnters.provoke(Program::NcclWithoutTap("all-reduce --threads"), 1).sample(2.5);
    assert!(Hang::NeverEnters.is_named(1, &report["findings"][0]), "{}", report["findings"]);
}

fn different_sizes_are_named_where_they_were_seen() {
    let job = start(Program::NcclWithoutTap("all-reduce --net local"));
    let mut tracer = job.scratch.attach(&format!("-p {} -d 4", job.group.pid()));
    crate::support::wait_for("all ranks' calls", || {
        (list(&job.scratch.json(), "ranks").len() == 3).then_some(())
    });
    job.strike(How::HasOtherSize, Some(1));
    assert!(tracer.0.wait().unwrap().success());
    let first = &job.scratch.json()["findings"][0];
    assert!(first["cause"] == "call-mismatch" && first["rank"] == 1, "{first}");
    assert!(first["evidence"].as_str().unwrap().contains("AllReduce of 2"), "{first}");
}

fn a_trace_for_each_rank_names_the_hung_one() {
    for (program, hang) in [(NCCL, Hang::NeverEnters), (MPI, Hang::IsCutOff)] {
        let job = hang.provoke(program, 1);
        let tracers = [0, 1, 2].map(|rank| {
            let words =
                format!("trace collective -p {} -d 2.5 -o run/{rank}.trace", job.pid_of(rank));
            job.scratch
                .command(&words)
                .stdout(Stdio::piped())
                .stderr(Stdio::piped())
                .spawn()
                .unwrap()
        });
        for tracer in tracers {
            let alone = succeeded(tracer.wait_with_output().unwrap());
            assert!(!alone.contains("stalled-rank (crit") && !alone.contains("Healthy"), "{alone}");
        }
        let first = &Merged::of(&job.scratch, "run").0["findings"][0];
        assert!(hang.is_named(1, first), "{first}");
        if let Hang::NeverEnters = hang {
            assert_eq!(first["victims"], json!([0, 2]));
            let [behind, ahead] = [0, 1].map(|at| &first["counts"][at]);
            let enqueued = |group: &Value| group["enqueued"]["AllReduce"].as_i64().unwrap();
            assert!(behind["ranks"] == json!([1]) && ahead["ranks"] == json!([0, 2]), "{first}");
            // The job has made a barrier, and counts from 0.
            assert_eq!([behind, ahead].map(enqueued), [1, 2].map(|more| job.iterations() + more));
            assert_eq!(first["stacks"][1]["ranks"], json!([0, 2]));
        }
    }
}

fn a_hang_is_told_while_the_recording_goes_on() {
    let job = Hang::NeverEnters.provoke(MPI, 2);
    let mut tracer = job.scratch.attach(&format!("-p {} -d 30", job.group.pid()));
    let said = BufReader::new(tracer.0.stderr.as_mut().unwrap()).lines().next().unwrap().unwrap();
    assert!(said.contains("so far, rank 2 ") && said.contains("asleep in doze (mpi.c:"), "{said}");
    assert_eq!(tracer.interrupt(), Some(0));
}

/// With the capabilities that its service has, and without uprobes.
fn the_agent_names_a_job_that_hung_before_it_came() {
    for (program, hang) in [(NCCL, Hang::NeverEnters), (MPI, Hang::MakesOtherCall)] {
        let job = hang.provoke(program, 1);
        let mut limited = job
            .scratch
            .program("setpriv", "--bounding-set -all,+bpf,+perfmon,+dac_read_search,+sys_ptrace");
        let agent = Agent::start_by(
            &job.scratch,
            limited.arg(crate::support::commprobe()),
            &format!("-p {}", job.group.pid()),
        );
        let logged = agent.logged("the hang", |line| {
            line["severity"] == "critical" && line["stacks"][0].is_object()
        });
        assert!(
            hang.is_named(1, &logged),
            "{}",
            fs::read_to_string(job.scratch.path("log")).unwrap()
        );
    }
}
