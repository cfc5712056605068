//! One host's NUMA nodes, PCI tree, GPUs and NICs. What a source does not say is absent.

mod bus_id;
pub mod comparison;
pub mod cpu_list;
pub mod description;
mod devices;
pub mod facts;
mod implied;
pub mod limits;
pub mod nccl;
mod path;
pub mod pci;
pub mod rank;

use std::iter;

use serde::{Deserialize, Serialize};

pub use self::bus_id::BusId;
pub use self::devices::{Device, Fabric, Gpu, GpuLink, LinkEnd, Nic, NoSuchDevice, Port};
pub use self::path::{Class, Path, StatedClasses};
pub use self::pci::{BridgePort, Link, PciDevice};
use crate::cpu_list::CpuSet;

/// Limits that keep the work on any file small. Real hosts stay far below them.
pub const MAX_DEVICES: usize = 256;
pub const MAX_PCI_DEVICES: usize = 2048;
pub const DEEPEST_PCI_TREE: usize = 16;

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Topology {
    pub origin: Origin,
    pub host: Option<String>,
    pub processor: Processor,
    pub nodes: Vec<NumaNode>,
    /// Each core's SMT siblings.
    pub cores: Vec<CpuSet>,
    /// Those that several cores share.
    pub caches: Vec<Cache>,
    /// The GPUs and NICs and the switches above them.
    pub pci: Vec<PciDevice>,
    /// How many PCI functions of any kind the host has.
    pub pci_functions: Option<usize>,
    pub gpus: Vec<Gpu>,
    /// The RDMA devices, or the Ethernet interfaces of a host that has none.
    pub nics: Vec<Nic>,
    /// The Ethernet interfaces that carry none of `nics`.
    pub other_interfaces: Vec<Nic>,
    /// Devices that the source places without saying what they are.
    pub unidentified: Vec<BusId>,
    /// The classes of a source that gives them in place of the tree.
    pub stated: StatedClasses,
    /// How many more hosts its file describes.
    #[serde(skip)]
    pub other_hosts: usize,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Origin {
    #[default]
    Sysfs,
    NcclXml,
    NvidiaSmi,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Processor {
    /// As NCCL spells it: `x86_64`, `arm64` or `ppc64`.
    pub arch: Option<String>,
    pub vendor: Option<String>,
    pub family: Option<u32>,
    pub model: Option<u32>,
    /// The host is a virtual machine, whose links and switches may be made up.
    pub is_virtual: Option<bool>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct NumaNode {
    pub id: u32,
    /// Empty for a node that is only memory.
    pub cpus: Option<CpuSet>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(default)]
pub struct Cache {
    pub level: u8,
    pub cpus: CpuSet,
    pub bytes: Option<u64>,
}

impl Topology {
    /// The GPUs, then the NICs.
    pub fn devices(&self) -> impl Iterator<Item = &Device> {
        self.gpus.iter().map(|gpu| &gpu.device).chain(self.nics.iter().map(|nic| &nic.device))
    }

    /// By its name, in either case, or by its bus id.
    pub fn device(&self, wanted: &str) -> Result<&Device, NoSuchDevice> {
        let bus_id = BusId::parse(wanted);
        let found = self.devices().find(|device| {
            device.name.eq_ignore_ascii_case(wanted) || bus_id.is_some() && device.bus_id == bus_id
        });
        found.ok_or_else(|| NoSuchDevice {
            wanted: wanted.to_owned(),
            known: self.devices().map(|device| device.name.clone()).collect(),
        })
    }

    pub fn gpu(&self, name: &str) -> Option<&Gpu> {
        self.gpus.iter().find(|gpu| gpu.device.name == name)
    }

    pub fn nic(&self, name: &str) -> Option<&Nic> {
        self.nics.iter().find(|nic| nic.device.name == name)
    }

    /// The GPU or NIC at this address.
    pub fn name_of(&self, bus_id: BusId) -> Option<&str> {
        let others = self.other_interfaces.iter().map(|nic| &nic.device);
        let device = self.devices().chain(others).find(|device| device.bus_id == Some(bus_id));
        device.map(|device| device.name.as_str())
    }

    pub fn pci_device(&self, bus_id: BusId) -> Option<&PciDevice> {
        self.pci.iter().find(|device| device.bus_id == bus_id)
    }

    /// The device at this address, then each switch above it.
    pub fn ancestry(&self, bus_id: Option<BusId>) -> impl Iterator<Item = &PciDevice> {
        let first = bus_id.and_then(|bus_id| self.pci_device(bus_id));
        iter::successors(first, |device| self.pci_device(device.parent?)).take(DEEPEST_PCI_TREE)
    }

    pub fn node_of_cpu(&self, cpu: u16) -> Option<u32> {
        let holds = |node: &&NumaNode| node.cpus.as_ref().is_some_and(|cpus| cpus.contains(cpu));
        self.nodes.iter().find(holds).map(|node| node.id)
    }

    pub fn cpus_of_node(&self, id: u32) -> Option<&CpuSet> {
        self.nodes.iter().find(|node| node.id == id)?.cpus.as_ref()
    }

    /// The nodes that are not known to be memory alone.
    pub fn cpu_nodes(&self) -> impl Iterator<Item = &NumaNode> {
        self.nodes.iter().filter(|node| node.cpus.as_ref().is_none_or(|cpus| !cpus.is_empty()))
    }

    /// Where the device at this address sits. Its node's CPUs count before its own list, which
    /// firmware often leaves as all of them.
    pub fn place(&self, name: &str, bus_id: Option<BusId>) -> Device {
        let pci = bus_id.and_then(|bus_id| self.pci_device(bus_id));
        let numa_node = pci.and_then(|pci| pci.numa_node);
        let node_cpus = numa_node.and_then(|node| self.cpus_of_node(node));
        let cpus = node_cpus
            .filter(|cpus| !cpus.is_empty())
            .or(pci.and_then(|pci| pci.local_cpus.as_ref()));
        Device { name: name.to_owned(), bus_id, numa_node, cpus: cpus.cloned() }
    }

    /// Why it cannot be worked on, if it cannot. A file can claim anything.
    pub fn excess(&self) -> Option<String> {
        let devices = self.gpus.len() + self.nics.len() + self.other_interfaces.len();
        let is_misplaced = |device: &PciDevice| {
            let top = self.ancestry(Some(device.bus_id)).last();
            self.pci_device(device.bus_id).is_some_and(|first| !std::ptr::eq(first, device))
                || top.is_some_and(|top| top.parent.is_some())
        };
        if self.gpus.len() + self.nics.len() > MAX_DEVICES {
            Some(format!("it has more than {MAX_DEVICES} GPUs and NICs"))
        } else if [devices, self.pci.len(), self.nodes.len()]
            .iter()
            .any(|count| *count > MAX_PCI_DEVICES)
        {
            Some(format!("it has more than {MAX_PCI_DEVICES} PCI devices or NUMA nodes"))
        } else {
            let misplaced = self.pci.iter().find(|device| is_misplaced(device))?;
            Some(format!(
                "its PCI tree is broken, or over {DEEPEST_PCI_TREE} deep, at {}",
                misplaced.bus_id
            ))
        }
    }
}

/// Reads `0x15b3`.
pub fn hexadecimal<T: TryFrom<u32>>(text: &str) -> Option<T> {
    u32::from_str_radix(text.trim().trim_start_matches("0x"), 16).ok()?.try_into().ok()
}

/// A key that sorts `mlx5_2` before `mlx5_10`.
pub fn natural_order(name: &str) -> (String, usize, String) {
    let stem = name.trim_end_matches(|c: char| c.is_ascii_digit());
    (stem.to_owned(), name.len(), name.to_owned())
}
