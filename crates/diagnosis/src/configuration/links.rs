//! `link-downgrade`: a PCIe link or a port that runs below what it can do.

use commprobe_channels::Change;
use commprobe_topology::{Device, Nic, PciDevice, Port, Topology};

use super::symptom::Symptom;
use super::{Checkup, Machine, commonest, endpoints, rdma_nics};
use crate::wording::word;
use crate::{Action, FindingKind, Severity, When};

pub fn check(checkup: &mut Checkup, machine: &Machine) {
    let topology = &machine.topology;
    rdma_nics(topology).for_each(|nic| check_port_rates(checkup, machine, nic));
    for device in endpoints(topology) {
        if machine.is_virtual() {
            let why = "a virtual machine's PCIe links report made-up speeds";
            return checkup.skip(
                &[FindingKind::LinkDowngrade],
                why,
                Some("run doctor on the hypervisor"),
            );
        }
        for pci in topology.ancestry(device.bus_id).filter(|pci| !pci.is_virtual_function) {
            check_pcie(checkup, machine, device, pci);
        }
    }
}

fn is_below<T: PartialOrd>(trained: Option<T>, capable: Option<T>) -> bool {
    trained.zip(capable).is_some_and(|(trained, capable)| trained < capable)
}

/// Whether the same kind of device, in the same kind of slot, has its whole link.
fn has_healthy_twin(topology: &Topology, pci: &PciDevice, is_narrow: bool) -> bool {
    let kind = |pci: &PciDevice| (pci.vendor, pci.device, pci.capable_link());
    let is_whole = |twin: &PciDevice| match is_narrow {
        true => twin.link.width == twin.capable_link().width,
        false => twin.link == twin.capable_link(),
    };
    topology
        .pci
        .iter()
        .any(|twin| twin.device.is_some() && kind(twin) == kind(pci) && is_whole(twin))
}

fn check_pcie(checkup: &mut Checkup, machine: &Machine, device: &Device, pci: &PciDevice) {
    let topology = &machine.topology;
    // Without the port's limits, a small slot looks like a fault.
    let Some(port) = &pci.port else { return };
    if !(port.max_link.is_known() && pci.link.is_known()) {
        return checkup.skip(
            &[FindingKind::LinkDowngrade],
            "sysfs does not give every PCIe link's state",
            None,
        );
    }
    let (nic, capable) = (topology.nic(&device.name), pci.capable_link());
    let is_narrow = is_below(pci.link.width, port.max_link.width.and(capable.width));
    // An idle GPU lowers its link's speed, and that of a switch on its own board.
    let is_slow = nic.is_some() && is_below(pci.link.gt_s, port.max_link.gt_s.and(capable.gt_s));
    let is_own_link = device.bus_id == Some(pci.bus_id);
    if !is_narrow && !is_slow {
        return nic
            .filter(|_| is_own_link)
            .map_or((), |nic| check_slot(checkup, machine, nic, pci));
    }
    // Identical switches are often wired differently, so a twin proves nothing about one.
    let (severity, note) = if nic.is_some_and(|nic| !machine.may_use(nic)) {
        (Severity::Info, " No job would use this NIC.")
    } else if is_own_link && has_healthy_twin(topology, pci, is_narrow) && serves_gpu(topology, nic)
    {
        (Severity::Critical, " The same model has its whole link elsewhere in this host.")
    } else {
        (Severity::Warning, "")
    };
    let what = if is_own_link { "the PCIe link" } else { "the link of a PCIe switch above" };
    let trained = if is_slow { pci.link } else { pci.working_link() };
    let (trained, capable) = match nic {
        Some(_) => (trained.to_string(), capable.to_string()),
        None => {
            let lanes = |width: Option<u8>| format!("x{}", width.unwrap_or_default());
            (lanes(trained.width), lanes(capable.width))
        }
    };
    let evidence = format!("{what} trained to {trained}, and both ends can do {capable}.{note}");
    let subject = machine.subject(Some(&device.name));
    let symptom = Symptom::new(FindingKind::LinkDowngrade, severity, subject, evidence)
        .detail(pci.bus_id.to_string())
        .operand(pci.bus_id)
        .alias(pci.bus_id)
        .mended_by(Some(Change::Retrained(pci.bus_id, false)))
        .involving(device)
        .fix_for_all(When::Check, |all| {
            Action::run(format!("for id in {all}; do sudo lspci -vvs $id | grep Lnk; done"))
        })
        .fix(
            When::Repair,
            "power-cycle the host. If it stays, reseat or replace the card or its riser",
        )
        .risk("It ends every job on the host.");
    checkup.raise(symptom);
}

/// A NIC for storage or management is often the same model in a lesser slot.
fn serves_gpu(topology: &Topology, nic: Option<&Nic>) -> bool {
    let is_nearest = |nic: &Nic| {
        let mut nearest = topology.gpus.iter().filter_map(|gpu| topology.nearest_nics(&gpu.device));
        nearest.any(|(_, nics)| nics.iter().any(|near| near.device == nic.device))
    };
    nic.is_none_or(is_nearest)
}

/// A healthy link can still be too small, in a slot that is older or narrower than the card.
fn check_slot(checkup: &mut Checkup, machine: &Machine, nic: &Nic, pci: &PciDevice) {
    let fastest = nic.ports.iter().filter_map(|port| port.gbit_s).reduce(f32::max);
    let (Some(gbit_s), Some(gb_s)) = (fastest, pci.link.gb_s()) else { return };
    if machine.may_use(nic) && gb_s * 8.0 < gbit_s && is_below(Some(gb_s), pci.max_link.gb_s()) {
        let evidence = format!(
            "the slot gives {} to a card that can do {}: a nominal {:.0} Gb/s for a port of {gbit_s}.",
            pci.link,
            pci.max_link,
            gb_s * 8.0
        );
        let subject = machine.subject(Some(&nic.device.name));
        let symptom = Symptom::new(FindingKind::LinkDowngrade, Severity::Info, subject, evidence)
            .involving(&nic.device)
            .mended_by(Some(Change::Retrained(pci.bus_id, true)))
            .fix(
                When::Repair,
                format!("move the card to a slot of {}, if there is one", pci.max_link),
            );
        checkup.raise(symptom);
    }
}

fn check_port_rates(checkup: &mut Checkup, machine: &Machine, nic: &Nic) {
    let topology = &machine.topology;
    let model = |nic: &Nic| topology.pci_device(nic.device.bus_id?)?.device;
    let rate = |port: &Port| port.gbit_s.filter(|_| port.is_usable()).map(|rate| rate as u32);
    if model(nic).is_none() || !machine.may_use(nic) || !serves_gpu(topology, Some(nic)) {
        return;
    }
    for port in &nic.ports {
        let twins = rdma_nics(topology).filter(|twin| model(twin) == model(nic));
        let ports = twins.flat_map(|twin| &twin.ports);
        let rates: Vec<_> =
            ports.filter(|twin| twin.link_layer == port.link_layer).filter_map(rate).collect();
        let (Some(own), Some((usual, count))) = (rate(port), commonest(&rates)) else { continue };
        if own < *usual && count * 2 > rates.len() {
            let evidence =
                format!("the port runs at {own} Gb/s, and {count} others of its model at {usual}.");
            let subject = machine.subject(Some(&nic.device.name));
            let symptom =
                Symptom::new(FindingKind::LinkDowngrade, Severity::Warning, subject, evidence)
                    .detail(format!("port {}", port.number))
                    .operand(word(&nic.device.name))
                    .mended_by(Some(Change::PortUp(
                        nic.device.name.clone(),
                        port.number,
                        *usual as f32,
                    )))
                    .involving(&nic.device)
                    .fix_for_all(When::Check, |all| {
                        Action::run(format!("for nic in {all}; do ibv_devinfo -v -d $nic; done"))
                    })
                    .fix(
                        When::Repair,
                        "reseat or replace the cable, and compare the switch port's speed",
                    );
            checkup.raise(symptom);
        }
    }
}
