//! Finds the hosts that differ from the rest, or from one that is known to be good.

use std::collections::BTreeMap;

use serde::Serialize;

use super::{BusId, Class, Device, Nic, Topology, natural_order};

/// In the order in which they explain one another.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Aspect {
    Inventory,
    Slot,
    RailMismatch,
    PcieLink,
    Nvlink,
    PortState,
    PortRate,
    Firmware,
}

#[derive(Debug, PartialEq, Serialize)]
pub struct Difference {
    pub host: String,
    pub aspect: Aspect,
    pub subject: String,
    pub found: String,
    /// Absent where no value has more hosts than every other.
    pub expected: Option<String>,
}

/// What a source does not say is not in here, and so is never a difference.
#[derive(Default)]
struct Facts(BTreeMap<(Aspect, String), String>);

impl Facts {
    fn add(&mut self, aspect: Aspect, subject: String, value: Option<impl ToString>) {
        self.0.extend(value.map(|value| ((aspect, subject), value.to_string())));
    }

    fn of(host: &Topology) -> Self {
        let mut facts = Self::default();
        // Bus ids cannot be compared with names.
        let are_nameless = host.nics.iter().any(|nic| BusId::parse(&nic.device.name).is_some());
        let nics = if are_nameless { "NICs by bus id" } else { "NICs" };
        if host.unidentified.is_empty() {
            facts.add(Aspect::Inventory, "GPUs".to_owned(), Some(host.gpus.len()));
            facts.add(Aspect::Inventory, nics.to_owned(), Some(names(host.nics.iter())));
        }
        host.devices().for_each(|device| facts.add_place(host, device));
        for bus_id in &host.unidentified {
            facts.add_place(host, &host.place(&bus_id.to_string(), Some(*bus_id)));
        }
        for gpu in &host.gpus {
            let name = &gpu.device.name;
            facts.add(
                Aspect::RailMismatch,
                format!("{name}'s nearest {nics}"),
                rail(host, &gpu.device),
            );
            let linked = |peer| gpu.links_between(peer).filter(|_| peer.index != gpu.index);
            let links = host
                .gpus
                .iter()
                .filter_map(|peer| Some(format!("{}×{}", peer.device.name, linked(peer)?.count)));
            let links = Some(links.collect::<Vec<_>>().join(" ")).filter(|links| !links.is_empty());
            let links = gpu.links.as_ref().map(|_| links.unwrap_or("none".to_owned()));
            facts.add(Aspect::Nvlink, format!("{name}'s links"), links);
            facts.add(Aspect::Inventory, format!("{name}'s model"), gpu.model.as_ref());
            facts.add(Aspect::Firmware, format!("{name}'s firmware"), gpu.firmware.as_ref());
        }
        for nic in &host.nics {
            let name = &nic.device.name;
            facts.add(Aspect::Firmware, format!("{name}'s firmware"), nic.firmware.as_ref());
            for port in &nic.ports {
                let rate = port.gbit_s.map(|rate| format!("{rate} Gb/s"));
                facts.add(
                    Aspect::PortState,
                    format!("{name}:{}'s state", port.number),
                    port.state.as_ref(),
                );
                facts.add(Aspect::PortRate, format!("{name}:{}'s rate", port.number), rate);
            }
        }
        facts
    }

    fn add_place(&mut self, host: &Topology, device: &Device) {
        let name = &device.name;
        self.add(Aspect::Slot, format!("{name}'s slot"), device.bus_id);
        self.add(Aspect::Slot, format!("{name}'s NUMA node"), device.numa_node);
        if let Some(pci) = host.ancestry(device.bus_id).next() {
            let link = pci.working_link();
            self.add(Aspect::PcieLink, format!("{name}'s PCIe link"), link.gb_s().map(|_| link));
        }
    }
}

fn names<'a>(nics: impl Iterator<Item = &'a Nic>) -> String {
    let mut names: Vec<_> = nics.map(|nic| nic.device.name.as_str()).collect();
    names.sort_by_cached_key(|name| natural_order(name));
    if names.is_empty() { "none".to_owned() } else { names.join(",") }
}

/// By wiring alone: a port that is down is a difference of its own.
fn rail(host: &Topology, gpu: &Device) -> Option<String> {
    // NCCL's XML cannot tell these two apart.
    let class = |nic: &Nic| {
        host.path(gpu, &nic.device)
            .class
            .map(|class| if class == Class::Phb { Class::Node } else { class })
    };
    let nearest = host.nics.iter().filter_map(class).min()?;
    Some(format!(
        "{} ({nearest})",
        names(host.nics.iter().filter(|nic| class(nic) == Some(nearest)))
    ))
}

/// The differences by host, in the order given.
pub fn compare(hosts: &[(String, Topology)], expected: Option<&Topology>) -> Vec<Difference> {
    let facts: Vec<_> = hosts.iter().map(|host| Facts::of(&host.1)).collect();
    let mut tallies: BTreeMap<_, BTreeMap<&String, usize>> = BTreeMap::new();
    let expected = expected.map(Facts::of);
    for (key, value) in
        expected.as_ref().map_or(&facts[..], std::slice::from_ref).iter().flat_map(|facts| &facts.0)
    {
        *tallies.entry(key).or_default().entry(value).or_default() += 1;
    }
    let mut differences = Vec::new();
    for ((host, _), facts) in hosts.iter().zip(&facts) {
        for (key, found) in &facts.0 {
            let Some(tally) = tallies.get(key) else { continue };
            let mut commonest = tally
                .iter()
                .filter(|pair| Some(pair.1) == tally.values().max())
                .map(|pair| *pair.0);
            let usual = commonest.next().filter(|_| commonest.next().is_none());
            if usual != Some(found) {
                let (aspect, subject) = key.clone();
                differences.push(Difference {
                    host: host.clone(),
                    aspect,
                    subject,
                    found: found.clone(),
                    expected: usual.cloned(),
                });
            }
        }
    }
    differences
}
