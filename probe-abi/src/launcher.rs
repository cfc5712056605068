//! The variables in which launchers tell a process its place in the job.

#[derive(Clone, Copy, PartialEq)]
pub enum Family {
    Torchrun,
    Mpirun,
    Srun,
}

pub struct Variables {
    pub family: Family,
    /// It is set only under this launcher. Other programs set the rest too.
    pub sign: Option<&'static str>,
    pub rank: &'static str,
    pub ranks: Option<&'static str>,
    pub local_rank: Option<&'static str>,
    pub local_ranks: Option<&'static str>,
    /// Together they are the same in all ranks of a job, and differ between jobs.
    pub job: &'static [&'static str],
}

pub const SLURM_JOB_ID: &str = "SLURM_JOB_ID";

const TORCHRUN: Variables = Variables {
    family: Family::Torchrun,
    sign: Some("TORCHELASTIC_RUN_ID"),
    rank: "RANK",
    ranks: Some("WORLD_SIZE"),
    local_rank: Some("LOCAL_RANK"),
    local_ranks: Some("LOCAL_WORLD_SIZE"),
    job: &["MASTER_PORT"],
};

pub const OPEN_MPI: Variables = Variables {
    family: Family::Mpirun,
    sign: Some("OMPI_COMM_WORLD_RANK"),
    rank: "OMPI_COMM_WORLD_RANK",
    ranks: Some("OMPI_COMM_WORLD_SIZE"),
    local_rank: Some("OMPI_COMM_WORLD_LOCAL_RANK"),
    local_ranks: Some("OMPI_COMM_WORLD_LOCAL_SIZE"),
    job: &["PMIX_NAMESPACE"],
};

const PMIX: Variables = Variables {
    family: Family::Mpirun,
    sign: None,
    rank: "PMIX_RANK",
    ranks: None,
    local_rank: None,
    local_ranks: None,
    job: &[],
};

/// MPICH's and Intel MPI's launcher.
const HYDRA: Variables = Variables {
    family: Family::Mpirun,
    sign: Some("MPI_LOCALRANKID"),
    rank: "PMI_RANK",
    ranks: Some("PMI_SIZE"),
    local_rank: Some("MPI_LOCALRANKID"),
    local_ranks: Some("MPI_LOCALNRANKS"),
    job: SLURM.job,
};

pub const SLURM: Variables = Variables {
    family: Family::Srun,
    sign: Some("SLURM_STEP_ID"),
    rank: "SLURM_PROCID",
    ranks: Some("SLURM_STEP_NUM_TASKS"),
    local_rank: Some("SLURM_LOCALID"),
    local_ranks: Some("SLURM_STEP_TASKS_PER_NODE"),
    job: &[SLURM_JOB_ID, "SLURM_STEP_ID"],
};

/// An inner launcher comes before one that may have started it, as torchrun may run under srun.
pub static ALL: [Variables; 5] = [TORCHRUN, OPEN_MPI, PMIX, HYDRA, SLURM];

/// The innermost launcher that gave a rank, and that rank. `number` reads a variable.
pub fn rank(number: impl Fn(&str) -> Option<u32>) -> Option<(&'static Variables, u32)> {
    ALL.iter().find_map(|launcher| Some((launcher, number(launcher.rank)?)))
}
