//! Builds and fetches the jobs that the tests and benchmarks trace.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::setup;
use crate::shell::{Run, cache, cargo, root, target};

pub const NCCL_VERSIONS: [&str; 3] = ["2.21.5", "2.27.5", "2.32.7"];
const NVRTC_VERSION: &str = "12.4.127";
pub const MOCK_CUDA: &str = "tests/mock-cuda/driver.cpp";

/// Holds `nccl-driver`, the mocks in `mock`, `nvml` and `cuda`, the real `nvrtc`, and each NCCL as
/// `libnccl-VERSION.so`.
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

/// Its folder `compiler` adds the stand-in for NVRTC.
pub fn build_mock_cuda() -> Result<()> {
    let library = folder().join("cuda/libcuda.so.1");
    fs::create_dir_all(folder().join("cuda/compiler"))?;
    Command::new("g++")
        .args([
            "-std=c++17",
            "-O1",
            "-Wall",
            "-Wextra",
            "-Werror",
            "-shared",
            "-fPIC",
            "-pthread",
            "-o",
        ])
        .args([&library, &root().join(MOCK_CUDA)])
        .run()?;
    // cudarc tries these names first, so a real driver cannot come before the mock.
    link("cuda/libcuda.so", library.clone())?;
    link("cuda/compiler/libnvrtc.so", library)
}

/// A command that installs into `folder` the packages that are added to it, and no others.
pub fn pip_install(folder: &Path) -> Result<Command> {
    let pip = || {
        let mut python = Command::new("python3");
        python.args(["-m", "pip"]);
        python
    };
    if !pip().arg("--version").output().is_ok_and(|output| output.status.success()) {
        setup::packages(&["python3-pip"])?;
    }
    let mut install = pip();
    install.args(["install", "--quiet", "--no-deps", "--no-cache-dir", "--upgrade", "--target"]);
    install.arg(folder);
    Ok(install)
}

/// Installs one of NVIDIA's wheels, which may not be redistributed, and gives the path of `inside`.
fn wheel(name: &str, version: &str, inside: &str) -> Result<PathBuf> {
    let installed = cache(name)?.join(version);
    if !installed.join(inside).exists() {
        eprintln!("xtask: fetching {name} {version}");
        pip_install(&installed)?.arg(format!("nvidia-{name}-cu12=={version}")).run()?;
    }
    Ok(installed.join(inside))
}

/// Fetches NCCL and NVRTC.
pub fn fetch() -> Result<()> {
    fs::create_dir_all(folder())?;
    for version in NCCL_VERSIONS {
        let library = wheel("nccl", version, "nvidia/nccl/lib/libnccl.so.2")?;
        link(&format!("libnccl-{version}.so"), library)?;
    }
    link("nvrtc", wheel("cuda-nvrtc", NVRTC_VERSION, "nvidia/cuda_nvrtc/lib")?)
}
