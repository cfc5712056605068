//! `commprobe model fit`.

use std::path::PathBuf;

use anyhow::{Result, ensure};
use commprobe_model::assessment::{Assessments, Hints};
use commprobe_model::healthy::Link;
use commprobe_model::{Algorithm, Operation, benchmarks};

use super::values;

/// Give α and β, with 95 % intervals, from a benchmark's output or a trace
#[derive(clap::Args)]
#[command(after_help = "Examples:
  commprobe model fit all_reduce_perf.log
  commprobe model fit write_lat.txt write_bw.txt --link ndr
  commprobe bench all-reduce -b 8 -e 16M --json | commprobe model fit -")]
pub struct Arguments {
    #[command(flatten)]
    runs: Runs,
    /// Hold β against this link: pcie4, pcie5, nvlink-a100, nvlink-h100, hdr, ndr, roce-400, or a NIC's rate such as 100Gb/s
    #[arg(long, value_parser = values::link)]
    link: Option<Link>,
}

/// Files of measurements, and what they may not say of themselves.
#[derive(clap::Args)]
pub struct Runs {
    /// Output of nccl-tests, perftest, nvbandwidth or `commprobe bench`, or a trace. - is standard input
    #[arg(required = true, value_name = "FILE")]
    files: Vec<PathBuf>,
    /// The collective, where the file does not say
    #[arg(long)]
    op: Option<Operation>,
    /// Its algorithm, where the file does not say [default: ring]
    #[arg(long)]
    algo: Option<Algorithm>,
    /// How many ranks took part, where the file does not say
    #[arg(long, value_name = "N", value_parser = values::count())]
    ranks: Option<u32>,
    /// How many hosts took part, where the file does not say
    #[arg(long, value_name = "N", value_parser = values::count())]
    hosts: Option<u32>,
    /// How many NICs of each host the run used
    #[arg(long, value_name = "N", value_parser = values::count())]
    pub rails: Option<u32>,
}

impl Arguments {
    pub fn assess(&self) -> Result<Assessments> {
        self.runs.assess(self.link)
    }
}

impl Runs {
    pub fn assess(&self, link: Option<Link>) -> Result<Assessments> {
        let Self { op: operation, algo: algorithm, ranks, hosts, rails, .. } = *self;
        ensure!(ranks.is_none() || hosts <= ranks, "--hosts is more than --ranks");
        let mut runs = Vec::new();
        for file in &self.files {
            runs.extend(benchmarks::read(file)?);
        }
        Ok(Assessments::of(runs, &Hints { operation, algorithm, ranks, hosts, link, rails }))
    }
}
