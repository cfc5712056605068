//! What is said of whole NCCL jobs whose fault needs the lab. `--thorough` runs each 20 times.

use std::fs;

use crate::support::Scratch;
use crate::support::whole_job::{Waiting, assert_verdicts, list, verdict};

trials! {
    a_cpu_quota_is_the_first_finding [lab, workloads],
    a_far_node_is_reported [lab, workloads],
}

/// Keeps Soft-RoCE's workers off CPUs 0 and 1. A real NIC takes no rank's CPU, and these can take
/// more of it than the fault that is being tested.
pub struct SoftwareNicAside;

impl SoftwareNicAside {
    const WORKERS_CPUS: &str = "/sys/devices/virtual/workqueue/cpumask";

    pub fn new() -> Self {
        Self::on("c")
    }

    /// On the CPUs of this hexadecimal mask.
    pub fn on(mask: &str) -> Self {
        fs::write(Self::WORKERS_CPUS, mask).unwrap();
        Self
    }
}

impl Drop for SoftwareNicAside {
    fn drop(&mut self) {
        let _ = fs::write(Self::WORKERS_CPUS, "f");
    }
}

fn a_cpu_quota_is_the_first_finding() {
    let _nic = SoftwareNicAside::new();
    let cgroup = "/sys/fs/cgroup/rank";
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu").unwrap();
    fs::create_dir(cgroup).unwrap();
    assert_verdicts(1, 1, |run| {
        let (scratch, net) = (Scratch::new(), ["rxe", "socket"][run.number % 2]);
        let job = Waiting::start(
            &scratch,
            "",
            &format!("{} --net {net} --rounds 0 --cpus 0,1", run.words),
        );
        fs::write(
            format!("{cgroup}/cpu.max"),
            format!("{} 100000", 20_000 + 5000 * (run.number % 3)),
        )
        .unwrap();
        fs::write(format!("{cgroup}/cgroup.procs"), job.pids[&run.victim].to_string()).unwrap();
        let report = job.sample(&scratch, 3.0);
        let is_right = list(&report, "findings").first().is_some_and(|first| {
            let names_it = first["evidence"].as_str().unwrap().contains(cgroup);
            first["cause"] == "cpu-throttling" && first["rank"] == run.victim && names_it
        });
        is_right.then_some(()).ok_or_else(|| verdict(&report))
    });
}

/// The NIC is on node 0, which has CPUs 0 and 1.
fn a_far_node_is_reported() {
    assert_verdicts(1, 1, |run| {
        let (scratch, cpus) = (Scratch::new(), ["2,1", "0,3"][run.victim as usize]);
        let job = Waiting::start(
            &scratch,
            "",
            &format!("{} --net rxe --rounds 0 --cpus {cpus}", run.words),
        );
        let report = job.sample(&scratch, 3.0);
        let far = list(&report, "findings").iter().filter(|it| it["cause"] == "remote-numa-cpu");
        let is_right =
            Vec::from_iter(far.map(|it| it["rank"].as_u64())) == [Some(run.victim.into())];
        is_right.then_some(()).ok_or_else(|| verdict(&report))
    });
}
