//! The formatter and the linters of every language here.

use std::process::Command;

use anyhow::Result;

use crate::apart::{RING_MODEL, WITNESS, apart};
use crate::shell::{Run, cargo, root};
use crate::{ebpf, export_readers, late_jobs, licences, nccl_job, plain_jobs, web, workloads};

pub fn workspace() -> Result<()> {
    for workspace in [".", "probe-ebpf", RING_MODEL, WITNESS] {
        cargo().current_dir(root().join(workspace)).args(["fmt", "--all", "--check"]).run()?;
    }
    // A plain `cargo test` does not run the end-to-end tests, so they are not among "all" targets.
    for targets in ["--all-targets", "--test=end-to-end"] {
        cargo().args(["clippy", "--quiet", "--workspace", targets, "--", "-Dwarnings"]).run()?;
    }
    licences::check()?;
    ebpf::check()
}

pub fn clang_tidy(check_left_out: &str) -> Command {
    let checks = "bugprone-*,performance-*,-bugprone-easily-swappable-parameters";
    let mut command = Command::new("clang-tidy-14");
    command.arg(format!("--checks={checks},-{check_left_out}"));
    command.args(["--quiet", "--warnings-as-errors=*"]).current_dir(root());
    command
}

pub fn the_rest() -> Result<()> {
    for workspace in [RING_MODEL, WITNESS] {
        apart(workspace, "clippy").args(["--all-targets", "--", "-Dwarnings"]).run()?;
    }
    ebpf::lint()?;
    ebpf::compare_with_rebuilt()?;
    web::lint()?;
    // The mock includes the kernels, so this covers them too.
    clang_tidy("bugprone-suspicious-include")
        .args(["--header-filter=kernels", workloads::MOCK_CUDA, "--", "-std=c++17"])
        .run()?;
    nccl_job::lint()?;
    plain_jobs::lint()?;
    late_jobs::lint()?;
    export_readers::lint(export_readers::SCRIPTS)?;
    Command::new("shellcheck")
        .args([".ci/run", "xtask/src/lab/init.sh", ebpf::WRAPPER])
        .current_dir(root())
        .run()
}
