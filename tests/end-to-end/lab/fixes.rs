//! Printed fixes that need cgroups or two nodes. Soft-RoCE's NIC is on node 0, with CPUs 0 and 1.

use std::fs;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::Duration;

use nix::sched::{sched_getaffinity, sched_setaffinity};
use nix::unistd::Pid;
use serde_json::Value;

use super::whole_job_verdicts::SoftwareNicAside;
use crate::native::pin::json;
use crate::support::fixes::{
    AT_LAUNCH, BOTH, Job, NOW, Patient, endless_transport, printed, warnings,
};
use crate::support::slurm::Slurm;
use crate::support::whole_job::list;
use crate::support::{Background, Scratch, needs, pin, succeeded};
use crate::workloads;

trials! {
    each_printed_fix_ends_its_finding [lab, workloads, witness, slurm],
    limits_without_a_fix_name_their_owner_and_a_quota_is_lifted [lab, workloads],
}

/// Each takes one to three minutes, so only `--thorough` goes beyond the first.
fn each_printed_fix_ends_its_finding() {
    let all = [
        a_far_proxy_is_brought_near_within_its_cpuset,
        a_far_proxy_is_brought_near_under_srun,
        far_buffers_are_brought_near,
        interrupts_are_escaped,
        balancing_is_switched_off,
        a_limit_on_locked_memory_is_lifted,
        two_ranks_proxies_get_cpus_of_their_own,
        a_proxy_that_is_moved_about_is_tied_down,
    ];
    all[..if needs::is_thorough() { all.len() } else { 1 }].iter().for_each(|cure| cure());
}

const WHOLE_JOB: &str = "nccl-job --rounds 0 --gate gate";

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
    let (_nic, (_, setting), arguments) =
        (SoftwareNicAside::on("8"), cgroup("partly-near", "1-2"), endless_transport(""));
    let patient = Patient {
        setting: &setting,
        leaves: Some(["remote-numa-memory", "leaves its pinned buffers far"]),
        ..Patient::new("remote-numa-cpu", "taskset -c 2", &arguments)
    };
    assert_eq!(patient.cure(&Scratch::new(), BOTH)[1], "taskset -c 1 COMMAND");
}

fn a_far_proxy_is_brought_near_under_srun() {
    let (_nic, slurm) = (SoftwareNicAside::on("8"), Slurm::start());
    let (launcher, arguments) =
        ("srun -c 4 --cpu-bind=map_cpu:2", format!("-n 1 {}", endless_transport("")));
    let patient = Patient {
        setting: &slurm.setting,
        ..Patient::new("remote-numa-cpu", launcher, &arguments)
    };
    assert!(patient.cure(&Scratch::new(), [AT_LAUNCH])[0].contains("map_ldom:0"));
}

fn far_buffers_are_brought_near() {
    let (_nic, arguments) = (SoftwareNicAside::on("8"), endless_transport(""));
    let patient = Patient::new("remote-numa-memory", "numactl --membind=1 -C 0", &arguments);
    assert!(patient.cure(&Scratch::new(), [AT_LAUNCH])[0].starts_with("numactl"));
}

/// Datagrams on loopback are received on the job's CPU.
fn interrupts_are_escaped() {
    const STEERING: &str = "/sys/class/net/lo/queues/rx-0/rps_cpus";
    let (_nic, scratch, arguments) =
        (SoftwareNicAside::on("8"), Scratch::new(), endless_transport(""));
    fs::write(STEERING, "1").unwrap();
    let _flood = Background::start(workloads::command(&scratch, "flood").arg("2"));
    let [_, at_launch] =
        Patient::new("irq-interference", "taskset -c 0", &arguments).cure(&scratch, BOTH);
    fs::write(STEERING, "0").unwrap();
    assert_eq!(at_launch, "taskset -c 1 COMMAND");
}

/// Its own fix outlasts the job, so there is no command for the next launch.
fn balancing_is_switched_off() {
    let (_nic, scratch, arguments) =
        (SoftwareNicAside::on("8"), Scratch::new(), endless_transport(""));
    let scanning = |[delay, least, most]: [u32; 3]| {
        let line = format!(
            "mkdir -p debug; mount -t debugfs none debug; cd debug/sched/numa_balancing
             echo {delay} >scan_delay_ms; echo {least} >scan_period_min_ms; echo {most} >scan_period_max_ms
             sysctl kernel.numa_balancing=1"
        );
        succeeded(scratch.program("unshare", "--mount sh -ec").arg(line).output().unwrap())
    };
    scanning([100, 10, 20]);
    Patient::new("numa-balancing", "taskset -c 0", &arguments).cure(&scratch, [NOW]);
    scanning([1000, 1000, 60_000]);
}

/// Root is exempt from the limit, unless it gives up that capability.
fn a_limit_on_locked_memory_is_lifted() {
    let witness = needs::built(needs::WITNESS);
    let arguments = format!("setpriv --bounding-set=-ipc_lock {} registering", witness.display());
    let (_nic, patient) =
        (SoftwareNicAside::on("8"), Patient::new("memlock-limit", "", &arguments));
    Patient { setting: "ulimit -l 64; taskset -cp 0 $$", ..patient }.cure(&Scratch::new(), BOTH);
}

/// Each rank's three busy threads share one CPU.
fn two_ranks_proxies_get_cpus_of_their_own() {
    let patient = Patient::new("narrow-binding", "taskset -c 0", WHOLE_JOB);
    let patient = Patient { setting: "touch gate", ranks: 2, seconds: 1.0, ..patient };
    assert!(patient.cure(&Scratch::new(), BOTH)[1].starts_with("NCCL_PROXY_CPUSET="));
}

/// As a load balancer would, it moves each of the proxies whose mask lets it.
fn trace_while_moving(job: &Job, scratch: &Scratch, seconds: f64) -> Value {
    let tasks = job
        .ranks
        .iter()
        .flat_map(|pid| procfs::process::Process::new(*pid as i32).unwrap().tasks().unwrap());
    let proxy = tasks
        .flatten()
        .find(|it| it.stat().unwrap().comm.starts_with("NCCL Progress"))
        .unwrap()
        .tid;
    let (mask, is_over) =
        (sched_getaffinity(Pid::from_raw(proxy)).unwrap(), AtomicBool::new(false));
    let cpus = Vec::from_iter((0..4).filter(|cpu| mask.is_set(*cpu).unwrap()));
    std::thread::scope(|scope| {
        scope.spawn(|| {
            for cpu in cpus.iter().cycle().take_while(|_| !is_over.load(Relaxed)) {
                pin(proxy as u32, *cpu);
                sched_setaffinity(Pid::from_raw(proxy), &mask).unwrap();
                std::thread::sleep(Duration::from_millis(1));
            }
        });
        let report = job.trace(scratch, seconds);
        is_over.store(true, Relaxed);
        report
    })
}

/// Only rank 0 is traced and fixed.
fn a_proxy_that_is_moved_about_is_tied_down() {
    let arguments = format!("{WHOLE_JOB} --meet-in $$ --only 0");
    let setting = format!(
        "touch gate; export NCCL_SET_THREAD_NAME=1; taskset -c 3 {WHOLE_JOB} --meet-in $$ --only 1 >/dev/null &
         taskset -cp 0-2 $$"
    );
    let patient = Patient::new("migration", "", &arguments);
    let patient = Patient { setting: &setting, seconds: 1.0, trace: trace_while_moving, ..patient };
    let [_, at_launch] = patient.cure(&Scratch::new(), BOTH);
    assert!(at_launch.starts_with("NCCL_PROXY_CPUSET=") && at_launch.contains(" taskset -c "));
}

fn limits_without_a_fix_name_their_owner_and_a_quota_is_lifted() {
    let (scratch, (folder, setting), arguments) =
        (Scratch::new(), cgroup("far", "2"), &endless_transport(""));
    let _nic = SoftwareNicAside::on("8");
    let patient = Patient { setting: &setting, ..Patient::new("", "", arguments) };
    let job = patient.start(&scratch, arguments);
    fs::write(format!("{folder}/cpu.max"), "30000 100000").unwrap();
    let doctor = json(&mut scratch.command(&format!("doctor -p {}", job.ranks[0])));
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
        warnings(&job.trace(&scratch, patient.seconds)).contains("cpu-throttling"),
        "{}",
        scratch.text()
    );
    succeeded(scratch.shell(&printed(&scratch.brief(), NOW)).output().unwrap());
    let _hog = workloads::spinner(&scratch, "hog", 2);
    let left = job.trace(&scratch, patient.seconds);
    let report = scratch.brief();
    assert_eq!(warnings(&left), ["cpu-contention", "remote-numa-cpu"].into(), "{report}");
    assert!(!report.contains("taskset") && !report.contains("commprobe pin"), "{report}");
    assert!(report.contains("owner of hog") && report.contains("Root can"), "{report}");
}
