//! Notes on where a job's memory lies, and on the state of the host's devices.

use std::collections::BTreeMap;

use commprobe_topology::BusId;
use serde::{Deserialize, Serialize};

use super::ConnectionId;
use crate::{Pid, Timestamp};

/// The names of the sources that tell of placement and devices.
pub mod placement_source {
    pub const AER: &str = "aer";
    pub const PCIE_LINK: &str = "pcie-link";
    pub const IOMMU: &str = "iommu";
    pub const REGISTRATION: &str = "registration";
    pub const NUMA_SCANS: &str = "numa-scans";
    pub const NUMA_FAULTS: &str = "numa-faults";
    pub const NUMA_MOVES: &str = "numa-moves";
    pub const PAGE_MIGRATION: &str = "page-migration";
    pub const AFFINITY: &str = "affinity";
    pub const TOPOLOGY: &str = "topology";
    pub const PAGES: &str = "pages";
    pub const NIC_COUNTERS: &str = "nic-counters";
    pub const NVML: &str = "nvml";

    pub const ALL: [&str; 13] = [
        AER,
        PCIE_LINK,
        IOMMU,
        REGISTRATION,
        NUMA_SCANS,
        NUMA_FAULTS,
        NUMA_MOVES,
        PAGE_MIGRATION,
        AFFINITY,
        TOPOLOGY,
        PAGES,
        NIC_COUNTERS,
        NVML,
    ];
}

/// The NUMA nodes of the provider's objects that every post and poll of a queue pair touches.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct QueueNodes {
    pub qp: ConnectionId,
    pub queue_pair: Option<u32>,
    pub send_cq: Option<u32>,
    pub recv_cq: Option<u32>,
}

/// Memory that a process shares with a NIC.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Region {
    pub pid: Pid,
    pub kind: RegionKind,
    /// Absent for a DMA-BUF.
    pub address: Option<u64>,
    pub bytes: u64,
    /// How many of its pages were looked up, and whether it has more than those.
    pub pages_asked: u32,
    pub sampled: bool,
    /// Each node that has some of those pages, and how many. GPU memory is on none.
    pub pages_on_node: Vec<(u32, u32)>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum RegionKind {
    /// A registered memory region.
    #[default]
    Buffer,
    /// A work queue, a completion queue or a doorbell record that the driver pinned.
    Queue,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct DeviceEvent {
    pub time: Timestamp,
    /// The kernel's name for it, which for a PCI function is its bus id.
    pub device: String,
    #[serde(rename = "what")]
    pub change: DeviceChange,
}

/// The numbers are the kernel's own.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum DeviceChange {
    PcieError { severity: u8, status: u32 },
    PcieLink { speed: u8, max_speed: u8, width: u32 },
    HotPlug { event: u32 },
    IommuFault { write: bool, address: u64 },
}

/// One reading of the counters of an RDMA port, and of its network interface.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NicCounters {
    pub time: Timestamp,
    pub device: String,
    pub port: u8,
    pub values: BTreeMap<String, u64>,
}

/// A GPU's state from `time` until its next sample.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct GpuSample {
    pub time: Timestamp,
    pub bus_id: BusId,
    pub sm_mhz: Option<u32>,
    pub max_sm_mhz: Option<u32>,
    pub memory_mhz: Option<u32>,
    /// NVML's bits for why the clocks are held down.
    pub throttle_reasons: Option<u64>,
}
