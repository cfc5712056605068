//! `acs-redirect` and `iommu-translation`: what isolates devices also stands between them.

use commprobe_topology::{BusId, Device, Topology};

use super::symptom::Symptom;
use super::{Checkup, Machine, endpoints};
use crate::{Action, FindingKind, Severity, When};

pub fn check(checkup: &mut Checkup, machine: &Machine) {
    for device in endpoints(&machine.topology) {
        check_acs(checkup, machine, device);
        check_iommu(checkup, machine, device);
    }
}

/// The devices whose links lie between this one and a peer under a common switch. Peers that
/// NVLink joins do not use those links.
fn links_to_peers(topology: &Topology, device: &Device) -> Vec<BusId> {
    let own = topology.gpu(&device.name);
    let is_peer = |other: &&Device| match (own, topology.gpu(&other.name)) {
        (Some(own), Some(other)) => own.index != other.index && own.links_between(other).is_none(),
        (own, other) => own.is_some() || other.is_some(),
    };
    let meetings = endpoints(topology).filter(is_peer).map(|peer| topology.meeting(device, peer));
    let switched = meetings.filter(|meeting| meeting.switch.is_some());
    switched.flat_map(|meeting| meeting.sides[0].clone()).map(|pci| pci.bus_id).collect()
}

fn check_acs(checkup: &mut Checkup, machine: &Machine, device: &Device) {
    let in_the_way = links_to_peers(&machine.topology, device);
    let links = machine.topology.ancestry(device.bus_id);
    for (below, port) in links.filter_map(|pci| Some((pci.bus_id, pci.port.as_ref()?))) {
        let (severity, effect) = match port.acs_redirects {
            Some(false) => continue,
            None if machine.is_live => {
                let why = "only root can read a PCIe port's ACS setting";
                checkup.skip(&[FindingKind::AcsRedirect], why, Some("run `sudo commprobe doctor`"));
                continue;
            }
            None => {
                let why = "the PCIe ports' ACS settings were not copied";
                checkup.skip(&[FindingKind::AcsRedirect], why, Some("make the copy as root"));
                continue;
            }
            Some(true) if !in_the_way.contains(&below) => (
                Severity::Info,
                "No GPU's traffic would turn below that port, so collectives lose nothing by it.",
            ),
            Some(true) if machine.is_virtual() => (
                Severity::Info,
                "In a virtual machine the hypervisor decides the real path, and usually needs ACS.",
            ),
            Some(true) => (
                Severity::Warning,
                "Traffic with a peer on the same switch goes up through the root complex, which \
                 slows GPUDirect or hangs it.",
            ),
        };
        let evidence = format!("ACS redirection is on at a PCIe port above. {effect}");
        let command = |all: &str| {
            Action::run(format!(
                "for port in {all}; do sudo setpci -s $port ECAP_ACS+6.w=0:c; done"
            ))
        };
        let subject = machine.subject(Some(&device.name));
        let symptom = Symptom::new(FindingKind::AcsRedirect, severity, subject, evidence)
            .detail(format!("port {}", port.bus_id))
            .operand(port.bus_id)
            .alias(port.bus_id)
            .involving(device)
            .fix_for_all(
                if severity == Severity::Info { When::IfWanted } else { When::Now },
                command,
            )
            .fix(When::AtBoot, "run that again, or turn ACS off in the firmware's setup")
            .risk(
                "It gives up device isolation: one device can then write to another past the \
                 IOMMU. Keep ACS where devices are passed to virtual machines, and change it only \
                 while no job runs and the IOMMU does not translate.",
            );
        checkup.raise(symptom);
    }
}

fn check_iommu(checkup: &mut Checkup, machine: &Machine, device: &Device) {
    let topology = &machine.topology;
    let Some(pci) = device.bus_id.and_then(|bus_id| topology.pci_device(bus_id)) else { return };
    let Some(kind) = pci.iommu.as_ref().filter(|kind| kind.starts_with("DMA")) else { return };
    let is_arm = topology.processor.arch.as_deref() == Some("arm64");
    let (severity, effect) = if topology.gpus.is_empty() {
        (Severity::Info, "That slows memory registration, and each miss in its cache.")
    } else if is_arm || machine.is_virtual() {
        (Severity::Info, "This kind of host may be meant to run so: see its maker's guide.")
    } else {
        (Severity::Warning, "That takes peer-to-peer traffic through the root complex.")
    };
    let evidence = format!("the IOMMU translates every DMA address. {effect}");
    let parameter = if is_arm { "iommu.passthrough=1" } else { "iommu=pt" };
    let subject = machine.subject(Some(&device.name));
    let symptom = Symptom::new(FindingKind::IommuTranslation, severity, subject, evidence)
        .detail(format!("group type {kind}"))
        .involving(device)
        .fix(When::AtBoot, format!("add `{parameter}` to the kernel's command line"))
        .risk("The host's own devices can then reach all of its memory. It needs a reboot.");
    checkup.raise(symptom);
}
