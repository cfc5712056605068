//! What NVIDIA's driver adds to sysfs: the GPUs' order, generation and NVLinks.

use commprobe_topology::{BusId, Fabric, Gpu, LinkEnd, Topology};
use nvml_wrapper::Nvml;
use nvml_wrapper::error::NvmlError;

/// More than any GPU has.
const MAX_LINKS: u32 = 36;

pub fn load() -> Result<Nvml, NvmlError> {
    Nvml::builder().lib_path("libnvidia-ml.so.1".as_ref()).init()
}

pub fn add_to(topology: &mut Topology) {
    let nvml = match load() {
        Ok(nvml) => nvml,
        Err(error) => return log::debug!("NVML is not used: {error}"),
    };
    let handles = (0..nvml.device_count().unwrap_or(0)).filter_map(|index| {
        let handle = nvml.device_by_index(index).ok()?;
        Some((index, BusId::parse(&handle.pci_info().ok()?.bus_id)?, handle))
    });
    let handles: Vec<_> = handles.collect();
    if handles.is_empty() {
        return;
    }
    let in_sysfs = |bus_id| topology.gpus.iter().find(|gpu| gpu.device.bus_id == Some(bus_id));
    // In a container NVML lists only the GPUs that were passed in, while sysfs has them all.
    let end_at = |bus_id| match handles.iter().find(|handle| handle.1 == bus_id) {
        Some(handle) => Some(LinkEnd::Gpu(handle.0)),
        None if in_sysfs(bus_id).is_some() => None,
        None if topology.processor.arch.as_deref() == Some("ppc64") => Some(LinkEnd::Cpu),
        None => Some(LinkEnd::Switch),
    };
    let gpus = handles.iter().map(|(index, bus_id, handle)| {
        let known = in_sysfs(*bus_id).cloned().unwrap_or_default();
        let capability = handle.cuda_compute_capability().ok();
        let mut gpu = Gpu {
            model: handle.name().ok().or(known.model),
            uuid: handle.uuid().ok().or(known.uuid),
            minor: handle.minor_number().ok().or(known.minor),
            firmware: handle.vbios_version().ok().or(known.firmware),
            sm: capability
                .and_then(|version| u32::try_from(version.major * 10 + version.minor).ok()),
            memory_node: known.memory_node,
            has_c2c: known.has_c2c,
            links: Some(Vec::new()),
            ..Gpu::numbered(*index, topology.place("", Some(*bus_id)))
        };
        for link in (0..MAX_LINKS).map(|number| handle.link_wrapper_for(number)) {
            let Ok(is_active) = link.is_active() else { continue };
            *gpu.inactive_links.get_or_insert(0) += u32::from(!is_active);
            // A switch that a virtual machine cannot see has no address.
            let peer = link.remote_pci_info().ok().and_then(|peer| BusId::parse(&peer.bus_id));
            if let Some(end) = peer.map_or(Some(LinkEnd::Switch), end_at).filter(|_| is_active) {
                gpu.add_links(Fabric::NvLink, end, 1);
            }
        }
        gpu
    });
    topology.gpus = gpus.collect();
}
