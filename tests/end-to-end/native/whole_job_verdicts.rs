//! What is said of whole NCCL jobs whose fault is known. `--thorough` runs each 20 times.

use crate::support::whole_job::{
    Run, Waiting, assert_verdicts, has_no_false_warning, list, names_the_hog, verdict,
};
use crate::support::{Scratch, needs};
use crate::workloads;

trials! {
    a_busy_task_is_the_first_finding [workloads, ebpf, two_cpus],
    a_healthy_job_gets_no_false_warning [workloads, ebpf, two_cpus],
}

/// On sockets and on both of the in-memory ports, in turn.
fn start(scratch: &Scratch, run: &Run, flags: &str) -> Waiting {
    let (net, device) =
        [("socket", ""), ("mock", "mock_0"), ("socket", ""), ("mock", "fast_0")][run.number % 4];
    let words = format!("{} --net {net} --rounds 0 {flags}", run.words);
    Waiting::start(scratch, &format!("NCCL_IB_HCA={device}"), &words)
}

fn a_busy_task_is_the_first_finding() {
    assert_verdicts(4, 1, |run| {
        let (scratch, cpus) = (Scratch::new(), needs::allowed_cpus());
        let job = start(&scratch, run, &format!("--cpus {},{}", cpus[0], cpus[1]));
        let _hog = workloads::spinner(&scratch, "hog", cpus[run.victim as usize]);
        names_the_hog(&job.sample(&scratch, 1.5), run)
    });
}

fn a_healthy_job_gets_no_false_warning() {
    assert_verdicts(4, 0, |run| {
        let scratch = Scratch::new();
        let report = start(&scratch, run, &format!("--ranks {}", 2 + run.number % 3 / 2))
            .sample(&scratch, 1.5);
        let is_right = !list(&report, "hops").is_empty() && has_no_false_warning(&report);
        is_right.then_some(()).ok_or_else(|| verdict(&report))
    });
}
