//! The PCI tree and the NVSwitch that a matrix of classes implies.

use std::borrow::Cow;

use crate::{BusId, Class, Device, GpuLink, LinkEnd, Origin, PciDevice, Topology};

/// No GPU has more NVLinks, so a matrix that shows more in all is of a switch.
const MAX_NVLINKS: u32 = 18;
/// The numbers of nodes that a matrix does not name begin here.
const MADE_UP_NODES: usize = 1 << 16;

impl Topology {
    /// Where a matrix stands in for the tree, a tree with made-up addresses and unknown links.
    pub fn with_implied_tree(&self) -> Cow<'_, Self> {
        if self.origin != Origin::NvidiaSmi || !self.pci.is_empty() {
            return Cow::Borrowed(self);
        }
        let (mut host, devices) = (self.clone(), Vec::from_iter(self.devices()));
        let class = |a: &Device, b: &Device| self.stated.get(&a.name)?.get(&b.name).copied();
        // Each device's group goes by its first member.
        let groups = |within: Class| {
            let mut firsts = Vec::from_iter(0..devices.len());
            for (one, other) in
                (0..devices.len()).flat_map(|one| (0..one).map(move |other| (one, other)))
            {
                let is_near = class(devices[one], devices[other])
                    .is_some_and(|it| (Class::Pix..=within).contains(&it));
                let (low, high) = (firsts[one].min(firsts[other]), firsts[one].max(firsts[other]));
                if is_near && low != high {
                    firsts
                        .iter_mut()
                        .filter(|first| **first == high)
                        .for_each(|first| *first = low);
                }
            }
            firsts
        };
        let [near, switched, local] = [Class::Pix, Class::Pxb, Class::Node].map(groups);
        let placed = host
            .gpus
            .iter_mut()
            .map(|it| &mut it.device)
            .chain(host.nics.iter_mut().map(|it| &mut it.device));
        for (at, device) in placed.enumerate() {
            let together =
                |groups: &[usize]| groups.iter().filter(|first| **first == groups[at]).count();
            // NVLink hides the class between two GPUs, so their CPUs tell their node.
            let first = devices[local[at]];
            let alike = devices.iter().position(|it| it.cpus.is_some() && it.cpus == first.cpus);
            let numa_node =
                first.numa_node.or(Some((MADE_UP_NODES + alike.unwrap_or(local[at])) as u32));
            let way = [
                (together(&switched) > together(&near)).then_some((2, switched[at])),
                (together(&switched) > 1).then_some((1, near[at])),
                Some((0, at)),
            ];
            device.numa_node = numa_node;
            for (level, number) in way.into_iter().flatten() {
                let bus_id = BusId::made_up(level, number);
                if host.pci.iter().all(|known| known.bus_id != bus_id) {
                    host.pci.push(PciDevice {
                        bus_id,
                        parent: device.bus_id,
                        numa_node,
                        ..PciDevice::default()
                    });
                }
                device.bus_id = Some(bus_id);
            }
        }
        if self.hides_nvswitch() {
            for links in host.gpus.iter_mut().filter_map(|gpu| gpu.links.as_mut()) {
                let widest = links.iter().max_by_key(|link| link.count);
                *links =
                    Vec::from_iter(widest.map(|link| GpuLink { to: LinkEnd::Switch, ..*link }));
            }
        }
        Cow::Owned(host)
    }

    pub fn hides_nvswitch(&self) -> bool {
        self.origin == Origin::NvidiaSmi
            && self.gpus.iter().all(|gpu| gpu.link_count() > MAX_NVLINKS)
    }
}
