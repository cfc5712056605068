//! Causes that need a second NUMA node, or a machine whose settings may be changed.

use std::fs;
use std::io::Write;
use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use crate::support::{Background, Scratch, pin, succeeded, wait_for};
use crate::workloads;

trials! {
    migrations_between_nodes_are_told_apart [lab],
    a_cpu_quota_shows_as_throttled [lab],
    a_cpu_that_goes_offline_moves_the_job_and_loses_nothing [lab],
    a_stranger_with_a_reused_pid_is_not_traced [lab],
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
    assert!(text.contains("CPU quota of 0.20 CPUs"), "{text}");

    // The job has no network hop, and its finding's fix works as printed. The guest's root needs no sudo.
    let mut finding = scratch.json()["findings"][0].take();
    assert!(finding["cause"] == "cpu-throttling" && finding["tid"] == job.pid(), "{finding:#}");
    finding["fix"] = finding["fix"].as_str().unwrap().replace("sudo ", "").into();
    succeeded(scratch.fix_now(&finding).output().unwrap());
    assert_eq!(fs::read_to_string("/sys/fs/cgroup/quota/cpu.max").unwrap(), "max 100000\n");
}

fn a_cpu_that_goes_offline_moves_the_job_and_loses_nothing() {
    let scratch = Scratch::new();
    let job = workloads::spinner(&scratch, "job", 3);
    let tracer = scratch.attach(&format!("-p {} -d 60 --probe sched", job.pid()));
    for state in ["0", "1"] {
        fs::write("/sys/devices/system/cpu/cpu3/online", state).unwrap();
        sleep(Duration::from_millis(200));
    }
    for cpu in [0, 3] {
        pin(job.pid(), cpu);
        sleep(Duration::from_millis(200));
    }
    assert_eq!(tracer.interrupt(), Some(0));
    let report = scratch.report();
    report.assert_whole();
    assert!(report.thread(job.pid()).migrations >= Some(2), "{:?}", report.threads);
}

fn a_stranger_with_a_reused_pid_is_not_traced() {
    let scratch = Scratch::new();
    let mut shell = scratch.program("sh", "-c");
    shell.arg("read go; sh -c 'echo $$ > pid.new'; mv pid.new pid; read end").stdin(Stdio::piped());
    let mut job = Background::start(&mut shell);
    let tracer = scratch.attach(&format!("-p {} -d 60 --probe sched", job.pid()));
    job.0.stdin.as_mut().unwrap().write_all(b"go\n").unwrap();
    let pid: u32 =
        wait_for("its child", || fs::read_to_string(scratch.path("pid")).ok()?.trim().parse().ok());
    let _stranger = wait_for("the pid to come again", || {
        fs::write("/proc/sys/kernel/ns_last_pid", (pid - 1).to_string()).unwrap();
        Some(workloads::spinner(&scratch, "stranger", 0)).filter(|it| it.pid() == pid)
    });
    for cpu in (0..40).map(|turn| turn % 2) {
        pin(pid, cpu);
        sleep(Duration::from_millis(10));
    }
    assert_eq!(tracer.interrupt(), Some(0));
    let report = scratch.report();
    report.assert_whole();
    assert!(report.threads.iter().all(|it| it.migrations < Some(20)), "{:?}", report.threads);
}
