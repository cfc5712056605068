//! One rank of a job, and what it was started with.

use std::collections::BTreeSet;

use crate::limits::{Cpuset, Quota};
use crate::nccl::Settings;
use crate::{Gpu, Topology};

#[derive(Debug, Default)]
pub struct Rank {
    /// Absent for a job that has not been started.
    pub pid: Option<u32>,
    pub rank: Option<u32>,
    pub local_rank: Option<u32>,
    pub settings: Settings,
    /// The host as NCCL sees it, where a topology file changes that.
    pub view: Option<Topology>,
    pub memlock: Option<Memlock>,
    pub quota: Option<Quota>,
    pub cpuset: Option<Cpuset>,
    pub open_nics: BTreeSet<String>,
    /// It is known to run without NCCL, and so without a proxy.
    pub lacks_nccl: bool,
    /// Why its settings or its view could not be read.
    pub unseen: Option<String>,
}

#[derive(Clone, Copy, Debug)]
pub struct Memlock {
    /// Absent where there is none, or the process is exempt.
    pub limit_bytes: Option<u64>,
    pub pinned_bytes: u64,
}

impl Rank {
    /// The GPUs that it may be using. By convention, a local rank picks one of those that it sees.
    pub fn gpus<'a>(&self, topology: &'a Topology) -> Vec<&'a Gpu> {
        let visible = self.settings.visible_gpus(topology);
        let own = self.local_rank.and_then(|position| visible.get(position as usize).copied());
        own.map_or(visible, |gpu| vec![gpu])
    }
}
