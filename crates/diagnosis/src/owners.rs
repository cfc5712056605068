//! Who can lift a limit that the job's own user cannot.

use commprobe_topology::limits::{Cpuset, Quota};
use commprobe_trace::Launcher;

use crate::Action;
use crate::wording::{plain, word};

#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    Slurm,
    Kubernetes,
    ContainerEngine,
    Administrator,
}

impl Owner {
    /// Of the cgroup that has this file. Each manager names its groups after itself.
    pub fn of(file: Option<&str>, launchers: &[Launcher]) -> Self {
        let has =
            |names: &[&str]| file.is_some_and(|file| names.iter().any(|it| file.contains(it)));
        if has(&["kubepods"]) || launchers.contains(&Launcher::Kubernetes) {
            Self::Kubernetes
        } else if has(&["slurm"]) || launchers.contains(&Launcher::Srun) {
            Self::Slurm
        } else if has(&["docker", "libpod"]) {
            Self::ContainerEngine
        } else {
            Self::Administrator
        }
    }

    /// A sentence on who can give the job `what`, such as "more CPUs".
    pub fn can_give(self, what: &str, cpuset: Option<&Cpuset>) -> String {
        match (self, cpuset.and_then(|cpuset| cpuset.file.as_deref())) {
            (Self::Slurm, _) => format!("Only Slurm can give it {what}, in a new allocation"),
            (Self::Kubernetes, _) => {
                format!("The pod's owner can give it {what}, in the pod's resources")
            }
            (Self::ContainerEngine, _) => {
                format!("The container's owner can give it {what}, with --cpuset-cpus")
            }
            (Self::Administrator, Some(file)) => {
                format!("Root can give it {what}, in {}", plain(file))
            }
            (Self::Administrator, None) => format!("The host's administrator can give it {what}"),
        }
    }

    pub fn without_quota(self) -> &'static str {
        match self {
            Self::Kubernetes => {
                "remove resources.limits.cpu from the container, or raise it to a CPU for each busy thread"
            }
            Self::Slurm => {
                "raise srun's --cpus-per-task, or have the site's administrator raise the quota"
            }
            Self::ContainerEngine => "start its container without --cpus or --cpu-quota",
            Self::Administrator => {
                "start it outside that cgroup, or have root lift the quota for good (systemd's CPUQuota=)"
            }
        }
    }
}

pub const RISK_OF_LIFTING: &str = "The job may then take CPU time that was meant for others.";

pub fn lift(quota: &Quota) -> Action {
    let unlimited = if quota.file.ends_with("cpu.max") { "max" } else { "-1" };
    Action::run(format!("echo {unlimited} | sudo tee {}", word(&quota.file)))
}
