//! How far and how wide NCCL takes a path to be. Its figures are estimates of its own, in GB/s.

use std::fmt;

use serde::Serialize;

use crate::path::Meeting;
use crate::{BusId, Class, Device, Gpu, LinkEnd, Origin, PciDevice, Processor, Topology};

/// NCCL's classes, from near to far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Distance {
    Loc,
    Nvl,
    Nvb,
    C2c,
    Pix,
    Pxb,
    P2c,
    Pxn,
    Phb,
    Sys,
}

impl Distance {
    pub const ALL: [Self; 10] = {
        use Distance::*;
        [Loc, Nvl, Nvb, C2c, Pix, Pxb, P2c, Pxn, Phb, Sys]
    };
}

impl fmt::Display for Distance {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_uppercase())
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Reach {
    pub distance: Distance,
    pub gb_s: f32,
}

impl Reach {
    /// The wider path wins, and then the nearer.
    pub fn is_better_than(self, other: Self) -> bool {
        (self.gb_s, other.distance) > (other.gb_s, self.distance)
    }

    pub fn narrowed(self, gb_s: f32) -> Self {
        Self { gb_s: self.gb_s.min(gb_s), ..self }
    }
}

/// NCCL takes an unknown link for generation 3, x16.
pub fn link_gb_s(device: &PciDevice) -> f32 {
    let link = device.capable_link();
    let per_lane =
        link.gt_s.map_or(0.75, |gt_s| if gt_s < 8.0 { gt_s * 0.075 } else { gt_s * 0.09375 });
    per_lane * f32::from(link.width.unwrap_or(16))
}

pub fn between_sockets_gb_s(processor: &Processor) -> f32 {
    let model = processor.model.filter(|_| processor.family == Some(6)).unwrap_or(0);
    match (processor.arch.as_deref(), processor.vendor.as_deref(), model) {
        (Some("ppc64"), ..) => 32.0,
        (_, Some("AuthenticAMD"), _) => 16.0,
        (_, Some("GenuineIntel"), 0xcf..) => 40.0,
        (_, Some("GenuineIntel"), 0x8f..) => 22.0,
        (_, Some("GenuineIntel"), 0x55..) => 10.0,
        _ => 6.0,
    }
}

pub fn nvlink_gb_s(gpu: &Gpu) -> f32 {
    match gpu.sm {
        Some(100..) => 40.1,
        Some(90..) => 20.6,
        Some(86) => 12.0,
        Some(60..70) => 18.0,
        _ => 20.0,
    }
}

/// The generation of a Broadcom switch that shows itself as two levels, if this is that level of one.
fn broadcom_generation(switch: &PciDevice, is_lower_level: bool) -> Option<u8> {
    let makers = (switch.vendor?, switch.subsystem_vendor?);
    match (makers, switch.device?, switch.subsystem_device? >> 12) {
        ((0x1000, 0x1000), 0xc010, 0xa) => Some(4),
        ((0x1000, 0x1000), 0xc030, level) if level == u16::from(is_lower_level) => Some(5),
        _ => None,
    }
}

/// A device's ancestry with such switches as one.
fn flattened<'a>(topology: &'a Topology, device: &Device) -> Vec<&'a PciDevice> {
    let mut kept: Vec<&PciDevice> = Vec::new();
    let mut may_absorb = None;
    for level in topology.ancestry(device.bus_id).collect::<Vec<_>>().into_iter().rev() {
        if may_absorb
            .take()
            .is_none_or(|generation| broadcom_generation(level, true) != Some(generation))
        {
            may_absorb = broadcom_generation(level, false);
            kept.push(level);
        }
    }
    kept.reverse();
    kept
}

/// Over PCIe. With `through_host`, as if the two shared no switch.
pub fn pci_reach(topology: &Topology, gpu: &Gpu, to: &Device, through_host: bool) -> Reach {
    if topology.origin == Origin::NvidiaSmi {
        let distance = match topology.path(&gpu.device, to).class {
            Some(Class::Pix) if !through_host => Distance::Pix,
            Some(Class::Pxb) if !through_host => Distance::Pxb,
            Some(Class::Sys) | None => Distance::Sys,
            Some(_) => Distance::Phb,
        };
        return Reach { distance, gb_s: f32::INFINITY };
    }
    let sides = [&gpu.device, to].map(|device| flattened(topology, device));
    let mut meeting =
        if through_host { Meeting { sides, switch: None } } else { Meeting::of(sides) };
    let is_same_card =
        to.bus_id.is_some() && to.bus_id.map(BusId::slot) == gpu.device.bus_id.map(BusId::slot);
    let distance = match meeting.switch {
        _ if meeting.has_one_switch() || is_same_card => Distance::Pix,
        Some(_) => Distance::Pxb,
        None if gpu.device.numa_node != to.numa_node => Distance::Sys,
        None if gpu.has_c2c && !through_host => Distance::P2c,
        None => Distance::Phb,
    };
    if meeting.switch.is_none() && (gpu.has_c2c || gpu.links_to(LinkEnd::Cpu).is_some()) {
        meeting.sides[0].clear();
    }
    let across = (distance == Distance::Sys).then(|| between_sockets_gb_s(&topology.processor));
    Reach {
        distance,
        gb_s: meeting.links().map(link_gb_s).chain(across).fold(f32::INFINITY, f32::min),
    }
}

/// Over NVLink or XGMI, directly or through the switches.
pub fn linked_gb_s(from: &Gpu, to: &Gpu) -> Option<f32> {
    from.links_between(to).map(|link| link.count as f32 * nvlink_gb_s(from))
}

pub fn between_gpus(topology: &Topology, visible: &[&Gpu], from: &Gpu, to: &Gpu) -> Distance {
    let is_direct = |a: &Gpu, b: &Gpu| a.links_to(LinkEnd::Gpu(b.index)).is_some();
    if from.links_between(to).is_some() {
        Distance::Nvl
    } else if visible.iter().any(|relay| is_direct(from, relay) && is_direct(relay, to)) {
        Distance::Nvb
    } else {
        Some(pci_reach(topology, from, &to.device, false).distance)
            .filter(|far| *far != Distance::P2c)
            .unwrap_or(Distance::Phb)
    }
}
