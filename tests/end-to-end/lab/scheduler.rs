//! Causes that need a second NUMA node or a cgroup of their own.

use std::fs;
use std::thread::sleep;
use std::time::Duration;

use crate::support::{Scratch, pin, succeeded};
use crate::workloads;

trials! {
    migrations_between_nodes_are_told_apart [lab],
    a_cpu_quota_shows_as_throttled [lab],
}

fn migrations_between_nodes_are_told_apart() {
    let scratch = Scratch::new();
    let job = workloads::spinner(&scratch, "job", 0);
    let tracer = scratch.attach(&format!("-p {} -d 60 --probe sched", job.pid()));
    for cpu in [1, 2, 3, 0, 1] {
        pin(job.pid(), cpu);
        sleep(Duration::from_millis(100));
    }
    assert_eq!(tracer.interrupt(), Some(0));
    let report = scratch.report();
    let thread = report.thread(job.pid());
    assert_eq!((thread.migrations, thread.cross_node_migrations), (Some(5), Some(2)));
    assert!(thread.scheduling.as_ref().unwrap().lost_ns["irq"] > 0);
}

fn a_cpu_quota_shows_as_throttled() {
    let scratch = Scratch::new();
    let job = workloads::spinner(&scratch, "job", 0);
    fs::write("/sys/fs/cgroup/cgroup.subtree_control", "+cpu").unwrap();
    fs::create_dir("/sys/fs/cgroup/quota").unwrap();
    fs::write("/sys/fs/cgroup/quota/cpu.max", "20000 100000").unwrap();
    fs::write("/sys/fs/cgroup/quota/cgroup.procs", job.pid().to_string()).unwrap();
    let (report, text) =
        scratch.record(&mut scratch.tracer(&format!("-p {} -d 2 --probe sched", job.pid())));
    let times = report.thread(job.pid()).scheduling.as_ref().unwrap();
    assert!(times.lost_ns["throttled"] > times.stalled_ns / 2, "{times:?}");
    assert!(text.contains("its CPU quota"), "{text}");

    // The job has no network hop, and its finding's fix works as printed. The guest's root needs no sudo.
    let mut finding = scratch.json()["findings"][0].take();
    assert!(finding["cause"] == "cpu-throttling" && finding["tid"] == job.pid(), "{finding:#}");
    finding["fix"] = finding["fix"].as_str().unwrap().replace("sudo ", "").into();
    succeeded(scratch.fix_now(&finding).output().unwrap());
    assert_eq!(fs::read_to_string("/sys/fs/cgroup/quota/cpu.max").unwrap(), "max 100000\n");
}
