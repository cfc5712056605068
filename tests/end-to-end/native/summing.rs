//! A job that outruns its recorder sums its steps, and neither a step nor a fault goes uncounted.

use std::thread::sleep;
use std::time::Duration;

use nix::sys::signal::Signal;
use serde_json::Value;

use super::nccl::SHAPES;
use crate::support::driver::{self, Endless, NCCL_VERSIONS, transport};
use crate::support::whole_job::{
    Run, Waiting, assert_verdicts, has_no_false_warning, list, names_the_hog, verdict,
};
use crate::support::{Scratch, needs};
use crate::workloads;

trials! {
    a_job_that_outruns_the_recorder_loses_no_step [workloads],
    real_nccl_is_summed_as_it_is_recorded [workloads],
    a_failed_completion_is_found_while_summing [workloads],
    a_slow_port_is_found_and_priced_while_summing [workloads, two_cpus],
    a_busy_task_is_the_first_finding_while_summing [workloads, ebpf, two_cpus],
    a_healthy_job_gets_no_false_warning_while_summing [workloads, ebpf, two_cpus],
}

/// Whatever this machine's speed, the recorder falls behind: it is stopped for a second.
fn a_job_that_outruns_the_recorder_loses_no_step() {
    const ROUNDS: u64 = 12_000;
    let scratch = Scratch::new();
    let mut tracer = scratch.tracer("--probe tap -- sh -c");
    tracer.arg("(sleep 0.3; kill -STOP $PPID; sleep 1; kill -CONT $PPID) & \"$0\" \"$@\"; wait");
    let words = format!("all-to-all --ranks 3 --rounds {ROUNDS} --within 1500ms");
    let (report, _) = scratch.record(driver::add_to(&mut tracer, "", &words));
    report.assert_whole();
    assert!(report.has_notice("summed") && report.hops.len() == 12, "{:?}", report.counts());
    for hop in &report.hops {
        assert!(hop.steps == 8 * ROUNDS && hop.summed_steps > 0 && hop.timed_steps > 0, "{hop:?}");
        assert!(hop.basis == "receiver-only" || hop.bytes == hop.steps << 17, "{hop:?}");
    }
}

/// NCCL on the mock is too slow to outrun anything, so the test moves its deadline into the past.
fn real_nccl_is_summed_as_it_is_recorded() {
    let scratch = Scratch::new();
    for (name, settings, flags) in SHAPES {
        for hidden in ["", "mock_1"] {
            let flags = format!("{flags} --collectives 0 --depth 4 --receiver-device 1 --plugin 4");
            let (words, settings) =
                (transport(NCCL_VERSIONS[2], &flags), format!("{settings} MOCK_HIDDEN={hidden}"));
            let mut tracer = scratch.tracer("--probe tap --");
            let job = Endless::start(driver::add_to(&mut tracer, &settings, &words));
            let rings = driver::rings_of(job.launched());
            for _ in 0..10 {
                sleep(Duration::from_millis(17));
                driver::start_summing(&rings);
            }
            let sent = job.finish().lines().next().unwrap().to_owned();
            let report = scratch.report();
            report.assert_whole();
            let ([hop], (steps, bytes)) = (&report.hops[..], sent.split_once(' ').unwrap()) else {
                panic!("{name}: {:?}", report.counts())
            };
            // Summing can end between two pieces of a step, with nothing to tell whose they are.
            let doubt = u64::from(name == "split_queue_pairs");
            let is_right = hop.steps.abs_diff(steps.parse().unwrap()) <= doubt;
            assert!(is_right && hop.bytes.to_string() == bytes, "{name} {hidden}: {sent}, {hop:?}");
            assert!(hop.summed_steps > 0 && hop.timed_steps > 0, "{name}");
            assert!(!report.has_notice("hidden-collectives"), "{:?}", report.notices);
        }
    }
}

fn a_failed_completion_is_found_while_summing() {
    let scratch = Scratch::new();
    let job = Endless::with_dormant_tap(&scratch, "calls fail");
    let mut tracer = scratch.attach(&format!("-p {} --probe tap", job.pid()));
    scratch.wait_for_steps();
    tracer.signal(Signal::SIGSTOP);
    sleep(Duration::from_millis(20));
    driver::start_summing(&driver::rings_of(job.pid()));
    sleep(Duration::from_millis(50));
    job.finish();
    tracer.signal(Signal::SIGCONT);
    tracer.0.wait().unwrap();
    let report = scratch.json();
    assert!(summed_share(&report) > 0.0, "{}", scratch.text());
    scratch.assert_opens_with("completion-error, critical");
}

fn summed_share(report: &Value) -> f64 {
    let sum = |key| list(report, "hops").iter().filter_map(|hop| hop[key].as_f64()).sum::<f64>();
    sum("summed_steps") / sum("steps")
}

/// The in-memory port is busy throughout. At a quarter of its rate, it loses three quarters of the time.
fn a_slow_port_is_found_and_priced_while_summing() {
    let lost_share = |picoseconds_per_byte: u32| {
        let scratch = Scratch::new();
        let settings =
            format!("NCCL_IB_HCA=fast_0 MOCK_PICOSECONDS_PER_BYTE={picoseconds_per_byte}");
        let flags = "--collectives 0 --spin --sizes 524288 --channels 7 --depth 2";
        let mut command = scratch.program("env", "");
        command.envs(scratch.tap_environment());
        let job =
            Endless::start(driver::add_to(&mut command, &settings, &transport("2.27.5", flags)));
        let mut tracer = scratch.tracer(&format!("-p {} --probe tap -d 1.5", job.pid()));
        let period = std::time::Duration::from_millis(15);
        driver::while_summing_every(period, [job.pid()], || scratch.record(&mut tracer));
        job.finish();
        let report = scratch.json();
        assert!(summed_share(&report) > 0.05, "{}", scratch.text());
        let slow = list(&report, "findings").iter().find(|it| it["cause"] == "slow-link")?;
        Some((slow["cost_share"].as_f64()?, scratch.text()))
    };
    if let Some((_, report)) = lost_share(20) {
        panic!("{report}");
    }
    let (share, _) = lost_share(80).unwrap();
    eprint!("{share:.2} of the time ");
    assert!((0.3..=1.0).contains(&share), "{share}");
}

fn summed_sample(scratch: &Scratch, run: &Run, flags: &str) -> Value {
    let device = ["mock_0", "fast_0"][run.number % 2];
    let words = format!("{} --net mock --rounds 0 {flags}", run.words);
    let job = Waiting::start(scratch, &format!("NCCL_IB_HCA={device}"), &words);
    let report = driver::while_summing(job.pids.values().copied(), || job.sample(scratch, 1.5));
    assert!(summed_share(&report) > 0.0, "{}", scratch.text());
    report
}

fn a_busy_task_is_the_first_finding_while_summing() {
    assert_verdicts(2, 1, |run| {
        let (scratch, cpus) = (Scratch::new(), needs::allowed_cpus());
        let _hog = workloads::spinner(&scratch, "hog", cpus[run.victim as usize]);
        let report = summed_sample(&scratch, run, &format!("--cpus {},{}", cpus[0], cpus[1]));
        names_the_hog(&report, run)
    });
}

fn a_healthy_job_gets_no_false_warning_while_summing() {
    assert_verdicts(2, 0, |run| {
        let report = summed_sample(&Scratch::new(), run, "");
        has_no_false_warning(&report).then_some(()).ok_or_else(|| verdict(&report))
    });
}
