//! Groups and decodes PCIe errors, link changes, hot-plug events and IOMMU faults.

use std::collections::BTreeMap;

use commprobe_report::{DeviceEventKind, DeviceEvents, PcieSeverity, add};
use commprobe_topology::{BusId, Device, Topology};
use commprobe_trace::{DeviceChange, DeviceEvent, Timestamp};

use commprobe_report::PcieSeverity::{Corrected, Fatal, NonFatal};

const MAX_GROUPS: usize = 256;

/// The kernel's `AER_NONFATAL`, `AER_FATAL`, `AER_CORRECTABLE` and `DPC_FATAL`.
const SEVERITIES: [PcieSeverity; 4] = [NonFatal, Fatal, Corrected, Fatal];

/// The bits of PCIe's two error status registers.
const CORRECTABLE: &[(u32, &str)] = &[
    (0, "receiver error"),
    (6, "bad TLP"),
    (7, "bad DLLP"),
    (8, "replay number rollover"),
    (12, "replay timer timeout"),
    (13, "advisory non-fatal error"),
    (14, "corrected internal error"),
    (15, "header log overflow"),
];
const UNCORRECTABLE: &[(u32, &str)] = &[
    (4, "data link protocol error"),
    (5, "surprise down"),
    (12, "poisoned TLP"),
    (13, "flow control protocol error"),
    (14, "completion timeout"),
    (15, "completer abort"),
    (16, "unexpected completion"),
    (17, "receiver overflow"),
    (18, "malformed TLP"),
    (19, "ECRC error"),
    (20, "unsupported request"),
    (21, "ACS violation"),
    (22, "uncorrectable internal error"),
    (23, "multicast TLP blocked"),
    (24, "atomic operation blocked"),
    (25, "TLP prefix blocked"),
    (26, "poisoned TLP blocked"),
];

/// The kernel's `pci_bus_speed` numbers PCIe's generations from here.
const FIRST_PCIE_SPEED: u8 = 20;
const SPEEDS: [&str; 6] = ["2.5 GT/s", "5 GT/s", "8 GT/s", "16 GT/s", "32 GT/s", "64 GT/s"];
const HOT_PLUG_EVENTS: [&str; 4] = ["link up", "link down", "card present", "card not present"];

struct Group {
    first: DeviceEvent,
    last: Timestamp,
    count: u64,
}

#[derive(Default)]
pub struct Devices {
    groups: BTreeMap<(String, DeviceChange), Group>,
    pub unlisted: u64,
}

impl Devices {
    pub fn add(&mut self, event: &DeviceEvent) {
        let like = match event.change {
            DeviceChange::IommuFault { write, .. } => {
                DeviceChange::IommuFault { write, address: 0 }
            }
            other => other,
        };
        let (device, has_room) =
            (event.device.chars().take(64).collect(), self.groups.len() < MAX_GROUPS);
        let key: (String, _) = (device, like);
        match self.groups.get_mut(&key) {
            Some(group) => {
                (group.last, group.count) = (group.last.max(event.time), group.count + 1)
            }
            None if has_room => {
                let first = DeviceEvent { device: key.0.clone(), ..*event };
                self.groups.insert(key, Group { first, last: event.time, count: 1 });
            }
            None => add(&mut self.unlisted, 1),
        }
    }

    /// In the order in which they began.
    pub fn report(&self, topology: Option<&Topology>, start: Timestamp) -> Vec<DeviceEvents> {
        let entries = self.groups.values().map(|Group { first, last, count }| {
            let (kind, severity, status) = match first.change {
                DeviceChange::PcieError { severity, status } => (
                    DeviceEventKind::PcieError,
                    SEVERITIES.get(usize::from(severity)).copied(),
                    Some(status),
                ),
                DeviceChange::PcieLink { .. } => (DeviceEventKind::PcieLink, None, None),
                DeviceChange::HotPlug { .. } => (DeviceEventKind::HotPlug, None, None),
                DeviceChange::IommuFault { .. } => (DeviceEventKind::IommuFault, None, None),
            };
            let place = topology.zip(BusId::parse(&first.device));
            DeviceEvents {
                kind,
                device: first.device.clone(),
                affects: place.map(|(topology, at)| affected(topology, at)).unwrap_or_default(),
                severity,
                status,
                detail: detail(first.change, severity),
                count: *count,
                first_ns: first.time.since(start),
                last_ns: last.since(start),
            }
        });
        let mut entries: Vec<_> = entries.collect();
        entries.sort_by_key(|entry| entry.first_ns);
        entries
    }
}

fn affected(topology: &Topology, at: BusId) -> Vec<String> {
    let passes_through = |device: &&Device| {
        device.bus_id == Some(at)
            || topology.ancestry(device.bus_id).any(|pci| {
                pci.bus_id == at || pci.port.as_ref().is_some_and(|port| port.bus_id == at)
            })
    };
    let others = topology.other_interfaces.iter().take(MAX_GROUPS).map(|nic| &nic.device);
    topology
        .devices()
        .chain(others)
        .filter(passes_through)
        .map(|device| device.name.clone())
        .collect()
}

fn detail(change: DeviceChange, severity: Option<PcieSeverity>) -> String {
    match change {
        DeviceChange::PcieError { status, .. } => {
            let names = match severity {
                Some(Corrected) => CORRECTABLE,
                Some(_) => UNCORRECTABLE,
                None => &[],
            };
            let name = |bit| match names.iter().find(|known| known.0 == bit) {
                Some((_, name)) => (*name).to_owned(),
                None => format!("bit {bit}"),
            };
            (0..32).filter(|bit| status >> bit & 1 == 1).map(name).collect::<Vec<_>>().join(", ")
        }
        DeviceChange::PcieLink { speed, max_speed, width } => {
            let [speed, max_speed] = [speed, max_speed].map(|code| {
                let generation = code.wrapping_sub(FIRST_PCIE_SPEED);
                SPEEDS.get(usize::from(generation)).copied().unwrap_or("an unknown speed")
            });
            format!("x{width} at {speed}, of at most {max_speed}")
        }
        DeviceChange::HotPlug { event } => HOT_PLUG_EVENTS
            .get(event as usize)
            .map_or_else(|| format!("event {event}"), |name| (*name).to_owned()),
        DeviceChange::IommuFault { write, address } => {
            format!("{}, first at {address:#x}", if write { "write" } else { "read" })
        }
    }
}
