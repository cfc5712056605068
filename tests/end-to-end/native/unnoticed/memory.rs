//! What the rings cost a job. The lab has the test under a memory limit.

use std::os::unix::fs::MetadataExt;

use nix::sys::signal::Signal;

use crate::support::driver::{self, Endless, traced};
use crate::support::{Scratch, wait_for};

trials! {
    a_thread_with_a_few_transfers_costs_a_few_pages [workloads],
    threads_that_come_and_go_reuse_their_rings [workloads],
    rings_grow_with_the_backlog_and_are_given_back [workloads],
    the_taps_set_up_is_booked_to_the_tracer [workloads, ebpf],
    no_file_size_limit_turns_the_tap_off [workloads],
}

fn a_thread_with_a_few_transfers_costs_a_few_pages() {
    let (report, kilobytes) = traced(&Scratch::new(), "", "", "calls crowd 16");
    assert_eq!(report.totals(), "160 1280\n");
    assert!(kilobytes.trim().parse::<u32>().unwrap() <= 16 * 16, "{kilobytes}");
}

fn threads_that_come_and_go_reuse_their_rings() {
    let (report, _) = traced(&Scratch::new(), "--probe tap", "", "calls threads 10000");
    assert_eq!(report.counts(), [("sender-ack", 10_000, 80_000)]);
}

fn rings_grow_with_the_backlog_and_are_given_back() {
    let scratch = Scratch::new();
    let job = Endless::with_dormant_tap(&scratch, "calls flood --rate 200000");
    let rings = driver::rings_of(job.pid());
    let wait_until = |what, holds: fn(u64) -> bool| {
        wait_for(what, || holds(rings.metadata().unwrap().blocks() / 2).then_some(()));
    };
    for end in [Signal::SIGINT, Signal::SIGKILL] {
        let tracer = scratch.attach(&format!("-p {} -d 600", job.pid()));
        wait_until("the first records", |kilobytes| kilobytes > 64);
        tracer.signal(Signal::SIGSTOP);
        wait_until("the rings to grow", |kilobytes| kilobytes > 8000);
        if end == Signal::SIGINT {
            tracer.signal(Signal::SIGCONT);
            wait_until("the rings to shrink", |kilobytes| kilobytes < 6000);
        }
        tracer.signal(end);
        wait_until("the rings to go", |kilobytes| kilobytes < 128);
    }
    job.finish();
}

fn the_taps_set_up_is_booked_to_the_tracer() {
    let scratch = Scratch::new();
    // Each child does little else, and each step of the second job is a thread's first.
    let (report, _) = traced(&scratch, "", "", "calls children 20");
    assert!(report.capture.overhead_percent.unwrap() > 50.0, "{:?}", report.capture);
    let (report, _) = traced(&scratch, "", "", "calls threads 50");
    let proxies = report.threads.iter().filter(|thread| thread.role == "proxy");
    assert_eq!(
        proxies.filter(|it| it.scheduling.as_ref().unwrap().lost_ns["tracer"] > 0).count(),
        50
    );
}

fn no_file_size_limit_turns_the_tap_off() {
    let scratch = Scratch::new();
    for bytes in [0, 1 << 20, 50_000_000] {
        let mut tracer = scratch.tracer(&format!("--probe tap -- prlimit --fsize={bytes}"));
        let (report, _) = scratch.record(driver::add_to(&mut tracer, "", "calls count 1000"));
        report.assert_whole();
        assert_eq!(report.counts(), [("sender-ack", 1000, 8000)], "{bytes}");
    }
    let mut limited = scratch.program("prlimit", "--fsize=0");
    let job = Endless::start(driver::add_to(
        limited.envs(scratch.tap_environment()),
        "",
        "calls flood --rate 10000",
    ));
    let (report, _) =
        scratch.record(&mut scratch.tracer(&format!("--probe tap -d 0.3 -p {}", job.pid())));
    assert!(report.hops[0].steps > 0 && report.capture.lost_events == 0);
    job.finish();
}
