//! Builds and fetches the jobs that the tests and benchmarks trace.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::PathBuf;
use std::process::Command;

use anyhow::Result;

use crate::setup;
use crate::shell::{Run, cache, cargo, root, target};

pub const NCCL_VERSIONS: [&str; 3] = ["2.21.5", "2.27.5", "2.32.7"];

/// Holds `nccl-driver`, the mocks in `mock` and `nvml`, and each NCCL as `libnccl-VERSION.so`.
pub fn folder() -> PathBuf {
    target().join("workloads")
}

fn link(name: &str, to: PathBuf) -> Result<()> {
    let _ = fs::remove_file(folder().join(name));
    Ok(symlink(to, folder().join(name))?)
}

/// Builds them with a cargo profile, whose output goes to the folder `output`.
pub fn build(profile: &str, output: &str) -> Result<()> {
    cargo()
        .args(["build", "--quiet", "--profile", profile])
        .args(["-p", "mock-nvml", "-p", "mock-verbs", "-p", "nccl-driver"])
        .run()?;
    let (built, mock) = (target().join(output), folder().join("mock/libibverbs.so.1"));
    fs::create_dir_all(folder().join("mock"))?;
    Command::new("cc")
        .args(["-shared", "-Wl,--gc-sections,--strip-all,-soname,libibverbs.so.1,--whole-archive"])
        .arg(built.join("libmock_verbs.a"))
        .args(["-Wl,--no-whole-archive", "-Xlinker", "--version-script", "-Xlinker"])
        .arg(root().join("tests/mock-verbs/versions.map"))
        .arg("-o")
        .arg(&mock)
        .run()?;
    // NCCL looks for this name first.
    link("mock/libibverbs.so", mock)?;
    fs::create_dir_all(folder().join("nvml"))?;
    link("nvml/libnvidia-ml.so.1", built.join("libmock_nvml.so"))?;
    link("nccl-driver", built.join("nccl-driver"))
}

/// Fetches NVIDIA's wheels, which may not be redistributed.
pub fn fetch_nccl() -> Result<()> {
    for version in NCCL_VERSIONS {
        let installed = cache("nccl")?.join(version);
        let library = installed.join("nvidia/nccl/lib/libnccl.so.2");
        if !library.exists() {
            let pip = || {
                let mut python = Command::new("python3");
                python.args(["-m", "pip"]);
                python
            };
            if !pip().arg("--version").output().is_ok_and(|output| output.status.success()) {
                setup::packages(&["python3-pip"])?;
            }
            eprintln!("xtask: fetching NCCL {version}");
            let wheel = format!("nvidia-nccl-cu12=={version}");
            pip()
                .args([
                    "install",
                    "--quiet",
                    "--no-deps",
                    "--no-cache-dir",
                    "--upgrade",
                    &wheel,
                    "--target",
                ])
                .arg(&installed)
                .run()?;
        }
        fs::create_dir_all(folder())?;
        link(&format!("libnccl-{version}.so"), library)?;
    }
    Ok(())
}
