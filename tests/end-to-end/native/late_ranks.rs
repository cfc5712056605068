//! Who is late in real DDP, MPI and NCCL jobs, held against each job's own clock.
//! `--thorough` runs many more faults, and prints the scores.

use std::collections::BTreeSet;
use std::fs;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::pin::json;
use crate::support::cluster::Merged;
use crate::support::late_job::{Fault, How, LateJob, Program};
use crate::support::needs::{allowed_cpus, is_thorough};
use crate::support::whole_job::{Traced, Waiting, list, verdict};
use crate::support::{Scratch, succeeded, wait_for};

trials! {
    the_late_rank_of_ddp_is_named [ebpf, two_cpus, torchrun, late_jobs],
    the_late_rank_of_open_mpi_is_named [ebpf, two_cpus, late_jobs],
    the_late_rank_of_mpich_is_named [ebpf, two_cpus, mpich],
    the_late_rank_of_nccl_is_named [workloads, ebpf, two_cpus],
    healthy_jobs_have_no_late_rank [ebpf, two_cpus, torchrun, late_jobs],
    a_launched_job_has_its_calls_sizes_and_iteration [ebpf, two_cpus, late_jobs],
    a_trace_for_each_rank_names_the_late_one [workloads, ebpf, two_cpus, late_jobs],
    diff_goes_by_the_jobs_progress [ebpf, two_cpus, late_jobs],
    a_flood_of_calls_is_sampled [ebpf, two_cpus, late_jobs],
    a_traced_rank_still_catches_gloos_exception [ebpf, two_cpus, torchrun, late_jobs],
}

const SECONDS: f64 = 1.5;
const HALF_ASLEEP: Fault = Fault { how: How::Sleeps, victim: Some(1), every: 1, share: 0.5 };

fn late_findings(report: &Value) -> impl Iterator<Item = &Value> {
    list(report, "findings").iter().filter(|finding| finding["cause"] == "late-rank")
}

fn blamed(findings: impl IntoIterator<Item = Value>) -> BTreeSet<u64> {
    let ranks = |finding: Value| {
        Vec::from_iter(list(&finding, "affected").iter().filter_map(|it| it["rank"].as_u64()))
    };
    findings.into_iter().flat_map(ranks).collect()
}

/// The first finding, but for contention with a task that was seen, which is true.
fn first_finding(report: &Value) -> Option<&Value> {
    let is_contention =
        |it: &Value| it["cause"] == "cpu-contention" || it["cause"] == "narrow-binding";
    list(report, "findings").iter().find(|it| !(is_contention(it) && it["culprit"].is_string()))
}

fn names(report: &Value, ranks: &BTreeSet<u64>) -> bool {
    first_finding(report)
        .is_some_and(|first| first["cause"] == "late-rank" && blamed([first.clone()]) == *ranks)
}

/// The short form has only strong faults, which a noisy machine does not drown.
fn faults() -> Vec<Fault> {
    let hows = [How::Sleeps, How::Computes, How::CollectsGarbage, How::LoadsSlowly];
    let (count, shares): (_, &[f64]) = match is_thorough() {
        true => (30, &[0.1, 0.5, 0.2, 0.9, 0.3, 0.7, 0.15]),
        false => (3, &[0.6]),
    };
    let fault = |run: usize| {
        let (victim, every) =
            [(Some(run as u32 / 3 % 2), 1), (Some(run as u32 % 2), 8), (None, 4)][run % 3];
        Fault { how: hows[run % hows.len()], victim, every, share: shares[run % shares.len()] }
    };
    (0..count).map(fault).collect()
}

fn assert_named(program: Program) {
    let (job, faults) = (LateJob::start(program, 2), faults());
    let (mut right, mut priced) = (0, 0);
    for fault in &faults {
        job.heal();
        let healthy_s = job.iteration_s();
        job.inflict(*fault, healthy_s);
        // A rare fault that is long needs time to come up a few times.
        let round_s = healthy_s * f64::from(fault.every) / (1.0 - fault.share);
        let (report, slowed_s) = job.timed(|| job.sample(SECONDS.max(6.0 * round_s)));
        let culprits = fault.victim.map_or([0, 1].into(), |rank| [u64::from(rank)].into());
        let warned = blamed(late_findings(&report).filter(|it| it["severity"] != "info").cloned());
        assert!(warned.is_subset(&culprits), "{fault:?} blames {warned:?}: {}", report["findings"]);
        let stated =
            late_findings(&report).next().and_then(|it| it["cost_ns"].as_f64()).unwrap_or(0.0)
                / report["capture"]["duration_ns"].as_f64().unwrap();
        let ratio = stated / (1.0 - healthy_s / slowed_s);
        let (is_right, is_priced) = (names(&report, &culprits), (0.75..=1.25).contains(&ratio));
        (right, priced) = (right + usize::from(is_right), priced + usize::from(is_priced));
        if !is_right || !is_priced {
            eprintln!("\n{program:?}, {fault:?}: {ratio:.2} of the cost, {}", verdict(&report));
        }
    }
    eprint!("{right} of {} right and {priced} priced within a quarter, ", faults.len());
    assert!(right >= faults.len() - faults.len() / 10 && priced >= faults.len() * 2 / 3);
}

fn the_late_rank_of_ddp_is_named() {
    assert_named(Program::Ddp(25.0));
    assert_named(Program::Ddp(0.3));
}

fn the_late_rank_of_open_mpi_is_named() {
    assert_named(Program::OpenMpi(3000));
}

fn the_late_rank_of_mpich_is_named() {
    assert_named(Program::Mpich(3000));
}

fn the_late_rank_of_nccl_is_named() {
    let jobs =
        ["all-reduce", "all-gather --ranks 3", "reduce-scatter --threads", "all-reduce --net mock"];
    for run in 0..if is_thorough() { 24 } else { jobs.len() } {
        let (scratch, victim, late_ms) =
            (Scratch::new(), (run as u64 / 3 + 1) % 2, [5, 50, 2][run % 3]);
        let words =
            format!("{} --rounds 0 --late {victim} --late-by {late_ms}ms", jobs[run % jobs.len()]);
        let report =
            Waiting::start(&scratch, "NCCL_IB_HCA=mock_0", &words).sample(&scratch, SECONDS);
        assert!(names(&report, &[victim].into()), "{words}: {}", report["findings"]);
    }
}

fn healthy_jobs_have_no_late_rank() {
    let (cpus, mut alarms) = (allowed_cpus(), Vec::new());
    for (program, ranks, cpus) in [
        (Program::Ddp(25.0), 2, &cpus[..2]),
        (Program::Ddp(0.3), 3, &cpus[..2]),
        (Program::OpenMpi(3000), 2, &cpus[..2]),
        (Program::OpenMpi(3000), 4, &cpus[..2]),
        (Program::OpenMpi(3000), 2, &cpus[..1]),
        (Program::Pipeline, 2, &cpus[..2]),
        (Program::Pipeline, 3, &cpus[..2]),
    ] {
        let job =
            LateJob::start_by(|scratch| scratch.program("env", ""), &program.words(ranks, cpus));
        for _ in 0..if is_thorough() { 8 } else { 1 } {
            let report = job.sample(SECONDS);
            assert_eq!(list(&report, "ranks").len(), ranks as usize, "{}", report["capture"]);
            alarms.extend(
                late_findings(&report)
                    .map(|it| format!("{program:?} on {cpus:?}: {}", it["evidence"])),
            );
        }
    }
    assert!(alarms.is_empty(), "{alarms:#?}");
}

fn a_launched_job_has_its_calls_sizes_and_iteration() {
    let words = Program::OpenMpi(3000).words(2, &allowed_cpus()[..2]);
    let job = LateJob::start_by(|scratch| scratch.tracer("--"), &words);
    job.inflict(HALF_ASLEEP, 0.003);
    let wait = |count: i64| {
        let until = job.iterations() + count;
        wait_for("more iterations", || (job.iterations() >= until).then_some(()))
    };
    wait(100);
    let ((), iteration_s) = job.timed(|| wait(300));
    let report = job.scratch.json();
    let (calls, rank) = (&report["calls"][0], &report["ranks"][0]);
    assert!(
        calls["backend"] == "mpi" && calls["function"] == "AllReduce" && calls["bytes"] == 8192,
        "{calls}"
    );
    let seen = rank["calls"].as_i64().unwrap();
    assert!((250..=job.iterations() + 2).contains(&seen), "{rank}");
    assert!(
        (rank["iteration_ns"].as_f64().unwrap() / 1e9 / iteration_s - 1.0).abs() < 0.2,
        "{rank}"
    );
    assert!(names(&report, &[1].into()), "{}", report["findings"]);
}

fn pids_of_ranks(job: &LateJob) -> Vec<u64> {
    list(&job.sample(0.5), "ranks").iter().map(|rank| rank["pid"].as_u64().unwrap()).collect()
}

fn a_trace_for_each_rank_names_the_late_one() {
    let job = LateJob::start(Program::OpenMpi(3000), 2);
    job.inflict(HALF_ASLEEP, 0.003);
    let tracers = Vec::from_iter(pids_of_ranks(&job).into_iter().map(|pid| {
        let mut tracer = job
            .scratch
            .command(&format!("trace collective -p {pid} -d {SECONDS} -o run/{pid}-%h.trace"));
        tracer.stdout(Stdio::piped()).stderr(Stdio::piped()).spawn().unwrap()
    }));
    for tracer in tracers {
        let alone = succeeded(tracer.wait_with_output().unwrap());
        assert!(!alone.contains("late-rank") && !alone.contains("Healthy"), "{alone}");
    }
    let report = Merged::of(&job.scratch, "run").0;
    assert!(names(&report, &[1].into()), "{}", report["findings"]);
    drop(job);
    let report =
        Traced::rank_by_rank(&Scratch::new(), "", "--rounds 200 --late 1 --late-by 5ms").report;
    assert!(names(&report, &[1].into()), "{}", report["findings"]);
}

fn diff_goes_by_the_jobs_progress() {
    let job = LateJob::start(Program::OpenMpi(3000), 2);
    let record = |name| {
        let (_, iteration_s) = job.timed(|| job.sample(SECONDS));
        fs::rename(job.scratch.path(Scratch::TRACE), job.scratch.path(name)).unwrap();
        iteration_s
    };
    let healthy_s = record("healthy");
    job.inflict(HALF_ASLEEP, healthy_s);
    let truth = record("slowed") / healthy_s;
    let diff = json(&mut job.scratch.command("diff slowed healthy"));
    let ratio = diff["progress"]["ratio"].as_f64().unwrap();
    assert!(diff["verdict"] == "better" && (ratio / truth - 1.0).abs() < 0.2, "{truth}: {diff}");
}

fn a_flood_of_calls_is_sampled() {
    let report = LateJob::start(Program::OpenMpi(0), 2).sample(3.0);
    assert!(list(&report, "notices").iter().any(|notice| notice["kind"] == "sampled-calls"));
    let cost = report["capture"]["overhead_percent"].as_f64().unwrap();
    assert!(cost > 0.0 && cost < 3.0 && late_findings(&report).count() == 0, "{report}");
}

/// An exception that meets a return probe aborts its process.
fn a_traced_rank_still_catches_gloos_exception() {
    let words = Program::Ddp(25.0).words(2, &allowed_cpus()[..2]);
    let shell = |scratch: &Scratch| {
        let mut shell = scratch.program("sh", "-c");
        // Otherwise torchrun ends the survivor before it has said anything.
        shell.arg("exec \"$0\" --monitor-interval 600 \"$@\" 2>said");
        shell
    };
    let job = LateJob::start_by(shell, &words);
    let victim = pids_of_ranks(&job)[1];
    let _tracer = job.scratch.attach(&format!("-p {} -d 60", job.group.pid()));
    wait_for("both ranks' calls", || (list(&job.scratch.json(), "ranks").len() == 2).then_some(()));
    kill(Pid::from_raw(victim as i32), Signal::SIGKILL).unwrap();
    let said = wait_for("the survivor's last words", || {
        fs::read_to_string(job.scratch.path("said"))
            .ok()
            .filter(|it| it.contains("caught the") || it.contains("terminate called"))
    });
    assert!(!said.contains("terminate called"), "{said}");
}
