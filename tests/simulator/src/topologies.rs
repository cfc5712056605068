//! Seeded, made-up hosts with GPUs and NICs.

use commprobe_topology::{
    BusId, Device, Fabric, Gpu, Link, LinkEnd, Nic, NumaNode, Origin, PciDevice, Port, Processor,
    Topology,
};
use fastrand::Rng;

/// How many NVLinks join two GPUs of the eight in a hybrid cube mesh, by the bits in which their numbers differ.
const CUBE_MESH: [u32; 8] = [0, 1, 1, 2, 2, 0, 0, 0];

struct Builder {
    random: Rng,
    host: Topology,
    gt_s: f32,
}

/// One to eight GPUs on PCIe alone, in pairs, in a mesh or on NVSwitches, with NICs of any number, rate and place.
pub fn random(seed: u64) -> Topology {
    let mut random = Rng::with_seed(seed);
    let (sm, gt_s, gbit_s) = pick(
        &mut random,
        &[
            (70, 8.0, 100.0),
            (80, 16.0, 200.0),
            (80, 16.0, 100.0),
            (86, 16.0, 100.0),
            (90, 32.0, 400.0),
            (100, 32.0, 400.0),
        ],
    );
    let (vendor, model) = pick(
        &mut random,
        &[
            ("GenuineIntel", 79),
            ("GenuineIntel", 85),
            ("GenuineIntel", 143),
            ("GenuineIntel", 207),
            ("AuthenticAMD", 1),
            ("AuthenticAMD", 17),
        ],
    );
    let (arch, vendor) = (Some("x86_64".to_owned()), Some(vendor.to_owned()));
    let processor =
        Processor { arch, vendor, family: Some(6), model: Some(model), is_virtual: None };
    let gpus = pick(&mut random, &[1, 2, 3, 4, 4, 5, 6, 7, 8, 8, 8, 8]);
    let (nodes, per_switch) =
        (pick(&mut random, &[1, 2, 2, 4]), pick(&mut random, &[0, 1, 2, 2, 4]));
    let (nic_chance, has_gdr, is_deep) =
        (pick(&mut random, &[0.2, 0.5, 0.9, 1.0]), random.f32() < 0.85, random.f32() < 0.25);
    let host = Topology { origin: Origin::NcclXml, processor, ..Topology::default() };
    let mut builder = Builder { random, host, gt_s };
    for node in 0..nodes {
        builder.host.nodes.push(NumaNode { id: node, cpus: None });
        let members = Vec::from_iter((0..gpus).filter(|gpu| gpu * nodes / gpus == node));
        for group in members.chunks(per_switch.max(1)) {
            let top = (per_switch > 0).then(|| builder.add(node, None, 0x06_0400).bus_id).flatten();
            for index in group {
                let parent = if is_deep && top.is_some() {
                    builder.add(node, top, 0x06_0400).bus_id
                } else {
                    top
                };
                let gpu = Gpu::numbered(*index, builder.add(node, parent, 0x03_0200));
                builder.host.gpus.push(Gpu {
                    sm: Some(sm),
                    supports_gdr: Some(true),
                    links: Some(Vec::new()),
                    ..gpu
                });
                let is_last_chance = index + 1 == gpus && builder.host.nics.is_empty();
                if builder.random.f32() < nic_chance || is_last_chance {
                    let parent = parent.filter(|_| builder.random.f32() < 0.9);
                    builder.add_nic(node, parent, gbit_s, has_gdr);
                }
            }
        }
    }
    builder.add_nvlinks(sm);
    builder.host
}

fn pick<T: Copy>(random: &mut Rng, all: &[T]) -> T {
    all[random.usize(..all.len())]
}

impl Builder {
    fn add(&mut self, node: u32, parent: Option<BusId>, class: u32) -> Device {
        let bus_id = BusId::from_number((self.host.pci.len() as u64 + 1) << 12).unwrap_or_default();
        let width = if self.random.f32() < 0.06 { 8 } else { 16 };
        let max_link = Link { gt_s: Some(self.gt_s), width: Some(width) };
        let (numa_node, class) = (Some(node), Some(class));
        self.host.pci.push(PciDevice {
            bus_id,
            parent,
            numa_node,
            class,
            max_link,
            ..PciDevice::default()
        });
        Device { bus_id: Some(bus_id), numa_node, ..Device::default() }
    }

    fn add_nic(&mut self, node: u32, parent: Option<BusId>, usual_gbit_s: f32, has_gdr: bool) {
        let device = Device {
            name: format!("ib{}", self.host.nics.len()),
            ..self.add(node, parent, 0x02_0700)
        };
        let gbit_s =
            Some(usual_gbit_s * pick(&mut self.random, &[1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.5, 0.25]));
        let ports = vec![Port { number: 1, gbit_s, ..Port::default() }];
        self.host.nics.push(Nic {
            device,
            is_rdma: Some(true),
            supports_gdr: Some(has_gdr),
            ports,
            ..Nic::default()
        });
    }

    fn add_nvlinks(&mut self, sm: u32) {
        let (all, kind) = (
            match sm {
                ..80 => 6,
                86 => 4,
                80..90 => 12,
                _ => 18,
            },
            self.random.u32(..6),
        );
        let gpus = self.host.gpus.len() as u32;
        for gpu in &mut self.host.gpus {
            let own = gpu.index;
            if kind >= 4 {
                gpu.add_links(Fabric::NvLink, LinkEnd::Switch, all);
            }
            for other in (0..gpus).filter(|other| *other != own) {
                let count = match kind {
                    1 if own ^ other == 1 => all,
                    2 if own / 4 == other / 4 => all / 3,
                    3 => CUBE_MESH[(own ^ other) as usize],
                    _ => 0,
                };
                gpu.add_links(Fabric::NvLink, LinkEnd::Gpu(other), count);
            }
        }
    }
}
