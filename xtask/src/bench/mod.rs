//! `cargo xtask bench`: commprobe's costs, beside bpftrace, perf and Open MPI in the same run.

mod agent;
mod calls;
mod channels;
mod cluster;
mod collectives;
mod growth;
mod jobs;
mod launched;
pub mod mpi;
mod recorder;
mod stacks;
mod system;
mod training;
mod views;

use std::path::PathBuf;
use std::time::Duration;

use anyhow::{Result, ensure};

use crate::shell::{Run, as_root, is_root, target};
use crate::{late_jobs, nccl_job, plain_jobs, python, run, setup, test, workloads};

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
enum Part {
    Calls,
    Scheduler,
    Attach,
    Overhead,
    Training,
    Launched,
    Stacks,
    Recorder,
    AllToAll,
    Views,
    ShortLives,
    Growth,
    Collectives,
    Cluster,
    Channels,
    /// Runs only if it is named
    Agent,
}

#[derive(clap::Args)]
pub struct Options {
    /// Run only these parts
    #[arg(long, value_delimiter = ',')]
    only: Vec<Part>,
    /// How long the agent's soak lasts
    #[arg(long, default_value = "20m", value_parser = humantime::parse_duration)]
    soak: Duration,
    /// The binary to measure, once all is built
    #[arg(long, hide = true)]
    built: Option<PathBuf>,
}

pub fn run(options: &Options) -> Result<()> {
    let Some(commprobe) = options.built.clone() else {
        setup::packages(&["bpftrace", "linux-perf", "openmpi-bin", "time"])?;
        setup::packages(test::PACKAGES)?;
        workloads::fetch()?;
        workloads::build("release", "release")?;
        nccl_job::build_inspector()?;
        plain_jobs::build()?;
        late_jobs::build()?;
        python::install_pinned(stacks::PY_SPY)?;
        let mut measuring = as_root(std::env::current_exe()?);
        return measuring
            .args(std::env::args().skip(1))
            .arg("--built")
            .arg(run::build("release")?)
            .run();
    };
    ensure!(is_root(), "the benchmarks need root");
    let bench = jobs::Bench { commprobe, scratch: target().join("bench"), soak: options.soak };
    std::fs::create_dir_all(&bench.scratch)?;
    type Measure = fn(&jobs::Bench) -> Result<()>;
    let parts: [(Part, Measure); 16] = [
        (Part::Calls, calls::added_time),
        (Part::Scheduler, system::scheduler),
        (Part::Attach, system::attach),
        (Part::Overhead, calls::stated_overhead),
        (Part::Training, training::slowdowns),
        (Part::Launched, launched::slowdowns),
        (Part::Stacks, stacks::beside_py_spy),
        (Part::Recorder, recorder::throughput),
        (Part::AllToAll, recorder::all_to_all),
        (Part::Views, views::beside_the_report),
        (Part::ShortLives, growth::short_lives),
        (Part::Growth, growth::of_the_report),
        (Part::Collectives, collectives::beside_mpi),
        (Part::Cluster, cluster::merged_report),
        (Part::Channels, channels::of_eight_gpus),
        (Part::Agent, agent::all),
    ];
    for (part, measure) in parts {
        if options.only.is_empty() && part != Part::Agent || options.only.contains(&part) {
            measure(&bench)?;
        }
    }
    Ok(std::fs::remove_dir_all(&bench.scratch)?)
}

fn show(figure: &str, measured: String, target: &str, is_met: bool) {
    println!("{figure:<46} {measured:<34} {target:<28} {}", if is_met { "met" } else { "MISSED" });
}

fn note(figure: &str, measured: String) {
    println!("{figure:<46} {measured}");
}

/// Noise only ever slows a run down, so the least disturbed of several is the one to compare.
fn least(values: impl IntoIterator<Item = f64>) -> f64 {
    values.into_iter().fold(f64::INFINITY, f64::min)
}

fn median(mut values: Vec<f64>) -> f64 {
    values.sort_by(f64::total_cmp);
    values.get(values.len() / 2).copied().unwrap_or(f64::NAN)
}
