//! Printed fixes that need cgroups or two nodes. Soft-RoCE's NIC is on node 0, with CPUs 0 and 1.

use std::fs;

use super::whole_job_verdicts::SoftwareNicAside;
use crate::native::fixes::{Patient, endless_transport, printed, warnings};
use crate::native::pin::json;
use crate::support::whole_job::list;
use crate::support::{Scratch, succeeded};
use crate::workloads;

trials! {
    a_far_proxy_is_brought_near_within_its_cpuset [lab, workloads],
    limits_without_a_fix_name_their_owner_and_a_quota_is_lifted [lab, workloads],
}

const SECONDS: f64 = 0.5;

/// Gives its folder, and the line that enters it.
fn cgroup(name: &str, cpus: &str) -> (String, String) {
    let folder = format!("/sys/fs/cgroup/{name}");
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu +cpuset").unwrap();
    fs::create_dir(&folder).unwrap();
    fs::write(format!("{folder}/cpuset.cpus"), cpus).unwrap();
    let setting = format!("echo $$ >{folder}/cgroup.procs");
    (folder, setting)
}

fn a_far_proxy_is_brought_near_within_its_cpuset() {
    let (scratch, (_, setting), arguments) =
        (Scratch::new(), cgroup("partly-near", "1-2"), &endless_transport());
    let _nic = SoftwareNicAside::on("8");
    let patient = Patient {
        cause: "remote-numa-cpu",
        setting: &setting,
        launcher: "taskset -c 2",
        arguments,
        seconds: SECONDS,
    };
    assert_eq!(printed(&patient.cure(&scratch), "At launch:"), "taskset -c 1 COMMAND");
}

fn limits_without_a_fix_name_their_owner_and_a_quota_is_lifted() {
    let (scratch, (folder, setting), arguments) =
        (Scratch::new(), cgroup("far", "2"), &endless_transport());
    let _nic = SoftwareNicAside::on("8");
    let patient =
        Patient { cause: "", setting: &setting, launcher: "", arguments, seconds: SECONDS };
    let job = patient.start(&scratch, arguments);
    fs::write(format!("{folder}/cpu.max"), "30000 100000").unwrap();
    let doctor = json(&mut scratch.command(&format!("doctor -p {}", job.pid())));
    let fix = |cause: &str| {
        list(&doctor, "findings")
            .iter()
            .find(|it| it["cause"] == cause)
            .unwrap_or_else(|| panic!("{doctor:#}"))["fix"]
            .to_string()
    };
    let owner = format!("in {folder}/cpuset.cpus");
    assert!(
        fix("remote-numa-cpu").contains(&owner) && fix("cpu-throttling").contains("cpu.max"),
        "{doctor:#}"
    );

    assert!(
        warnings(&scratch, job.pid(), SECONDS).contains("cpu-throttling"),
        "{}",
        scratch.text()
    );
    succeeded(scratch.shell(&printed(&scratch.brief(), "Fix now:")).output().unwrap());
    let _hog = workloads::spinner(&scratch, "hog", 2);
    let left = warnings(&scratch, job.pid(), SECONDS);
    let report = scratch.brief();
    assert_eq!(Vec::from_iter(&left), ["cpu-contention", "remote-numa-cpu"], "{report}");
    assert!(!report.contains("taskset") && !report.contains("commprobe pin"), "{report}");
    assert!(report.contains("owner of hog") && report.contains("Root can"), "{report}");
    job.finish();
}
