//! GPUs, with what NVIDIA's and AMD's kernel drivers say of them.

use commprobe_topology::pci::AMD;
use commprobe_topology::{BusId, Fabric, Gpu, LinkEnd, Topology};

use super::{Folder, field};

pub fn add_to(topology: &mut Topology, root: &Folder) {
    let devices = topology.pci.iter().filter(|device| device.is_gpu());
    let gpus = devices.zip(0..).map(|(device, index)| {
        let mut gpu = Gpu::numbered(index, topology.place("", Some(device.bus_id)));
        if device.vendor == Some(AMD) {
            let folder = root.join(format!("sys/bus/pci/devices/{}", device.bus_id));
            (gpu.model, gpu.firmware) = (folder.text("product_name"), folder.text("vbios_version"));
        } else {
            describe_nvidia(
                &mut gpu,
                &root.join(format!("proc/driver/nvidia/gpus/{}", device.bus_id)),
            );
            // On Arm, only a C2C link makes a GPU's memory a node.
            gpu.has_c2c =
                gpu.memory_node.is_some() && topology.processor.arch.as_deref() == Some("arm64");
        }
        gpu
    });
    topology.gpus = gpus.collect();
    add_xgmi(&mut topology.gpus, root);
}

fn describe_nvidia(gpu: &mut Gpu, driver: &Folder) {
    let information = driver.text("information").unwrap_or_default();
    // The driver writes question marks for what it has not yet asked the GPU.
    let known =
        |key| field(&information, key).filter(|value| !value.contains('?')).map(str::to_owned);
    (gpu.model, gpu.uuid, gpu.firmware) = (known("Model"), known("GPU UUID"), known("Video BIOS"));
    gpu.minor = known("Device Minor").and_then(|minor| minor.parse().ok());
    gpu.memory_node =
        driver.text("numa_status").and_then(|status| field(&status, "Node")?.parse().ok());
}

/// A value in one of amdkfd's `properties` files.
fn property(text: &str, key: &str) -> Option<u32> {
    text.lines().find_map(|line| line.strip_prefix(key)?.strip_prefix(' ')?.parse().ok())
}

fn add_xgmi(gpus: &mut [Gpu], root: &Folder) {
    const XGMI: u32 = 11;
    let folder = root.join("sys/class/kfd/kfd/topology/nodes");
    let nodes = folder.numbered::<u32>("").filter_map(|(number, node)| {
        let text = node.text("properties")?;
        let location = property(&text, "location_id")?;
        let (domain, bus, device) =
            (property(&text, "domain")?, location >> 8, location >> 3 & 0x1f);
        let bus_id = BusId::parse(&format!("{domain:x}:{bus:x}:{device:x}.{:x}", location & 7))?;
        Some((number, gpus.iter().position(|gpu| gpu.device.bus_id == Some(bus_id))?, node))
    });
    let nodes: Vec<_> = nodes.collect();
    for (_, own, node) in &nodes {
        gpus[*own].links = Some(Vec::new());
        let links = node
            .join("io_links")
            .entries()
            .into_iter()
            .filter_map(|link| link.1.text("properties"));
        for link in links.filter(|link| property(link, "type") == Some(XGMI)) {
            if let Some((_, peer, _)) =
                nodes.iter().find(|node| Some(node.0) == property(&link, "node_to"))
            {
                let end = LinkEnd::Gpu(gpus[*peer].index);
                gpus[*own].add_links(Fabric::Xgmi, end, 1);
            }
        }
    }
}
