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
    "gcc",
    "gdb",
    "hwloc-nox",
    "libclang-14-dev",
    "libibverbs-dev",
    "librdmacm-dev",
    "pkg-config",
    "shellcheck",
];

/// To save time, a full run leaves these to the newest kernel. `--kernel` runs them on any.
const ON_ONE_KERNEL: [&str; 6] = [
    "lab::doctor",
    "lab::kernel_events::balancing",
    "lab::nccl",
    "lab::pin",
    "lab::placement",
    "lab::topology",
];

const WITNESS: &str = "tests/verbs-witness";
/// Lab tests in a module whose name ends so get a guest of their own, which has an IOMMU.
const WITH_IOMMU: &str = "_iommu::";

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
    let kernels = options.kernel.map_or(Kernel::ALL.to_vec(), |kernel| vec![kernel]);
    for kernel in &kernels {
        if wants(Stage::Lab, &format!("End-to-end tests in the lab, Linux {}", kernel.version())) {
            let is_spared = Some(kernel) != kernels.last() && options.filter.is_empty();
            let skipped =
                ["native::", WITH_IOMMU].iter().chain(ON_ONE_KERNEL.iter().filter(|_| is_spared));
            let arguments =
                skipped.flat_map(|name| ["--skip", name]).chain([options.filter.as_str()]);
            in_lab(*kernel, false, &arguments.collect::<Vec<_>>())?;
        }
    }
    if let Some(kernel) = kernels.last()
        && wants(Stage::Lab, &format!("The lab with an IOMMU, Linux {}", kernel.version()))
    {
        let listing =
            Command::new(end_to_end_suite()?).args(["--list", &options.filter]).output()?;
        let listing = String::from_utf8(listing.stdout)?;
        let mut names = listing.lines().filter_map(|line| line.strip_suffix(": test"));
        if names.any(|name| name.starts_with("lab::") && name.contains(WITH_IOMMU)) {
            in_lab(*kernel, true, &["--skip", "native::", WITH_IOMMU])?;
        } else {
            println!("no test matches");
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
    ebpf::Toolchain::install()?.lint()?;
    ebpf::check()?;
    Command::new("shellcheck").args([".ci/run", "xtask/src/lab/init.sh"]).current_dir(root()).run()
}

/// Builds the end-to-end tests, and the workloads that they look for.
fn end_to_end_suite() -> Result<PathBuf> {
    witness("build").run()?;
    workloads::build("dev", "debug")?;
    workloads::fetch_nccl()?;
    built_executable(cargo().args(["test", "--no-run", "--test=end-to-end"]), "end-to-end")
}

fn in_lab(kernel: Kernel, iommu: bool, selection: &[&str]) -> Result<()> {
    let suite = end_to_end_suite()?.to_string_lossy().into_owned();
    // The variable turns a missing device or workload from a skip into a failure.
    let words = ["env", "COMMPROBE_LAB=1", &suite];
    let command = words.iter().chain(selection).map(|word| word.to_string()).collect();
    let timeout = Some(Duration::from_secs(900));
    let options = lab::Options { kernel, timeout, iommu, dev: true, command };
    let code = lab::boot(&options, &target().join("debug"))?;
    ensure!(code == 0, "the tests on Linux {} failed with exit code {code}", kernel.version());
    Ok(())
}
