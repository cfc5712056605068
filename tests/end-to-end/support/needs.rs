//! What a test may need from the machine. Each gives the reason if it is missing.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::{Path, PathBuf};
use std::time::Duration;

use libtest_mimic::{Completion, Trial};

type Need = fn() -> Result<(), String>;

/// Before each further try of a test that measures time. A busy host can spoil seconds on end.
const PAUSES_S: [u64; 4] = [0, 2, 5, 10];

pub fn is_thorough() -> bool {
    std::env::var_os("COMMPROBE_THOROUGH").is_some()
}

pub fn trial(name: String, needs: Vec<Need>, test: impl Fn() + Send + 'static) -> Trial {
    tried(name, needs, false, test)
}

/// A native test depends on the host's scheduler, so it gets a second try unless the run is
/// thorough. Each failure is printed. Tests in the lab, on the whole NCCL job and of harm to a job get one.
pub fn tried(
    name: String,
    needs: Vec<Need>,
    is_timed: bool,
    test: impl Fn() + Send + 'static,
) -> Trial {
    let has_one_try = is_thorough()
        || ["lab::", "::whole_job", "::unnoticed::"].iter().any(|part| name.contains(part));
    let pauses = &PAUSES_S[..if is_timed { PAUSES_S.len() } else { usize::from(!has_one_try) }];
    Trial::ignorable_test(name, move || match needs.iter().try_for_each(|need| need()) {
        // The lab is built to meet every need, so a skip there would hide a fault.
        Err(reason) if std::env::var_os("COMMPROBE_LAB").is_some() => Err(reason.into()),
        Err(reason) => Ok(Completion::ignored_with(reason)),
        Ok(()) => {
            for seconds in pauses {
                if catch_unwind(AssertUnwindSafe(&test)).is_ok() {
                    return Ok(Completion::Completed);
                }
                eprint!("again: ");
                std::thread::sleep(Duration::from_secs(*seconds));
            }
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

/// The test measures time, and so gets more tries.
pub fn timed() -> Result<(), String> {
    two_cpus()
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

pub const WITNESS: &str = "apart/debug/verbs-witness";

pub fn witness() -> Result<(), String> {
    require(built(WITNESS).exists(), "needs tests/verbs-witness: run `cargo xtask test`")
}

pub fn workloads() -> Result<(), String> {
    let has_all = ["nccl-driver", "libnccl-2.32.7.so", "nccl-job", "nccl-stable"]
        .iter()
        .all(|name| super::driver::file(name).exists());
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

pub fn valgrind() -> Result<(), String> {
    let version = std::process::Command::new("valgrind").arg("--version").output();
    require(version.is_ok(), "needs valgrind: run `cargo xtask test --thorough`")
}

pub fn sudo() -> Result<(), String> {
    root().and(require(Path::new("/etc/sudoers.d").exists(), "needs sudo"))
}

pub fn observer() -> Result<(), String> {
    require(
        super::driver::file("observer").exists(),
        "needs tests/plain-jobs: run `cargo xtask test`",
    )
}

pub fn torchrun() -> Result<(), String> {
    require(
        super::driver::file("torchrun").exists(),
        "needs PyTorch: run `cargo xtask test` with micromamba installed",
    )
}

pub fn old_glibc() -> Result<(), String> {
    let is_there = super::driver::file("root-glibc-2.17").exists();
    require(
        is_there,
        "needs glibc 2.17: run `cargo xtask test` on x86_64 with micromamba installed",
    )
}

pub fn musl() -> Result<(), String> {
    require(
        super::driver::file("root-musl").exists(),
        "needs musl: run `cargo xtask test` on x86_64",
    )
}

pub fn programs_of_32_bits() -> Result<(), String> {
    let loader = super::driver::file("root-32-bit/lib32/ld-linux.so.2");
    let runs = std::process::Command::new(loader).arg("--version").output().is_ok();
    require(runs, "needs a kernel that runs 32-bit x86 programs, and `cargo xtask test`")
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
