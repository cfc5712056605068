//! NCCL's and RCCL's topology XML: `NCCL_TOPO_FILE`, or what `NCCL_TOPO_DUMP_FILE` writes.

use anyhow::Result;
use commprobe_topology::cpu_list::CpuSet;
use commprobe_topology::{
    BusId, DEEPEST_PCI_TREE, Device, Fabric, Gpu, Link, LinkEnd, MAX_DEVICES, MAX_PCI_DEVICES, Nic,
    NumaNode, Origin, PciDevice, Port, Processor, Topology, hexadecimal,
};
use roxmltree::Node;

use crate::xml::{self, attribute, children, fault, flag, number};

pub fn read(text: &str) -> Result<Topology> {
    let text = xml::isolate(text, "system")?;
    let document = xml::parse(&text)?;
    let mut reading = Reading::default();
    reading.topology.origin = Origin::NcclXml;
    let mut cpus: Vec<_> = children(document.root_element(), "cpu").collect();
    let first = *cpus
        .first()
        .ok_or_else(|| fault(document.root_element(), "has no <cpu>, so it describes no host"))?;
    // A dump from several hosts joined by NVLink has them all.
    let hosts = std::collections::BTreeSet::from_iter(
        cpus.iter().filter_map(|cpu| cpu.attribute("host_hash")),
    );
    reading.topology.other_hosts = hosts.len().saturating_sub(1);
    let own = cpus.iter().find_map(|cpu| cpu.attribute("host_hash"));
    cpus.retain(|cpu| cpu.attribute("host_hash").is_none_or(|hash| Some(hash) == own));
    reading.topology.processor = Processor {
        arch: first.attribute("arch").map(str::to_owned),
        vendor: first.attribute("vendor").map(str::to_owned),
        family: number(first, "familyid")?,
        model: number(first, "modelid")?,
        is_virtual: None,
    };
    cpus.iter().try_for_each(|cpu| reading.cpu(*cpu))?;
    reading.finish()
}

#[derive(Default)]
struct Reading<'a> {
    topology: Topology,
    /// They are numbered once all are known.
    gpus: Vec<(BusId, Option<Node<'a, 'a>>)>,
}

impl<'a> Reading<'a> {
    fn cpu(&mut self, element: Node<'a, 'a>) -> Result<()> {
        let numa_node = number(element, "numaid")?;
        let cpus =
            attribute(element, "affinity", CpuSet::from_mask)?.filter(|cpus| !cpus.is_empty());
        if let Some(id) =
            numa_node.filter(|id| self.topology.nodes.iter().all(|node| node.id != *id))
        {
            self.topology.nodes.push(NumaNode { id, cpus: cpus.clone() });
        }
        let place = Device { numa_node, cpus, ..Device::default() };
        self.below(element, &place, 0)
    }

    fn below(&mut self, parent: Node<'a, 'a>, place: &Device, depth: usize) -> Result<()> {
        for child in parent.children() {
            match child.tag_name().name() {
                "pci" => self.pci(child, place, depth + 1)?,
                "nic" => children(child, "net").try_for_each(|net| self.net(net, place))?,
                _ => {}
            }
        }
        Ok(())
    }

    fn pci(&mut self, element: Node<'a, 'a>, above: &Device, depth: usize) -> Result<()> {
        let bus_id = attribute(element, "busid", BusId::parse)?
            .ok_or_else(|| fault(element, "has no busid"))?;
        if depth > DEEPEST_PCI_TREE || self.topology.pci.len() == MAX_PCI_DEVICES {
            let limits =
                format!("is past the limit of {MAX_PCI_DEVICES} devices, {DEEPEST_PCI_TREE} deep");
            return Err(fault(element, &limits));
        }
        let device = PciDevice {
            bus_id,
            parent: above.bus_id,
            numa_node: above.numa_node,
            local_cpus: above.cpus.clone(),
            class: attribute(element, "class", hexadecimal)?,
            vendor: attribute(element, "vendor", hexadecimal)?,
            device: attribute(element, "device", hexadecimal)?,
            subsystem_vendor: attribute(element, "subsystem_vendor", hexadecimal)?,
            subsystem_device: attribute(element, "subsystem_device", hexadecimal)?,
            max_link: Link::parse(element.attribute("link_speed"), element.attribute("link_width")),
            ..PciDevice::default()
        };
        let place = Device { name: bus_id.to_string(), bus_id: Some(bus_id), ..above.clone() };
        let gpu = children(element, "gpu").next();
        let has =
            |name| element.descendants().any(|inner| inner != element && inner.has_tag_name(name));
        // NCCL takes any display class for a GPU, since a file lists nothing else of that kind.
        if gpu.is_some() || device.is_gpu() || device.class.is_some_and(|class| class >> 16 == 3) {
            self.gpus.push((bus_id, gpu));
        } else if device.is_nic() && !has("net") {
            self.topology.nics.push(Nic { device: place.clone(), ..Nic::default() });
        } else if device.class.is_none() && !has("net") && !has("pci") {
            self.topology.unidentified.push(bus_id);
        }
        if self.topology.pci_device(bus_id).is_some() {
            return Err(fault(element, &format!("repeats the bus id {bus_id}")));
        }
        self.topology.pci.push(device);
        self.below(element, &place, depth)
    }

    fn net(&mut self, element: Node, place: &Device) -> Result<()> {
        let name = element.attribute("name").filter(|name| !name.is_empty()).unwrap_or(&place.name);
        if self.topology.nics.len() > MAX_DEVICES {
            return Err(fault(element, &format!("makes more than {MAX_DEVICES} NICs")));
        }
        // NCCL numbers a socket's port 0.
        let port: Option<u8> = number(element, "port")?;
        let megabits = number::<u32>(element, "speed")?.filter(|megabits| *megabits > 0);
        let own_port = Port {
            number: port.unwrap_or(1),
            gbit_s: megabits.map(|rate| rate as f32 / 1000.0),
            ..Port::default()
        };
        // A dump keeps the parts of a merged device beside it, without a number.
        let is_merged_away = !element.has_attribute("dev")
            && element
                .parent()
                .is_some_and(|nic| children(nic, "net").any(|net| net.has_attribute("dev")));
        match self.topology.nics.iter_mut().find(|nic| nic.device.name == name) {
            _ if is_merged_away => {}
            Some(nic) => nic.ports.push(own_port),
            None => self.topology.nics.push(Nic {
                device: Device { name: name.to_owned(), ..place.clone() },
                is_rdma: port.map(|port| port != 0),
                supports_gdr: flag(element, "gdr")?,
                ports: vec![own_port],
                ..Nic::default()
            }),
        }
        Ok(())
    }

    fn finish(mut self) -> Result<Topology> {
        self.gpus.sort_by_key(|gpu| gpu.0);
        let stated = self
            .gpus
            .iter()
            .map(|gpu| gpu.1.map_or(Ok(None), |element| number::<u32>(element, "dev")));
        let stated = stated.collect::<Result<Option<Vec<_>>>>()?;
        // Containers that see one GPU each all call it 0.
        let are_distinct = |indexes: &Vec<u32>| {
            indexes.iter().collect::<std::collections::BTreeSet<_>>().len() == indexes.len()
        };
        let indexes =
            stated.filter(are_distinct).unwrap_or_else(|| (0..self.gpus.len() as u32).collect());
        let index_of = |bus_id| Some(indexes[self.gpus.iter().position(|gpu| gpu.0 == bus_id)?]);
        let mut gpus = Vec::new();
        for ((bus_id, element), index) in self.gpus.iter().zip(&indexes) {
            let mut gpu = Gpu::numbered(*index, self.topology.place("", Some(*bus_id)));
            element.map(|element| describe(&mut gpu, element, index_of)).transpose()?;
            gpus.push(gpu);
        }
        gpus.sort_by_key(|gpu| gpu.index);
        self.topology.nodes.sort_by_key(|node| node.id);
        Ok(Topology { gpus, ..self.topology })
    }
}

fn describe(gpu: &mut Gpu, element: Node, index_of: impl Fn(BusId) -> Option<u32>) -> Result<()> {
    const NVSWITCH: u32 = 0x06_8000;
    const POWER_CPU: u32 = 0x06_8001;
    gpu.model = element.attribute("gcn").map(str::to_owned);
    // RCCL keeps a count of compute units there.
    gpu.sm = number(element, "sm")?.filter(|_| gpu.model.is_none());
    gpu.supports_gdr = flag(element, "gdr")?;
    gpu.has_c2c = children(element, "c2c").next().is_some();
    gpu.links = Some(Vec::new());
    for (name, fabric) in [("nvlink", Fabric::NvLink), ("xgmi", Fabric::Xgmi)] {
        for link in children(element, name) {
            let end = match attribute(link, "tclass", hexadecimal)? {
                Some(NVSWITCH) => Some(LinkEnd::Switch),
                Some(POWER_CPU) => Some(LinkEnd::Cpu),
                _ => link
                    .attribute("target")
                    .and_then(BusId::parse)
                    .and_then(&index_of)
                    .map(LinkEnd::Gpu),
            };
            let count = number(link, "count")?.unwrap_or(1);
            end.into_iter().for_each(|end| gpu.add_links(fabric, end, count));
        }
    }
    Ok(())
}
