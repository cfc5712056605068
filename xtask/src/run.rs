//! `cargo xtask run`.

use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::shell::{as_root, built_executable, can_be_root, cargo};
use crate::workloads::{self, NCCL_JOB};
use crate::{nccl_job, setup};

pub fn build(profile: &str) -> Result<PathBuf> {
    setup::c_compiler()?;
    // The tests' own dependencies change cargo's features, and a second build would take minutes.
    let words = match profile {
        "dev" => ["test", "--no-run", "--test=end-to-end"],
        _ => ["build", "--release", "--package=commprobe"],
    };
    built_executable(cargo().args(words), "commprobe")
}

pub fn commprobe(arguments: &[String]) -> Result<u8> {
    let binary = build("release")?;
    let records =
        arguments.iter().find(|word| !word.starts_with('-')).is_some_and(|c| c == "trace");
    let mut command = if records && can_be_root() { as_root(binary) } else { Command::new(binary) };
    let mut arguments = arguments.to_vec();
    if let Some(at) = arguments.windows(2).position(|pair| pair == ["--", NCCL_JOB]) {
        nccl_job::build_libraries()?;
        workloads::build("dev", "debug")?;
        arguments[at + 1] = workloads::folder().join(NCCL_JOB).display().to_string();
    }
    // Replacing this process leaves Ctrl-C and the exit code to commprobe.
    Err(command.args(arguments).exec().into())
}
