//! The host as NCCL sees it when `NCCL_TOPO_FILE` is set.

use crate::{PciDevice, Topology};

impl Topology {
    /// The file says where the devices that it names sit, and the host supplies the rest.
    pub fn overlaid_with(&self, file: &Self) -> Self {
        let mut merged = self.clone();
        for node in file
            .nodes
            .iter()
            .filter(|node| node.cpus.is_some() || self.cpus_of_node(node.id).is_none())
        {
            merged.nodes.retain(|own| own.id != node.id);
            merged.nodes.push(node.clone());
        }
        merged.nodes.sort_by_key(|node| node.id);
        for stated in &file.pci {
            let own = self.pci_device(stated.bus_id).unwrap_or(stated);
            merged.pci.retain(|device| device.bus_id != stated.bus_id);
            merged.pci.push(PciDevice {
                parent: stated.parent,
                numa_node: stated.numa_node,
                port: None,
                host_bridge: None,
                max_link: Some(stated.max_link)
                    .filter(|link| link.is_known())
                    .unwrap_or(own.capable_link()),
                ..own.clone()
            });
        }
        let placed = merged.clone();
        let gpus = merged.gpus.iter_mut().map(|gpu| &mut gpu.device);
        let nics =
            merged.nics.iter_mut().chain(&mut merged.other_interfaces).map(|nic| &mut nic.device);
        for device in gpus.chain(nics).filter(|device| device.bus_id.is_some()) {
            *device = placed.place(&device.name, device.bus_id);
        }
        merged
    }
}
