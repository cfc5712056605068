//! Fills in what the search needs and a source does not say.

use commprobe_topology::nccl::usable_nets;
use commprobe_topology::{Fabric, Gpu, Link, LinkEnd, Origin, Port, Processor, Topology};
use serde::Serialize;

use crate::Scenario;

/// What the user knows. It counts only where the source is silent.
#[derive(Clone, Copy, Debug, Default)]
pub struct Given {
    pub sm: Option<u32>,
    /// Of each GPU, to NVSwitches.
    pub nvlinks: Option<u32>,
    pub nic_gbit_s: Option<f32>,
    pub pcie: Option<Link>,
}

#[derive(Clone, Debug, PartialEq, Serialize)]
#[serde(tag = "kind", content = "value", rename_all = "kebab-case")]
pub enum Assumption {
    Sm(u32),
    Nvlinks(u32),
    NicGbitS(f32),
    Pcie(Link),
    /// The link between NUMA nodes is as wide as on the servers of the GPUs' time.
    Sockets,
    GpuDirect,
}

/// NVIDIA's PCI ids, with the compute capability and whether the board has NVSwitches.
const MODELS: [(u16, u32, bool); 14] = [
    (0x1db1, 70, false), // V100
    (0x1db5, 70, false),
    (0x1db8, 70, true),
    (0x1eb8, 75, false), // T4
    (0x20b0, 80, true),  // A100
    (0x20b2, 80, true),
    (0x20b5, 80, false),
    (0x20f1, 80, false),
    (0x2237, 86, false), // A10G
    (0x2330, 90, true),  // H100
    (0x2331, 90, false),
    (0x2335, 90, true),  // H200
    (0x26b9, 89, false), // L40S
    (0x2901, 100, true), // B200
];
/// Boards with NVSwitches have at least so many GPUs.
const SWITCHED_GPUS: usize = 8;

fn model(host: &Topology) -> Option<(u16, u32, bool)> {
    let device = host.pci_device(host.gpus.first()?.device.bus_id?)?.device?;
    MODELS.into_iter().find(|model| model.0 == device)
}

/// By its model, its NVLinks or its PCIe generation.
fn likely_sm(host: &Topology) -> u32 {
    let first = host.gpus.first();
    let slot = first.and_then(|gpu| host.pci_device(gpu.device.bus_id?)?.capable_link().gt_s);
    match (model(host), first.map_or(0, Gpu::link_count), slot) {
        (Some(model), ..) => model.1,
        (_, 13.., _) | (_, 0, Some(32.0..)) => 90,
        (_, 5..=6, _) => 70,
        _ => 80,
    }
}

impl Scenario {
    pub(crate) fn fill_in(&mut self, given: Given) {
        let Self { host, assumptions, .. } = self;
        let mut or_assume = |is_given: bool, assumption| {
            if !is_given && !assumptions.contains(&assumption) {
                assumptions.push(assumption);
            }
        };
        let stated_sm = host.gpus.iter().find_map(|gpu| gpu.sm);
        let sm = stated_sm.or(given.sm).unwrap_or_else(|| likely_sm(host));
        or_assume(stated_sm.or(given.sm).is_some() || model(host).is_some(), Assumption::Sm(sm));
        // Makers write files for their large boards, and leave the NVLinks to the driver.
        let has_switches = model(host).map_or(host.origin == Origin::NcclXml, |model| model.2);
        let nvlinks = given.nvlinks.unwrap_or(match sm {
            _ if !has_switches || host.gpus.len() < SWITCHED_GPUS => 0,
            90.. => 18,
            80.. => 12,
            _ => 6,
        });
        // A matrix shows every NVLink.
        let may_hide_links = host.origin != Origin::NvidiaSmi && host.gpus.len() > 1;
        for gpu in &mut host.gpus {
            gpu.sm = gpu.sm.or(Some(sm));
            if gpu.links.is_none() && may_hide_links {
                gpu.add_links(Fabric::NvLink, LinkEnd::Switch, nvlinks);
                or_assume(given.nvlinks.is_some(), Assumption::Nvlinks(nvlinks));
            }
        }

        let (gt_s, gbit_s, cpu_model) = match sm {
            90.. => (32.0, 400.0, 0x8f),
            80.. => (16.0, 200.0, 0x55),
            _ => (8.0, 100.0, 0x55),
        };
        // Elsewhere NCCL does not know such a link either, and has a figure of its own for it.
        let pcie = given.pcie.or((host.origin == Origin::NvidiaSmi).then_some(Link::default()));
        let pcie =
            pcie.map(|it| Link { gt_s: it.gt_s.or(Some(gt_s)), width: it.width.or(Some(16)) });
        for device in host.pci.iter_mut().filter(|device| !device.max_link.is_known()) {
            if let Some(pcie) = pcie {
                device.max_link = pcie;
                or_assume(given.pcie.is_some(), Assumption::Pcie(pcie));
            }
        }
        if host.processor.arch.is_none() && host.processor.vendor.is_none() {
            let vendor = Some("GenuineIntel".to_owned());
            host.processor = Processor {
                vendor,
                family: Some(6),
                model: Some(cpu_model),
                ..host.processor.clone()
            };
            let nodes = Vec::from_iter(host.devices().map(|device| device.numa_node));
            or_assume(nodes.iter().all(|node| *node == nodes[0]), Assumption::Sockets);
        }
        let gbit_s = given.nic_gbit_s.unwrap_or(gbit_s);
        for nic in host.nics.iter_mut().filter(|nic| nic.ports.is_empty()) {
            nic.ports.push(Port { number: 1, gbit_s: Some(gbit_s), ..Port::default() });
            or_assume(given.nic_gbit_s.is_some(), Assumption::NicGbitS(gbit_s));
        }
        let nets = usable_nets(host, &self.settings);
        or_assume(nets.iter().all(|net| net.first.supports_gdr.is_some()), Assumption::GpuDirect);
    }
}
