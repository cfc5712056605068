//! Reads what a job left behind: NCCL's log, from among whatever else the job and its launcher print,
//! PyTorch's errors and dumps, and RAS's reports.
//!
//! `lines` streams the text, `record` finds NCCL's prefix in a line, `message` reads what follows
//! it, and `processes` keeps what each process said.

mod alike;
mod built;
mod channels;
mod collectives;
mod complaints;
mod flight_recorder;
mod groups;
mod identity;
mod lines;
mod message;
mod process;
mod processes;
pub mod ras;
mod reader;
mod record;
#[cfg(test)]
mod tests;
mod torch;

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

use commprobe_channels::Graph;
use commprobe_topology::BusId;
use commprobe_topology::cpu_list::CpuSet;
use commprobe_topology::nccl::Settings;
use serde::Serialize;

pub use self::built::Built;
pub use self::complaints::{Complaint, Position, Voice, Writer};
pub use self::groups::{Call, DEFAULT_GROUP, Group, Standing};
pub use self::lines::check_size;
pub use self::reader::Reader;

/// The host of lines that have lost its name.
pub const UNNAMED: &str = "unnamed";
/// Variables that must be the same on all ranks.
pub const SHARED_VARIABLES: [&str; 12] = [
    "NCCL_ALGO",
    "NCCL_BUFFSIZE",
    "NCCL_CROSS_NIC",
    "NCCL_IB_QPS_PER_CONNECTION",
    "NCCL_IB_SPLIT_DATA_ON_QPS",
    "NCCL_LL128_BUFFSIZE",
    "NCCL_LL_BUFFSIZE",
    "NCCL_NET",
    "NCCL_NTHREADS",
    "NCCL_NVLS_ENABLE",
    "NCCL_P2P_NET_CHUNKSIZE",
    "NCCL_PROTO",
];

/// One or more files of one job.
#[derive(Debug, Default, Serialize)]
pub struct Log {
    pub versions: BTreeSet<String>,
    pub processes: usize,
    /// Of the largest communicator.
    pub nranks: Option<u32>,
    pub networks: BTreeSet<String>,
    pub lines: LineCounts,
    pub hosts: Vec<LoggedHost>,
    /// Of PyTorch's flight recorder.
    pub dumps: usize,
    /// Files that hold nothing of the job's, beside others that do.
    pub skipped_files: Vec<String>,
    #[serde(skip)]
    pub remains: Remains,
    /// The ring and the tree of NCCL's graph dump.
    #[serde(skip)]
    graph_file: Vec<Graph>,
}

/// What tells why a job failed.
#[derive(Debug, Default)]
pub struct Remains {
    /// In the order of their files and lines.
    pub complaints: Vec<Complaint>,
    /// Every rank that has shown itself, and whether it lived to close a communicator.
    pub ranks: BTreeMap<Writer, bool>,
    /// The host and interface that have each address, where only one has.
    pub addresses: BTreeMap<String, Option<(String, String)>>,
    pub groups: BTreeMap<String, Group>,
    /// The last two.
    pub ras: Vec<ras::Report>,
    /// Lines were left out, by Ray or for a limit. A rank's silence then proves nothing.
    pub has_gaps: bool,
    pub has_torch: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Obstacle {
    NoLibibverbs,
    NoDevice,
}

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct LineCounts {
    pub info: u64,
    pub warn: u64,
    /// Torn ones too.
    pub via_net: u64,
    pub gdrdma: u64,
    /// Those that other output cut, and that were therefore set aside.
    pub torn: u64,
    /// Suffixes that were cut off their channel's line.
    #[serde(skip)]
    pub stray_gdrdma: u64,
}

#[derive(Debug, Default, PartialEq, Serialize)]
pub struct LoggedHost {
    pub name: String,
    /// Each different list of RDMA ports, spelled like `mlx5_0:1/IB`, in NCCL's order.
    pub device_lists: BTreeSet<Vec<String>>,
    pub gpus: Vec<LoggedGpu>,
    /// The first warning that memory could not be pinned.
    pub failed_registration: Option<String>,
    /// Like `mlx5_0:1`. Older versions do not say which.
    pub failed_ports: BTreeSet<Option<String>>,
    pub versions: BTreeSet<String>,
    pub networks: BTreeSet<String>,
    /// Why NCCL could not use RDMA.
    #[serde(skip)]
    pub obstacles: BTreeSet<Obstacle>,
    /// Whether NCCL said that a NIC can do GPUDirect RDMA, if it spoke of that.
    #[serde(skip)]
    pub has_gdr_nic: Option<bool>,
    /// Each different set that its processes logged.
    #[serde(skip)]
    pub variables: BTreeSet<Rc<BTreeMap<String, String>>>,
    /// One of its processes logged a whole start-up.
    #[serde(skip)]
    pub has_started: bool,
}

/// One GPU of one process.
#[derive(Debug, Default, PartialEq, Serialize)]
pub struct LoggedGpu {
    /// NVML's number for it where the log has that, and else CUDA's.
    pub gpu: u32,
    pub bus_id: Option<BusId>,
    /// As the job's own namespace has it.
    pub pid: u32,
    pub rank: Option<u32>,
    pub affinity: Option<Rc<Affinity>>,
    /// Its start-up is in the log from before to after the place of that line, without the line.
    #[serde(skip)]
    pub skipped_affinity: bool,
    /// That of its channels.
    pub network: Option<String>,
    /// Those that it uses itself, and not through a neighbour.
    pub nics: BTreeSet<String>,
    pub channels: Channels,
    #[serde(skip)]
    built: Option<Box<Built>>,
    #[serde(skip)]
    variables: Rc<BTreeMap<String, String>>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Affinity {
    pub cpus: CpuSet,
    /// From 2.28, the two sets of which `cpus` is the intersection.
    pub near_gpu: Option<CpuSet>,
    pub allowed: Option<CpuSet>,
}

/// Its whole `via NET` lines.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Channels {
    pub gdrdma: u64,
    pub staged_sends: u64,
    pub staged_receives: u64,
}

impl LoggedHost {
    pub fn nic_names(&self) -> BTreeSet<&str> {
        self.device_lists.iter().flatten().map(|port| nic_name(port)).collect()
    }
}

impl LoggedGpu {
    pub fn settings(&self) -> Settings {
        Settings { variables: (*self.variables).clone(), ..Settings::default() }
    }

    /// Tells the GPUs of a host apart, also where each container calls its own 0.
    pub fn identity(&self) -> String {
        self.bus_id.map_or_else(|| self.gpu.to_string(), String::from)
    }
}

fn nic_name(port: &str) -> &str {
    port.split(':').next().unwrap_or(port)
}
