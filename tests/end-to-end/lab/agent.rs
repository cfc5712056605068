//! The agent with no target, on a host where every RDMA job is the test's own.

use super::verbs::server_and_client;
use crate::native::agent::Agent;
use crate::support::{Background, Scratch};

trials! {
    it_finds_an_rdma_job_that_starts_later [lab],
}

fn it_finds_an_rdma_job_that_starts_later() {
    let scratch = Scratch::new();
    let agent = Agent::start(&scratch, "");
    let mut shell = scratch.program("sh", "-c");
    shell.arg(server_and_client("ibv_rc_pingpong -g 1 -n 100000000 -s 64"));
    let job = Background::start(shell.envs(scratch.tap_environment()).env("SLURM_JOB_ID", "41"));
    agent.wait_until("alpha_seconds_count{slurm_job=\"41\"", |steps| steps > 0.0);
    assert_eq!(agent.value("source=\"uprobe\""), Some(0.0));
    drop(job);
    agent.wait_until("commprobe_jobs", |jobs| jobs == 0.0);
    agent.terminate();
}
