//! What the planner is told. Loads are shares of one CPU's time.

use std::collections::BTreeMap;

use commprobe_topology::Topology;
use commprobe_topology::cpu_list::CpuSet;
use serde::Serialize;

#[derive(Default)]
pub struct Situation {
    pub topology: Topology,
    pub cpus: BTreeMap<u16, CpuLoad>,
    pub proxies: Vec<Proxy>,
    /// The job's other threads.
    pub others: Vec<Thread>,
}

#[derive(Clone, Copy, Default)]
pub struct CpuLoad {
    /// All of them, the job's too.
    pub tasks: f64,
    pub in_interrupts: f64,
    pub interrupts_per_second: f64,
}

#[derive(Clone, Default)]
pub struct Thread {
    pub pid: u32,
    pub tid: u32,
    pub started: u64,
    pub name: String,
    pub mask: CpuSet,
    /// Where it last ran.
    pub cpu: u16,
    pub running: BTreeMap<u16, f64>,
    /// Runnable, and off the CPU.
    pub waiting: f64,
    pub in_kernel: f64,
}

impl Thread {
    pub fn run_share(&self) -> f64 {
        self.running.values().sum()
    }

    pub fn demand(&self) -> f64 {
        self.run_share() + self.waiting
    }

    pub fn share_of(&self, cpu: u16) -> f64 {
        self.running.get(&cpu).copied().unwrap_or(0.0)
    }
}

pub struct Proxy {
    pub thread: Thread,
    pub rank: Option<u32>,
    pub found_by: FoundBy,
    /// Absent where it could not be read.
    pub cpuset: Option<CpuSet>,
    pub has_nccl: bool,
    pub home: Option<Home>,
    pub memory_node: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum FoundBy {
    User,
    Recording,
    Name,
    Load,
}

/// Its NIC, or else its GPU.
#[derive(Clone, Serialize)]
pub struct Home {
    pub device: String,
    pub node: u32,
}
