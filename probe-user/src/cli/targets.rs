//! The flags that choose a running job.

use clap::builder::NonEmptyStringValueParser;
use commprobe_capture::{Selector, Target};

#[derive(clap::Args)]
#[group(id = "running", multiple = true)]
pub struct Targets {
    /// This running process and its descendants. May be repeated
    #[arg(short, long = "pid", value_name = "PID", value_delimiter = ',')]
    pids: Vec<u32>,
    /// This Slurm job's processes on this host
    #[arg(long, value_name = "SLURM_ID")]
    job: Option<u32>,
    /// This Kubernetes pod's processes
    #[arg(long, value_name = "UID", value_parser = NonEmptyStringValueParser::new())]
    pod: Option<String>,
    /// The processes in and below this cgroup
    #[arg(long, value_name = "PATH", value_parser = NonEmptyStringValueParser::new())]
    cgroup: Option<String>,
    /// Every process that has loaded libibverbs, NCCL or RCCL
    #[arg(long)]
    all: bool,
}

impl Targets {
    /// Absent if none of the flags was given.
    pub fn running(&self) -> Option<Target> {
        let selectors = [
            self.job.map(Selector::SlurmJob),
            self.pod.clone().map(Selector::Pod),
            self.cgroup.clone().map(Selector::Cgroup),
            self.all.then_some(Selector::All),
        ];
        let selectors: Vec<_> = selectors.into_iter().flatten().collect();
        let is_given = !self.pids.is_empty() || !selectors.is_empty();
        is_given.then(|| Target::Running { pids: self.pids.clone(), selectors })
    }
}
