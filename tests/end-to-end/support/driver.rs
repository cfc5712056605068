//! Running `tests/nccl-driver`, on the mock or on Soft-RoCE.

use std::fs::{self, File};
use std::io::{BufRead, BufReader, Read};
use std::mem::offset_of;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::sync::mpsc::{RecvTimeoutError, channel};
use std::time::Duration;

use commprobe_abi::segment::{Header, SUMMING};

use super::needs::built;
use super::{Report, Scratch};

pub const NCCL_VERSIONS: [&str; 3] = ["2.21.5", "2.27.5", "2.32.7"];

pub fn file(name: &str) -> PathBuf {
    built("workloads").join(name)
}

/// The driver's arguments for NCCL's transport.
pub fn transport(version: &str, flags: &str) -> String {
    format!("transport {} {flags}", file(&format!("libnccl-{version}.so")).display())
}

/// Appends the driver to a command that will run it. `settings` are further `NAME=VALUE` words.
pub fn add_to<'a>(command: &'a mut Command, settings: &str, words: &str) -> &'a mut Command {
    prepare(command, settings).arg(file("nccl-driver")).args(words.split_whitespace())
}

/// Gives a command the variables that the driver needs.
pub fn prepare<'a>(command: &'a mut Command, settings: &str) -> &'a mut Command {
    command.env("NCCL_SOCKET_IFNAME", "lo").env("NCCL_IB_MERGE_NICS", "0");
    if std::env::var_os("COMMPROBE_LAB").is_some() {
        command.env("NCCL_IB_HCA", "rxe0").env("NCCL_IB_GID_INDEX", "1");
    } else {
        command
            .env("NCCL_IB_HCA", "mock")
            .env("LD_LIBRARY_PATH", file("mock"))
            .env("SYSFS_PATH", file("mock/sys"));
    }
    command.envs(settings.split_whitespace().map(|setting| setting.split_once('=').unwrap()))
}

/// Launches the driver under commprobe, and gives the report and what the driver printed.
#[track_caller]
pub fn traced(scratch: &Scratch, flags: &str, settings: &str, words: &str) -> (Report, String) {
    let (report, printed) =
        scratch.record(add_to(&mut scratch.tracer(&format!("{flags} --")), settings, words));
    report.assert_whole();
    (report, printed)
}

/// The memory that a process shares with its recorder.
pub fn rings_of(pid: u32) -> File {
    let mut links = fs::read_dir(format!("/proc/{pid}/fd")).unwrap().flatten().map(|it| it.path());
    let rings = links.find(|link| {
        fs::read_link(link).is_ok_and(|name| name.to_string_lossy().contains("commprobe-rings"))
    });
    File::options().read(true).write(true).open(rings.unwrap()).unwrap()
}

/// Moves a process's deadline into the past, so that it sums until its recorder is back.
pub fn start_summing(rings: &File) {
    const PAST: u64 = 2;
    let (mut word, place) = ([0; 8], offset_of!(Header, in_full_until) as u64);
    rings.read_exact_at(&mut word, place).unwrap();
    // The recorder learns of summing from that mark, which no deadline ever overwrites.
    if ![SUMMING, PAST].contains(&u64::from_ne_bytes(word)) {
        rings.write_all_at(&PAST.to_ne_bytes(), place).unwrap();
    }
}

/// Has these processes sum about half of their steps while `work` runs.
pub fn while_summing<T>(pids: impl IntoIterator<Item = u32>, work: impl FnOnce() -> T) -> T {
    while_summing_every(Duration::from_millis(6), pids, work)
}

/// Steps are timed only between two looks of the recorder that no summing fell between.
pub fn while_summing_every<T>(
    period: Duration,
    pids: impl IntoIterator<Item = u32>,
    work: impl FnOnce() -> T,
) -> T {
    let (rings, (working, done)) =
        (Vec::from_iter(pids.into_iter().map(rings_of)), channel::<()>());
    std::thread::spawn(move || {
        while done.recv_timeout(period) == Err(RecvTimeoutError::Timeout) {
            rings.iter().for_each(start_summing);
        }
    });
    let result = work();
    drop(working);
    result
}

/// A driver that runs until its input is closed.
pub struct Endless {
    child: Child,
    output: BufReader<ChildStdout>,
}

impl Endless {
    /// Returns once it has connected.
    pub fn start(command: &mut Command) -> Self {
        let mut child = command.stdin(Stdio::piped()).stdout(Stdio::piped()).spawn().unwrap();
        let (mut output, mut line) = (BufReader::new(child.stdout.take().unwrap()), String::new());
        output.read_line(&mut line).unwrap();
        assert_eq!(line, "ready\n");
        Self { child, output }
    }

    pub fn plain(scratch: &Scratch, words: &str) -> Self {
        Self::start(add_to(&mut scratch.program("env", ""), "", words))
    }

    pub fn with_dormant_tap(scratch: &Scratch, words: &str) -> Self {
        Self::start(add_to(scratch.program("env", "").envs(scratch.tap_environment()), "", words))
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }

    /// Where it is a tracer, the driver that it has launched.
    pub fn launched(&self) -> u32 {
        let is_driver = |pid: &u32| {
            fs::read_link(format!("/proc/{pid}/exe")).is_ok_and(|it| it.ends_with("nccl-driver"))
        };
        commprobe_host::process::family([self.pid()]).into_iter().find(is_driver).unwrap()
    }

    /// Lets it end, checks that it succeeded, and gives what it printed.
    pub fn finish(mut self) -> String {
        drop(self.child.stdin.take());
        let mut printed = String::new();
        self.output.read_to_string(&mut printed).unwrap();
        assert!(self.child.wait().unwrap().success());
        printed
    }
}
