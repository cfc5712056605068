//! `cargo xtask test`: the linters, then the tests natively and on each lab kernel.

use std::path::PathBuf;
use std::process::Command;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::lab::{self, Kernel};
use crate::shell::{Run, as_root, built_executable, can_be_root, cargo, root, target};
use crate::{ebpf, faults, setup, workloads};

pub const PACKAGES: &[&str] = &[
    "bzip2",
    "clang-tidy-14",
    "g++",
    "gdb",
    "hwloc-nox",
    "libclang-14-dev",
    "libibverbs-dev",
    "librdmacm-dev",
    "openmpi-bin",
    "pkg-config",
    "shellcheck",
    "tmux",
];

/// To save time, a full run leaves all others to the newest kernel. `--kernel` runs them on any.
const ON_EVERY_KERNEL: [&str; 2] = ["lab::verbs", "lab::scheduler"];

const WITNESS: &str = "tests/verbs-witness";
/// Lab tests in a module whose name ends so get a guest of their own, which has an IOMMU.
const WITH_IOMMU: &str = "_iommu::";
/// These run in two guests at once, which are wired together.
const IN_TWO_GUESTS: &str = "_two_guests::";

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Stage {
    Lint,
    Unit,
    Native,
    Faults,
    Lab,
}

#[derive(clap::Args)]
pub struct Options {
    /// Run only these stages
    #[arg(long, value_delimiter = ',')]
    only: Vec<Stage>,
    /// Boot only this kernel in the lab
    #[arg(long)]
    kernel: Option<Kernel>,
    /// Try every rank count over verbs in the lab, which takes some minutes more
    #[arg(long)]
    thorough: bool,
    /// Run only the tests whose names contain this
    #[arg(default_value = "")]
    filter: String,
}

pub fn run(options: &Options) -> Result<()> {
    let wants = |stage, title: &str| {
        let wanted = options.only.is_empty() || options.only.contains(&stage);
        if wanted {
            println!("\n== {title}");
        }
        wanted
    };
    setup::packages(PACKAGES)?;
    if wants(Stage::Lint, "Linters") {
        lint()?;
    }
    if wants(Stage::Unit, "Unit and property tests") {
        cargo().args(["test", "--lib", "--bins", "--", &options.filter]).run()?;
    }
    if wants(Stage::Native, "End-to-end tests on this machine") {
        let suite = end_to_end_suite()?;
        let mut command = if can_be_root() { as_root(suite) } else { Command::new(suite) };
        command.args(["--skip", "lab::", &options.filter]).run()?;
    }
    if options.filter.is_empty() && wants(Stage::Faults, "The fault suite, in short") {
        faults::run_short(false)?;
        faults::run_short(true)?;
    }
    if !options.only.is_empty() && !options.only.contains(&Stage::Lab) {
        return Ok(());
    }
    let suite = end_to_end_suite()?;
    let listing = Command::new(&suite).args(["--list", &options.filter]).text()?;
    let names = listing.lines().filter_map(|line| line.strip_suffix(": test"));
    let names: Vec<_> = names.filter(|name| name.starts_with("lab::")).collect();
    let kernels = options.kernel.map_or(Kernel::ALL.to_vec(), |kernel| vec![kernel]);
    for kernel in &kernels {
        let is_spared = Some(kernel) != kernels.last() && options.filter.is_empty();
        for (title, iommu, guests) in
            [("", false, 1), (" with an IOMMU", true, 1), (" of two guests", false, 2)]
        {
            let belongs = |name: &&str| {
                (name.contains(WITH_IOMMU), name.contains(IN_TWO_GUESTS)) == (iommu, guests == 2)
                    && (!is_spared || ON_EVERY_KERNEL.iter().any(|start| name.starts_with(start)))
            };
            let (chosen, others): (Vec<_>, Vec<_>) = names.iter().copied().partition(belongs);
            if !chosen.is_empty() {
                println!("\n== End-to-end tests in the lab{title}, Linux {}", kernel.version());
                let skipped =
                    others.into_iter().chain(["native::"]).flat_map(|name| ["--skip", name]);
                // The variable turns a missing device or workload from a skip into a failure.
                let words = [
                    "env",
                    if options.thorough { "COMMPROBE_LAB=thorough" } else { "COMMPROBE_LAB=1" },
                    &suite.to_string_lossy(),
                    &options.filter,
                ]
                .map(String::from);
                let command = words.into_iter().chain(skipped.map(String::from)).collect();
                let (kernel, timeout) = (*kernel, Some(Duration::from_secs(900)));
                let lab = lab::Options { kernel, timeout, iommu, guests, dev: true, command };
                let code = lab::boot(&lab, &target().join("debug"))?;
                ensure!(
                    code == 0,
                    "the tests on Linux {} failed with exit code {code}",
                    kernel.version()
                );
            }
        }
    }
    Ok(())
}

fn witness(verb: &str) -> Command {
    let mut command = cargo();
    command
        .current_dir(root().join(WITNESS))
        .args([verb, "--quiet"])
        .env("CARGO_TARGET_DIR", target().join("witness"))
        // The bindgen that rdma-sys uses panics with a newer libclang.
        .env("LIBCLANG_PATH", "/usr/lib/llvm-14/lib");
    command
}

fn lint() -> Result<()> {
    for workspace in [".", "probe-ebpf", WITNESS] {
        cargo().current_dir(root().join(workspace)).args(["fmt", "--all", "--check"]).run()?;
    }
    cargo()
        .args(["clippy", "--quiet", "--workspace", "--all-targets", "--", "-Dwarnings"])
        .run()?;
    witness("clippy").args(["--", "-Dwarnings"]).run()?;
    ebpf::lint()?;
    // The mock includes the kernels, so this covers them too.
    let checks = "--checks=bugprone-*,performance-*,-bugprone-easily-swappable-parameters,-bugprone-suspicious-include";
    Command::new("clang-tidy-14")
        .args([
            checks,
            "--quiet",
            "--warnings-as-errors=*",
            "--header-filter=kernels",
            workloads::MOCK_CUDA,
        ])
        .args(["--", "-std=c++17"])
        .current_dir(root())
        .run()?;
    ebpf::check()?;
    Command::new("shellcheck").args([".ci/run", "xtask/src/lab/init.sh"]).current_dir(root()).run()
}

/// Builds the end-to-end tests, and the workloads that they look for.
fn end_to_end_suite() -> Result<PathBuf> {
    witness("build").run()?;
    workloads::build("dev", "debug")?;
    workloads::build_mock_cuda()?;
    workloads::fetch()?;
    built_executable(cargo().args(["test", "--no-run", "--test=end-to-end"]), "end-to-end")
}
