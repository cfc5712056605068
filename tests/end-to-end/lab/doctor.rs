//! `doctor` on a real kernel with two NUMA nodes and an RDMA device, and no IOMMU.

use std::os::unix::process::CommandExt;

use crate::support::doctor::Examination;
use crate::support::{Background, NOBODY, Scratch, pin};

trials! {
    without_an_iommu_neither_acs_nor_translation_is_found [lab],
    a_jobs_binding_and_limit_are_found_until_the_fixes_are_run [lab],
}

fn without_an_iommu_neither_acs_nor_translation_is_found() {
    let scratch = Scratch::new();
    let set_balancing = |value| std::fs::write("/proc/sys/kernel/numa_balancing", value).unwrap();
    set_balancing("0");
    let off = Examination::of(&mut scratch.command("doctor"));
    set_balancing("1");
    let on = Examination::of(&mut scratch.command("doctor"));
    assert_eq!((off.code, off.summary().as_str()), (Some(0), ""));
    assert!(!off.skipped("acs-redirect") && !off.skipped("iommu-translation"));
    assert_eq!(on.summary(), "numa-balancing info");
    assert_eq!(on.source("sched")["state"], "on");
}

fn a_jobs_binding_and_limit_are_found_until_the_fixes_are_run() {
    let scratch = Scratch::new();
    let mut limited = scratch.program("prlimit", "--memlock=65536 sleep 600");
    // Only NCCL's proxy needs a second CPU, and doctor knows that library by its name.
    std::fs::copy("/lib/x86_64-linux-gnu/libm.so.6", scratch.path("libnccl.so.2")).unwrap();
    limited.env("LD_PRELOAD", scratch.path("libnccl.so.2"));
    let job = Background::start(limited.uid(NOBODY).gid(NOBODY));
    pin(job.descendant("sleep"), 3);
    let examine = || {
        Examination::of(
            &mut scratch.unprivileged(&format!("doctor -p {} --ignore numa-balancing", job.pid())),
        )
    };
    let before = examine();
    assert_eq!(before.summary(), "narrow-binding warning, memlock-limit warning");
    for finding in before.findings() {
        let now = finding["fix"].as_str().unwrap().lines().find(|step| step.starts_with("Fix now"));
        let command = now.unwrap().split('`').nth(1).unwrap().replace("sudo ", "");
        assert!(scratch.program("sh", "-c").arg(command).output().unwrap().status.success());
    }
    assert_eq!(examine().summary(), "");
}
