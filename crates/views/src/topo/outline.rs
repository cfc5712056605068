//! A topology as a tree of labels, which `tree` prints and `dot` draws.

use std::collections::{BTreeMap, BTreeSet};

use commprobe_text::units;
use commprobe_topology::cpu_list::CpuSet;
use commprobe_topology::{BusId, Device, Fabric, Gpu, LinkEnd, Nic, NumaNode, PciDevice, Topology};

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Node,
    Switch,
    Gpu,
    Nic,
    Unknown,
}

pub struct Item {
    pub kind: Kind,
    pub name: String,
    pub details: Vec<String>,
    /// The link above it.
    pub link: Option<String>,
    pub children: Vec<Item>,
}

impl Item {
    fn new(
        kind: Kind,
        name: impl Into<String>,
        details: impl IntoIterator<Item = Option<String>>,
    ) -> Self {
        let details = details.into_iter().flatten().collect();
        Self { kind, name: name.into(), details, link: None, children: Vec::new() }
    }
}

/// One item for each NUMA node, and one for what is on no known node.
pub fn of(topology: &Topology) -> Vec<Item> {
    let known = |id: &u32| topology.nodes.iter().any(|node| node.id == *id);
    let below = |node: Option<u32>| {
        let tops = topology
            .pci
            .iter()
            .filter(|pci| pci.parent.is_none() && pci.numa_node.filter(known) == node);
        let off_pci = |device: &Device| {
            topology.ancestry(device.bus_id).next().is_none()
                && device.numa_node.filter(known) == node
        };
        tops.flat_map(|pci| at(topology, pci)).chain(devices(topology, off_pci)).collect()
    };
    let nodes = topology
        .nodes
        .iter()
        .map(|node| Item { children: below(Some(node.id)), ..numa_node(topology, node) });
    let elsewhere =
        Item { children: below(None), ..Item::new(Kind::Node, "NUMA node unknown", []) };
    nodes.chain(Some(elsewhere).filter(|item| !item.children.is_empty())).collect()
}

fn numa_node(topology: &Topology, node: &NumaNode) -> Item {
    let owner = topology.gpus.iter().find(|gpu| gpu.memory_node == Some(node.id));
    let details = match (&node.cpus, owner) {
        (Some(cpus), _) if !cpus.is_empty() => {
            [Some(format!("CPUs {cpus}")), cores(topology, cpus)]
                .into_iter()
                .chain(caches(topology, cpus))
                .collect()
        }
        (_, Some(gpu)) => vec![Some(format!("{}'s memory", gpu.device.name))],
        (Some(_), None) => vec![Some("memory only".to_owned())],
        (None, None) => vec![Some("CPUs unknown".to_owned())],
    };
    Item::new(Kind::Node, format!("NUMA {}", node.id), details)
}

fn cores(topology: &Topology, cpus: &CpuSet) -> Option<String> {
    let sizes: Vec<_> =
        topology.cores.iter().filter(|core| core.is_subset(cpus)).map(CpuSet::len).collect();
    let cores = units::counted(sizes.len() as u64, "core");
    Some(match sizes.iter().max()? {
        1 => cores,
        most => format!("{cores} of {most} threads"),
    })
}

fn caches(topology: &Topology, cpus: &CpuSet) -> impl Iterator<Item = Option<String>> {
    let mut counts = BTreeMap::new();
    for cache in topology.caches.iter().filter(|cache| !cache.cpus.intersection(cpus).is_empty()) {
        *counts.entry((cache.level, cache.bytes)).or_insert(0) += 1;
    }
    counts.into_iter().map(|((level, bytes), count)| {
        let size =
            bytes.map(|bytes| format!(" of {} MiB", bytes as f32 / f32::from(1_u16 << 10).powi(2)));
        Some(format!("{count} L{level}{}", size.unwrap_or_default()))
    })
}

/// The switch or the devices at this address. Only a loop in a stored model could make this endless,
/// and a loop has no top to start from.
fn at(topology: &Topology, pci: &PciDevice) -> Vec<Item> {
    let mut items: Vec<_> = devices(topology, |device| device.bus_id == Some(pci.bus_id)).collect();
    let below = topology.pci.iter().filter(|child| child.parent == Some(pci.bus_id));
    let children: Vec<_> = below.flat_map(|child| at(topology, child)).collect();
    if !children.is_empty() {
        items.push(Item {
            children,
            ..Item::new(Kind::Switch, "switch", [Some(pci.bus_id.to_string())])
        });
    } else if items.is_empty() {
        let what = if pci.is_nic() {
            "NIC without a device"
        } else if pci.is_gpu() {
            "GPU that NVML does not list"
        } else {
            "device of unknown kind"
        };
        items.push(Item::new(Kind::Unknown, what, [Some(pci.bus_id.to_string())]));
    }
    let (working, capable) = (pci.working_link(), pci.capable_link());
    let link = match working.gb_s().zip(capable.gb_s()) {
        Some((is, could_be)) if is < could_be => Some(format!("{working} (capable of {capable})")),
        _ => working.is_known().then(|| working.to_string()),
    };
    items.into_iter().map(|item| Item { link: link.clone(), ..item }).collect()
}

fn devices(
    topology: &Topology,
    is_here: impl Fn(&Device) -> bool + Copy,
) -> impl Iterator<Item = Item> {
    let gpus = topology.gpus.iter().filter(move |gpu| is_here(&gpu.device)).map(gpu);
    let nics = topology.nics.iter().chain(&topology.other_interfaces);
    gpus.chain(nics.filter(move |nic| is_here(&nic.device)).map(nic))
}

fn gpu(gpu: &Gpu) -> Item {
    let links = gpu.links.as_deref().unwrap_or_default();
    let peers = links.iter().filter(|link| matches!(link.to, LinkEnd::Gpu(_))).count() as u64;
    let ends = links.iter().map(|link| match link.to {
        LinkEnd::Gpu(_) => units::counted(peers, "GPU"),
        LinkEnd::Switch => "NVSwitch".to_owned(),
        LinkEnd::Cpu => "the CPU".to_owned(),
    });
    let ends = Vec::from_iter(ends.collect::<BTreeSet<_>>()).join(" and ");
    let linked = links.first().map(|link| format!("{} to {ends}", fabric(link.fabric)));
    let down =
        gpu.inactive_links.filter(|count| *count > 0).map(|count| format!("{count} inactive"));
    // The node's line has them otherwise.
    let cpus = gpu
        .device
        .cpus
        .as_ref()
        .filter(|_| gpu.device.numa_node.is_none())
        .map(|cpus| format!("CPUs {cpus}"));
    let bus_id = gpu.device.bus_id.map(String::from);
    Item::new(Kind::Gpu, &gpu.device.name, [bus_id, gpu.model.clone(), linked, down, cpus])
}

pub fn fabric(fabric: Fabric) -> &'static str {
    match fabric {
        Fabric::NvLink => "NVLink",
        Fabric::Xgmi => "XGMI",
    }
}

fn nic(nic: &Nic) -> Item {
    let ports = nic.ports.iter().map(|port| {
        let number = (nic.ports.len() > 1).then(|| format!("port {}", port.number));
        let rate = port.gbit_s.map(|rate| format!("{rate} Gb/s"));
        let interface = port
            .interface
            .as_ref()
            .filter(|name| **name != nic.device.name)
            .map(|name| format!("({name})"));
        let words = [number, port.link_layer.clone(), rate, port.state.clone(), interface];
        Some(words.into_iter().flatten().collect::<Vec<_>>().join(" "))
            .filter(|words| !words.is_empty())
    });
    let kind = if nic.is_software {
        Some("software RDMA")
    } else {
        (nic.is_rdma == Some(false)).then_some("no RDMA")
    };
    let firmware = nic.firmware.as_ref().map(|version| format!("firmware {version}"));
    let details = [nic.device.bus_id.map(String::from)]
        .into_iter()
        .chain(ports)
        .chain([kind.map(str::to_owned), firmware]);
    let name = if BusId::parse(&nic.device.name).is_some() { "NIC" } else { &nic.device.name };
    Item::new(Kind::Nic, name, details)
}
