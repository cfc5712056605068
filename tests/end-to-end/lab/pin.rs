//! Plans on two nodes. Soft-RoCE's NIC is on node 0, with CPUs 0 and 1.

use std::fs;

use crate::native::pin::{json, main_mask, masks};
use crate::support::driver::{Endless, transport};
use crate::support::{Scratch, needs, pin};

trials! {
    a_far_proxy_goes_to_the_nics_node_as_far_as_its_cpuset_allows [lab, workloads],
}

fn a_far_proxy_goes_to_the_nics_node_as_far_as_its_cpuset_allows() {
    let scratch = Scratch::new();
    let job = Endless::with_dormant_tap(&scratch, &transport("2.21.5", "--collectives 0"));
    let (pid, group) = (job.pid(), "/sys/fs/cgroup/pinned");
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpuset").unwrap();
    fs::create_dir(group).unwrap();
    fs::write(format!("{group}/cgroup.procs"), pid.to_string()).unwrap();
    let all = [("2-3", &["2", "3"][..]), ("1-3", &["1"]), ("0-3", &["0", "1"])];
    // `lab::fixes` moves a proxy within a cpuset too.
    for (cpuset, expected) in all.into_iter().take(if needs::is_thorough() { 3 } else { 1 }) {
        fs::write(format!("{group}/cpuset.cpus"), cpuset).unwrap();
        pin(pid, 3);
        let original = masks(pid);
        let result = json(&mut scratch.command(&format!("pin -p {pid} --apply")));
        let proxy = &result["proxies"][0];
        assert!(proxy["cpuset"] == cpuset && proxy["near"]["device"] == "rxe0", "{result}");
        assert!(expected.contains(&main_mask(pid).as_str()), "{result}");
        if result["outcome"] == "applied" {
            json(&mut scratch.command(&format!("pin -p {pid} --undo")));
        }
        assert_eq!(masks(pid), original);
    }
    job.finish();
    fs::remove_dir(group).unwrap();
}
