//! Running commprobe and its jobs.

use std::ffi::OsStr;
use std::fs::{self, Permissions};
use std::io::{BufRead, BufReader};
use std::os::unix::fs::PermissionsExt;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::{Child, Command, Output, Stdio};
use std::time::{Duration, Instant};

use commprobe_simulator::Plan;
use nix::sched::{CpuSet, sched_setaffinity};
use nix::sys::signal::{Signal, kill, killpg};
use nix::unistd::Pid;

use super::Report;

pub const NOBODY: u32 = 65_534;

pub fn commprobe() -> &'static str {
    env!("CARGO_BIN_EXE_commprobe")
}

pub fn pin(tid: u32, cpu: usize) {
    let mut only = CpuSet::new();
    only.set(cpu).unwrap();
    sched_setaffinity(Pid::from_raw(tid as i32), &only).unwrap();
}

#[track_caller]
pub fn wait_for<T>(what: &str, mut look: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + Duration::from_secs(90);
    loop {
        match look() {
            Some(found) => return found,
            None => assert!(Instant::now() < deadline, "gave up waiting for {what}"),
        }
        std::thread::sleep(Duration::from_millis(10));
    }
}

/// A folder to work in, which any user may write.
pub struct Scratch(tempfile::TempDir);

impl Scratch {
    pub const TRACE: &str = "job.trace";

    pub fn new() -> Self {
        let folder = tempfile::tempdir().unwrap();
        fs::set_permissions(folder.path(), Permissions::from_mode(0o777)).unwrap();
        Self(folder)
    }

    pub fn path(&self, name: &str) -> PathBuf {
        self.0.path().join(name)
    }

    pub fn program(&self, program: impl AsRef<OsStr>, words: &str) -> Command {
        let mut command = Command::new(program);
        command.args(words.split_whitespace()).current_dir(self.0.path()).stdin(Stdio::null());
        command.env_remove("SUDO_UID").env_remove("RANK");
        command.env("XDG_CACHE_HOME", self.0.path()).env("TMPDIR", self.0.path());
        command.env("COMMPROBE_STATE_DIR", self.0.path());
        command
    }

    pub fn command(&self, words: &str) -> Command {
        self.program(commprobe(), words)
    }

    /// The variables that `commprobe env` sets.
    pub fn tap_environment(&self) -> Vec<(String, String)> {
        let lines = succeeded(self.command("env --dir tap").output().unwrap());
        let variable = |line: &str| {
            let (name, value) = line.strip_prefix("export ").unwrap().split_once('=').unwrap();
            (name.to_owned(), shell_words::split(value).unwrap().concat())
        };
        lines.lines().map(variable).collect()
    }

    /// commprobe, run by a user without privileges.
    pub fn unprivileged(&self, words: &str) -> Command {
        let copy = self.path("commprobe");
        if !copy.exists() {
            fs::copy(commprobe(), &copy).unwrap();
        }
        let mut command = self.program(copy, words);
        if nix::unistd::geteuid().is_root() {
            command.uid(NOBODY).gid(NOBODY);
        }
        command
    }

    /// The command of a finding's "Fix now", as a shell with commprobe on its path would run it.
    pub fn fix_now(&self, finding: &serde_json::Value) -> Command {
        let printed = finding["fix"].as_str().unwrap().strip_prefix("Fix now: `").unwrap();
        self.shell(printed.split('`').next().unwrap())
    }

    /// Runs a line with commprobe and the test jobs on the path.
    pub fn shell(&self, line: &str) -> Command {
        let folders =
            [std::path::Path::new(commprobe()).with_file_name(""), super::driver::file("")];
        let [own, jobs] = folders.each_ref().map(|folder| folder.display());
        let mut shell = self.program("sh", "-c");
        shell.arg(line).env("PATH", format!("{own}:{}:{jobs}", std::env::var("PATH").unwrap()));
        shell
    }

    /// Writes the traces of a simulated cluster into a new folder.
    pub fn simulate(&self, folder: &str, flags: &str) {
        commprobe_simulator::write(&self.path(folder), &Plan::of(flags)).unwrap();
    }

    pub fn tracer(&self, words: &str) -> Command {
        self.command(&format!("trace collective -o {} --force {words}", Self::TRACE))
    }

    /// Runs a tracer, and gives its report and standard output.
    #[track_caller]
    pub fn record(&self, tracer: &mut Command) -> (Report, String) {
        let stdout = succeeded(tracer.output().unwrap());
        (self.report(), stdout)
    }

    /// Starts tracing a running job, and returns once the recording has begun.
    pub fn attach(&self, words: &str) -> Background {
        let mut tracer = Background::start_with(&mut self.tracer(words), Stdio::piped());
        let mut line = String::new();
        BufReader::new(tracer.0.stderr.as_mut().unwrap()).read_line(&mut line).unwrap();
        assert!(line.contains("recording"), "{line}");
        tracer
    }

    #[track_caller]
    pub fn report(&self) -> Report {
        self.report_with("")
    }

    /// Waits until the trace that is being written has a step.
    #[track_caller]
    pub fn wait_for_steps(&self) {
        wait_for("a step", || {
            std::thread::sleep(Duration::from_millis(200));
            self.report().hops.first().filter(|hop| hop.steps > 0).map(drop)
        });
    }

    #[track_caller]
    pub fn text(&self) -> String {
        succeeded(self.command(&format!("report {} --details", Self::TRACE)).output().unwrap())
    }

    /// The text opens with the gravest finding, where the JSON has the costliest.
    #[track_caller]
    pub fn assert_opens_with(&self, tag: &str) {
        let text = self.text();
        assert_eq!(text.split(['[', ']']).nth(1), Some(tag), "{text}");
    }

    /// The default report, which must fit one screen.
    #[track_caller]
    pub fn brief(&self) -> String {
        let text = succeeded(self.command(&format!("report {}", Self::TRACE)).output().unwrap());
        assert!(
            text.lines().count() <= 30 && text.lines().all(|line| line.chars().count() <= 100),
            "{text}"
        );
        text
    }

    /// The report, for keys that few tests read.
    #[track_caller]
    pub fn json(&self) -> serde_json::Value {
        let output = self.command(&format!("report {} --json", Self::TRACE)).output().unwrap();
        serde_json::from_str(&succeeded(output)).unwrap()
    }

    #[track_caller]
    pub fn report_with(&self, flags: &str) -> Report {
        let json = succeeded(
            self.command(&format!("report {} --json {flags}", Self::TRACE)).output().unwrap(),
        );
        serde_json::from_str(&json).unwrap()
    }
}

#[track_caller]
pub fn succeeded(output: Output) -> String {
    assert!(
        output.status.success(),
        "{}: {}{}",
        output.status,
        String::from_utf8_lossy(&output.stderr),
        String::from_utf8_lossy(&output.stdout)
    );
    String::from_utf8(output.stdout).unwrap()
}

/// A process group that is killed when the test ends.
pub struct Background(pub Child);

impl Background {
    pub fn start(command: &mut Command) -> Self {
        Self::start_with(command, Stdio::null())
    }

    pub fn start_with(command: &mut Command, stderr: Stdio) -> Self {
        Self(command.process_group(0).stdout(Stdio::null()).stderr(stderr).spawn().unwrap())
    }

    pub fn pid(&self) -> u32 {
        self.0.id()
    }

    pub fn signal(&self, signal: Signal) {
        kill(Pid::from_raw(self.pid() as i32), signal).unwrap();
    }

    /// Does what a terminal does on Ctrl-C, and gives the exit code.
    pub fn interrupt(mut self) -> Option<i32> {
        killpg(Pid::from_raw(self.pid() as i32), Signal::SIGINT).unwrap();
        self.0.wait().unwrap().code()
    }

    /// The pid of the descendant with this name, once there is one.
    pub fn descendant(&self, name: &str) -> u32 {
        wait_for(name, || {
            let stats = procfs::process::all_processes()
                .unwrap()
                .flatten()
                .filter_map(|process| process.stat().ok());
            let mut own = stats.filter(|stat| stat.pgrp == self.pid() as i32);
            own.find(|stat| stat.comm == name).map(|stat| stat.pid as u32)
        })
    }
}

impl Drop for Background {
    fn drop(&mut self) {
        let _ = killpg(Pid::from_raw(self.pid() as i32), Signal::SIGKILL);
        let _ = self.0.wait();
    }
}
