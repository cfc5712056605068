//! `cargo xtask test`: the linters, then the tests natively and on each lab kernel.

use std::path::PathBuf;
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use crate::lab::{self, Kernel};
use crate::shell::{Run, as_root, built_executable, can_be_root, cargo, root, target};
use crate::{deploy_checkers, ebpf, export_readers, faults, licences, setup, web, workloads};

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

/// What a run that is not thorough checks on the older kernel too.
const ON_EVERY_KERNEL: [&str; 2] =
    ["lab::scheduler::migrations", "lab::verbs::built_in_ring_by_uprobe"];
/// These take long, and quicker tests of the same code remain, natively or with other programs.
const ONLY_IF_THOROUGH: [&str; 25] = [
    "lab::attach::",
    "lab::cluster_two_guests::the_cause_is_found_after",
    "lab::doctor_iommu::",
    "lab::kernel_events::balancing_is_seen_to_move",
    "lab::nccl::transfers_are_counted_by_tap_in_2.2",
    "lab::nccl::transfers_are_counted_by_uprobe_in_2.2",
    "lab::pin::",
    "lab::placement::a_far_proxy_has_only_remote_posts_by_uprobe",
    "lab::placement::a_late_attach",
    "lab::placement::far_buffers_are_found_without",
    "lab::scheduler::a_cpu_that_goes_offline",
    "lab::scheduler::a_stranger",
    "lab::verbs::ib_send_lat",
    "lab::verbs::ib_write_bw_by",
    "lab::verbs::ib_write_bw_chains_by_tap",
    "lab::verbs::ib_write_lat_by_uprobe",
    "lab::verbs::pingpong_by",
    "lab::verbs::pingpong_events",
    "lab::verbs::pingpong_new_api_by_tap",
    "lab::verbs::witness_classic",
    "native::hostile::a_fork_storm",
    "native::hostile::valgrind",
    "native::nccl::every_shape_by_uprobe_in_2.2",
    "native::pin::verify_undoes",
    "native::findings::the_cost_is_the_rings",
];
const THOROUGH: &str = "COMMPROBE_THOROUGH=1";
/// The unit tests take less time unoptimised than optimising them would.
const UNOPTIMISED: &str = "--config=profile.dev.package.commprobe.opt-level=0";

const WITNESS: &str = "tests/verbs-witness";
const RING_MODEL: &str = "tests/ring-model";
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
    /// Add the slow tests, the lab's faults and the older kernel, and give no second tries
    #[arg(long)]
    thorough: bool,
    /// Run only the tests whose names contain this
    #[arg(default_value = "")]
    filter: String,
}

impl Options {
    fn is_brief(&self) -> bool {
        self.filter.is_empty() && !self.thorough
    }
}

pub fn run(options: &Options) -> Result<()> {
    let includes = |stage| options.only.is_empty() || options.only.contains(&stage);
    let wants = |stage, title: &str| includes(stage).then(|| println!("\n== {title}")).is_some();
    setup::packages(PACKAGES)?;
    if !options.is_brief() {
        setup::packages(&["valgrind"])?;
    }
    if includes(Stage::Lint) {
        web::install_linters()?;
        export_readers::install()?;
    }
    // The later stages' downloads go on while the compiler works, and end before any timed test.
    thread::scope(|scope| {
        let downloads = scope.spawn(|| download(includes(Stage::Native), includes(Stage::Lab)));
        if wants(Stage::Lint, "Linters") {
            lint()?;
        }
        if wants(Stage::Unit, "Unit and property tests") {
            cargo().args(["test", UNOPTIMISED, "--lib", "--", &options.filter]).run()?;
            apart(RING_MODEL, "test").args(["--lib", "--", &options.filter]).run()?;
        }
        downloads.join().map_err(|_| anyhow!("the downloads stopped"))?
    })?;
    if wants(Stage::Native, "End-to-end tests on this machine") {
        let suite = end_to_end_suite()?;
        let mut command = if can_be_root() { as_root("env") } else { Command::new("env") };
        command.args(options.thorough.then_some(THOROUGH)).arg(suite).arg(&options.filter);
        let slow = ONLY_IF_THOROUGH.iter().filter(|_| options.is_brief());
        command.args(slow.chain(&["lab::"]).flat_map(|name| ["--skip", name])).run()?;
    }
    if options.filter.is_empty() && wants(Stage::Faults, "The fault suite, in short") {
        faults::run_short(false)?;
        if options.thorough {
            faults::run_short(true)?;
        }
    }
    if includes(Stage::Lab) {
        in_lab(options)?;
    }
    Ok(())
}

fn download(for_native: bool, for_lab: bool) -> Result<()> {
    if for_native {
        web::install_browser()?;
        workloads::fetch()?;
        deploy_checkers::install()?;
    }
    if for_lab {
        lab::install()?;
        Kernel::ALL.iter().try_for_each(|kernel| kernel.install().map(drop))?;
    }
    Ok(())
}

fn in_lab(options: &Options) -> Result<()> {
    let suite = end_to_end_suite()?;
    let listing = Command::new(&suite).args(["--list", &options.filter]).text()?;
    let names = listing.lines().filter_map(|line| line.strip_suffix(": test"));
    let names: Vec<_> = names.filter(|name| name.starts_with("lab::")).collect();
    let (is_brief, program) = (options.is_brief(), suite.to_string_lossy());
    let is_among = |name: &str, starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    let kernels = options.kernel.map_or(Kernel::ALL.to_vec(), |kernel| vec![kernel]);
    for kernel in &kernels {
        let is_spared = Some(kernel) != kernels.last() && is_brief;
        for (title, iommu, guests) in
            [("", false, 1), (" with an IOMMU", true, 1), (" of two guests", false, 2)]
        {
            let belongs = |name: &&str| {
                (name.contains(WITH_IOMMU), name.contains(IN_TWO_GUESTS)) == (iommu, guests == 2)
                    && (!is_spared || is_among(name, &ON_EVERY_KERNEL))
                    && !(is_brief && is_among(name, &ONLY_IF_THOROUGH))
            };
            let (chosen, others): (Vec<_>, Vec<_>) = names.iter().copied().partition(belongs);
            if !chosen.is_empty() {
                println!("\n== End-to-end tests in the lab{title}, Linux {}", kernel.version());
                let skipped =
                    others.into_iter().chain(["native::"]).flat_map(|name| ["--skip", name]);
                // The variable turns a missing device or workload from a skip into a failure.
                let words = ["env", "COMMPROBE_LAB=1"]
                    .into_iter()
                    .chain(options.thorough.then_some(THOROUGH));
                let words = words.chain([&*program, &options.filter]).chain(skipped);
                let command = words.map(String::from).collect();
                let (kernel, timeout) = (*kernel, Some(Duration::from_secs(1200)));
                let lab = lab::Options { kernel, timeout, iommu, guests, dev: true, command };
                let mut code = lab::boot(&lab, &target().join("debug"))?;
                if code != 0 && guests == 2 && !options.thorough {
                    println!("again:");
                    code = lab::boot(&lab, &target().join("debug"))?;
                }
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

/// Cargo, in a workspace of its own.
fn apart(folder: &str, verb: &str) -> Command {
    let mut command = cargo();
    command.current_dir(root().join(folder)).args([verb, "--quiet"]);
    command.env("CARGO_TARGET_DIR", target().join("apart"));
    // The bindgen that rdma-sys uses panics with a newer libclang.
    command.env("LIBCLANG_PATH", "/usr/lib/llvm-14/lib");
    command
}

fn lint() -> Result<()> {
    for workspace in [".", "probe-ebpf", RING_MODEL, WITNESS] {
        cargo().current_dir(root().join(workspace)).args(["fmt", "--all", "--check"]).run()?;
    }
    cargo()
        .args(["clippy", "--quiet", "--workspace", "--all-targets", "--", "-Dwarnings"])
        .run()?;
    for workspace in [RING_MODEL, WITNESS] {
        apart(workspace, "clippy").args(["--all-targets", "--", "-Dwarnings"]).run()?;
    }
    licences::check()?;
    ebpf::lint()?;
    web::lint()?;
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
    export_readers::lint()?;
    Command::new("shellcheck").args([".ci/run", "xtask/src/lab/init.sh"]).current_dir(root()).run()
}

/// Builds the end-to-end tests, and the workloads that they look for.
fn end_to_end_suite() -> Result<PathBuf> {
    apart(WITNESS, "build").run()?;
    workloads::build("dev", "debug")?;
    workloads::build_mock_cuda()?;
    workloads::fetch()?;
    export_readers::install()?;
    built_executable(cargo().args(["test", "--no-run", "--test=end-to-end"]), "end-to-end")
}
