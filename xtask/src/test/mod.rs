//! `cargo xtask test`: the linters, then the tests natively and on each lab kernel.

mod lab_tests;

use std::path::PathBuf;
use std::process::Command;
use std::sync::Mutex;
use std::time::Instant;
use std::{iter, thread};

use anyhow::{Result, anyhow};

use crate::apart::{RING_MODEL, WITNESS, apart};
use crate::lab::{self, Kernel};
use crate::shell::{Run, as_root, built_executable, can_be_root, cargo};
use crate::{
    deploy_checkers, export_readers, faults, late_jobs, lint, plain_jobs, setup, slurm, web,
    workloads,
};

pub const PACKAGES: &[&str] = &[
    "bzip2",
    "clang-tidy-14",
    "crun",
    "fuse-overlayfs",
    "g++",
    "gdb",
    "hwloc-nox",
    "iproute2",
    "libclang-14-dev",
    "libfabric-bin",
    "libibverbs-dev",
    "libopenmpi-dev",
    "librdmacm-dev",
    "openmpi-bin",
    "pkg-config",
    "shellcheck",
    "sudo",
    "systemd",
    "tmux",
    "valgrind",
];

const THOROUGH: &str = "COMMPROBE_THOROUGH=1";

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
    /// Run the statistical tests in their long form, the lab's faults, and every lab test on each kernel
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
    let boots = match &suite {
        Some(suite) if options.includes(Stage::Lab) => lab_tests::plan(options, suite)?,
        _ => Vec::new(),
    };
    // A lone guest takes one core and has a clock of its own. All else that runs the product needs the whole machine.
    let (lone, paired): (Vec<_>, Vec<_>) = boots.into_iter().partition(|boot| boot.guests == 1);
    let queue = Mutex::new(lone.into_iter());
    let work_off = || iter::from_fn(|| queue.lock().ok()?.next()).try_for_each(lab_tests::run);
    let give_up = |_: &anyhow::Error| _ = queue.lock().map(|mut boots| boots.by_ref().count());
    at_once(
        || lint_and_unit_tests(options).and_then(|()| work_off()).inspect_err(give_up),
        || work_off().inspect_err(give_up),
    )?;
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
    paired.into_iter().try_for_each(lab_tests::run)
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
        late_jobs::install_pythons()?;
        web::install_browser()?;
        deploy_checkers::install()?;
    }
    if options.includes(Stage::Native) || options.includes(Stage::Lab) {
        late_jobs::build()?;
        slurm::unpack()?;
    }
    if options.includes(Stage::Lab) {
        lab::install()?;
        Kernel::ALL.iter().try_for_each(|kernel| kernel.install().map(drop))?;
    }
    Ok(())
}
