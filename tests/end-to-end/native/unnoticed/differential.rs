//! A program prints all that it can observe about itself, traced and untraced.

use std::collections::BTreeSet;
use std::fs;
use std::process::{Command, Stdio};

use crate::support::driver::file;
use crate::support::{Scratch, commprobe};

trials! {
    under_a_shell [observer],
    with_signals_and_limits_of_the_callers_choosing [observer],
    under_nohup [observer],
    on_a_terminal [observer],
    under_sudo [observer, sudo],
    under_mpirun [observer, mpirun],
    under_torchrun [observer, torchrun],
}

/// Pids, counts that grow with time, and the sizes of its memory and of the kernel's table of descriptors.
const PASSING: [&str; 13] = [
    "Tgid",
    "Pid",
    "PPid",
    "NStgid",
    "NSpid",
    "NSpgid",
    "NSsid",
    "Vm",
    "Rss",
    "SigQ",
    "FDSize",
    "voluntary",
    "nonvoluntary",
];
const TAPS_VARIABLES: [&str; 3] = ["LD_PRELOAD", "NCCL_PROFILER_PLUGIN", "COMMPROBE_RECORDER"];

/// The lines that must not differ, each after what it is about.
fn lasting_lines(observed: &str) -> Vec<(String, String)> {
    let mut mapped = BTreeSet::new();
    let lines = observed.lines().filter_map(|line| {
        let mut words = line.split([' ', '\t', '=']).filter(|word| !word.is_empty());
        let (source, name) = (words.next()?, words.next().unwrap_or_default());
        let is_passing = match source {
            "maps" => {
                mapped.extend(words.nth(4).filter(|path| !path.contains("libcommprobe-tap")));
                true
            }
            "status" => PASSING.iter().any(|it| name.starts_with(it)),
            "variable" => TAPS_VARIABLES.contains(&name),
            _ => false,
        };
        let about = if ["variable", "status"].contains(&source) { name } else { "" };
        let shown =
            line.split_once("/proc/").filter(|_| source.starts_with("fd/")).map_or(line, |it| it.0);
        (!is_passing).then(|| (format!("{source} {about}"), shown.to_owned()))
    });
    let lines = Vec::from_iter(lines);
    [lines, vec![("maps".to_owned(), Vec::from_iter(mapped).join(" "))]].concat()
}

/// `start` gets the words of a command to run. What differs between two untraced runs, such as a
/// launcher's ports or a pipe's number, is not held against the traced one.
fn compare(scratch: &Scratch, tracer: &str, start: impl Fn(&str) -> Command) {
    fs::copy(file("observer"), scratch.path("observer")).unwrap();
    fs::copy(commprobe(), scratch.path("commprobe")).unwrap();
    let run = |before: &str| {
        let output = start(&format!("{before} ./observer observe observed")).output().unwrap();
        let observed = fs::read_to_string(scratch.path("observed"));
        let observed = observed.unwrap_or_else(|_| panic!("{output:?}"));
        fs::remove_file(scratch.path("observed")).unwrap();
        (output.status, observed)
    };
    let runs = ["", "", &format!("{tracer} ./commprobe trace collective -o job.trace --")].map(run);
    assert_eq!(runs[2].0, runs[0].0);
    assert!(runs[2].1.contains("libcommprobe-tap") && !scratch.report().capture.truncated);
    let [first, second, traced] = runs.map(|run| lasting_lines(&run.1));
    let settled = |lines: &[(String, String)]| {
        let is_noise = |about: &String| {
            first.iter().zip(&second).any(|(one, other)| one != other && one.0 == *about)
        };
        Vec::from_iter(
            lines
                .iter()
                .map(|(about, line)| if is_noise(about) { about.clone() } else { line.clone() }),
        )
    };
    let (untraced, traced) = (settled(&first), settled(&traced));
    let apart = |one: &[String], other: &[String]| {
        Vec::from_iter(one.iter().filter(|it| !other.contains(it)).cloned())
    };
    assert_eq!(apart(&traced, &untraced), apart(&untraced, &traced));
    assert_eq!(traced, untraced);
    assert!(
        untraced.len() > 100 && untraced.iter().any(|line| line.starts_with("status SigIgn:\t"))
    );
}

fn in_bash(scratch: &Scratch, script: &str) -> Command {
    let mut bash = scratch.program("bash", "-c");
    bash.arg(script);
    bash
}

fn under_a_shell() {
    let scratch = Scratch::new();
    compare(&scratch, "", |words| in_bash(&scratch, &format!("{words}; exit")));
}

fn with_signals_and_limits_of_the_callers_choosing() {
    let scratch = Scratch::new();
    let wrappers = "env --ignore-signal=PIPE,CHLD,TERM,RTMIN --block-signal=USR1,INT setpriv --pdeathsig HUP nice";
    let limits = "ulimit -S -n 300 -f 50000 -s 4096; umask 027";
    compare(&scratch, "", |words| {
        in_bash(&scratch, &format!("{limits}; {wrappers} {words} <&- 9>nine; exit"))
    });
}

fn under_nohup() {
    let scratch = Scratch::new();
    compare(&scratch, "", |words| in_bash(&scratch, &format!("nohup {words} & wait $!")));
}

fn on_a_terminal() {
    let scratch = Scratch::new();
    compare(&scratch, "", |words| {
        let mut script = scratch.program("script", "--quiet --return /dev/null --command");
        script.arg(format!("bash -mc '{words}; exit'")).stdin(Stdio::piped());
        script
    });
}

/// The untraced command runs without sudo, since that is what the user means to trace.
fn under_sudo() {
    let scratch = Scratch::new();
    let as_user = "mount -t tmpfs -o mode=755 none /etc/sudoers.d; \
                   echo 'nobody ALL=(ALL) NOPASSWD: ALL' >/etc/sudoers.d/test; ulimit -n 777; ulimit -c 0; umask 002; \
                   exec setpriv --reuid nobody --regid nogroup --init-groups bash -c \"$0\"";
    compare(&scratch, "sudo", |words| {
        let mut command = scratch.program("unshare", "--mount sh -c");
        // sudo closes all but the three streams, on purpose.
        let closing = "for fd in $(ls /proc/$$/fd); do [ $fd -lt 3 ] || eval \"exec $fd>&-\"; done";
        command
            .args([as_user, &format!("{closing}; {words}; exit")])
            .env("LD_LIBRARY_PATH", "/opt/net-plugin/lib");
        command
    });
}

fn under_mpirun() {
    let scratch = Scratch::new();
    compare(&scratch, "", |words| {
        scratch.program("mpirun", &format!("--allow-run-as-root -n 1 {words}"))
    });
}

fn under_torchrun() {
    let scratch = Scratch::new();
    let flags =
        "--rdzv-backend c10d --rdzv-endpoint 127.0.0.1:0 --local-addr 127.0.0.1 --no-python";
    compare(&scratch, "", |words| scratch.program(file("torchrun"), &format!("{flags} {words}")));
}
