//! `cargo xtask test`: the linters, then the tests natively and on each lab kernel.

use std::path::{Path, PathBuf};
use std::process::Command;
use std::thread;
use std::time::{Duration, Instant};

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
    "systemd",
    "tmux",
    "valgrind",
];

/// What a run that is not thorough checks on the older kernel too.
const ON_EVERY_KERNEL: [&str; 2] =
    ["lab::scheduler::migrations", "lab::verbs::built_in_ring_by_uprobe"];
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
    /// Run the statistical tests in their long form, the lab's faults, and every lab test on both kernels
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

    fn stage(&self, stage: Stage, title: &str, work: impl FnOnce() -> Result<()>) -> Result<()> {
        if self.includes(stage) { timed(title, work) } else { Ok(()) }
    }

    fn runs_the_product(&self) -> bool {
        [Stage::Native, Stage::Faults, Stage::Lab].into_iter().any(|stage| self.includes(stage))
    }
}

fn timed<T>(title: &str, work: impl FnOnce() -> Result<T>) -> Result<T> {
    println!("\n== {title}");
    let (start, result) = (Instant::now(), work());
    println!("== {title}: {} s", start.elapsed().as_secs());
    result
}

/// Runs both to their end.
fn at_once<T>(
    side: impl FnOnce() -> Result<()> + Send,
    main: impl FnOnce() -> Result<T>,
) -> Result<T> {
    thread::scope(|scope| {
        let (side, main) = (scope.spawn(side), main());
        side.join().map_err(|_| anyhow!("a stage stopped"))?.and(main)
    })
}

pub fn run(options: &Options) -> Result<()> {
    let suite = at_once(|| timed("Installs", || install(options)), || build_suite(options))?;
    let in_lab = |guests| match &suite {
        Some(suite) if options.includes(Stage::Lab) => in_lab(options, suite, guests),
        _ => Ok(()),
    };
    // A lone guest takes one core and has a clock of its own. All else that runs the product needs the whole machine.
    at_once(|| lint_and_unit_tests(options), || in_lab(1))?;
    let Some(suite) = &suite else { return Ok(()) };
    options.stage(Stage::Native, "End-to-end tests on this machine", || {
        let mut command = if can_be_root() { as_root("env") } else { Command::new("env") };
        // A script's background jobs ignore Ctrl-C, and the tests' commands would inherit that.
        command.arg("--default-signal").args(options.thorough.then_some(THOROUGH)).arg(suite);
        command.args([&options.filter, "--skip", "lab::"]).run()
    })?;
    if options.filter.is_empty() {
        options.stage(Stage::Faults, "The fault suite, in short", || {
            faults::run_short(false)?;
            if options.thorough { faults::run_short(true) } else { Ok(()) }
        })?;
    }
    in_lab(2)
}

fn build_suite(options: &Options) -> Result<Option<PathBuf>> {
    if !options.runs_the_product() {
        return Ok(None);
    }
    timed("Building the end-to-end tests", || {
        workloads::build("dev", "debug")?;
        let suite = ["test", "--no-run", "--test=end-to-end"];
        built_executable(cargo().args(suite), "end-to-end").map(Some)
    })
}

fn lint_and_unit_tests(options: &Options) -> Result<()> {
    options.stage(Stage::Lint, "Linters", || lint::workspace().and_then(|()| lint::the_rest()))?;
    options.stage(Stage::Unit, "Unit, property and snapshot tests", || {
        cargo().args(["test", "--quiet", "--tests", "--", &options.filter]).run()?;
        apart(RING_MODEL, "test").args(["--lib", "--", &options.filter]).run()
    })
}

fn install(options: &Options) -> Result<()> {
    setup::packages(PACKAGES)?;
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

fn in_lab(options: &Options, suite: &Path, guests: u8) -> Result<()> {
    let listing = Command::new(suite).args(["--list", &options.filter]).text()?;
    let names = listing.lines().filter_map(|line| line.strip_suffix(": test"));
    let names: Vec<_> = names.filter(|name| name.starts_with("lab::")).collect();
    let (is_brief, program) = (options.is_brief(), suite.to_string_lossy());
    let is_among = |name: &str, starts: &[&str]| starts.iter().any(|start| name.starts_with(start));
    let kernels = options.kernel.map_or(Kernel::ALL.to_vec(), |kernel| vec![kernel]);
    for kernel in &kernels {
        let is_spared = Some(kernel) != kernels.last() && is_brief;
        for iommu in [false, true] {
            let title = match (guests, iommu) {
                (2, _) => " of two guests",
                (_, true) => " with an IOMMU",
                _ => "",
            };
            let belongs = |name: &&str| {
                (name.contains(WITH_IOMMU), name.contains(IN_TWO_GUESTS)) == (iommu, guests == 2)
                    && (!is_spared || is_among(name, &ON_EVERY_KERNEL))
            };
            let (chosen, others): (Vec<_>, Vec<_>) = names.iter().copied().partition(belongs);
            if !chosen.is_empty() {
                let title =
                    format!("End-to-end tests in the lab{title}, Linux {}", kernel.version());
                let skipped =
                    others.into_iter().chain(["native::"]).flat_map(|name| ["--skip", name]);
                // The variable turns a missing device or workload from a skip into a failure.
                let words = ["env", "COMMPROBE_LAB=1"]
                    .into_iter()
                    .chain(options.thorough.then_some(THOROUGH));
                let words = words.chain([&*program, &options.filter]).chain(skipped);
                let command = words.map(String::from).collect();
                let limit = Duration::from_secs(if is_brief { 1800 } else { 3600 });
                let (kernel, timeout) = (*kernel, Some(limit));
                let lab = lab::Options { kernel, timeout, iommu, guests, dev: true, command };
                let code = timed(&title, || lab::boot(&lab, &target().join("debug")))?;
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
