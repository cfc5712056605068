//! `cargo xtask faults`: injects real faults into traced jobs, and scores what commprobe finds.
//! `docs/internals/testing.md` has the method.

mod disturbers;
mod injection;
mod job;
mod matrix;
mod plan;
mod process;
mod trial;

use std::fs;
use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};
use clap::ValueEnum;

use self::plan::{Fault, Kind, Probe, Site};
use self::trial::Outcome;
use crate::lab::{self, Kernel};
use crate::shell::{Run, as_root, can_be_root, target};
use crate::{run, workloads};

#[derive(Clone, clap::Args)]
pub struct Options {
    /// The first seed. Those below 2,000,000 were used for tuning
    #[arg(long, default_value_t = 2_000_000)]
    seed: u64,
    /// Runs with one fault, for each way of tracing: natively, and in the lab
    #[arg(long, num_args = 2, value_names = ["NATIVE", "LAB"], default_values_t = [176, 27])]
    runs: Vec<u64>,
    /// Runs with two faults, and with none, for each way of tracing
    #[arg(long, num_args = 2, value_names = ["DOUBLE", "CLEAN"], default_values_t = [20, 25])]
    others: Vec<u64>,
    /// Inject only these
    #[arg(long, value_delimiter = ',')]
    only: Vec<Fault>,
    /// Trace only this way
    #[arg(long)]
    probe: Option<Probe>,
    /// Use the dev build of commprobe, which compiles faster
    #[arg(long)]
    dev: bool,
}

/// What the suite starts itself, as root or in the lab.
#[derive(clap::Subcommand)]
pub enum Job {
    Trials {
        site: Site,
        commprobe: PathBuf,
        outcomes: PathBuf,
        #[command(flatten)]
        options: Options,
    },
    #[command(flatten)]
    Disturber(disturbers::Disturber),
}

impl Options {
    /// Each fault once, which is what the tests run.
    fn short(in_lab: bool) -> Self {
        let count = |site| Fault::at(site, Probe::Tap).len() as u64;
        let runs = if in_lab { vec![0, count(Site::Lab)] } else { vec![count(Site::Native), 0] };
        Self {
            seed: 0,
            runs,
            others: vec![0, 0],
            only: Vec::new(),
            probe: in_lab.then_some(Probe::Tap),
            dev: true,
        }
    }

    fn words(&self) -> Vec<String> {
        let name = |value: clap::builder::PossibleValue| value.get_name().to_owned();
        let [runs, others] =
            [&self.runs, &self.others].map(|pair| format!("{} {}", pair[0], pair[1]));
        let only = self
            .only
            .iter()
            .filter_map(ValueEnum::to_possible_value)
            .map(|fault| format!("--only={}", name(fault)));
        let probe = self
            .probe
            .and_then(|probe| probe.to_possible_value())
            .map(|probe| format!("--probe={}", name(probe)));
        format!("--seed {} --runs {runs} --others {others}", self.seed)
            .split(' ')
            .map(String::from)
            .chain(only)
            .chain(probe)
            .collect()
    }

    fn counts(&self, site: Site) -> [(Kind, u64); 3] {
        match site {
            Site::Native => [
                (Kind::Single, self.runs[0]),
                (Kind::Double, self.others[0]),
                (Kind::Clean, self.others[1]),
            ],
            Site::Lab => [(Kind::Single, self.runs[1]), (Kind::Double, 0), (Kind::Clean, 0)],
        }
    }
}

pub fn run(options: &Options) -> Result<()> {
    let outcomes = collect(options)?;
    ensure!(matrix::print(&outcomes), "a target was missed");
    Ok(())
}

pub fn run_short(in_lab: bool) -> Result<()> {
    let can_run = in_lab || can_be_root() && process::allowed_cpus()?.len() >= 2;
    if !can_run {
        println!("skipped: needs root and two CPUs");
        return Ok(());
    }
    let mut missed = collect(&Options::short(in_lab))?;
    missed.retain(|outcome| !outcome.is_right);
    let missed = Vec::from_iter(missed.iter().map(|outcome| (outcome.seed, &outcome.faults)));
    ensure!(missed.is_empty(), "these seeds and faults were missed: {missed:?}");
    Ok(())
}

fn collect(options: &Options) -> Result<Vec<Outcome>> {
    let (profile, folder) = if options.dev { ("dev", "debug") } else { ("release", "release") };
    let commprobe = run::build(profile)?;
    workloads::build(profile, folder)?;
    workloads::fetch()?;
    let path = target().join("lab/faults.jsonl");
    fs::create_dir_all(target().join("lab"))?;
    fs::write(&path, "")?;
    for (site, name) in [(Site::Native, "native"), (Site::Lab, "lab")] {
        if options.counts(site).iter().all(|count| count.1 == 0) {
            continue;
        }
        let own = std::env::current_exe()?;
        let paths = [&commprobe, &path].map(|path| path.to_string_lossy().into_owned());
        let words: Vec<_> = ["internal", "trials", name]
            .map(String::from)
            .into_iter()
            .chain(paths)
            .chain(options.words())
            .collect();
        if site == Site::Native {
            as_root("env")
                .arg(format!("CARGO_TARGET_DIR={}", target().display()))
                .arg(own)
                .args(words)
                .run()?;
            continue;
        }
        let start = [
            "env".to_owned(),
            format!("CARGO_TARGET_DIR={}", target().display()),
            own.to_string_lossy().into_owned(),
        ];
        let timeout = Some(Duration::from_secs(120 + 60 * options.runs[1]));
        let guest = lab::Options {
            kernel: Kernel::ALL[Kernel::ALL.len() - 1],
            timeout,
            iommu: false,
            guests: 1,
            dev: options.dev,
            command: [&start[..], &words].concat(),
        };
        let code = lab::boot(&guest, &target().join(folder), lab::Output::Live)?;
        ensure!(code == 0, "the trials in the lab failed with exit code {code}");
    }
    fs::read_to_string(path)?.lines().map(|line| Ok(serde_json::from_str(line)?)).collect()
}

pub fn perform(job: Job) -> Result<()> {
    let (site, commprobe, outcomes, options) = match job {
        Job::Disturber(disturber) => return disturber.run(),
        Job::Trials { site, commprobe, outcomes, options } => (site, commprobe, outcomes, options),
    };
    let rig = trial::Rig::new(site, commprobe, outcomes)?;
    for probe in [Probe::Tap, Probe::Attach]
        .into_iter()
        .filter(|probe| options.probe.is_none_or(|only| only == *probe))
    {
        let mut faults = Fault::at(site, probe);
        faults.retain(|fault| options.only.is_empty() || options.only.contains(fault));
        let mut seed = options.seed;
        for (kind, count) in options.counts(site) {
            // The faults take turns, and the seed draws all else.
            for fault in faults.iter().cycle().take(count as usize) {
                rig.run(&plan::Plan::draw(seed, site, probe, kind, *fault))?;
                seed += 1;
            }
        }
    }
    Ok(())
}
