//! Follows a report's "Fix now" and "At launch" as they are printed, and traces the job again.

use std::collections::BTreeSet;
use std::fs;
use std::io::{BufRead, BufReader};
use std::os::unix::process::CommandExt;
use std::process::Stdio;

use nix::sys::signal::{Signal, kill};
use nix::unistd::Pid;
use serde_json::Value;

use super::whole_job::list;
use super::{Background, Scratch, driver, succeeded};

/// The jobs, and the tasks that the tests set against them.
const OURS: [&str; 4] = ["nccl-driver", "nccl-job", "verbs-witness", "hog"];

/// The command after a label of the default report.
#[track_caller]
pub fn printed(report: &str, label: &str) -> String {
    let line = report.lines().find_map(|line| line.trim_start().strip_prefix(label));
    line.unwrap_or_else(|| panic!("{report}")).trim().to_owned()
}

pub fn endless_transport(flags: &str) -> String {
    format!(
        "nccl-driver {}",
        driver::transport("2.27.5", &format!("--collectives 0 --spin {flags}"))
    )
}

/// The causes of its warnings. A virtual CPU may truly be slow to wake at any time, and the host's own
/// tasks may truly take one. So may an emulated kernel's timers, and the tests cause only the network's interrupts.
pub fn warnings(report: &Value) -> BTreeSet<&str> {
    let grave = list(report, "findings").iter().filter(|it| {
        let is_the_hosts = match it["cause"].as_str().unwrap() {
            "cpu-contention" => !OURS.iter().any(|name| it["culprit"] == *name),
            "irq-interference" => it["culprit"] != "soft NET_RX",
            _ => false,
        };
        it["severity"] != "info" && it["cause"] != "wakeup-latency" && !is_the_hosts
    });
    grave.map(|finding| finding["cause"].as_str().unwrap()).collect()
}

pub struct Job {
    /// Under Slurm they are not its descendants.
    pub ranks: Vec<u32>,
    launcher: Background,
}

impl Job {
    pub fn trace(&self, scratch: &Scratch, seconds: f64) -> Value {
        let pids = self.ranks.iter().map(|pid| format!("-p {pid} "));
        scratch.record(&mut scratch.tracer(&format!("{}-d {seconds}", String::from_iter(pids))));
        scratch.json()
    }
}

impl Drop for Job {
    fn drop(&mut self) {
        self.ranks.iter().for_each(|pid| _ = kill(Pid::from_raw(*pid as i32), Signal::SIGKILL));
        // srun must give its CPUs back.
        let _ = self.launcher.0.wait();
    }
}

/// A fault, and the job that has it.
#[derive(Clone, Copy)]
pub struct Patient<'a> {
    pub cause: &'a str,
    /// Runs first in the shell that starts the job, as a way into a cgroup does.
    pub setting: &'a str,
    /// What stands before the job's `arguments`, and binds it badly.
    pub launcher: &'a str,
    /// Each of the job's ranks prints a line that starts with `ready`.
    pub arguments: &'a str,
    pub ranks: usize,
    pub seconds: f64,
    /// A cause that "Fix now" must leave, and the words with which it must say so.
    pub leaves: Option<[&'a str; 2]>,
    /// Traces the job, under whatever keeps the fault up.
    pub trace: fn(&Job, &Scratch, f64) -> Value,
}

impl<'a> Patient<'a> {
    pub fn new(cause: &'a str, launcher: &'a str, arguments: &'a str) -> Self {
        let (setting, leaves, trace) = ("", None, Job::trace);
        Self { cause, setting, launcher, arguments, ranks: 1, seconds: 0.6, leaves, trace }
    }

    pub fn start(&self, scratch: &Scratch, line: &str) -> Job {
        let mut shell = scratch.shell(&format!("{}\nexport PATIENT=1; {line}", self.setting));
        shell.envs(scratch.tap_environment());
        shell.envs(
            ["OMPI_ALLOW_RUN_AS_ROOT", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM"].map(|name| (name, "1")),
        );
        driver::prepare(&mut shell, "").stdin(Stdio::piped()).stdout(Stdio::piped());
        shell.stderr(fs::File::create(scratch.path("errors")).unwrap());
        let mut launcher = Background(shell.process_group(0).spawn().unwrap());
        let lines = BufReader::new(launcher.0.stdout.as_mut().unwrap()).lines().map(Result::unwrap);
        let ready = lines.filter(|line| line.starts_with("ready")).take(self.ranks).count();
        assert_eq!(
            ready,
            self.ranks,
            "{line}: {}",
            fs::read_to_string(scratch.path("errors")).unwrap()
        );

        let folder = fs::canonicalize(scratch.path(".")).unwrap();
        let all = procfs::process::all_processes().unwrap().flatten().filter(|it| {
            it.cwd().is_ok_and(|own| own == folder)
                && it.exe().is_ok_and(|own| OURS.iter().any(|name| own.ends_with(name)))
                && it.environ().is_ok_and(|all| all.contains_key(std::ffi::OsStr::new("PATIENT")))
        });
        Job { ranks: all.map(|it| it.pid as u32).collect(), launcher }
    }

    /// Runs the commands that these labels have, and gives them.
    #[track_caller]
    pub fn cure<const N: usize>(&self, scratch: &Scratch, labels: [&str; N]) -> [String; N] {
        let mut job = self.start(scratch, &format!("{} {}", self.launcher, self.arguments));
        let before = (self.trace)(&job, scratch, self.seconds);
        let (brief, details) = (scratch.brief(), scratch.text());
        let is_it = |finding: &&Value| finding["cause"] == self.cause;
        let finding = list(&before, "findings").iter().find(is_it);
        let fix = finding.unwrap_or_else(|| panic!("{details}"))["fix"].as_str().unwrap();
        let mut others = warnings(&before);
        others.remove(self.cause);
        let commands = labels.map(|label| {
            let command = printed(fix, label)
                .strip_prefix('`')
                .map(|it| it.split('`').next().unwrap().to_owned());
            command.unwrap_or_else(|| panic!("{details}"))
        });
        for (label, command) in labels.iter().zip(&commands) {
            if brief.lines().next().unwrap().contains(self.cause) {
                assert_eq!(printed(&brief, label), *command);
            }
            let mut said = String::new();
            if *label == NOW {
                said = succeeded(scratch.shell(command).output().unwrap());
            } else {
                drop(job);
                let line =
                    command.replace("ARGUMENTS", "COMMAND").replace("COMMAND", self.arguments);
                job = self.start(scratch, &line);
            }
            let after = (self.trace)(&job, scratch, self.seconds);
            let has_steps = list(&after, "hops").iter().any(|hop| hop["steps"].as_u64() > Some(0));
            let is_left = |it: &Value| {
                is_it(&it)
                    && it["severity"] == finding.unwrap()["severity"]
                    && it["culprit"] == finding.unwrap()["culprit"]
            };
            let mut remaining = warnings(&after);
            let is_as_foretold =
                self.leaves.filter(|_| *label == NOW).is_none_or(|[cause, words]| {
                    printed(fix, NOW).contains(words) && remaining.remove(cause)
                });
            assert!(
                has_steps
                    && is_as_foretold
                    && remaining.is_subset(&others)
                    && !list(&after, "findings").iter().any(is_left),
                "{details}\nafter `{command}`:\n{said}{}",
                scratch.text()
            );
        }
        commands
    }
}

pub const NOW: &str = "Fix now:";
pub const AT_LAUNCH: &str = "At launch:";
pub const BOTH: [&str; 2] = [NOW, AT_LAUNCH];
