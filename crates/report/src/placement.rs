//! Where the job ran, where its memory lay, and what the host's devices did meanwhile.

use std::collections::BTreeMap;
use std::sync::Arc;

use commprobe_topology::cpu_list::CpuSet;
use commprobe_topology::{BusId, Class};
use commprobe_trace::Pid;
use serde::{Serialize, Serializer};
use strum::Display;

use super::Spread;

#[derive(Debug, Default, Serialize)]
pub struct Placement {
    /// How many NUMA nodes have CPUs.
    pub nodes: usize,
    /// These three are sums over all threads.
    pub locality: Locality,
    pub cross_node_migrations: Option<u64>,
    pub activity: Activity,
    pub processes: Vec<ProcessPlacement>,
    pub device_events: Vec<DeviceEvents>,
    /// Those that came too fast, or in too many kinds, to be listed.
    pub unlisted_device_events: u64,
    pub nic_counters: Vec<PortCounters>,
    pub gpus: Vec<GpuClocks>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Locality {
    /// Send requests.
    pub posts: Remoteness,
    /// Post calls, each of which may carry a chain of requests.
    pub doorbells: Remoteness,
    /// Polls that found something.
    pub polls: Remoteness,
}

/// Calls made from a CPU on another node than each of three things.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Remoteness {
    pub nic: Option<Share>,
    /// The provider's queue pair for a post, and its completion queue for a poll.
    pub queue: Option<Share>,
    /// The node with most of the process's registered bytes.
    pub buffers: Option<Share>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Share {
    pub remote: u64,
    /// The calls for which both nodes are known.
    pub of: u64,
}

#[derive(Debug, Serialize)]
pub struct HopPlacement {
    /// Absent for an end that was not traced.
    pub sender: Option<EndPlacement>,
    pub receiver: Option<EndPlacement>,
    /// Present where the hop had steps of both kinds.
    pub local_alpha_ns: Option<Spread>,
    pub remote_alpha_ns: Option<Spread>,
}

#[derive(Debug, Serialize)]
pub struct EndPlacement {
    pub nic: Option<PlacedDevice>,
    pub gpu: Option<PlacedDevice>,
    /// Between the two.
    pub path: Option<Class>,
    pub queue_pair_node: Option<u32>,
    pub completion_queue_node: Option<u32>,
    /// Of all calls on the end's queue pairs.
    pub locality: Locality,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct PlacedDevice {
    pub name: String,
    pub bus_id: Option<BusId>,
    pub numa_node: Option<u32>,
}

#[derive(Debug, Serialize)]
pub struct ProcessPlacement {
    pub pid: Pid,
    pub name: Option<String>,
    pub rank: Option<u32>,
    pub gpu: Option<PlacedDevice>,
    pub nics: Vec<PlacedDevice>,
    pub buffers: Option<Memory>,
    /// The rings and doorbell records that the NIC's driver pinned.
    pub queues: Option<Memory>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Memory {
    pub regions: u64,
    pub bytes: u64,
    /// What is missing from `bytes` could not be located, as on a GPU.
    pub bytes_by_node: BTreeMap<u32, u64>,
    /// Those on a node that has none of the process's NICs.
    pub remote_bytes: Option<u64>,
    /// The split comes from a sample of the pages.
    pub estimated: bool,
}

/// The CPUs that a thread may run on from `from_ns`, since the trace began.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct AllowedCpus {
    pub from_ns: u64,
    #[serde(serialize_with = "as_list")]
    pub cpus: Arc<CpuSet>,
    /// Otherwise the set was first read then, and may be older.
    pub exact: bool,
}

fn as_list<S: Serializer>(cpus: &CpuSet, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(cpus)
}

/// The kernel's work on the job's memory and placement. Each is absent unless its source was on.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Activity {
    pub numa_scans: Option<Timed>,
    pub local_hint_faults: Option<u64>,
    pub remote_hint_faults: Option<u64>,
    pub numa_moves: Option<u64>,
    pub balancing_migrations: Option<PageMigrations>,
    pub other_migrations: Option<PageMigrations>,
    pub registrations: Option<Registrations>,
    pub iommu_maps: Option<Mappings>,
    pub iommu_unmaps: Option<Mappings>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Timed {
    pub count: u64,
    pub total_ns: u64,
    pub max_ns: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct PageMigrations {
    pub pages: u64,
    pub total_ns: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Registrations {
    #[serde(flatten)]
    pub calls: Timed,
    pub failed: u64,
    /// Of those that succeeded.
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
pub struct Mappings {
    pub count: u64,
    pub bytes: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum DeviceEventKind {
    PcieError,
    PcieLink,
    HotPlug,
    IommuFault,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum PcieSeverity {
    Corrected,
    NonFatal,
    Fatal,
}

/// Like events of one device.
#[derive(Debug, Serialize)]
pub struct DeviceEvents {
    pub kind: DeviceEventKind,
    pub device: String,
    /// The GPUs and NICs that are this device, or lie behind it.
    pub affects: Vec<String>,
    pub severity: Option<PcieSeverity>,
    pub status: Option<u32>,
    pub detail: String,
    pub count: u64,
    pub first_ns: u64,
    pub last_ns: u64,
}

#[derive(Debug, Serialize)]
pub struct PortCounters {
    pub device: String,
    pub port: u8,
    pub interval_ns: u64,
    pub changed: Vec<CounterChange>,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct CounterChange {
    pub name: String,
    pub kind: CounterKind,
    pub before: u64,
    pub after: u64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum CounterKind {
    Pcie,
    Pause,
    Error,
    Congestion,
    Traffic,
}

#[derive(Debug, Serialize)]
pub struct GpuClocks {
    pub bus_id: BusId,
    pub name: Option<String>,
    /// The lowest and the highest that were sampled.
    pub sm_mhz: Option<[u32; 2]>,
    pub memory_mhz: Option<[u32; 2]>,
    pub max_sm_mhz: Option<u32>,
    /// An estimate from samples a second apart.
    pub throttled_ns: Option<BTreeMap<&'static str, u64>>,
}
