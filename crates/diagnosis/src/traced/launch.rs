//! Commands for the next launch, in the terms of the launcher that started the job.

use commprobe_topology::cpu_list::CpuSet;
use commprobe_trace::{Backend, LaunchContext, Launcher};

use super::case::Case;
use crate::Action;
use crate::owners::Owner;

const UNBOUND_OPENMP: &str = "OMP_PROC_BIND=false KMP_AFFINITY=disabled ";

/// The launcher that decides on the ranks' CPUs, where one runs inside another.
pub fn deciding(context: &LaunchContext) -> Option<Launcher> {
    let order = [Launcher::Mpirun, Launcher::Srun, Launcher::Kubernetes, Launcher::Torchrun];
    order.into_iter().find(|launcher| context.launchers.contains(launcher))
}

fn variables(context: &LaunchContext) -> &'static str {
    if context.binds_openmp { UNBOUND_OPENMP } else { "" }
}

/// The job's own command line behind `prefix`, with no binding of the launcher's.
pub fn behind(prefix: &str, context: &LaunchContext) -> Action {
    let job = match deciding(context) {
        Some(Launcher::Mpirun) => "mpirun --bind-to none ARGUMENTS",
        Some(Launcher::Torchrun) => "torchrun ARGUMENTS",
        _ => "COMMAND",
    };
    Action::run(format!("{}{prefix} {job}", variables(context)))
}

pub fn on(cpus: &CpuSet, context: &LaunchContext) -> Action {
    behind(&format!("taskset -c {cpus}"), context)
}

/// Slurm chooses the CPUs anew for each job, so no list of them would hold.
pub fn srun(flags: &str, context: &LaunchContext) -> Action {
    Action::run(format!("{}srun {flags} ARGUMENTS", variables(context)))
}

/// Slurm's and a container's ranks get their limit from a daemon. Few users may raise their own.
pub fn without_memlock_limit(context: &LaunchContext) -> Action {
    let file = context.cpuset.as_ref().and_then(|cpuset| cpuset.file.as_deref());
    match Owner::of(file, &context.launchers) {
        Owner::Slurm => "have Slurm's administrator set `LimitMEMLOCK=infinity` in slurmd's unit, and `PropagateResourceLimitsExcept=MEMLOCK`".into(),
        Owner::Kubernetes => "give the container the capability IPC_LOCK, in its securityContext".into(),
        Owner::ContainerEngine => "start its container with `--ulimit memlock=-1`".into(),
        Owner::Administrator => behind("sudo prlimit --memlock=unlimited --pid $$ &&", context),
    }
}

/// What makes a hang end the job, so that it can restart.
pub fn time_out(case: &Case) -> &'static str {
    let is_torch = case
        .evidence
        .members
        .values()
        .any(|it| it.launch_context.launchers.contains(&Launcher::Torchrun));
    match (case.uses(Backend::Nccl), is_torch || case.uses(Backend::Gloo)) {
        (true, true) => {
            "make a hang end the job: give init_process_group a timeout, and set `TORCH_NCCL_ASYNC_ERROR_HANDLING=1`"
        }
        (false, true) => "make a hang end the job: give init_process_group a timeout",
        _ => "give the job a time limit or a watchdog, so that a hang ends it",
    }
}
