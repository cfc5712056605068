//! RDMA devices and Ethernet interfaces.

use commprobe_topology::{BusId, Nic, Port, Topology};

use super::{Folder, pci};

/// What a driver that lets NICs reach GPU memory leaves in sysfs. Nothing shows dma-buf support.
const PEER_MEMORY: [&str; 5] = [
    "sys/module/nvidia_peermem",
    "sys/module/efa_nv_peermem",
    "sys/kernel/mm/memory_peers/nv_mem",
    "sys/kernel/mm/memory_peers/nv_mem_nc",
    "sys/kernel/mm/memory_peers/amdkfd",
];

pub fn add_to(topology: &mut Topology, root: &Folder) {
    let net = root.join("sys/class/net");
    let interfaces: Vec<_> = net
        .entries()
        .iter()
        .filter_map(|(name, folder)| interface(topology, name, folder))
        .collect();
    let has_peer_memory = PEER_MEMORY.iter().any(|path| root.has(path));
    let devices = root.join("sys/class/infiniband").entries();
    let rdma = devices.iter().map(|(name, folder)| {
        let parent = folder.text("parent").filter(|name| !name.contains('/'));
        let bus_id =
            bus_id(&parent.as_ref().map_or_else(|| folder.join("device"), |name| net.join(name)));
        let is_software = parent.is_some();
        let on_same_function = interfaces.iter().filter(|other| other.device.bus_id == bus_id);
        let mut own_interfaces =
            parent.into_iter().chain(on_same_function.map(|other| other.device.name.clone()));
        let ports = folder.join("ports");
        let ports = ports
            .numbered("")
            .map(|(number, port)| rdma_port(number, &port, own_interfaces.next(), is_software));
        Nic {
            device: topology.place(name, bus_id),
            is_rdma: Some(true),
            is_software,
            firmware: folder.text("fw_ver").filter(|_| !is_software),
            supports_gdr: if is_software { Some(false) } else { has_peer_memory.then_some(true) },
            ports: ports.collect(),
        }
    });
    let rdma: Vec<_> = rdma.collect();
    let carries_none =
        |other: &Nic| rdma.iter().all(|nic| nic.device.bus_id != other.device.bus_id);
    let others = interfaces.into_iter().filter(carries_none).collect();
    (topology.nics, topology.other_interfaces) =
        if rdma.is_empty() { (others, rdma) } else { (rdma, others) };
}

fn bus_id(folder: &Folder) -> Option<BusId> {
    pci::real_path(folder).1.pop()
}

fn rdma_port(number: u8, folder: &Folder, interface: Option<String>, is_software: bool) -> Port {
    // These read like "4: ACTIVE".
    let named = |file| Some(folder.text(file)?.split_once(':')?.1.trim().to_owned());
    let rate = || {
        folder.text("rate")?.split(' ').next()?.parse().ok().filter(|rate: &f32| rate.is_normal())
    };
    let port = Port {
        number,
        state: named("state"),
        physical_state: named("phys_state"),
        link_layer: folder.text("link_layer"),
        gbit_s: None,
        interface: folder.text("gid_attrs/ndevs/0").or(interface),
    };
    // A software device's rate is a placeholder, as is that of a port without a link.
    let has_rate = !is_software && port.state.as_deref() != Some("DOWN");
    Port { gbit_s: rate().filter(|_| has_rate), ..port }
}

/// Absent for an interface that is not on PCI, such as a bridge or a VLAN.
fn interface(topology: &Topology, name: &str, folder: &Folder) -> Option<Nic> {
    let state = match folder.text("operstate").as_deref() {
        Some("up") => Some("ACTIVE"),
        Some("down" | "lowerlayerdown") => Some("DOWN"),
        _ => None,
    };
    let port = Port {
        number: 1,
        state: state.map(str::to_owned),
        link_layer: Some("Ethernet".to_owned()),
        gbit_s: folder
            .number::<u32>("speed")
            .filter(|mbit| *mbit > 0)
            .map(|mbit| mbit as f32 / 1000.0),
        interface: Some(name.to_owned()),
        ..Port::default()
    };
    Some(Nic {
        device: topology.place(name, Some(bus_id(folder)?)),
        is_rdma: Some(false),
        supports_gdr: Some(false),
        ports: vec![port],
        ..Nic::default()
    })
}
