//! Steps on TCP where the kernel has no tracepoint for a send.

use crate::native::other_paths::assert_steps_on_tcp;
use crate::support::late_job::{LateJob, Program};
use crate::support::whole_job::list;
use crate::support::{bench, wait_for};

trials! {
    open_mpi_has_steps_on_tcp [lab],
    a_slow_start_does_not_use_up_a_short_attach [lab],
}

fn open_mpi_has_steps_on_tcp() {
    let job = LateJob::start(Program::OpenMpiOnTcp(3000), 2);
    let _tracer = job.scratch.attach(&format!("-p {} -d 600 --budget 100%", job.group.pid()));
    // Under emulation, one rank gets its probes seconds before the other.
    wait_for("both ranks to be traced for most of the time", || {
        let report = job.scratch.json();
        let [first, second] = [0, 1].map(|rank| report["ranks"][rank]["calls"].as_u64());
        (2 * first?.min(second?) > first?.max(second?) + 40).then_some(())
    });
    assert_steps_on_tcp(&job.scratch.json(), None);
}

/// Under emulation, finding MPI's functions and loading the programs takes seconds.
fn a_slow_start_does_not_use_up_a_short_attach() {
    let job = LateJob::start(Program::OpenMpiOnTcp(3000), 2);
    let words = format!("-p {} -d 3 --no-stacks --budget 100%", job.group.pid());
    job.scratch.record(&mut job.scratch.tracer(&words));
    let report = bench::json(&mut job.scratch.command("report job.trace --steps"));
    let starts = list(&report, "steps").iter().map(|step| step["start_ns"].as_u64().unwrap());
    let seen_ns = starts.clone().max().unwrap_or(0) - starts.min().unwrap_or(0);
    eprint!("steps for {:.1} s. ", seen_ns as f64 / 1e9);
    assert!(seen_ns > 2_000_000_000, "{}", report["capture"]);
}
