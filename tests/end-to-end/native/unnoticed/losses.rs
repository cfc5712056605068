//! Steps that are hard to come by are recorded, or their loss is in the footer. A stored trace is kept.

use std::fs;

use nix::sys::ptrace;
use nix::sys::signal::Signal;
use nix::sys::wait::waitpid;
use nix::unistd::Pid;

use crate::native::command_line::outcome;
use crate::support::driver::{self, Endless, traced};
use crate::support::{Background, Scratch, commprobe, succeeded, wait_for};

trials! {
    a_job_in_its_own_network_namespace_is_recorded_from_its_start [workloads, root],
    a_child_that_no_fork_handler_ran_in_is_recorded [workloads],
    a_pause_of_the_recorder_is_in_the_footer [workloads],
    a_blocked_recording_thread_loses_no_step [workloads, root],
    a_process_that_was_found_late_is_in_the_footer [workloads],
    a_name_that_is_cut_inside_a_character_is_still_a_process [workloads],
    a_full_disk_keeps_the_old_trace [root],
    a_killed_recorder_keeps_the_old_trace_and_leaves_only_what_is_worth_having,
}

/// The facts that end the default report.
fn footer(scratch: &Scratch) -> String {
    let text = scratch.brief();
    text.rsplit("\n\n").next().unwrap().replace('\n', " ")
}

fn a_job_in_its_own_network_namespace_is_recorded_from_its_start() {
    let scratch = Scratch::new();
    for cache in ["short".to_owned(), "long".repeat(40)] {
        let mut tracer = scratch.tracer("-- unshare --net");
        tracer.env("XDG_CACHE_HOME", scratch.path(&cache));
        let (report, _) = scratch.record(driver::add_to(&mut tracer, "", "calls count 100"));
        report.assert_whole();
        assert_eq!(report.counts(), [("sender-ack", 100, 800)]);
    }
}

fn a_child_that_no_fork_handler_ran_in_is_recorded() {
    let (report, _) = traced(&Scratch::new(), "", "", "calls bare-fork");
    assert_eq!(report.counts(), [("sender-ack", 100, 800); 2]);
}

/// The job starts and ends while the recorder stands still, and outlives its first lease.
fn a_pause_of_the_recorder_is_in_the_footer() {
    let scratch = Scratch::new();
    let mut tracer = scratch.tracer("--probe tap -- sh -c");
    tracer.arg("kill -STOP $PPID; sleep 5 | \"$0\" \"$@\"; kill -CONT $PPID");
    let (report, printed) =
        scratch.record(driver::add_to(&mut tracer, "", "calls flood --rate 1000"));
    let made: u64 = printed.lines().last().unwrap().parse().unwrap();
    let is_whole = report.hops[0].steps == made;
    assert_eq!(report.capture.unrecorded, if is_whole { vec![] } else { vec!["pause"] });
    assert!(
        report.hops[0].steps > 1000
            && is_whole != footer(&scratch).contains("steps missing from a pause")
    );
}

/// ptrace holds that one thread, as a job's locked memory map would, for two leases.
fn a_blocked_recording_thread_loses_no_step() {
    let scratch = Scratch::new();
    let mut tracer = scratch.tracer("--probe tap --");
    let job = Endless::start(driver::add_to(&mut tracer, "", "calls flood --rate 1000"));
    scratch.wait_for_steps();
    let thread = Pid::from_raw(job.pid() as i32);
    ptrace::seize(thread, ptrace::Options::empty()).unwrap();
    ptrace::interrupt(thread).unwrap();
    waitpid(thread, None).unwrap();
    std::thread::sleep(std::time::Duration::from_secs(4));
    ptrace::detach(thread, None).unwrap();
    let made: u64 = job.finish().lines().next().unwrap().parse().unwrap();
    let report = scratch.report();
    report.assert_whole();
    assert_eq!(report.hops[0].steps, made);
}

fn a_process_that_was_found_late_is_in_the_footer() {
    let scratch = Scratch::new();
    let job = Endless::with_dormant_tap(&scratch, "calls late");
    let tracer = scratch.attach(&format!("-p {} -d 600", job.pid()));
    fs::write(scratch.path("go"), "").unwrap();
    scratch.wait_for_steps();
    assert_eq!(tracer.interrupt(), Some(0));
    assert!(footer(&scratch).contains("first steps missing"), "{}", footer(&scratch));
    job.finish();
}

fn a_name_that_is_cut_inside_a_character_is_still_a_process() {
    let (scratch, name) = (Scratch::new(), "обучение_модели");
    fs::copy(driver::file("nccl-driver"), scratch.path(name)).unwrap();
    let mut command = scratch.program(scratch.path(name), "calls flood --rate 10000");
    let job = Endless::start(
        command.envs(scratch.tap_environment()).env("LD_LIBRARY_PATH", driver::file("mock")),
    );
    for words in ["doctor", "topo", "pin"] {
        succeeded(scratch.command(&format!("{words} -p {}", job.pid())).output().unwrap());
    }
    let (report, _) = scratch.record(&mut scratch.tracer(&format!("-p {} -d 0.2", job.pid())));
    assert!(report.hops[0].steps > 0);
    job.finish();
}

fn a_full_disk_keeps_the_old_trace() {
    let scratch = Scratch::new();
    let script = "mkdir small; mount -t tmpfs -o size=64k none small; echo old >small/job.trace; \
                  cat /dev/zero >small/filler; \"$0\" trace collective --force -o small/job.trace -- true; \
                  echo $?; ls small; cat small/job.trace";
    let (_, printed, said) =
        outcome(scratch.program("unshare", "--mount sh -c").args([script, commprobe()]));
    assert_eq!(printed, "1\nfiller\njob.trace\nold\n");
    assert!(said.contains("small/job.trace is as it was") && said.contains("No space"), "{said}");
}

fn a_killed_recorder_keeps_the_old_trace_and_leaves_only_what_is_worth_having() {
    let scratch = Scratch::new();
    fs::create_dir(scratch.path("run")).unwrap();
    fs::write(scratch.path("run/job.trace"), "old").unwrap();
    let files = || fs::read_dir(scratch.path("run")).unwrap().count();
    for expected in [1, 2] {
        let tracer = Background::start(
            &mut scratch.command("trace collective --force -o run/job.trace -- sleep 600"),
        );
        tracer.descendant("sleep");
        wait_for("the draft's name", || (files() == expected).then_some(()));
        tracer.signal(Signal::SIGKILL);
        drop(tracer);
        assert_eq!(
            (files(), fs::read(scratch.path("run/job.trace")).unwrap()),
            (expected, b"old".to_vec())
        );
    }
    let partial = succeeded(scratch.command("report run/job.trace.partial").output().unwrap());
    assert!(partial.lines().last().unwrap().contains("cut short"), "{partial}");
}
