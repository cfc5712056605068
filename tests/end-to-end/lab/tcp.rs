//! Steps on TCP where the kernel has no tracepoint for a send.

use crate::native::other_paths::assert_steps_on_tcp;
use crate::support::late_job::{LateJob, Program};

trials! {
    open_mpi_has_steps_on_tcp [lab],
}

fn open_mpi_has_steps_on_tcp() {
    let job = LateJob::start(Program::OpenMpiOnTcp(3000), 2);
    let _tracer = job.scratch.attach(&format!("-p {} --budget 100%", job.group.pid()));
    let steps = || job.scratch.json()["hops"][1]["steps"].as_u64().filter(|steps| *steps > 20);
    crate::support::wait_for("the first steps", steps);
    assert_steps_on_tcp(&job.scratch.json(), None);
}
