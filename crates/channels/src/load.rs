//! What channels put on each link, and which link is the fullest.

use std::collections::BTreeMap;

use commprobe_topology::nccl::{Medium, Node, Rate, Wiring};
use commprobe_topology::{BusId, Link, Origin, natural_order};
use serde::Serialize;

use crate::search::tolls::{Toll, WHOLE};

/// Of equally full links, the first kind is the one that is named.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum LinkKind {
    Port,
    /// The PCIe link of a NIC, of a GPU, or above a switch.
    NicSlot,
    GpuSlot,
    Uplink,
    Sockets,
    Nvlink,
    C2c,
}

/// A link in its busier direction.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Load {
    pub kind: LinkKind,
    /// The GPUs and NICs at its ends, or below its switch.
    pub devices: Vec<String>,
    /// Of the device below a PCIe link.
    pub bus_id: Option<BusId>,
    pub used_gb_s: Rate,
    pub capacity_gb_s: Rate,
    /// Where it runs below its maximum, by which NCCL plans.
    pub trained: Option<Link>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Limit {
    #[serde(flatten)]
    pub link: Load,
    /// How many more of its kind are as wide and as full.
    pub alike: usize,
    /// One more channel would fit on it, so the search stopped for another reason.
    pub has_room: bool,
}

impl Load {
    pub fn share(&self) -> f64 {
        self.used_gb_s.gb_s() / self.capacity_gb_s.gb_s()
    }
}

fn devices_below(wiring: &Wiring, top: usize) -> Vec<String> {
    let below =
        (0..wiring.nodes.len()).filter(|node| wiring.way_up(*node).any(|above| above == top));
    let names = below.flat_map(|node| match wiring.nodes[node] {
        Node::Gpu(gpu) => vec![wiring.gpus[gpu].device.name.clone()],
        Node::Net(net) => wiring.nets[net].names.clone(),
        _ => Vec::new(),
    });
    names.collect()
}

/// Of every link that carries anything.
pub fn loads<'a>(
    wiring: &Wiring,
    paths: impl Iterator<Item = &'a Toll>,
    speed: Rate,
    trained: &BTreeMap<BusId, Link>,
) -> Vec<Load> {
    let mut used = vec![0; wiring.wires.len()];
    for toll in paths {
        toll.parts.iter().for_each(|(wire, parts)| used[*wire] += parts * i64::from(speed.0));
    }
    let each =
        wiring.wires.iter().step_by(2).zip(used.chunks(2)).filter_map(|(wire, both_ways)| {
            let used = both_ways.iter().copied().max().filter(|used| *used > 0)?;
            let gpus_at_ends = [wire.from, wire.to]
                .into_iter()
                .filter(|end| matches!(wiring.nodes[*end], Node::Gpu(_)));
            let (kind, ends) = match (wire.medium, wiring.nodes[wire.to]) {
                (Medium::Port, _) => (LinkKind::Port, vec![wire.to]),
                (Medium::Pcie(_), Node::Card(_)) => (LinkKind::NicSlot, vec![wire.to]),
                (Medium::Pcie(_), Node::Gpu(_)) => (LinkKind::GpuSlot, vec![wire.to]),
                (Medium::Pcie(_), _) => (LinkKind::Uplink, vec![wire.to]),
                (Medium::Sockets, _) => (LinkKind::Sockets, Vec::new()),
                (Medium::NvLink, _) => (LinkKind::Nvlink, gpus_at_ends.collect()),
                (Medium::C2c, _) => (LinkKind::C2c, gpus_at_ends.collect()),
            };
            let mut devices =
                Vec::from_iter(ends.into_iter().flat_map(|end| devices_below(wiring, end)));
            devices.sort_by_cached_key(|name| natural_order(name));
            let bus_id = if let Medium::Pcie(bus_id) = wire.medium { bus_id } else { None };
            let trained = bus_id.and_then(|bus_id| trained.get(&bus_id).copied());
            Some(Load {
                kind,
                devices,
                bus_id: bus_id.filter(|_| wiring.topology.origin != Origin::NvidiaSmi),
                used_gb_s: Rate(u32::try_from(used / WHOLE).unwrap_or(u32::MAX)),
                capacity_gb_s: trained.map_or(wire.rate, Rate::of_pcie),
                trained,
            })
        });
    each.collect()
}

impl Limit {
    /// The fullest of the links that have no room for one more channel, or else of all.
    pub fn among(loads: &[Load], speed: Rate) -> Option<Self> {
        let has_room =
            |load: &Load| load.used_gb_s.0.saturating_add(speed.0) <= load.capacity_gb_s.0;
        let link = loads.iter().min_by(|a, b| {
            let then = |it: &Load| {
                (it.kind, it.capacity_gb_s, it.devices.first().map(|name| natural_order(name)))
            };
            has_room(a)
                .cmp(&has_room(b))
                .then(b.share().total_cmp(&a.share()))
                .then_with(|| then(a).cmp(&then(b)))
        })?;
        let figures = |it: &Load| (it.kind, it.used_gb_s, it.capacity_gb_s);
        let alike = loads.iter().filter(|other| figures(other) == figures(link)).count() - 1;
        Some(Self { link: link.clone(), alike, has_room: has_room(link) })
    }
}
