//! Pinning real threads, and taking it back.

use std::collections::BTreeMap;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::{Command, Stdio};

use nix::sys::signal::Signal;
use serde_json::Value;

use super::command_line::outcome;
use crate::support::driver::{Endless, transport};
use crate::support::needs::allowed_cpus;
use crate::support::whole_job::Waiting;
use crate::support::{Background, NOBODY, Scratch, pin, succeeded, wait_for};
use crate::workloads;

trials! {
    a_starved_proxy_recovers_and_every_mask_is_restored [workloads, ebpf, two_cpus],
    a_passing_task_does_not_rule_a_cpu_out [workloads, ebpf, two_cpus],
    verify_keeps_a_good_change [workloads, ebpf, two_cpus],
    verify_undoes_a_bad_change [workloads, ebpf, two_cpus],
    ctrl_c_during_verify_undoes_the_change [workloads, ebpf, two_cpus],
    a_user_needs_no_root_and_can_undo_what_root_applied [root, two_cpus],
    a_child_that_inherited_a_pinned_mask_is_restored [two_cpus],
    another_users_job_is_refused [root],
    a_busy_thread_is_not_taken_for_the_proxy [workloads, root, two_cpus],
    mistakes_are_explained,
}

const ENDLESS: &str = "--collectives 0 --spin";

/// Of each of the process's threads.
pub fn masks(pid: u32) -> BTreeMap<String, String> {
    let mask = |task: fs::DirEntry| {
        let status = fs::read_to_string(task.path().join("status")).unwrap();
        let list = status.lines().find_map(|line| line.strip_prefix("Cpus_allowed_list:"));
        (task.file_name().into_string().unwrap(), list.unwrap().trim().to_owned())
    };
    fs::read_dir(format!("/proc/{pid}/task")).unwrap().flatten().map(mask).collect()
}

pub fn main_mask(pid: u32) -> String {
    masks(pid)[&pid.to_string()].clone()
}

#[track_caller]
pub fn json(command: &mut Command) -> Value {
    serde_json::from_str(&succeeded(command.arg("--json").output().unwrap())).unwrap()
}

/// A job without the tap, whose proxy shares its one CPU with a busy loop.
fn starved(scratch: &Scratch) -> (Endless, Background) {
    let job = Endless::plain(scratch, &transport("2.27.5", ENDLESS));
    pin(job.pid(), allowed_cpus()[0]);
    (job, workloads::spinner(scratch, "data_loader", allowed_cpus()[0]))
}

fn a_starved_proxy_recovers_and_every_mask_is_restored() {
    let scratch = Scratch::new();
    let (job, _hog) = starved(&scratch);
    let (pid, original) = (job.pid(), masks(job.pid()));
    let run = |words: String| succeeded(scratch.command(&words).output().unwrap());
    let before = json(&mut scratch.command(&format!("trace collective -p {pid} -d 1 -o before")));
    let finding = &before["findings"][0];
    assert!(
        finding["cause"] == "cpu-contention" && finding["culprit"] == "data_loader",
        "{finding}"
    );

    let plan = json(&mut scratch.command(&format!("pin -p {pid}")));
    let proxy = &plan["proxies"][0];
    assert!(proxy["tid"] == pid && proxy["found_by"] == "recording", "{plan}");
    assert!(proxy["leaves_mask"] == true && masks(pid) == original, "{plan}");

    let applied = succeeded(scratch.fix_now(finding).output().unwrap());
    assert_ne!(masks(pid), original, "{applied}");
    assert!(applied.contains(&format!("NCCL_PROXY_CPUSET={}", main_mask(pid))), "{applied}");
    run(format!("trace collective -p {pid} -d 1 -o after"));
    let diff = json(&mut scratch.command("diff before after"));
    let stalled = &diff["threads"][0]["stalled_share"];
    // Windows show too little of its progress for a verdict on the whole job.
    assert!(diff["verdict"] == "too-little-data" && stalled["verdict"] == "better", "{diff}");
    let (code, text, _) = outcome(&mut scratch.command("diff after before"));
    assert!(code == 3 && text.contains("progress is unseen"), "{text}");

    // A second plan must not take the place of the original masks.
    pin(pid, allowed_cpus()[0]);
    run(format!("pin -p {pid} --apply"));
    run(format!("pin -p {pid} --undo"));
    assert_eq!(masks(pid), original);
    let (code, _, stderr) = outcome(&mut scratch.command(&format!("pin -p {pid} --undo")));
    assert!(code == 1 && stderr.contains("nothing to undo"), "{stderr}");
    job.finish();
}

fn a_passing_task_does_not_rule_a_cpu_out() {
    let scratch = Scratch::new();
    let (job, _hog) = starved(&scratch);
    let original = masks(job.pid());
    let others = allowed_cpus().into_iter().skip(1);
    let passing = Vec::from_iter(others.map(|cpu| workloads::spinner(&scratch, "passing", cpu)));
    let mut apply = scratch.command(&format!("pin -p {} --apply", job.pid()));
    let mut apply = Background::start_with(&mut apply, Stdio::piped());
    let mut said = BufReader::new(apply.0.stderr.take().unwrap()).lines();
    assert!(said.any(|line| line.unwrap().contains("watching for longer")));
    drop(passing);
    assert!(apply.0.wait().unwrap().success() && masks(job.pid()) != original);
    job.finish();
}

fn verify_keeps_a_good_change() {
    let scratch = Scratch::new();
    let (job, _hog) = starved(&scratch);
    let original = masks(job.pid());
    let result = json(&mut scratch.command(&format!("pin -p {} --verify", job.pid())));
    assert!(result["outcome"] == "applied" && masks(job.pid()) != original, "{result}");
    // One burst of other work widens this measure's interval beyond a verdict.
    let stalled =
        |side| result["verification"]["threads"][0]["stalled_share"][side].as_f64().unwrap();
    assert!(stalled("after") < stalled("before") / 2.0, "{result}");
    job.finish();
}

fn verify_undoes_a_bad_change() {
    let scratch = Scratch::new();
    let job = Endless::plain(&scratch, &transport("2.27.5", ENDLESS));
    let (pid, original) = (job.pid(), masks(job.pid()));
    let mut verify = scratch.command(&format!("pin -p {pid} --verify -d 2"));
    let verify = verify.stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    let cpu = wait_for("the proxy to be pinned", || main_mask(pid).parse().ok());
    let _hog = workloads::spinner(&scratch, "newcomer", cpu);
    let output = verify.wait_with_output().unwrap();
    let text = String::from_utf8(output.stdout).unwrap();
    assert!(output.status.code() == Some(3) && text.contains("was undone"), "{text}");
    assert_eq!(masks(pid), original);
    job.finish();
}

fn ctrl_c_during_verify_undoes_the_change() {
    let scratch = Scratch::new();
    let (job, _hog) = starved(&scratch);
    let (pid, original) = (job.pid(), masks(job.pid()));
    let verify = Background::start(&mut scratch.command(&format!("pin -p {pid} --verify -d 1")));
    wait_for("the proxy to be pinned", || (masks(pid) != original).then_some(()));
    assert_eq!(verify.interrupt(), Some(1));
    assert_eq!(masks(pid), original);
    job.finish();
}

fn a_user_needs_no_root_and_can_undo_what_root_applied() {
    let scratch = Scratch::new();
    let mut busy = scratch.program("sh", "-c");
    let job = Background::start(busy.arg("while :; do :; done").uid(NOBODY).gid(NOBODY));
    let (pid, original) = (job.pid(), masks(job.pid()));
    let apply = format!("pin -p {pid} --apply");
    for mut command in [scratch.command(&apply), scratch.unprivileged(&apply)] {
        let result = json(&mut command);
        assert!(result["proxies"][0]["found_by"] == "load" && masks(pid) != original, "{result}");
        json(&mut scratch.unprivileged(&format!("pin -p {pid} --undo")));
        assert_eq!(masks(pid), original);
    }
    let (code, _, stderr) = outcome(&mut scratch.unprivileged(&format!("pin -p {pid} --verify")));
    assert!(code == 1 && stderr.contains("cannot verify") && masks(pid) == original, "{stderr}");
}

fn a_child_that_inherited_a_pinned_mask_is_restored() {
    let scratch = Scratch::new();
    let script = "trap 'sleep 100 &' USR1; while :; do :; done";
    let job = Background::start(scratch.program("sh", "-c").arg(script));
    let original = main_mask(job.pid());
    json(&mut scratch.command(&format!("pin -p {} --apply", job.pid())));
    job.signal(Signal::SIGUSR1);
    let child = job.descendant("sleep");
    assert_ne!(main_mask(child), original);
    json(&mut scratch.command(&format!("pin -p {} --undo", job.pid())));
    assert_eq!([main_mask(job.pid()), main_mask(child)], [original.clone(), original]);
}

fn another_users_job_is_refused() {
    let scratch = Scratch::new();
    let job = Background::start(workloads::command(&scratch, "spin").arg("job"));
    let original = masks(job.pid());
    for flag in [&format!("--thread {} --apply", job.pid()), "--undo"] {
        let (code, _, stderr) =
            outcome(&mut scratch.unprivileged(&format!("pin -p {} {flag}", job.pid())));
        assert!(
            code == 1 && stderr.contains("not permitted") && stderr.contains("sudo"),
            "{stderr}"
        );
    }
    assert_eq!(masks(job.pid()), original);
}

/// Without root and without the tap, nothing shows which of a rank's busy threads is NCCL's proxy.
fn a_busy_thread_is_not_taken_for_the_proxy() {
    let scratch = Scratch::new();
    let job = Waiting::start_by(&mut scratch.program("env", ""), "--rounds 0");
    job.begin(&scratch);
    let (pid, original) = (job.pids[&0], masks(job.pids[&0]));
    let (code, _, stderr) = outcome(&mut scratch.unprivileged(&format!("pin -p {pid}")));
    assert!(code == 1 && stderr.contains("--thread"), "{stderr}");
    let plan = json(&mut scratch.unprivileged(&format!("pin -p {pid} --thread {pid}")));
    assert!(plan["proxies"][0]["tid"] == pid && plan["proxies"][0]["found_by"] == "user", "{plan}");
    assert_eq!(masks(pid), original);
}

fn mistakes_are_explained() {
    let scratch = Scratch::new();
    let idle = Background::start(&mut scratch.program("sleep", "100"));
    for (words, expected, cause) in [
        ("pin".to_owned(), 2, "--pid"),
        (format!("pin -p {} --apply --undo", idle.pid()), 2, "cannot be used with"),
        ("pin -p 99999999".to_owned(), 1, "no such process"),
        (format!("pin -p {} --undo", idle.pid()), 1, "nothing to undo"),
        (format!("pin -p {} --apply", idle.pid()), 1, "found no proxy"),
        (format!("pin -p {} --thread 1", idle.pid()), 1, "has no thread 1"),
    ] {
        let (code, _, stderr) = outcome(&mut scratch.command(&words));
        assert!(code == expected && stderr.contains(cause), "{words}: {stderr}");
    }
}
