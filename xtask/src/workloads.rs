//! Builds and fetches the jobs that the tests and benchmarks trace.

use std::fs;
use std::os::unix::fs::symlink;
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;

use crate::shell::{Run, cache, cargo, root, target};
use crate::{nccl_job, setup};

pub const NCCL_VERSIONS: [&str; 3] = ["2.21.5", "2.27.5", "2.32.7"];
const NVRTC_VERSION: &str = "12.4.127";
pub const NCCL_JOB: &str = "nccl-job";
pub const MOCK_CUDA: &str = "tests/mock-cuda/driver.cpp";

/// Holds `nccl-driver` and `nccl-job`, the mocks in `mock`, `profilers`, `nvml` and `cuda`, the real `nvrtc`, each
/// wheel's NCCL as `libnccl-VERSION.so`, and Debian's in `nccl-SUITE`.
pub fn folder() -> PathBuf {
    target().join("workloads")
}

pub fn link(name: &str, to: PathBuf) -> Result<()> {
    fs::create_dir_all(folder())?;
    let _ = fs::remove_file(folder().join(name));
    Ok(symlink(to, folder().join(name))?)
}

/// The variables under which a job finds the in-memory verbs library, and a tracer its ports.
pub fn mock_environment() -> [(&'static str, PathBuf); 2] {
    [("LD_LIBRARY_PATH", folder().join("mock")), ("SYSFS_PATH", folder().join("mock/sys"))]
}

fn write_mock_sysfs() -> Result<()> {
    for (lid, (device, gigabits)) in
        (1..).zip([("mock_0", 100), ("mock_1", 100), ("null_0", 0), ("fast_0", 400)])
    {
        let port = folder().join(format!("mock/sys/class/infiniband/{device}/ports/1"));
        fs::create_dir_all(port.join("gids"))?;
        fs::write(port.join("gids/0"), format!("fe80::{lid}\n"))?;
        fs::write(port.join("lid"), format!("{lid:#x}\n"))?;
        fs::write(port.join("rate"), format!("{gigabits} Gb/sec\n"))?;
    }
    Ok(())
}

fn link_shared(archive: &Path, version_script: &Path, library: &Path) -> Result<()> {
    Command::new("cc")
        .args(["-shared", "-Wl,--gc-sections,--strip-all,-soname"])
        .args(["-Xlinker".as_ref(), library.file_name().unwrap_or_default()])
        .arg("-Wl,--whole-archive")
        .arg(archive)
        .args(["-Wl,--no-whole-archive", "-Xlinker", "--version-script", "-Xlinker"])
        .arg(version_script)
        .arg("-o")
        .arg(library)
        .run()
}

/// Builds them with a cargo profile, whose output goes to the folder `output`.
pub fn build(profile: &str, output: &str) -> Result<()> {
    cargo()
        .args(["build", "--quiet", "--profile", profile])
        .args([
            "-p",
            "mock-nvml",
            "-p",
            "mock-profiler",
            "-p",
            "mock-verbs",
            "-p",
            "nccl-driver",
            "-p",
            "nccl-job",
        ])
        .run()?;
    let (built, mock) = (target().join(output), folder().join("mock/libibverbs.so.1"));
    write_mock_sysfs()?;
    link_shared(
        &built.join("libmock_verbs.a"),
        &root().join("tests/mock-verbs/versions.map"),
        &mock,
    )?;
    fs::create_dir_all(folder().join("profilers"))?;
    for version in 1..=8 {
        let library = folder().join(format!("profilers/libnccl-profiler-v{version}.so"));
        let exports = library.with_extension("map");
        fs::write(&exports, format!("{{ global: ncclProfiler_v{version}; local: *; }};"))?;
        link_shared(&built.join("libmock_profiler.a"), &exports, &library)?;
    }
    // NCCL looks for this name first.
    link("mock/libibverbs.so", mock)?;
    fs::create_dir_all(folder().join("nvml"))?;
    link("nvml/libnvidia-ml.so.1", built.join("libmock_nvml.so"))?;
    link(NCCL_JOB, built.join(NCCL_JOB))?;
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
pub fn wheel(name: &str, version: &str, inside: &str) -> Result<PathBuf> {
    let installed = cache(name)?.join(version);
    if !installed.join(inside).exists() {
        eprintln!("xtask: fetching {name} {version}");
        pip_install(&installed)?.arg(format!("nvidia-{name}-cu12=={version}")).run()?;
    }
    Ok(installed.join(inside))
}

/// Fetches NCCL, as NVIDIA and as Debian build it, and NVRTC.
pub fn fetch() -> Result<()> {
    nccl_job::build_libraries()?;
    for version in NCCL_VERSIONS {
        let library = wheel("nccl", version, "nvidia/nccl/lib/libnccl.so.2")?;
        link(&format!("libnccl-{version}.so"), library)?;
    }
    link("nvrtc", wheel("cuda-nvrtc", NVRTC_VERSION, "nvidia/cuda_nvrtc/lib")?)
}
