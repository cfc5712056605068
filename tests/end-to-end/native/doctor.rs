//! `doctor` on this host, on made-up ones, and on running processes.

use std::fs::{self, File};
use std::process::Stdio;

use crate::support::doctor::Examination;
use crate::support::sysroot::Sysroot;
use crate::support::{Background, Scratch, driver, needs, pin, wait_for};

trials! {
    a_user_is_told_how_to_get_the_other_sources,
    root_has_the_kernels_sources [ebpf],
    a_critical_finding_sets_the_exit_code_unless_ignored,
    failing_to_check_has_its_own_exit_code,
    a_running_jobs_ranks_and_settings_are_checked [workloads],
    another_users_job_is_listed_as_not_checked [root],
    text_from_a_log_stays_text,
}

fn on(scratch: &Scratch, root: &Sysroot, words: &str) -> std::process::Command {
    scratch.command(&format!("doctor --sysroot {} {words}", root.path().display()))
}

fn a_user_is_told_how_to_get_the_other_sources() {
    let examination = Examination::of(&mut Scratch::new().unprivileged("doctor"));
    assert_eq!(examination.json["schema"], 1);
    assert_eq!(examination.source("sched")["state"], "off");
    assert!(examination.source("uprobe")["detail"].as_str().unwrap().contains("sudo"));
    assert_eq!(examination.source("marks")["state"], "on");
    assert!(examination.skipped("narrow-binding"));
}

fn root_has_the_kernels_sources() {
    let examination = Examination::of(&mut Scratch::new().command("doctor"));
    for name in ["sched", "irq", "uprobe", "tap"] {
        assert_eq!(examination.source(name)["state"], "on", "{name}");
    }
}

fn a_critical_finding_sets_the_exit_code_unless_ignored() {
    let (scratch, root) = (Scratch::new(), Sysroot::two_sockets());
    root.write("sys/class/infiniband/mlx5_7/ports/1/state", "1: DOWN");
    let unused = Examination::of(&mut on(&scratch, &root, ""));
    assert_eq!((unused.code, unused.summary().as_str()), (Some(0), "port-down info"));

    root.write("etc/nccl.conf", "NCCL_IB_HCA=mlx5,mlx5_7\n");
    let named = Examination::of(&mut on(&scratch, &root, ""));
    assert_eq!((named.code, named.summary().as_str()), (Some(3), "port-down critical"));
    for key in ["host", "rank", "pid", "tid", "culprit", "cost_ns"] {
        assert!(named.findings()[0].get(key).unwrap().is_null(), "{key}");
    }
    let ignored = Examination::of(&mut on(&scratch, &root, "--ignore port-down:mlx5_7"));
    assert_eq!((ignored.code, ignored.summary().as_str()), (Some(0), ""));
    assert_eq!(ignored.json["ignored"][0]["device"], "mlx5_7");

    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    assert_eq!(on(&scratch, &root, "").stdout(writer).status().unwrap().code(), Some(3));
}

fn failing_to_check_has_its_own_exit_code() {
    let scratch = Scratch::new();
    fs::write(scratch.path("notes"), "\nhello\n").unwrap();
    File::create(scratch.path("huge")).unwrap().set_len(17 << 30).unwrap();
    for (words, code, message) in [
        ("--log missing", 1, "No such file"),
        ("--log notes", 1, "line 2: "),
        ("--log huge", 1, "16 GiB"),
        ("--log -", 1, "empty"),
        ("--log - --from -", 1, "only one file"),
        ("--from notes", 1, "line 2: "),
        ("--sysroot .", 1, "holds sys"),
        ("-p 4194999", 1, "no such process"),
        ("--ignore port-dwon", 2, "port-down"),
    ] {
        let output = scratch.command(&format!("doctor {words}")).output().unwrap();
        let said = String::from_utf8(output.stderr).unwrap();
        assert!(output.status.code() == Some(code) && said.contains(message), "{words}: {said}");
    }
}

fn a_running_jobs_ranks_and_settings_are_checked() {
    let (scratch, cpu) = (Scratch::new(), needs::allowed_cpus()[0]);
    let root = Sysroot::new(&["0-4095", "4096-4099"]);
    root.gpu("0000:80:01.0/0000:81:00.0", 1);
    let script = "export LD_PRELOAD=$0; RANK=5 sleep 99 & RANK=6 NCCL_PROXY_CPUSET=4-7 tail -f /dev/null; true";
    let mut launcher = scratch.program("sh", "-c");
    let job = Background::start(launcher.arg(script).arg(driver::file("libnccl-2.27.5.so")));
    let [first, second] = ["sleep", "tail"].map(|name| job.descendant(name));
    pin(first, cpu);
    let examination = wait_for("both ranks to have their environment", || {
        let examination = Examination::of(&mut on(&scratch, &root, &format!("-p {}", job.pid())));
        (examination.json["host"]["pids"] == serde_json::json!([first, second]))
            .then_some(examination)
    });
    for (cause, rank, pid) in [
        ("narrow-binding", 5, first),
        ("empty-affinity", 5, first),
        ("proxy-cpuset-syntax", 6, second),
    ] {
        let finding = examination.finding(cause).unwrap();
        assert!(finding["rank"] == rank && finding["pid"] == pid, "{finding}");
    }
    let unranked = Background::start(&mut scratch.program("sleep", "99"));
    let both = Examination::of(&mut on(&scratch, &root, &format!("-p {first},{}", unranked.pid())));
    assert_eq!(both.json["host"]["pids"].as_array().unwrap().len(), 2);
}

fn another_users_job_is_listed_as_not_checked() {
    let scratch = Scratch::new();
    let job = Background::start(scratch.program("sleep", "99").env("NCCL_PROXY_CPUSET", "0-1"));
    let examination =
        Examination::of(&mut scratch.unprivileged(&format!("doctor -p {}", job.pid())));
    assert!(examination.finding("proxy-cpuset-syntax").is_none());
    assert!(examination.skipped("proxy-cpuset-syntax"));
    assert_ne!(examination.code, Some(1));
}

fn text_from_a_log_stays_text() {
    let scratch = Scratch::new();
    let log = "a:1:1 [0] NCCL INFO Using network \x1b]0;x\x07\u{202e}\n\
               a:1:1 [0] NCCL INFO Channel 00 : 0[0] -> 1[0] [send] via NET/`id`\x08/0\n";
    fs::write(scratch.path("log"), log).unwrap();
    let input = Stdio::from(File::open(scratch.path("log")).unwrap());
    let text =
        String::from_utf8(scratch.command("doctor --log -").stdin(input).output().unwrap().stdout)
            .unwrap();
    assert!(text.contains("1. no-gdr (warning): GPU0 on a: "), "{text}");
    assert!(
        !text.contains(['\x1b', '\x07', '\x08', '\u{202e}']) && !text.contains("`id`"),
        "{text}"
    );
    assert!(!text.contains("Sources"), "{text}");
}
