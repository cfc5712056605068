//! The PCI tree above every GPU and NIC.

use std::collections::BTreeMap;

use commprobe_topology::pci::NVIDIA;
use commprobe_topology::{BridgePort, BusId, Link, PciDevice, Topology};

use super::Folder;

const DEVICES: &str = "sys/bus/pci/devices";

pub fn add_to(topology: &mut Topology, root: &Folder) {
    let all = root.join(DEVICES);
    let functions = all.entries();
    let mut devices = BTreeMap::new();
    for (name, folder) in &functions {
        let Some(bus_id) = BusId::parse(name) else { continue };
        let kind = identity(root, bus_id);
        let mut next = Some(kind.bus_id)
            .filter(|_| kind.is_gpu() || kind.is_nic() || folder.has("infiniband"));
        while let Some(bus_id) = next.filter(|bus_id| !devices.contains_key(bus_id)) {
            let device = read(topology, root, bus_id);
            next = device.parent;
            devices.insert(bus_id, device);
        }
    }
    topology.pci = devices.into_values().collect();
    topology.pci_functions = all.0.is_dir().then_some(functions.len());
}

/// The host bridge and the functions on the way to a folder, the topmost first.
pub fn real_path(folder: &Folder) -> (Option<String>, Vec<BusId>) {
    let real = folder.0.canonicalize().unwrap_or_default();
    let (mut host_bridge, mut functions) = (None, Vec::new());
    for part in real.iter().filter_map(|part| part.to_str()) {
        match part.strip_prefix("pci").filter(|bridge| bridge.contains(':')) {
            Some(bridge) => (host_bridge, functions) = (Some(bridge.to_owned()), Vec::new()),
            None => functions.extend(BusId::parse(part)),
        }
    }
    (host_bridge, functions)
}

fn identity(root: &Folder, bus_id: BusId) -> PciDevice {
    let folder = root.join(DEVICES).join(bus_id.to_string());
    let by_driver = || root.has(&format!("proc/driver/nvidia/gpus/{bus_id}")).then_some(NVIDIA);
    PciDevice {
        bus_id,
        class: folder.hexadecimal("class"),
        vendor: folder.hexadecimal("vendor").or_else(by_driver),
        device: folder.hexadecimal("device"),
        ..PciDevice::default()
    }
}

fn read(topology: &Topology, root: &Folder, bus_id: BusId) -> PciDevice {
    let all = root.join(DEVICES);
    let folder = all.join(bus_id.to_string());
    let (host_bridge, functions) = real_path(&folder);
    let mut above = functions.into_iter().rev().skip(1);
    let port = above.next().map(|bus_id| {
        let folder = all.join(bus_id.to_string());
        let acs_redirects = folder.bytes("config").and_then(|config| acs_redirects(&config));
        BridgePort { bus_id, max_link: link(&folder, "max"), acs_redirects }
    });
    let local_cpus = folder.cpus("local_cpus", "local_cpulist").filter(|cpus| !cpus.is_empty());
    let node_of_cpus = || {
        let mut nodes = local_cpus.as_ref()?.iter().map(|cpu| topology.node_of_cpu(cpu));
        let first = nodes.next()?;
        first.filter(|_| nodes.all(|node| node == first))
    };
    PciDevice {
        parent: above.next(),
        port,
        host_bridge,
        // The file holds -1 where the kernel does not know, and that stays unknown.
        numa_node: if folder.has("numa_node") {
            folder.number("numa_node")
        } else {
            node_of_cpus()
        },
        local_cpus,
        subsystem_vendor: folder.hexadecimal("subsystem_vendor"),
        subsystem_device: folder.hexadecimal("subsystem_device"),
        link: link(&folder, "current"),
        max_link: link(&folder, "max"),
        is_virtual_function: folder.has("physfn"),
        iommu: folder.text("iommu_group/type"),
        ..identity(root, bus_id)
    }
}

fn link(folder: &Folder, which: &str) -> Link {
    let [speed, width] =
        ["speed", "width"].map(|what| folder.text(&format!("{which}_link_{what}")));
    Link::parse(speed.as_deref(), width.as_deref())
}

/// Whether a port redirects peer requests or completions. Without root, `config` is too short to say.
fn acs_redirects(config: &[u8]) -> Option<bool> {
    const FIRST_EXTENDED_CAPABILITY: usize = 0x100;
    const ACS: u16 = 0x000d;
    const CONTROL: usize = 6;
    const REDIRECTS: u16 = 0b1100;
    let word = |at: usize| Some(u16::from_le_bytes(*config.get(at..)?.first_chunk()?));
    // Conventional PCI has no extended capabilities.
    if config.len() == FIRST_EXTENDED_CAPABILITY {
        return Some(false);
    }
    let mut at = FIRST_EXTENDED_CAPABILITY;
    for _ in 0..config.len() / 4 {
        match (word(at)?, usize::from(word(at + 2)? >> 4) & !3) {
            (ACS, _) => return Some(word(at + CONTROL)? & REDIRECTS != 0),
            (u16::MAX, _) => return None,
            (_, 0) => return Some(false),
            (_, next) => at = next,
        }
    }
    None
}

#[cfg(test)]
mod tests {
    use super::acs_redirects;

    fn config(control: u8) -> Vec<u8> {
        let mut config = vec![0; 4096];
        config[0x100..0x104].copy_from_slice(&(0x148_u32 << 20 | 0x0001).to_le_bytes());
        config[0x148..0x150].copy_from_slice(&[0x0d, 0, 1, 0, 0x5f, 0, control, 0]);
        config
    }

    #[test]
    fn only_the_redirect_bits_count() {
        assert_eq!(acs_redirects(&config(0x1d)), Some(true));
        assert_eq!(acs_redirects(&config(0x11)), Some(false));
        assert_eq!(acs_redirects(&[0; 4096]), Some(false));
    }

    #[test]
    fn a_short_or_endless_list_is_unknown() {
        assert_eq!(acs_redirects(&config(0x1d)[..64]), None);
        let mut endless = config(0x1d);
        endless[0x100..0x104].copy_from_slice(&(0x100_u32 << 20 | 0x0001).to_le_bytes());
        assert_eq!(acs_redirects(&endless), None);
    }
}
