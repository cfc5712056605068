//! What srun, mpirun or torchrun tells a process about its place in the job.

use commprobe_abi::launcher::{ALL, SLURM};

pub struct Task {
    pub rank: u32,
    pub ranks: u32,
    /// The ranks on this host, where the launcher gives one number for them.
    pub local_ranks: Option<u32>,
    pub job: String,
}

impl Task {
    /// Absent unless a launcher gives both a rank and the number of ranks.
    pub fn find(variable: impl Fn(&str) -> Option<String>) -> Option<Self> {
        let number = |name: &str| variable(name)?.trim().parse::<u32>().ok();
        ALL.iter().find_map(|launcher| {
            let (rank, ranks) = (number(launcher.rank)?, number(launcher.ranks?)?);
            // `srun --mpi=pmi2` sets PMI's rank and size, and says only in its own way who shares a host.
            let from_slurm = || {
                variable(SLURM.local_ranks?).filter(|_| SLURM.ranks.and_then(number) == Some(ranks))
            };
            let local_ranks = launcher.local_ranks.and_then(&variable).or_else(from_slurm);
            let job =
                Vec::from_iter(launcher.job.iter().filter_map(|name| variable(name))).join(".");
            Some(Self {
                rank,
                ranks,
                local_ranks: local_ranks.and_then(|it| on_every_host(&it)),
                job,
            })
        })
    }
}

/// Reads a number, or Slurm's `8(x2)`. Its `8(x2),4` has no one answer.
fn on_every_host(counts: &str) -> Option<u32> {
    counts.split('(').next().filter(|_| !counts.contains(','))?.trim().parse().ok()
}
