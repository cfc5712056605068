//! Messages, exit codes, and what a launched command keeps.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::process::Command;

use nix::sys::signal::Signal;

use crate::support::{Background, Scratch, wait_for};
use crate::workloads;

trials! {
    a_launched_command_keeps_its_input_output_and_exit_code,
    a_command_that_exits_at_once_is_told_so,
    a_missing_command_exits_as_in_a_shell,
    no_such_process_is_named,
    attaching_without_privileges_says_how_to_get_them,
    ctrl_c_is_a_normal_finish,
    a_signal_for_commprobe_alone_reaches_the_command,
    a_time_limit_does_not_cut_the_command_short,
    under_sudo_the_user_runs_the_command_and_owns_the_trace [root],
    bad_values_name_their_fix,
}

/// The exit code, standard output and standard error.
pub fn outcome(command: &mut Command) -> (i32, String, String) {
    let output = command.output().unwrap();
    let text = |bytes| String::from_utf8(bytes).unwrap();
    (output.status.code().unwrap(), text(output.stdout), text(output.stderr))
}

fn a_launched_command_keeps_its_input_output_and_exit_code() {
    let scratch = Scratch::new();
    fs::write(scratch.path("input"), "hello\n").unwrap();
    let mut tracer = scratch.tracer("-- sh -c");
    tracer.arg("cat; echo warning >&2; exit 7").stdin(File::open(scratch.path("input")).unwrap());
    let (code, stdout, stderr) = outcome(&mut tracer);
    assert_eq!((code, stdout.as_str()), (7, "hello\n"));
    assert!(stderr.starts_with("warning\nCannot tell") && stderr.contains("\nsh · "), "{stderr}");
    assert_eq!(outcome(scratch.tracer("-- sh -c").arg("kill -KILL $$")).0, 137);
}

fn a_command_that_exits_at_once_is_told_so() {
    let scratch = Scratch::new();
    let (report, _) = scratch.record(&mut scratch.tracer("-- true"));
    assert!(
        report.notices.iter().any(|notice| notice.text.contains("exited at once")),
        "{:?}",
        report.notices
    );
}

fn a_missing_command_exits_as_in_a_shell() {
    let scratch = Scratch::new();
    let (code, _, stderr) = outcome(&mut scratch.tracer("-- no-such-program"));
    assert!(code == 127 && stderr.contains("cannot run no-such-program"), "{stderr}");
    assert!(!scratch.path(Scratch::TRACE).exists());
}

fn no_such_process_is_named() {
    let (code, _, stderr) = outcome(&mut Scratch::new().tracer("-p 4194304"));
    assert!(code == 1 && stderr.contains("no such process: 4194304"), "{stderr}");
}

fn attaching_without_privileges_says_how_to_get_them() {
    let scratch = Scratch::new();
    let job = Background::start(workloads::command(&scratch, "spin").arg("job"));
    let (code, _, stderr) =
        outcome(&mut scratch.unprivileged(&format!("trace collective -p {}", job.pid())));
    assert!(code == 1 && stderr.contains("sudo") && stderr.contains("CAP_BPF"), "{stderr}");
}

fn ctrl_c_is_a_normal_finish() {
    let scratch = Scratch::new();
    let tracer = Background::start(&mut scratch.tracer("-d 60"));
    wait_for("events", || {
        fs::metadata(scratch.path(Scratch::TRACE)).ok().filter(|file| file.len() > 20_000)
    });
    assert_eq!(tracer.interrupt(), Some(0));
    let report = scratch.report();
    assert!(!report.capture.truncated && report.hops[0].steps > 0);
}

fn a_signal_for_commprobe_alone_reaches_the_command() {
    let scratch = Scratch::new();
    let mut tracer = Background::start(&mut scratch.tracer("-- sleep 600"));
    tracer.descendant("sleep");
    tracer.signal(Signal::SIGTERM);
    assert_eq!(tracer.0.wait().unwrap().code(), Some(128 + Signal::SIGTERM as i32));
    assert!(!scratch.report().capture.truncated);
}

fn a_time_limit_does_not_cut_the_command_short() {
    let (code, stdout, _) =
        outcome(Scratch::new().tracer("-d 0.1 -- sh -c").arg("sleep 0.6; echo done; exit 3"));
    assert_eq!((code, stdout.as_str()), (3, "done\n"));
}

fn under_sudo_the_user_runs_the_command_and_owns_the_trace() {
    let scratch = Scratch::new();
    let (code, stdout, _) =
        outcome(scratch.tracer("-- id -u").env("SUDO_UID", "4242").env("SUDO_GID", "4343"));
    let trace = fs::metadata(scratch.path(Scratch::TRACE)).unwrap();
    assert_eq!((code, stdout.as_str(), trace.uid(), trace.gid()), (0, "4242\n", 4242, 4343));
}

fn bad_values_name_their_fix() {
    let scratch = Scratch::new();
    for (words, expected_code, hint) in [
        ("trace collective -d soon", 2, "such as 10s"),
        ("trace collective -o /dev/null/x.trace", 1, "cannot create /dev/null/x.trace"),
        ("bench all-reduce --ranks 0", 2, "1..=64"),
        ("bench all-reduce -b 65G", 1, "64G or less"),
        ("bench all-reduce --delay polls=1ms@0", 2, "poll=200us@1"),
        ("report missing.trace", 1, "missing.trace"),
        ("diff . .", 1, "it is a folder"),
        ("export . -o x.csv", 1, "it is a folder"),
        ("env --dir /dev/null", 1, "a file is in the way"),
        ("topo --sysroot missing", 1, "missing does not exist"),
        ("trace collective -o -", 1, "cannot go to standard output"),
        ("trace collective --html -", 1, "cannot go to standard output"),
    ] {
        let (code, _, stderr) = outcome(&mut scratch.command(words));
        assert!(code == expected_code && stderr.contains(hint), "{words}: {code} {stderr}");
    }
}
