//! The PCI tree: switches, the devices below them, and the links between.

use std::fmt;

use serde::{Deserialize, Serialize};

use super::BusId;
use crate::cpu_list::CpuSet;

/// An endpoint, or a switch by its upstream port, with the link above it.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct PciDevice {
    pub bus_id: BusId,
    /// The switch above it.
    pub parent: Option<BusId>,
    /// The switch's downstream port, or the root port, at the other end of its link.
    pub port: Option<BridgePort>,
    /// Such as `0000:80`.
    pub host_bridge: Option<String>,
    pub numa_node: Option<u32>,
    pub local_cpus: Option<CpuSet>,
    pub class: Option<u32>,
    pub vendor: Option<u16>,
    pub device: Option<u16>,
    pub subsystem_vendor: Option<u16>,
    pub subsystem_device: Option<u16>,
    /// As trained at present.
    pub link: Link,
    /// What this end of the link can do.
    pub max_link: Link,
    pub is_virtual_function: bool,
    /// Its IOMMU group's type, such as `DMA-FQ` or `identity`.
    pub iommu: Option<String>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct BridgePort {
    pub bus_id: BusId,
    pub max_link: Link,
    /// Whether it sends peer traffic up to the root complex. Only root can read this.
    pub acs_redirects: Option<bool>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Link {
    pub gt_s: Option<f32>,
    pub width: Option<u8>,
}

pub const NVIDIA: u16 = 0x10de;
pub const AMD: u16 = 0x1002;

impl PciDevice {
    /// What both ends of its link can do.
    pub fn capable_link(&self) -> Link {
        fn lower<T: PartialOrd>(own: Option<T>, other: Option<T>) -> Option<T> {
            own.map(|own| other.filter(|other| *other < own).unwrap_or(own))
        }
        let port = self.port.as_ref().map(|port| port.max_link).unwrap_or_default();
        Link {
            gt_s: lower(self.max_link.gt_s, port.gt_s),
            width: lower(self.max_link.width, port.width),
        }
    }

    /// The link that traffic gets. An idle GPU lowers its speed, so there the capable one counts.
    pub fn working_link(&self) -> Link {
        let capable = self.capable_link();
        let trained_speed = self.link.gt_s.filter(|_| !self.is_gpu());
        Link { gt_s: trained_speed.or(capable.gt_s), width: self.link.width.or(capable.width) }
    }

    /// A board's own VGA is none, nor is another maker's accelerator.
    pub fn is_gpu(&self) -> bool {
        match (self.class.map(|class| class >> 8), self.vendor) {
            (Some(0x0302), None | Some(NVIDIA | AMD)) => true,
            (Some(0x0300), Some(NVIDIA)) | (Some(0x0380 | 0x1200), Some(AMD)) => true,
            // Older boards have ATI's Rage or ES1000 as their VGA, whose numbers are lower.
            (Some(0x0300), Some(AMD)) => self.device.is_some_and(|device| device >= 0x6600),
            _ => false,
        }
    }

    pub fn is_nic(&self) -> bool {
        self.class.is_some_and(|class| class >> 16 == 0x02 || class >> 8 == 0x0c06)
    }
}

impl Link {
    /// Reads sysfs's and NCCL's spellings, in which "", "Unknown", 0 and 255 mean unknown.
    pub fn parse(speed: Option<&str>, width: Option<&str>) -> Self {
        let gt_s = speed.and_then(|speed| speed.split("GT/s").next()?.trim().parse().ok());
        let width = width.and_then(|width| width.trim().parse().ok());
        Self {
            gt_s: gt_s.filter(|gt_s| (2.5..=1024.0).contains(gt_s)),
            width: width.filter(|width| (1..=32).contains(width)),
        }
    }

    /// The nominal one-way rate, after line coding.
    pub fn gb_s(self) -> Option<f32> {
        let gt_s = self.gt_s?;
        let coding = if gt_s < 8.0 { 8.0 / 10.0 } else { 128.0 / 130.0 };
        Some(gt_s * coding * f32::from(self.width?) / 8.0)
    }

    pub fn is_known(self) -> bool {
        self != Self::default()
    }
}

impl fmt::Display for Link {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match (self.gt_s, self.width) {
            (Some(gt_s), Some(width)) => write!(out, "{gt_s} GT/s x{width}"),
            (Some(gt_s), None) => write!(out, "{gt_s} GT/s"),
            (None, Some(width)) => write!(out, "x{width}"),
            (None, None) => write!(out, "unknown"),
        }
    }
}
