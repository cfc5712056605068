//! `--inject`. `--thorough` loads the tap into 1,000 processes of real jobs.

use std::fs;
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};
use std::time::Duration;

use commprobe_host::process;
use nix::sys::ptrace;
use nix::sys::signal::{Signal, kill};
use nix::sys::wait::{WaitStatus, waitpid};
use nix::unistd::Pid;

use super::command_line::outcome;
use crate::support::driver::{self, Endless};
use crate::support::injection::{Tally, has_tap, inject};
use crate::support::late_job::{LateJob, Program};
use crate::support::{Report, Scratch, needs, succeeded, wait_for};
use crate::workloads;

trials! {
    every_step_is_seen_and_no_thread_notices [x86_64, workloads, ebpf],
    the_job_goes_on_wherever_the_helper_is_killed [x86_64, workloads, ebpf],
    a_seccomp_filter_is_tried_first [x86_64, workloads, ebpf],
    a_job_under_a_debugger_is_left_to_uprobes [x86_64, workloads, ebpf],
    a_job_that_makes_no_call_is_left_alone [x86_64, workloads, ebpf],
    real_jobs_go_on_with_their_tracers_killed [x86_64, workloads, ebpf, torchrun, late_jobs],
    it_is_only_for_a_running_job,
}

/// Lets the fragile job end, and holds the trace against the transfers that it makes then.
pub fn assert_sees_all(scratch: &Scratch, job: Endless) {
    let mut tracer = inject(scratch, job.pid());
    fs::write(scratch.path("go"), "").unwrap();
    job.finish();
    assert!(tracer.0.wait().unwrap().success());
    let report = scratch.report();
    report.assert_whole();
    let mut hops =
        Vec::from_iter(report.hops.iter().map(|it| (it.steps, it.sender.device.as_deref())));
    hops.retain(|(steps, _)| [500, 1000].contains(steps));
    hops.sort_unstable();
    assert_eq!(hops, [(500, Some("null_0")), (1000, Some("null_0"))], "{:?}", report.counts());
    assert!(report.hops.len() == 3 && report.capture.windows.is_none(), "{:?}", report.counts());
}

fn every_step_is_seen_and_no_thread_notices() {
    for words in ["fragile", "fragile --waiters"] {
        let scratch = Scratch::new();
        assert_sees_all(&scratch, Endless::plain(&scratch, words));
    }
}

/// Kills it at so many stops for system calls after its first `ptrace`. Tells whether it got that far.
#[allow(unsafe_code)]
#[allow(clippy::zombie_processes, reason = "`waitpid` reaps one that exits")]
#[cfg(target_arch = "x86_64")]
fn kill_after(helper: &mut Command, stops: usize) -> bool {
    // SAFETY: it makes one system call.
    let mut child = unsafe { helper.pre_exec(|| Ok(ptrace::traceme()?)) }.spawn().unwrap();
    let (pid, mut left) = (Pid::from_raw(child.id() as i32), None);
    while left != Some(0) {
        if let WaitStatus::Exited(..) = waitpid(pid, None).unwrap() {
            return false;
        }
        let is_ptrace = ptrace::getregs(pid).unwrap().orig_rax == libc::SYS_ptrace as u64;
        left = left.map(|left| left - 1).or(is_ptrace.then_some(stops));
        if left != Some(0) {
            ptrace::syscall(pid, None).unwrap();
        }
    }
    child.kill().and_then(|()| child.wait()).unwrap();
    true
}

#[cfg(not(target_arch = "x86_64"))]
fn kill_after(_: &mut Command, _: usize) -> bool {
    false
}

fn the_job_goes_on_wherever_the_helper_is_killed() {
    let survives = |stops: &usize| {
        let scratch = Scratch::new();
        let job = Endless::plain(&scratch, ["fragile", "fragile --waiters"][stops / 2 % 2]);
        let helper = || scratch.command(&format!("internal inject {}", job.pid()));
        let was_killed = kill_after(helper().stdout(Stdio::null()), *stops);
        let answer = succeeded(helper().output().unwrap());
        assert!(answer.contains("Ok") && has_tap(job.pid()), "after {stops}: {answer}");
        fs::write(scratch.path("go"), "").unwrap();
        job.finish();
        was_killed
    };
    // It gets to its last step after about 110.
    let points =
        (0..140).step_by(if needs::is_thorough() { 1 } else { 2 }).take_while(survives).count();
    eprint!("killed at {points} points ");
    assert!(points > 20);
}

/// The report of a job that was refused, and has its steps from uprobes.
#[track_caller]
fn assert_refused(scratch: &Scratch, pid: u32, why: &str) {
    let (report, text) = scratch.record(&mut scratch.tracer(&format!("-p {pid} -d 1.2 --inject")));
    let Report { capture, hops, .. } = &report;
    let source = report.source("inject");
    assert!(source.state == "failed" && source.detail.contains(why), "{text}");
    assert!(!has_tap(pid) && capture.windows.is_some() && hops[0].timed_steps > 0, "{text}");
}

fn a_seccomp_filter_is_tried_first() {
    let under_filter = |scratch: &Scratch, fatal: libc::c_long| {
        let mut command = workloads::command(scratch, "filter");
        Endless::start(driver::add_to(command.arg(fatal.to_string()), "", "fragile"))
    };
    let scratch = Scratch::new();
    assert_sees_all(&scratch, under_filter(&scratch, libc::SYS_reboot));
    // The borrowed thread makes the first of these calls, and the tap the second.
    for fatal in [libc::SYS_memfd_create, libc::SYS_ftruncate] {
        let scratch = Scratch::new();
        let job = under_filter(&scratch, fatal);
        assert_refused(&scratch, job.pid(), "seccomp filter does not allow it");
        fs::write(scratch.path("go"), "").unwrap();
        job.finish();
    }
}

fn a_job_under_a_debugger_is_left_to_uprobes() {
    let scratch = Scratch::new();
    let job = Endless::plain(&scratch, "fragile");
    // The thread's end lets go of the job.
    std::thread::scope(|scope| {
        scope.spawn(|| {
            ptrace::seize(Pid::from_raw(job.pid() as i32), ptrace::Options::empty()).unwrap();
            assert_refused(&scratch, job.pid(), "a debugger is attached");
        });
    });
    fs::write(scratch.path("go"), "").unwrap();
    job.finish();
}

fn a_job_that_makes_no_call_is_left_alone() {
    let scratch = Scratch::new();
    let (idle, stopped) =
        (Endless::plain(&scratch, "calls bypass"), Endless::plain(&scratch, "fragile"));
    let signal = |signal| kill(Pid::from_raw(stopped.pid() as i32), signal).unwrap();
    signal(Signal::SIGSTOP);
    let words = format!("-p {} -p {} -d 0.8 --inject", idle.pid(), stopped.pid());
    let (report, text) = scratch.record(&mut scratch.tracer(&words));
    assert!(report.source("inject").state == "off" && text.contains("3 queue pairs"), "{text}");
    assert!(!has_tap(idle.pid()) && !has_tap(stopped.pid()) && process::is_stopped(stopped.pid()));
    signal(Signal::SIGCONT);
    fs::write(scratch.path("go"), "").unwrap();
    [idle, stopped].into_iter().for_each(|job| drop(job.finish()));
}

/// Each of these jobs ends at a wrong result.
fn real_jobs_go_on_with_their_tracers_killed() {
    for (program, ranks, jobs) in [
        (Program::NcclWithoutTap("all-reduce --net mock"), 2, 30),
        (Program::NcclWithoutTap("all-to-all"), 6, 55),
        (Program::OpenMpi(200), 12, 52),
        (Program::DdpWithLoaderWorker, 2, 10),
    ] {
        let mut tally = Tally::new(Duration::from_millis(800));
        for _ in 0..if needs::is_thorough() { jobs } else { 1 } {
            let mut job = LateJob::start(program, if needs::is_thorough() { ranks } else { 2 });
            let family = process::family([job.group.pid()]);
            let (workers, others): (Vec<_>, Vec<_>) =
                family.into_iter().partition(|pid| process::is_fork(*pid));
            // The launcher is the oldest.
            tally.exercise(&job.scratch, job.group.pid(), &others[1..]);
            assert!(!has_tap(others[0]) && !workers.into_iter().any(has_tap));
            let later = job.iterations() + 5;
            wait_for("the job to go on", || {
                assert_eq!(job.group.0.try_wait().unwrap(), None);
                (job.iterations() >= later).then_some(())
            });
        }
        tally.tell(&format!("{program:?}"));
    }
}

fn it_is_only_for_a_running_job() {
    for words in ["--inject", "--inject -- true", "--inject -p 1 --probe uprobe"] {
        let (code, _, stderr) = outcome(&mut Scratch::new().tracer(words));
        assert!(code == 2 && stderr.contains("--"), "{words}: {stderr}");
    }
}
