//! What a test may need from the machine. Each gives the reason if it is missing.

use std::path::{Path, PathBuf};

use libtest_mimic::{Completion, Trial};

type Need = fn() -> Result<(), String>;

pub fn trial(name: String, needs: Vec<Need>, test: impl FnOnce() + Send + 'static) -> Trial {
    Trial::ignorable_test(name, move || match needs.iter().try_for_each(|need| need()) {
        // The lab is built to meet every need, so a skip there would hide a fault.
        Err(reason) if std::env::var_os("COMMPROBE_LAB").is_some() => Err(reason.into()),
        Err(reason) => Ok(Completion::ignored_with(reason)),
        Ok(()) => {
            test();
            Ok(Completion::Completed)
        }
    })
}

fn require(holds: bool, reason: &str) -> Result<(), String> {
    holds.then_some(()).ok_or_else(|| reason.to_owned())
}

pub fn root() -> Result<(), String> {
    require(nix::unistd::geteuid().is_root(), "needs root")
}

pub fn ebpf() -> Result<(), String> {
    root()?;
    let capabilities = procfs::process::Process::myself().unwrap().status().unwrap().capeff;
    let on_host = std::fs::read_link("/proc/self/ns/pid").unwrap() == Path::new("pid:[4026531836]");
    let has_btf = Path::new("/sys/kernel/btf/vmlinux").exists();
    require(
        capabilities >> 21 & 1 == 1 && on_host && has_btf,
        "needs CAP_SYS_ADMIN, BTF and the host's pids",
    )
}

pub fn allowed_cpus() -> Vec<usize> {
    let allowed = nix::sched::sched_getaffinity(nix::unistd::Pid::from_raw(0)).unwrap();
    (0..nix::sched::CpuSet::count()).filter(|cpu| allowed.is_set(*cpu).unwrap()).collect()
}

pub fn two_cpus() -> Result<(), String> {
    require(std::thread::available_parallelism().unwrap().get() >= 2, "needs two CPUs")
}

/// The test measures time, which a busy host can spoil for seconds on end. See [`despite_noise`].
pub fn timed() -> Result<(), String> {
    two_cpus()
}

/// Gives a timed test three tries, and prints each failure.
pub fn despite_noise(test: fn()) {
    if (0..2).all(|_| std::panic::catch_unwind(test).inspect_err(|_| eprint!("again: ")).is_err()) {
        test();
    }
}

pub fn mock_cuda() -> Result<(), String> {
    let has_both =
        ["cuda/libcuda.so", "nvrtc"].iter().all(|name| super::driver::file(name).exists());
    require(has_both, "needs the CUDA mock and NVRTC: run `cargo xtask test`")
}

pub fn mpirun() -> Result<(), String> {
    let version = std::process::Command::new("mpirun").arg("--version").output();
    require(
        version.is_ok_and(|said| said.stdout.starts_with(b"mpirun (Open MPI)")),
        "needs Open MPI",
    )
}

pub fn lab() -> Result<(), String> {
    require(std::env::var_os("COMMPROBE_LAB").is_some(), "needs the lab: run `cargo xtask test`")
}

/// Where xtask puts what it builds for the tests.
pub fn built(path: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name(path)
}

pub const WITNESS: &str = "witness/debug/verbs-witness";

pub fn witness() -> Result<(), String> {
    require(built(WITNESS).exists(), "needs tests/verbs-witness: run `cargo xtask test`")
}

pub fn workloads() -> Result<(), String> {
    let has_all =
        ["nccl-driver", "libnccl-2.32.7.so"].iter().all(|name| super::driver::file(name).exists());
    require(has_all, "needs the mock, its driver and NCCL: run `cargo xtask test`")
}

pub fn export_readers() -> Result<(), String> {
    require(
        built("export-readers/python").exists() && built("export-readers/packages").exists(),
        "needs DuckDB, HdrHistogram and Perfetto's schema: run `cargo xtask test`",
    )
}

pub fn prometheus() -> Result<(), String> {
    require(
        built("deploy-checkers/promtool").exists(),
        "needs Debian's Prometheus: run `cargo xtask test`",
    )
}

pub fn kubernetes_schemas() -> Result<(), String> {
    require(
        built("deploy-checkers/python").exists() && built("deploy-checkers/packages").exists(),
        "needs kubernetes-validate: run `cargo xtask test`",
    )
}

pub fn systemd() -> Result<(), String> {
    let version = std::process::Command::new("systemd-analyze").arg("--version").output();
    require(version.is_ok(), "needs systemd-analyze")
}

pub fn chromium() -> Result<(), String> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    require(std::env::split_paths(&path).any(|dir| dir.join("chromium").exists()), "needs chromium")
}

pub fn hwloc() -> Result<(), String> {
    require(
        std::process::Command::new("lstopo-no-graphics").arg("--version").output().is_ok(),
        "needs hwloc",
    )
}

pub fn tmux() -> Result<(), String> {
    require(std::process::Command::new("tmux").arg("-V").output().is_ok(), "needs tmux")
}

pub fn gdb() -> Result<(), String> {
    require(std::process::Command::new("gdb").arg("--version").output().is_ok(), "needs gdb")
}

/// A public file as users bring it. These are kept beside the repository, and not in it.
pub fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/samples").join(name)
}

pub fn samples() -> Result<(), String> {
    require(sample("SOURCES.md").exists(), "needs the public samples in ../shared/samples")
}

pub fn no_cuda() -> Result<(), String> {
    let listing = std::process::Command::new("/sbin/ldconfig").arg("-p").output();
    let listing = listing.map(|output| String::from_utf8_lossy(&output.stdout).into_owned());
    let has_cuda = listing.is_ok_and(|all| all.contains("libcuda.") || all.contains("libnvrtc."));
    require(!has_cuda, "needs a host without CUDA")
}
