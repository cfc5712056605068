//! `port-down` and `roce-congestion`.

use commprobe_channels::Change;
use commprobe_topology::facts::{HostFacts, RocePort};
use commprobe_topology::nccl::Settings;
use commprobe_topology::{Class, Nic, Port, Topology};

use super::symptom::Symptom;
use super::{Checkup, Machine, commonest, rdma_nics};
use crate::wording::{plain, word};
use crate::{Action, FindingKind, Severity, When};

/// Fewer events than this say nothing, whatever their share.
const FEWEST_EVENTS: u64 = 1000;
/// One retransmission in this many packets already stalls a collective.
const PACKETS_PER_LOSS: u64 = 100_000;
const PACKETS_PER_NOTIFICATION: u64 = 100;

pub fn check_states(checkup: &mut Checkup, machine: &Machine) {
    for nic in rdma_nics(&machine.topology).filter(|nic| nic.device.bus_id.is_some()) {
        for port in nic.ports.iter().filter(|port| !port.is_usable()) {
            checkup.raise(port_down(machine, nic, port));
        }
    }
}

pub fn check_counters(checkup: &mut Checkup, machine: &Machine, facts: &HostFacts) {
    for port in &facts.roce_ports {
        if let Some(nic) = machine.topology.nic(&port.nic).filter(|nic| machine.may_use(nic)) {
            check_roce(checkup, machine, nic, port);
        }
    }
}

/// Whether `NCCL_IB_HCA` asks for this very port. A prefix such as `mlx5` asks for none in particular.
fn is_named(settings: &Settings, nic: &Nic, port: &Port) -> bool {
    let list = settings.get("NCCL_IB_HCA").filter(|list| !list.starts_with('^'));
    let with_port = format!("{}:{}", nic.device.name, port.number);
    let mut entries = list.unwrap_or_default().trim_start_matches('=').split(',');
    !settings.is_on("NCCL_IB_DISABLE")
        && entries.any(|entry| entry == with_port || entry == nic.device.name && !nic.is_usable())
}

/// Whether a GPU on its switch is left without a NIC as near, while other NICs work.
fn strands_a_gpu(topology: &Topology, nic: &Nic) -> bool {
    topology.gpus.iter().any(|gpu| {
        let own = topology.path(&gpu.device, &nic.device).class.filter(|own| *own <= Class::Pxb);
        let nearest = topology.nearest_nics(&gpu.device).map(|nearest| nearest.0);
        own.is_some() && nearest.is_some_and(|nearest| nearest > Class::Pxb)
    })
}

/// A port that is down does not show its own rate.
fn usual_gbit_s(topology: &Topology, port: &Port) -> Option<f32> {
    let twins = rdma_nics(topology)
        .flat_map(|nic| &nic.ports)
        .filter(|it| it.is_usable() && it.link_layer == port.link_layer);
    commonest(twins.filter_map(|twin| Some(twin.gbit_s? as u32))).map(|(rate, _)| rate as f32)
}

fn port_down(machine: &Machine, nic: &Nic, port: &Port) -> Symptom {
    let name = &nic.device.name;
    let is_allowed = machine.settings().any(|all| all.allows("NCCL_IB_HCA", name, port.number));
    let (severity, effect) = if machine.settings().any(|settings| is_named(settings, nic, port)) {
        (Severity::Critical, "NCCL_IB_HCA names it, and NCCL goes on without it.")
    } else if is_allowed && strands_a_gpu(&machine.topology, nic) {
        (Severity::Warning, "A GPU on its switch has no other NIC as near.")
    } else {
        (Severity::Info, "Nothing says that it is meant to be used.")
    };
    let physical = port.physical_state.as_deref();
    let state = [port.state.as_deref(), physical].into_iter().flatten().collect::<Vec<_>>();
    let evidence = format!("the port is not active ({}). {effect}", plain(&state.join(", ")));
    let symptom =
        Symptom::new(FindingKind::PortDown, severity, machine.subject(Some(name)), evidence)
            .detail(format!("port {}", port.number))
            .alias(format!("{name}:{}", port.number))
            .mended_by(
                usual_gbit_s(&machine.topology, port)
                    .map(|rate| Change::PortUp(name.clone(), port.number, rate)),
            )
            .involving(&nic.device);
    let is_ethernet = port.link_layer.as_deref() == Some("Ethernet");
    match (&port.interface, physical) {
        (Some(interface), _) if is_ethernet => {
            symptom.operand(word(interface)).fix_for_all(When::Repair, |all| {
                Action::run(format!("for name in {all}; do sudo ip link set dev $name up; done"))
                    .followed_by(", then check the cable and the switch port")
            })
        }
        (_, Some("LinkUp")) => symptom.fix(
            When::Repair,
            "the cable works, and no subnet manager has set the port up: check with `sudo sminfo`",
        ),
        _ => symptom.fix(When::Repair, "check the cable, and that the switch port is enabled"),
    }
}

fn check_roce(checkup: &mut Checkup, machine: &Machine, nic: &Nic, port: &RocePort) {
    checkup.skip(
        &[FindingKind::RoceCongestion],
        "sysfs shows neither priority flow control nor the switches' settings",
        Some("compare `dcb pfc show dev INTERFACE` with the switch's"),
    );
    let Some(sent) = port.sent_packets.filter(|_| port.retransmissions.is_some()) else {
        let why = "a RoCE port's driver has no counters of loss and congestion in sysfs";
        return checkup.skip(
            &[FindingKind::RoceCongestion],
            why,
            Some("see `ethtool -S INTERFACE`"),
        );
    };
    let frequent = |count: Option<u64>, packets: u64| {
        count.filter(|count| *count >= FEWEST_EVENTS.max(sent / packets))
    };
    let ecn = if port.reacts_to_ecn == Some(false) { ", and ECN is off" } else { "" };
    let (severity, seen, effect) = match (
        frequent(port.retransmissions, PACKETS_PER_LOSS),
        frequent(port.congestion_notifications, PACKETS_PER_NOTIFICATION),
    ) {
        (Some(count), _) => {
            (Severity::Warning, format!("{count} retransmissions"), "the fabric loses packets")
        }
        (None, Some(count)) => (
            Severity::Info,
            format!("{count} congestion notifications"),
            "the fabric often tells the port to slow down",
        ),
        (None, None) => return,
    };
    let evidence = format!("{effect}{ecn}. The counts run from when the driver was loaded.");
    let subject = machine.subject(Some(&port.nic));
    let symptom = Symptom::new(FindingKind::RoceCongestion, severity, subject, evidence)
        .detail(format!("port {}: {seen} in {sent} packets sent", port.number))
        .alias(format!("{}:{}", port.nic, port.number))
        .involving(&nic.device)
        .fix(
            When::Check,
            "`rdma statistic show`, twice during a job, to see whether they still grow",
        )
        .fix(When::Repair, "turn on PFC and ECN for one priority, on the NICs and on every switch")
        .fix(When::AtLaunch, "set `NCCL_IB_TC` to the traffic class of that priority")
        .risk("PFC that differs between the ends of a link can stall other traffic too.");
    checkup.raise(symptom);
}
