//! The physical path between two devices, classed as `nvidia-smi` does.

use std::collections::BTreeMap;
use std::fmt;

use serde::{Deserialize, Serialize};

use super::{BusId, Device, Fabric, GpuLink, Link, LinkEnd, Nic, Origin, PciDevice, Topology};

/// From near to far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(into = "String", try_from = "String")]
pub enum Class {
    /// That many bonded links.
    Linked(Fabric, u32),
    Pix,
    Pxb,
    Phb,
    Node,
    Sys,
}

/// By the names of both devices.
pub type StatedClasses = BTreeMap<String, BTreeMap<String, Class>>;

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Path {
    pub class: Option<Class>,
    /// The switches and NUMA nodes that it crosses, in order.
    pub via: Vec<String>,
    /// Absent unless every PCIe link on it is known.
    pub narrowest: Option<Narrowest>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Narrowest {
    /// The device at the link's lower end.
    pub above: BusId,
    #[serde(flatten)]
    pub link: Link,
    pub gb_s: f32,
}

/// Two ancestries, cut below the switch where they meet.
pub struct Meeting<'a> {
    pub sides: [Vec<&'a PciDevice>; 2],
    pub switch: Option<&'a PciDevice>,
}

impl<'a> Meeting<'a> {
    pub fn of(mut sides: [Vec<&'a PciDevice>; 2]) -> Self {
        let mut switch = None;
        while let [[_, .., a], [_, .., b]] = [&sides[0][..], &sides[1][..]]
            && a.bus_id == b.bus_id
        {
            switch = Some(*a);
            sides.iter_mut().for_each(|side| _ = side.pop());
        }
        Self { sides, switch }
    }

    /// Each of these devices has a link above it that the path uses.
    pub fn links(&self) -> impl Iterator<Item = &'a PciDevice> {
        self.sides[0].iter().chain(self.sides[1].iter().rev()).copied()
    }

    pub fn has_one_switch(&self) -> bool {
        self.switch.is_some() && self.sides.iter().all(|side| side.len() == 1)
    }
}

impl Topology {
    /// The best path, which between GPUs may be NVLink.
    pub fn path(&self, from: &Device, to: &Device) -> Path {
        let gpus = self.gpu(&from.name).zip(self.gpu(&to.name));
        match gpus.and_then(|(from, to)| from.links_between(to)) {
            Some(GpuLink { fabric, to, count }) => Path {
                class: Some(Class::Linked(fabric, count)),
                via: Vec::from_iter((to == LinkEnd::Switch).then(|| "NVSwitch".to_owned())),
                narrowest: None,
            },
            None => self.pci_path(from, to),
        }
    }

    pub fn meeting(&self, from: &Device, to: &Device) -> Meeting<'_> {
        Meeting::of([from, to].map(|device| self.ancestry(device.bus_id).collect()))
    }

    fn pci_path(&self, from: &Device, to: &Device) -> Path {
        if self.origin == Origin::NvidiaSmi {
            let class = self.stated.get(&from.name).and_then(|row| row.get(&to.name)).copied();
            return Path { class, ..Path::default() };
        }
        if from.bus_id.is_some() && from.bus_id.map(BusId::slot) == to.bus_id.map(BusId::slot) {
            return Path { class: Some(Class::Pix), ..Path::default() };
        }
        let meeting = self.meeting(from, to);
        let class = match meeting.switch {
            Some(_) if meeting.has_one_switch() => Some(Class::Pix),
            Some(_) => Some(Class::Pxb),
            None => self.class_through_host(from, to, &meeting),
        };
        let name = |switch: &&PciDevice| switch.bus_id.to_string();
        let mut via: Vec<_> = meeting.sides[0].iter().skip(1).map(name).collect();
        match meeting.switch {
            Some(switch) => via.push(name(&switch)),
            None => via.extend(
                [from, to].iter().filter_map(|end| Some(format!("NUMA {}", end.numa_node?))),
            ),
        }
        via.extend(meeting.sides[1].iter().skip(1).rev().map(name));
        via.dedup();
        Path { class, via, narrowest: narrowest(&meeting) }
    }

    fn class_through_host(&self, from: &Device, to: &Device, meeting: &Meeting) -> Option<Class> {
        let [from_bridge, to_bridge] = meeting
            .sides
            .each_ref()
            .map(|side| side.first().and_then(|pci| pci.host_bridge.as_ref()));
        let are_on_pci = meeting.sides.iter().all(|side| !side.is_empty());
        match from.numa_node.zip(to.numa_node) {
            Some((from, to)) if from != to => Some(Class::Sys),
            _ if from_bridge.is_some() && from_bridge == to_bridge => Some(Class::Phb),
            Some(_) => Some(Class::Node),
            None => (are_on_pci && self.cpu_nodes().count() == 1).then_some(Class::Node),
        }
    }

    /// The NICs of the nearest class that can carry traffic, and that class.
    pub fn nearest_nics(&self, gpu: &Device) -> Option<(Class, Vec<&Nic>)> {
        let usable = self.nics.iter().filter(|nic| nic.is_usable());
        let classed: Vec<_> =
            usable.filter_map(|nic| Some((self.path(gpu, &nic.device).class?, nic))).collect();
        let nearest = classed.iter().map(|pair| pair.0).min()?;
        Some((
            nearest,
            classed.iter().filter(|pair| pair.0 == nearest).map(|pair| pair.1).collect(),
        ))
    }
}

fn narrowest(meeting: &Meeting) -> Option<Narrowest> {
    let links = meeting.links().map(|device| {
        let link = device.working_link();
        Some(Narrowest { above: device.bus_id, link, gb_s: link.gb_s()? })
    });
    let links = links
        .collect::<Option<Vec<_>>>()
        .filter(|_| meeting.sides.iter().all(|side| !side.is_empty()))?;
    links.into_iter().min_by(|a, b| a.gb_s.total_cmp(&b.gb_s))
}

impl Class {
    const NAMED: [(&str, Self); 6] = [
        ("PIX", Self::Pix),
        ("PXB", Self::Pxb),
        ("PHB", Self::Phb),
        ("NODE", Self::Node),
        ("SYS", Self::Sys),
        // Old drivers' name.
        ("SOC", Self::Sys),
    ];

    pub fn parse(text: &str) -> Option<Self> {
        let linked =
            |prefix, fabric| Some(Self::Linked(fabric, text.strip_prefix(prefix)?.parse().ok()?));
        let named = Self::NAMED.iter().find(|pair| pair.0 == text).map(|pair| pair.1);
        named.or_else(|| linked("NV", Fabric::NvLink)).or_else(|| linked("XGMI", Fabric::Xgmi))
    }
}

impl fmt::Display for Class {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Linked(Fabric::NvLink, count) => write!(out, "NV{count}"),
            Self::Linked(Fabric::Xgmi, count) => write!(out, "XGMI{count}"),
            _ => out.write_str(
                Self::NAMED.iter().find(|pair| pair.1 == *self).map_or("", |pair| pair.0),
            ),
        }
    }
}

impl From<Class> for String {
    fn from(class: Class) -> Self {
        class.to_string()
    }
}

impl TryFrom<String> for Class {
    type Error = &'static str;

    fn try_from(text: String) -> Result<Self, Self::Error> {
        Self::parse(&text).ok_or("not a class of path")
    }
}
