//! Steps on TCP where the kernel has no tracepoint for a send.

use crate::native::other_paths::assert_steps_on_tcp;
use crate::support::late_job::{LateJob, Program};
use crate::support::wait_for;

trials! {
    open_mpi_has_steps_on_tcp [lab],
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
