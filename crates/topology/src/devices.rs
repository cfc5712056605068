//! GPUs and NICs.

use serde::{Deserialize, Serialize};

use super::BusId;
use crate::cpu_list::CpuSet;

/// Where a GPU or a NIC sits.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Device {
    /// `GPU0`, `mlx5_0` or `eth0`. A NIC of which nothing more is known goes by its bus id.
    pub name: String,
    pub bus_id: Option<BusId>,
    pub numa_node: Option<u32>,
    /// The CPUs near it.
    pub cpus: Option<CpuSet>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Gpu {
    #[serde(flatten)]
    pub device: Device,
    /// Its number in NVML's order, which is that of bus ids where nothing says otherwise.
    pub index: u32,
    pub model: Option<String>,
    pub uuid: Option<String>,
    /// The N of `/dev/nvidiaN`.
    pub minor: Option<u32>,
    pub firmware: Option<String>,
    /// CUDA's compute capability, such as 90.
    pub sm: Option<u32>,
    /// The NUMA node that its own memory forms.
    pub memory_node: Option<u32>,
    /// It is joined to its CPU by NVLink-C2C.
    pub has_c2c: bool,
    pub supports_gdr: Option<bool>,
    /// Its active NVLinks or XGMI links. Absent where they could not be seen.
    pub links: Option<Vec<GpuLink>>,
    /// How many of its NVLinks the driver reports as down.
    pub inactive_links: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct GpuLink {
    pub fabric: Fabric,
    pub to: LinkEnd,
    pub count: u32,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Fabric {
    NvLink,
    Xgmi,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum LinkEnd {
    /// By its index.
    Gpu(u32),
    /// The NVSwitches, which count as one.
    Switch,
    Cpu,
}

impl Gpu {
    pub fn numbered(index: u32, place: Device) -> Self {
        Self { index, device: Device { name: format!("GPU{index}"), ..place }, ..Self::default() }
    }

    pub fn add_links(&mut self, fabric: Fabric, to: LinkEnd, count: u32) {
        let links = self.links.get_or_insert_default();
        match links.iter_mut().find(|link| link.to == to) {
            Some(link) => link.count = link.count.saturating_add(count),
            None if count > 0 => links.push(GpuLink { fabric, to, count }),
            None => {}
        }
    }

    pub fn link_count(&self) -> u32 {
        self.links.iter().flatten().fold(0, |sum, link| link.count.saturating_add(sum))
    }

    pub fn links_to(&self, end: LinkEnd) -> Option<GpuLink> {
        self.links.iter().flatten().find(|link| link.to == end).copied()
    }

    /// The bonded links that lead to `other`, directly or through the switches.
    pub fn links_between(&self, other: &Self) -> Option<GpuLink> {
        let switched = || {
            let (own, others) = (self.links_to(LinkEnd::Switch)?, other.links_to(LinkEnd::Switch)?);
            Some(GpuLink { count: own.count.min(others.count), ..own })
        };
        self.links_to(LinkEnd::Gpu(other.index)).or_else(switched)
    }
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Nic {
    #[serde(flatten)]
    pub device: Device,
    pub is_rdma: Option<bool>,
    /// It is Soft-RoCE or Soft-iWARP, and sits where its interface does.
    pub is_software: bool,
    pub firmware: Option<String>,
    pub supports_gdr: Option<bool>,
    pub ports: Vec<Port>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Port {
    pub number: u8,
    /// As the kernel names it: `ACTIVE`, `DOWN`, `INIT` or `ARMED`.
    pub state: Option<String>,
    /// Such as `LinkUp`, `Polling` or `Disabled`.
    pub physical_state: Option<String>,
    /// `InfiniBand` or `Ethernet`.
    pub link_layer: Option<String>,
    pub gbit_s: Option<f32>,
    /// Its network interface.
    pub interface: Option<String>,
}

impl Port {
    /// Files that list a port without its state list only those that work.
    pub fn is_usable(&self) -> bool {
        self.state.as_ref().is_none_or(|state| state == "ACTIVE")
    }
}

impl Nic {
    pub fn is_usable(&self) -> bool {
        self.ports.is_empty() || self.ports.iter().any(Port::is_usable)
    }
}

#[derive(Debug, PartialEq, thiserror::Error)]
#[error(
    "there is no device {wanted}. This host has: {}",
    if known.is_empty() { "none".to_owned() } else { known.join(", ") }
)]
pub struct NoSuchDevice {
    pub(crate) wanted: String,
    pub(crate) known: Vec<String>,
}
