//! What a test may need from the machine.

use std::os::unix::process::CommandExt;
use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::path::{Path, PathBuf};
use std::ptr::fn_addr_eq;
use std::time::Instant;

use libtest_mimic::{Completion, Trial};
use procfs::{CpuTime, CurrentSI, KernelStats};

/// With more, what a test times says nothing of commprobe.
const MAX_STOLEN_PERCENT: u64 = 10;
const FEWEST_TICKS: u64 = 50;

pub type Need = fn() -> Result<(), Missing>;

pub enum Missing {
    /// Hardware, privileges or samples. The test is reported as skipped.
    Unavailable(&'static str),
    /// `cargo xtask test` installs it, so the test fails.
    NotInstalled(&'static str),
}

/// The statistical tests then run in their long form.
pub fn is_thorough() -> bool {
    std::env::var_os("COMMPROBE_THOROUGH").is_some()
}

/// Of the time for which the CPUs have wanted to run, if that was long enough to tell.
fn stolen_percent(before: &CpuTime) -> u64 {
    let now = KernelStats::current().unwrap().total;
    let stolen = now.steal.unwrap_or(0) - before.steal.unwrap_or(0);
    let wanted = stolen + now.user + now.system - before.user - before.system;
    100 * stolen / wanted.max(FEWEST_TICKS)
}

pub fn trial(name: String, needs: Vec<Need>, test: impl Fn() + Send + 'static) -> Trial {
    Trial::ignorable_test(name, move || match needs.iter().try_for_each(|need| need()) {
        Err(Missing::NotInstalled(what)) => Err(format!("{what}: run `cargo xtask test`").into()),
        // The lab is built to meet every need, so a skip there would hide a fault.
        Err(Missing::Unavailable(what)) if lab().is_ok() => Err(what.into()),
        Err(Missing::Unavailable(what)) => Ok(Completion::ignored_with(what)),
        Ok(()) => {
            let (start, before) = (Instant::now(), KernelStats::current().unwrap().total);
            let outcome = catch_unwind(AssertUnwindSafe(&test));
            let is_timed = needs.iter().any(|need| fn_addr_eq(*need, two_cpus as Need));
            // This need shows only afterwards. Without it, a pass counts as little as a failure.
            if let percent @ MAX_STOLEN_PERCENT.. = stolen_percent(&before)
                && is_timed
                && lab().is_err()
            {
                let why =
                    format!("needs two whole CPUs, and a hypervisor took {percent} % of them");
                return Ok(Completion::ignored_with(why));
            }
            outcome.unwrap_or_else(|panic| resume_unwind(panic));
            if let seconds @ 1.. = start.elapsed().as_secs() {
                eprint!("{seconds} s ");
            }
            Ok(Completion::Completed)
        }
    })
}

fn require(holds: bool, reason: &'static str) -> Result<(), Missing> {
    holds.then_some(()).ok_or(Missing::Unavailable(reason))
}

fn installed(holds: bool, reason: &'static str) -> Result<(), Missing> {
    holds.then_some(()).ok_or(Missing::NotInstalled(reason))
}

/// No package manager that xtask can count on has micromamba.
fn from_conda(holds: bool, reason: &'static str) -> Result<(), Missing> {
    require(
        holds || runs("micromamba", "--version"),
        "needs micromamba, to fetch from conda-forge",
    )?;
    installed(holds, reason)
}

fn runs(program: &str, flag: &str) -> bool {
    std::process::Command::new(program).arg(flag).output().is_ok()
}

pub fn x86_64() -> Result<(), Missing> {
    require(cfg!(target_arch = "x86_64"), "needs x86_64")
}

pub fn root() -> Result<(), Missing> {
    require(nix::unistd::geteuid().is_root(), "needs root")
}

pub fn ebpf() -> Result<(), Missing> {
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

pub fn two_cpus() -> Result<(), Missing> {
    require(std::thread::available_parallelism().unwrap().get() >= 2, "needs two CPUs")
}

pub fn mock_cuda() -> Result<(), Missing> {
    let has_both =
        ["cuda/libcuda.so", "nvrtc"].iter().all(|name| super::driver::file(name).exists());
    installed(has_both, "needs the CUDA mock and NVRTC")
}

pub fn mpirun() -> Result<(), Missing> {
    let version = std::process::Command::new("mpirun").arg("--version").output();
    installed(
        version.is_ok_and(|said| said.stdout.starts_with(b"mpirun (Open MPI)")),
        "needs Open MPI",
    )
}

pub fn lab() -> Result<(), Missing> {
    require(std::env::var_os("COMMPROBE_LAB").is_some(), "needs the lab: run `cargo xtask test`")
}

/// Where xtask puts what it builds for the tests.
pub fn built(path: &str) -> PathBuf {
    Path::new(env!("CARGO_TARGET_TMPDIR")).with_file_name(path)
}

pub const WITNESS: &str = "apart/debug/verbs-witness";

pub fn witness() -> Result<(), Missing> {
    installed(built(WITNESS).exists(), "needs tests/verbs-witness")
}

pub fn workloads() -> Result<(), Missing> {
    let has_all = ["nccl-driver", "libnccl-2.32.7.so", "nccl-job", "nccl-stable"]
        .iter()
        .all(|name| super::driver::file(name).exists());
    installed(has_all, "needs the mock, its driver and NCCL")
}

pub fn export_readers() -> Result<(), Missing> {
    installed(
        built("export-readers/python").exists() && built("export-readers/packages").exists(),
        "needs DuckDB, HdrHistogram and Perfetto's schema",
    )
}

pub fn prometheus() -> Result<(), Missing> {
    installed(built("deploy-checkers/promtool").exists(), "needs Debian's Prometheus")
}

pub fn kubernetes_schemas() -> Result<(), Missing> {
    installed(
        built("deploy-checkers/python").exists() && built("deploy-checkers/packages").exists(),
        "needs kubernetes-validate",
    )
}

pub fn systemd() -> Result<(), Missing> {
    installed(runs("systemd-analyze", "--version"), "needs systemd-analyze")
}

pub fn chromium() -> Result<(), Missing> {
    let path = std::env::var_os("PATH").unwrap_or_default();
    installed(
        std::env::split_paths(&path).any(|dir| dir.join("chromium").exists()),
        "needs chromium",
    )
}

pub fn hwloc() -> Result<(), Missing> {
    installed(runs("lstopo-no-graphics", "--version"), "needs hwloc")
}

pub fn tmux() -> Result<(), Missing> {
    installed(runs("tmux", "-V"), "needs tmux")
}

pub fn valgrind() -> Result<(), Missing> {
    installed(runs("valgrind", "--version"), "needs valgrind")
}

pub fn sudo() -> Result<(), Missing> {
    root().and(installed(Path::new("/etc/sudoers.d").exists(), "needs sudo"))
}

pub fn observer() -> Result<(), Missing> {
    installed(super::driver::file("observer").exists(), "needs tests/plain-jobs")
}

pub fn torchrun() -> Result<(), Missing> {
    from_conda(super::driver::file("torchrun").exists(), "needs PyTorch")
}

pub fn slurm() -> Result<(), Missing> {
    root().and(installed(super::driver::file("slurm").exists(), "needs Debian's Slurm"))
}

pub fn late_jobs() -> Result<(), Missing> {
    mpirun()?;
    installed(super::driver::file("open-mpi-job").exists(), "needs tests/late-jobs")
}

pub fn pythons() -> Result<(), Missing> {
    from_conda(super::driver::file("python3.14").exists(), "needs Python 3.9 to 3.14")
}

pub fn mpich() -> Result<(), Missing> {
    from_conda(super::driver::file("mpich-job").exists(), "needs MPICH")
}

pub fn old_glibc() -> Result<(), Missing> {
    x86_64()?;
    let is_there = super::driver::file("root-glibc-2.17").exists();
    from_conda(is_there, "needs glibc 2.17")
}

pub fn musl() -> Result<(), Missing> {
    x86_64()?;
    installed(super::driver::file("root-musl").exists(), "needs musl")
}

pub fn programs_of_32_bits() -> Result<(), Missing> {
    x86_64()?;
    let loader = super::driver::file("root-32-bit/lib32/ld-linux.so.2");
    installed(loader.exists(), "needs the 32-bit C library")?;
    let runs = std::process::Command::new(loader).arg("--version").output().is_ok();
    require(runs, "needs a kernel that runs 32-bit x86 programs")
}

pub fn fuse() -> Result<(), Missing> {
    require(Path::new("/dev/fuse").exists(), "needs FUSE")?;
    installed(runs("fuse-overlayfs", "--version"), "needs fuse-overlayfs")
}

pub fn crun() -> Result<(), Missing> {
    installed(runs("crun", "--version"), "needs crun")
}

pub fn user_namespaces() -> Result<(), Missing> {
    let mut trial = std::process::Command::new("unshare");
    let made = trial.args(["--user", "true"]).uid(super::NOBODY).gid(super::NOBODY).output();
    require(made.is_ok_and(|it| it.status.success()), "needs user namespaces without privileges")
}

pub fn gdb() -> Result<(), Missing> {
    installed(runs("gdb", "--version"), "needs gdb")
}

/// A public file as users bring it. These are kept beside the repository, and not in it.
pub fn sample(name: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../../shared/samples").join(name)
}

pub fn samples() -> Result<(), Missing> {
    require(sample("SOURCES.md").exists(), "needs the public samples in ../shared/samples")
}

pub fn no_cuda() -> Result<(), Missing> {
    let listing = std::process::Command::new("/sbin/ldconfig").arg("-p").output();
    let listing = listing.map(|output| String::from_utf8_lossy(&output.stdout).into_owned());
    let has_cuda = listing.is_ok_and(|all| all.contains("libcuda.") || all.contains("libnvrtc."));
    require(!has_cuda, "needs a host without CUDA")
}
