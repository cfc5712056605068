//! `cargo xtask test`: the linters, then the tests natively and on each lab kernel.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::Duration;

use anyhow::{Result, anyhow, ensure};

use crate::apart::{RING_MODEL, WITNESS, apart};
use crate::lab::{self, Kernel};
use crate::shell::{Run, as_root, built_executable, can_be_root, cargo, target};
use crate::{deploy_checkers, export_readers, faults, lint, plain_jobs, setup, web, workloads};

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
    "sudo",
    "tmux",
];

/// What a run that is not thorough checks on the older kernel too.
const ON_EVERY_KERNEL: [&str; 2] =
    ["lab::scheduler::migrations", "lab::verbs::built_in_ring_by_uprobe"];
/// These take long, and quicker tests of the same code remain, natively or with other programs.
const ONLY_IF_THOROUGH: [&str; 28] = [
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
    "lab::whole_job::a_tracer_for_each_rank",
    "lab::whole_job::every_shape",
    "lab::whole_job_verdicts::a_far_node",
    "native::hostile::a_fork_storm",
    "native::hostile::valgrind",
    "native::nccl::every_shape_by_uprobe_in_2.2",
    "native::pin::verify_undoes",
    "native::findings::the_cost_is_the_rings",
];
const THOROUGH: &str = "COMMPROBE_THOROUGH=1";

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

    fn includes(&self, stage: Stage) -> bool {
        self.only.is_empty() || self.only.contains(&stage)
    }

    /// Whether the stage is to run. If so, its title is printed.
    fn begins(&self, stage: Stage, title: &str) -> bool {
        self.includes(stage).then(|| println!("\n== {title}")).is_some()
    }

    fn runs_the_product(&self) -> bool {
        [Stage::Native, Stage::Faults, Stage::Lab].into_iter().any(|stage| self.includes(stage))
    }
}

pub fn run(options: &Options) -> Result<()> {
    // Much of each half uses one core or none. Both end before any timed test begins.
    let suite = thread::scope(|scope| {
        let outside = scope.spawn(|| outside_the_workspace(options));
        let suite = in_the_workspace(options);
        outside.join().map_err(|_| anyhow!("the installs and side builds stopped"))?.and(suite)
    })?;
    if options.begins(Stage::Unit, "The rings' memory ordering") {
        apart(RING_MODEL, "test").args(["--lib", "--", &options.filter]).run()?;
    }
    let Some(suite) = suite else { return Ok(()) };
    if options.begins(Stage::Native, "End-to-end tests on this machine") {
        let mut command = if can_be_root() { as_root("env") } else { Command::new("env") };
        command.args(options.thorough.then_some(THOROUGH)).arg(&suite).arg(&options.filter);
        let slow = ONLY_IF_THOROUGH.iter().filter(|_| options.is_brief());
        command.args(slow.chain(&["lab::"]).flat_map(|name| ["--skip", name])).run()?;
    }
    if options.filter.is_empty() && options.begins(Stage::Faults, "The fault suite, in short") {
        faults::run_short(false)?;
        if options.thorough {
            faults::run_short(true)?;
        }
    }
    if options.includes(Stage::Lab) {
        in_lab(options, &suite)?;
    }
    Ok(())
}

/// All that needs the workspace's build folder, which cargo locks. Gives the end-to-end suite.
fn in_the_workspace(options: &Options) -> Result<Option<PathBuf>> {
    if options.begins(Stage::Lint, "Linters") {
        lint::workspace()?;
    }
    if options.begins(Stage::Unit, "Unit, property and snapshot tests") {
        cargo().args(["test", "--quiet", "--tests", "--", &options.filter]).run()?;
    }
    if !options.runs_the_product() {
        return Ok(None);
    }
    workloads::build("dev", "debug")?;
    let suite = ["test", "--no-run", "--test=end-to-end"];
    built_executable(cargo().args(suite), "end-to-end").map(Some)
}

/// Every install, and the linters and builds that need one.
fn outside_the_workspace(options: &Options) -> Result<()> {
    setup::packages(PACKAGES)?;
    if !options.is_brief() {
        setup::packages(&["valgrind"])?;
    }
    if options.includes(Stage::Lint) {
        lint::the_rest()?;
    }
    if options.includes(Stage::Unit) {
        apart(RING_MODEL, "test").args(["--lib", "--no-run"]).run()?;
    }
    if options.runs_the_product() {
        apart(WITNESS, "build").run()?;
        workloads::build_mock_cuda()?;
        workloads::fetch()?;
        export_readers::install()?;
    }
    if options.includes(Stage::Native) {
        plain_jobs::build()?;
        web::install_browser()?;
        deploy_checkers::install()?;
    }
    if options.includes(Stage::Lab) {
        lab::install()?;
        Kernel::ALL.iter().try_for_each(|kernel| kernel.install().map(drop))?;
    }
    Ok(())
}

fn in_lab(options: &Options, suite: &Path) -> Result<()> {
    let listing = Command::new(suite).args(["--list", &options.filter]).text()?;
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
                let limit = Duration::from_secs(if is_brief { 1200 } else { 3600 });
                let (kernel, timeout) = (*kernel, Some(limit));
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
