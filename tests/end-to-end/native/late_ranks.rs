//! Who is late in real DDP, MPI and NCCL jobs, held against each job's own clock.
//! `--thorough` runs many more faults, and prints the scores.

use std::collections::BTreeSet;
use std::fs;
use std::ops::Range;
use std::process::Stdio;
use std::time::Duration;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::agent::Agent;
use super::pin::json;
use crate::support::cluster::Merged;
use crate::support::late_job::{Fault, How, LateJob, Program, SECONDS, own_frame};
use crate::support::needs::{allowed_cpus, is_thorough};
use crate::support::whole_job::{Traced, list, verdict};
use crate::support::{Scratch, succeeded, wait_for};

trials! {
    the_late_rank_of_ddp_is_named [ebpf, two_cpus, torchrun, late_jobs],
    the_late_rank_of_open_mpi_is_named [ebpf, two_cpus, late_jobs],
    the_late_rank_of_mpich_is_named [ebpf, two_cpus, mpich],
    the_late_rank_of_nccl_is_named [workloads, ebpf, two_cpus],
    the_late_rank_of_nccl_without_the_tap_is_named [workloads, ebpf, two_cpus],
    the_late_rank_of_more_ranks_than_cpus_is_named [workloads, ebpf, two_cpus, torchrun, late_jobs],
    the_late_rank_of_a_launched_job_is_named [workloads, ebpf, two_cpus, torchrun, late_jobs, mpich],
    a_rank_that_starves_its_own_proxy_is_named_alone [workloads, ebpf, two_cpus],
    top_names_the_late_rank [ebpf, two_cpus, late_jobs],
    the_agent_counts_each_ranks_lateness [ebpf, two_cpus, late_jobs],
    healthy_jobs_have_no_late_rank [workloads, ebpf, two_cpus, torchrun, late_jobs],
    ddps_own_clock_confirms_only_the_slow_rank [ebpf, two_cpus, torchrun, late_jobs],
    ddps_buckets_of_one_size_make_one_iteration [ebpf, two_cpus, torchrun, late_jobs],
    a_launched_job_has_its_calls_sizes_and_iteration [ebpf, two_cpus, late_jobs],
    a_trace_for_each_rank_names_the_late_one [workloads, ebpf, two_cpus, late_jobs],
    diff_gives_the_ratio_of_the_jobs_progress [ebpf, two_cpus, late_jobs],
    a_flood_of_calls_is_sampled [ebpf, two_cpus, late_jobs],
    a_traced_rank_still_catches_gloos_exception [ebpf, two_cpus, torchrun, late_jobs],
}

const HEALTHY_SECONDS: f64 = 1.0;
const ORDINARY_SKEW: f64 = 0.04;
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
fn faults(program: Program, ranks: u32, thorough_count: usize) -> Vec<Fault> {
    let hows: &[How] = match program {
        Program::Ddp(_) => &[
            How::Sleeps,
            How::Computes,
            How::CollectsGarbage,
            How::LoadsSlowly,
            How::WaitsForIo,
            How::WaitsForLock,
            How::CollectsGarbage,
            How::LoadsSlowly,
        ],
        Program::Mpich(_) => &[How::Sleeps, How::Computes, How::WaitsForIo, How::Computes],
        // A graph tells NCCL of its collective only as its GPU comes to it.
        Program::Nccl(words) | Program::NcclWithoutTap(words) if !words.contains("--graph") => {
            &[How::HasSlowGpu, How::Sleeps, How::HasSlowGpu, How::Computes]
        }
        _ => &[How::Sleeps, How::Computes],
    };
    let (count, shares): (_, &[f64]) = match is_thorough() {
        true => (thorough_count, &[0.5, 0.1, 0.2, 0.9, 0.3, 0.7, 0.15]),
        false => (thorough_count.div_ceil(10), &[0.6]),
    };
    let fault = |run: usize| {
        let victim = Some((run as u32 / 3 + 1) % ranks);
        let (victim, every) = [(victim, 1), (None, 4), (victim, 8)][run % 3];
        Fault { how: hows[run % hows.len()], victim, every, share: shares[run % shares.len()] }
    };
    (0..count).map(fault).collect()
}

#[derive(Debug, Default)]
struct Score {
    runs: usize,
    right: usize,
    /// The reason and the function are right, or another reason is given.
    explained: usize,
    misexplained: usize,
    /// The report opens with a warning about a rank that was not late.
    misled: usize,
    /// The stated cost is within a quarter of the job's loss.
    priced: usize,
    /// The job was 1.3 times as slow or more.
    slowed: usize,
    slowed_and_priced: usize,
    slowed_and_worse_by_diff: usize,
}

impl Score {
    fn judge(&mut self, (program, ranks): (Program, u32), fault: Fault, report: &Value) {
        let culprits =
            BTreeSet::from_iter(fault.victim.map_or(0..ranks, |it| it..it + 1).map(u64::from));
        let warned = blamed(late_findings(report).filter(|it| it["severity"] != "info").cloned());
        assert!(warned.is_subset(&culprits), "{fault:?} blames {warned:?}: {}", report["findings"]);
        let reason = first_finding(report).map(|first| &first["reason"]);
        let is_right = names(report, &culprits)
            && reason.is_some_and(|it| *it == "gpu") == matches!(fault.how, How::HasSlowGpu);
        (self.runs, self.right) = (self.runs + 1, self.right + usize::from(is_right));
        let (late, (why, function)) =
            (late_findings(report).next().unwrap_or(&Value::Null), fault.how.truth());
        let named = own_frame(late)["function"].as_str().unwrap_or_default();
        let is_said = why == "gpu"
            || late["evidence"].as_str().is_some_and(|it| it.contains(&format!(", in {named} (")));
        let is_explained = late["reason"] == why && named.contains(function) && is_said;
        self.explained += usize::from(is_explained);
        self.misexplained += usize::from(late["reason"].is_string() && late["reason"] != why);
        let opening = &report["findings"][0];
        let is_another = opening["rank"].as_u64().is_some_and(|rank| !culprits.contains(&rank));
        if is_another && opening["severity"] != "info" {
            self.misled += 1;
            eprintln!("\nmisled: {program:?} of {ranks}, {fault:?}: {}", verdict(report));
        }
        if !is_explained {
            eprintln!("\nunexplained: {program:?} of {ranks}, {fault:?}: {}", late["evidence"]);
        }
        if !is_right {
            eprintln!(
                "\nwrong: {program:?} of {ranks}, {fault:?}: {} {reason:?} {}",
                verdict(report),
                report["ranks"]
            );
        }
    }

    fn attach(&mut self, program: Program, ranks: u32, thorough_count: usize) {
        let job = LateJob::start(program, ranks);
        for fault in faults(program, ranks, thorough_count) {
            job.heal();
            let (_, healthy_s) = job.timed_sample(HEALTHY_SECONDS);
            fs::rename(job.scratch.path(Scratch::TRACE), job.scratch.path("healthy")).unwrap();
            job.inflict(fault, healthy_s);
            let (report, slowed_s) = job.timed_sample(fault.seconds(healthy_s, ranks));
            self.judge((program, ranks), fault, &report);
            let stated = late_findings(&report).next().and_then(|it| it["cost_ns"].as_f64());
            let stated = stated.unwrap_or(0.0) / report["capture"]["duration_ns"].as_f64().unwrap();
            let ratio = stated / (1.0 - healthy_s / slowed_s);
            let is_priced = (0.75..=1.25).contains(&ratio);
            self.priced += usize::from(is_priced);
            let mut diff = job.scratch.command(&format!("diff --json healthy {}", Scratch::TRACE));
            let diff: Value = serde_json::from_slice(&diff.output().unwrap().stdout).unwrap();
            let (is_slowed, is_worse) = (slowed_s >= 1.3 * healthy_s, diff["verdict"] == "worse");
            self.slowed += usize::from(is_slowed);
            self.slowed_and_priced += usize::from(is_slowed && is_priced);
            self.slowed_and_worse_by_diff += usize::from(is_slowed && is_worse);
            if !is_priced || is_slowed && !is_worse {
                let (slowdown, verdict) = (slowed_s / healthy_s, &diff["verdict"]);
                eprintln!(
                    "\noff: {program:?} of {ranks}, {fault:?}: {ratio:.2} of the cost, {slowdown:.2} times as slow, {verdict}"
                );
            }
        }
    }

    /// One run in so many may miss.
    #[track_caller]
    fn assert_right(&self, one_in: usize) {
        eprint!("{self:?} ");
        assert!(self.right >= self.runs - self.runs / one_in);
        assert!(
            self.explained >= self.runs - self.runs / one_in.min(5)
                && self.misexplained <= self.runs / 20
        );
        assert!(self.slowed_and_worse_by_diff >= self.slowed - self.slowed / 10);
    }
}

fn assert_named(programs: &[Program], thorough_count: usize) {
    let mut score = Score::default();
    programs.iter().for_each(|program| score.attach(*program, 2, thorough_count));
    score.assert_right(10);
    assert!(score.priced >= score.runs / 2);
}

fn the_late_rank_of_ddp_is_named() {
    assert_named(&[Program::Ddp(25.0), Program::Ddp(0.3)], 21);
}

fn the_late_rank_of_open_mpi_is_named() {
    assert_named(&[Program::OpenMpi(3000), Program::OpenMpiOnTcp(3000), Program::NonBlocking], 10);
}

fn the_late_rank_of_mpich_is_named() {
    assert_named(&[Program::Mpich(3000)], 21);
}

fn the_late_rank_of_nccl_is_named() {
    let jobs =
        ["all-reduce", "all-reduce --tree", "all-gather --net local", "reduce-scatter --net local"];
    assert_named(&jobs.map(Program::Nccl), 14);
}

fn the_late_rank_of_nccl_without_the_tap_is_named() {
    assert_named(&["all-reduce", "all-reduce --stable"].map(Program::NcclWithoutTap), 10);
}

/// A rank that sleeps leaves its CPU to another, so the job loses less than the others wait.
/// The weakest faults then hide in the ranks' contention.
fn the_late_rank_of_more_ranks_than_cpus_is_named() {
    let mut score = Score::default();
    for (program, ranks) in
        [(Program::Ddp(25.0), 3), (Program::OpenMpi(3000), 4), (Program::Nccl("all-reduce"), 3)]
    {
        score.attach(program, ranks, 7);
    }
    score.assert_right(4);
}

fn the_late_rank_of_a_launched_job_is_named() {
    let mut score = Score::default();
    let nccl = ["all-reduce --graph", "all-gather --net local --graph"].map(Program::Nccl);
    for program in
        [Program::Ddp(25.0), Program::OpenMpi(3000), Program::Mpich(3000)].into_iter().chain(nccl)
    {
        for fault in faults(program, 2, 7) {
            let job = LateJob::launch(program, 2);
            let healthy_s = job.iteration_s();
            job.inflict(fault, healthy_s);
            // The trace has the healthy beginning too.
            score.judge((program, 2), fault, &job.report_after(1.0 + fault.seconds(healthy_s, 2)));
        }
    }
    score.assert_right(10);
}

/// That proxy sees every kernel a time slice late, and the other rank's threads yield to each other.
fn a_rank_that_starves_its_own_proxy_is_named_alone() {
    let job = LateJob::start(Program::Nccl("reduce-scatter --net local"), 2);
    let healthy_s = job.iteration_s();
    job.inflict(Fault { how: How::Computes, share: 0.9, ..HALF_ASLEEP }, healthy_s);
    for _ in 0..if is_thorough() { 20 } else { 3 } {
        let (report, slowed_s) = job.timed_sample(SECONDS);
        let (findings, loss) = (list(&report, "findings"), 1.0 - healthy_s / slowed_s);
        let first = &findings[0];
        assert!(first["cause"] == "late-rank" && first["rank"] == 1, "{findings:?}");
        assert!(
            (first["cost_share"].as_f64().unwrap() / loss - 1.0).abs() < 0.25,
            "{loss}: {first}"
        );
        let is_on_the_other = |it: &Value| it["cause"] == "narrow-binding" && it["rank"] == 0;
        assert!(!findings.iter().any(is_on_the_other), "{findings:?}");
    }
}

fn top_names_the_late_rank() {
    let job = LateJob::start(Program::OpenMpi(3000), 2);
    job.inflict(HALF_ASLEEP, 0.003);
    let mut top = job.scratch.command(&format!("top -p {} -d 2", job.group.pid()));
    let lines = succeeded(top.output().unwrap());
    assert!(
        lines.lines().any(|it| it.starts_with("Rank 1 ") && it.ends_with("[late-rank, critical]")),
        "{lines}"
    );
}

fn the_agent_counts_each_ranks_lateness() {
    let job = LateJob::start(Program::OpenMpi(3000), 2);
    job.inflict(HALF_ASLEEP, 0.003);
    let agent = Agent::start(&job.scratch, &format!("--budget 1% -p {}", job.group.pid()));
    agent.wait_until("rank=\"1\"", |seconds| seconds > 1.0);
    assert!(agent.value("rank=\"0\"").unwrap() < 0.1);
    agent.wait_until("cause=\"late-rank\",severity", |findings| findings > 0.0);
}

fn sample_with_iterations(job: &LateJob) -> (Value, Range<i64>) {
    let mut tracer = job.scratch.attach(&format!("-p {} -d {SECONDS}", job.group.pid()));
    let first = job.iterations();
    std::thread::sleep(Duration::from_secs_f64(SECONDS));
    let iterations = first..job.iterations();
    assert!(tracer.0.wait().unwrap().success());
    (job.scratch.json(), iterations)
}

/// A job is healthy only if its cores are equally fast, which a hypervisor does not promise. The job's
/// own clock must show at least half of what the finding says, and more than ordinary skew.
fn is_confirmed(job: &LateJob, report: &Value, late: &Value, iterations: &Range<i64>) -> bool {
    let ranks = list(report, "ranks").len() as u64;
    let slowest_for_s = |rank| job.slowest_for_s(rank, ranks, iterations.clone());
    let truth_s: f64 = blamed([late.clone()]).into_iter().map(slowest_for_s).sum();
    truth_s >= (late["cost_ns"].as_f64().unwrap() / 2e9).max(ORDINARY_SKEW * SECONDS)
}

/// Without this, [`healthy_jobs_have_no_late_rank`] could excuse any finding.
fn ddps_own_clock_confirms_only_the_slow_rank() {
    let job = LateJob::start(Program::Ddp(0.3), 2);
    job.inflict(Fault { how: How::Computes, ..HALF_ASLEEP }, job.iteration_s());
    let (report, iterations) = sample_with_iterations(&job);
    let mut late = late_findings(&report).next().unwrap().clone();
    assert!(is_confirmed(&job, &report, &late, &iterations), "{late}");
    late["affected"] = serde_json::json!([{ "rank": 0 }]);
    assert!(!is_confirmed(&job, &report, &late, &iterations), "{late}");
}

fn ddps_buckets_of_one_size_make_one_iteration() {
    let job = LateJob::start(Program::Ddp(0.3), 2);
    let (report, iteration_s) = job.timed_sample(SECONDS);
    let (ranks, job_ns) = (list(&report, "ranks"), iteration_s * 1e9);
    let is_right =
        |rank: &Value| (0.7..1.5).contains(&(rank["iteration_ns"].as_f64().unwrap() / job_ns));
    assert!(ranks.len() == 2 && ranks.iter().all(is_right), "{job_ns}: {ranks:?}");
}

fn healthy_jobs_have_no_late_rank() {
    let (cpus, mut alarms) = (allowed_cpus(), Vec::new());
    for (program, ranks, cpus) in [
        (Program::Ddp(25.0), 2, &cpus[..2]),
        (Program::Ddp(0.3), 2, &cpus[..2]),
        (Program::Ddp(0.3), 3, &cpus[..2]),
        (Program::OpenMpi(3000), 2, &cpus[..2]),
        (Program::OpenMpi(3000), 4, &cpus[..2]),
        (Program::OpenMpi(3000), 2, &cpus[..1]),
        (Program::Pipeline, 2, &cpus[..2]),
        (Program::Pipeline, 3, &cpus[..2]),
        (Program::Mpich(3000), 2, &cpus[..2]),
        (Program::Nccl("all-reduce"), 2, &cpus[..2]),
        (Program::Nccl("all-gather --net local"), 3, &cpus[..2]),
        (Program::NcclWithoutTap("all-reduce --tree"), 3, &cpus[..2]),
        (Program::NcclWithoutTap("all-gather"), 2, &cpus[..2]),
    ] {
        let job = LateJob::start_on(program, ranks, cpus);
        for _ in 0..if is_thorough() { 5 } else { 1 } {
            let (report, iterations) = sample_with_iterations(&job);
            assert_eq!(list(&report, "ranks").len(), ranks as usize, "{}", report["capture"]);
            // Ranks that share a CPU hold each other up, which is no lateness.
            let is_true = |late: &&Value| {
                ranks as usize <= cpus.len() && is_confirmed(&job, &report, late, &iterations)
            };
            let untrue = late_findings(&report).filter(|late| !is_true(late));
            alarms.extend(untrue.map(|it| format!("{program:?} on {cpus:?}: {}", it["evidence"])));
        }
    }
    assert!(alarms.is_empty(), "{alarms:#?}");
}

fn a_launched_job_has_its_calls_sizes_and_iteration() {
    let job = LateJob::launch(Program::OpenMpi(3000), 2);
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

fn diff_gives_the_ratio_of_the_jobs_progress() {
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
