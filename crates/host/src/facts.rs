//! Reads the settings and counters of a host that are no part of its topology.

use std::path::Path;

use commprobe_topology::facts::{HostFacts, RocePort};
use commprobe_topology::{Nic, Port, Topology};

use crate::sysfs::Folder;

pub fn read(root: &Path, topology: &Topology) -> HostFacts {
    let root = Folder(root.to_owned());
    let nics = topology.nics.iter().filter(|nic| nic.is_rdma == Some(true) && !nic.is_software);
    let ports = nics.flat_map(|nic| nic.ports.iter().map(move |port| (nic, port)));
    let roce = ports
        .filter(|(_, port)| port.is_usable() && port.link_layer.as_deref() == Some("Ethernet"));
    HostFacts {
        numa_balancing: root.number("proc/sys/kernel/numa_balancing"),
        roce_ports: roce.map(|(nic, port)| roce_port(&root, nic, port)).collect(),
    }
}

fn roce_port(root: &Folder, nic: &Nic, port: &Port) -> RocePort {
    let folder =
        root.join(format!("sys/class/infiniband/{}/ports/{}", nic.device.name, port.number));
    let counters = folder.join("hw_counters");
    let sum = |names: &[&str]| {
        names.iter().filter_map(|name| counters.number(name)).reduce(u64::saturating_add)
    };
    let interface = port.interface.as_ref().filter(|name| !name.contains('/'));
    let priorities =
        interface.map(|name| root.join(format!("sys/class/net/{name}/ecn/roce_rp/enable")));
    let switches = priorities.iter().flat_map(|folder| {
        (0..8).filter_map(|priority| folder.number::<u8>(&priority.to_string()))
    });
    RocePort {
        nic: nic.device.name.clone(),
        number: port.number,
        sent_packets: folder.number("counters/port_xmit_packets"),
        // Adaptive routing reorders packets on purpose, so `out_of_sequence` is left out.
        retransmissions: sum(&["packet_seq_err", "local_ack_timeout_err"]),
        congestion_notifications: sum(&["rp_cnp_handled", "rp_cnp_ignored"]),
        reacts_to_ecn: switches.max().map(|highest| highest != 0),
    }
}
