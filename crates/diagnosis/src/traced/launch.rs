//! Advice for the next launch, in the terms of the launcher that started the job.

use commprobe_trace::Launcher::{Kubernetes, Mpirun, Srun, Torchrun};
use commprobe_trace::{LaunchContext, Launcher, Pid};

use crate::Action;

pub fn pin_command(pid: Pid) -> Action {
    Action::run(format!("commprobe pin -p {pid} --apply"))
}

/// The first of `advice` whose launcher is in use, or else what suits a plain shell.
fn choose(around: &LaunchContext, advice: &[(Launcher, &str)], shell: &str) -> String {
    advice
        .iter()
        .find(|pair| around.launchers.contains(&pair.0))
        .map_or(shell, |pair| pair.1)
        .to_owned()
}

pub fn more_cpus(around: &LaunchContext) -> String {
    let by_launcher = choose(
        around,
        &[
            (
                Mpirun,
                "`mpirun --bind-to none`, or several cores for each rank with `--map-by slot:PE=4`",
            ),
            (Srun, "`srun --cpus-per-task=8 --cpu-bind=none`"),
            (Kubernetes, "request 4 or more whole CPUs for each rank in the pod's resources"),
            (
                Torchrun,
                "start `torchrun` without a narrow taskset or numactl: its ranks inherit the mask",
            ),
        ],
        "start it without a narrow taskset or numactl",
    );
    match around.binds_openmp {
        true => format!(
            "`OMP_PROC_BIND=false`, and unset GOMP_CPU_AFFINITY and KMP_AFFINITY: threads inherit OpenMP's binding of the main thread. Also {by_launcher}"
        ),
        false => by_launcher,
    }
}

pub fn own_core(around: &LaunchContext, pid: Pid) -> String {
    let apart = choose(
        around,
        &[
            (Mpirun, "give ranks cores of their own with `mpirun --map-by slot:PE=8`"),
            (Srun, "give ranks cores of their own with `srun --exclusive --cpus-per-task=8`"),
            (
                Kubernetes,
                "get exclusive CPUs with whole and equal requests and limits, under the static CPU manager policy",
            ),
            (Torchrun, "leave CPUs free with fewer data loader workers and `OMP_NUM_THREADS=1`"),
        ],
        "keep other work off that CPU with taskset",
    );
    format!(
        "set the NCCL_PROXY_CPUSET that `commprobe pin -p {pid}` prints (NCCL 2.28 on), and {apart}"
    )
}

pub fn near_node(around: &LaunchContext, node: u32) -> String {
    choose(
        around,
        &[
            (
                Torchrun,
                "`torchrun --numa-binding=node` (PyTorch 2.9 on), with CPUs of every node in the allocation",
            ),
            (
                Mpirun,
                "`mpirun --bind-to none`, which lets NCCL choose, or `--map-by numa --bind-to numa` with ranks in the GPUs' order",
            ),
            (Srun, "`srun --gres-flags=enforce-binding --cpu-bind=none --mem-bind=local`"),
            (
                Kubernetes,
                "set the kubelet's `--topology-manager-policy=restricted`, with the static CPU manager policy",
            ),
        ],
        &format!("`numactl --cpunodebind={node} --membind={node} COMMAND`"),
    )
}

pub fn no_quota(around: &LaunchContext) -> String {
    choose(
        around,
        &[
            (
                Kubernetes,
                "remove `resources.limits.cpu` from the container, or raise it to a CPU for each spinning thread and more",
            ),
            (Srun, "ask for more with `srun --cpus-per-task`, or have the site's quota raised"),
        ],
        "start it without the quota: drop `--cpus` for Docker, or `CPUQuota=` for systemd",
    )
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn advice_suits_the_launcher_that_decides() {
        let under = |launchers: &[Launcher]| LaunchContext {
            launchers: launchers.to_vec(),
            ..LaunchContext::default()
        };
        assert!(more_cpus(&under(&[Srun, Torchrun])).starts_with("`srun"));
        assert!(more_cpus(&under(&[Mpirun, Srun])).starts_with("`mpirun"));
        assert!(near_node(&under(&[Srun, Torchrun]), 1).starts_with("`torchrun"));
        assert_eq!(near_node(&under(&[]), 1), "`numactl --cpunodebind=1 --membind=1 COMMAND`");
        assert!(no_quota(&under(&[Torchrun, Kubernetes])).contains("limits.cpu"));
        assert!(
            more_cpus(&LaunchContext { binds_openmp: true, ..under(&[]) })
                .starts_with("`OMP_PROC_BIND")
        );
    }
}
