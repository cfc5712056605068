//! What a process's cgroups allow it.

use serde::{Deserialize, Serialize};

use crate::cpu_list::CpuSet;

/// The tightest CPU quota of a process's cgroup and those above it.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Quota {
    /// `cpu.max`, or `cpu.cfs_quota_us` in version 1, with its whole path.
    pub file: String,
    pub quota_us: u64,
    pub period_us: u64,
}

impl Quota {
    pub fn cpus(&self) -> f64 {
        self.quota_us as f64 / self.period_us.max(1) as f64
    }
}

/// The CPUs that no mask of a process can go beyond.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cpuset {
    pub cpus: CpuSet,
    /// The `cpuset.cpus` nearest to the process that leaves out some of the host's CPUs.
    pub file: Option<String>,
}
