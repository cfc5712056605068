//! What srun, mpirun or torchrun tells a process about its place in the job.

/// A rank's variable, the world's, and that of the ranks on this host. An inner launcher comes
/// before one that may have started it.
const LAUNCHERS: [[&str; 3]; 4] = [
    ["RANK", "WORLD_SIZE", "LOCAL_WORLD_SIZE"],
    ["OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE"],
    ["PMI_RANK", "PMI_SIZE", "MPI_LOCALNRANKS"],
    SLURM,
];
const SLURM: [&str; 3] = ["SLURM_PROCID", "SLURM_STEP_NUM_TASKS", "SLURM_STEP_TASKS_PER_NODE"];
/// Those of each launcher that are the same in all ranks of a job, and differ between jobs.
const JOB_VARIABLES: [&[&str]; 4] = [
    &["MASTER_PORT"],
    &["PMIX_NAMESPACE"],
    &["SLURM_JOB_ID", "SLURM_STEP_ID"],
    &["SLURM_JOB_ID", "SLURM_STEP_ID"],
];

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
        let [_, slurm_world, slurm_local] = SLURM;
        LAUNCHERS.iter().zip(JOB_VARIABLES).find_map(|([rank, world, local], job)| {
            let (rank, ranks) = (number(rank)?, number(world)?);
            // `srun --mpi=pmi2` sets PMI's rank and size, and says only in its own way who shares a host.
            let from_slurm =
                || variable(slurm_local).filter(|_| number(slurm_world) == Some(ranks));
            Some(Self {
                rank,
                ranks,
                local_ranks: variable(local).or_else(from_slurm).and_then(|it| on_every_host(&it)),
                job: job.iter().filter_map(|name| variable(name)).collect::<Vec<_>>().join("."),
            })
        })
    }
}

/// Reads a number, or Slurm's `8(x2)`. Its `8(x2),4` has no one answer.
fn on_every_host(counts: &str) -> Option<u32> {
    counts.split('(').next().filter(|_| !counts.contains(','))?.trim().parse().ok()
}
