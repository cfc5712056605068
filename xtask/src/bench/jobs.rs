//! Starting the benchmarks' jobs and tracers.

use std::io::{BufRead, BufReader, Lines};
use std::path::PathBuf;
use std::process::{Child, ChildStdout, Command, Stdio};
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use serde_json::Value;

use crate::shell::Run;
use crate::workloads;

pub const JOB_CPU: &str = "1";
pub const TRACER_CPU: &str = "0";

pub struct Bench {
    pub commprobe: PathBuf,
    pub scratch: PathBuf,
    pub soak: Duration,
}

/// The start of a command line that runs the driver on the job's CPU.
pub fn driver(words: &str) -> Vec<String> {
    let program = workloads::folder().join("nccl-driver").to_string_lossy().into_owned();
    ["taskset", "-c", JOB_CPU, &program]
        .into_iter()
        .chain(words.split(' '))
        .map(String::from)
        .collect()
}

pub fn numbers(text: &str) -> Vec<f64> {
    text.split_whitespace().filter_map(|word| word.parse().ok()).collect()
}

impl Bench {
    /// A command to add a program to. It finds the mock, and writes only to the scratch folder.
    pub fn on_cpu(&self, cpu: &str) -> Command {
        let mut command = Command::new("taskset");
        command.args(["-c", cpu]).current_dir(&self.scratch).env("XDG_CACHE_HOME", &self.scratch);
        command.envs(workloads::mock_environment()).env_remove("SUDO_UID");
        command
    }

    pub fn with_dormant_tap(&self) -> Command {
        self.with_dormant_tap_on(JOB_CPU)
    }

    pub fn with_dormant_tap_on(&self, cpus: &str) -> Command {
        let mut command = self.on_cpu(cpus);
        command.args(["sh", "-c", "eval \"$(\"$0\" env)\"; exec \"$@\""]).arg(&self.commprobe);
        command
    }

    pub fn trace_words(&self, flags: &str) -> Vec<String> {
        let words =
            "trace collective -o bench.trace --force".split(' ').chain(flags.split_whitespace());
        [self.commprobe.to_string_lossy().into_owned()]
            .into_iter()
            .chain(words.map(String::from))
            .collect()
    }

    /// Runs a tracer, and gives what it or its command printed.
    pub fn trace(&self, flags: &str, command: &[String]) -> Result<String> {
        quietly(self.on_cpu(TRACER_CPU).args(self.trace_words(flags)).args(command))
    }

    pub fn report(&self, flags: &[&str]) -> Result<Value> {
        let mut command = self.on_cpu(TRACER_CPU);
        Ok(serde_json::from_str(
            &command
                .arg(&self.commprobe)
                .args(["report", "bench.trace", "--json"])
                .args(flags)
                .text()?,
        )?)
    }
}

/// Gives standard output, and shows standard error only on failure.
pub fn quietly(command: &mut Command) -> Result<String> {
    let output = command.output()?;
    ensure!(
        output.status.success(),
        "{command:?} failed: {}",
        String::from_utf8_lossy(&output.stderr)
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}

/// A driver that runs until it is dropped.
pub struct Endless {
    child: Child,
    pub lines: Lines<BufReader<ChildStdout>>,
}

impl Endless {
    pub fn start(mut command: Command, words: &str) -> Result<Self> {
        let mut child =
            command.args(driver(words)).stdin(Stdio::piped()).stdout(Stdio::piped()).spawn()?;
        let mut lines = BufReader::new(child.stdout.take().context("no pipe")?).lines();
        lines.next().context("the driver did not start")??;
        Ok(Self { child, lines })
    }

    pub fn pid(&self) -> u32 {
        self.child.id()
    }
}

impl Drop for Endless {
    fn drop(&mut self) {
        let _ = self.child.wait();
    }
}
