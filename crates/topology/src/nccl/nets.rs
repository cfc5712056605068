//! The network devices that NCCL would work with.

use super::{Rate, Settings};
use crate::{BusId, Nic, Origin, Port, Topology};

/// What NCCL assumes of a port whose rate it does not know.
const DEFAULT_GBIT_S: f32 = 10.0;

/// A NIC, or the ports of one card, which NCCL uses as one.
pub struct Net<'a> {
    pub first: &'a Nic,
    pub names: Vec<String>,
    pub rate: Rate,
}

fn net<'a>(nic: &'a Nic, variable: &str, settings: &Settings) -> Option<Net<'a>> {
    // A NIC that goes by its bus id cannot be matched against names.
    let is_nameless = BusId::parse(&nic.device.name).is_some();
    let allows = |port| is_nameless || settings.allows(variable, &nic.device.name, port);
    let ports = nic.ports.iter().filter(|port| port.is_usable() && allows(port.number));
    let rate = |port: &Port| port.gbit_s.unwrap_or(DEFAULT_GBIT_S) / 8.0;
    let gb_s = match nic.ports.is_empty() {
        true => allows(1).then_some(f32::INFINITY),
        false => ports.map(rate).reduce(|sum, rate| sum + rate),
    };
    Some(Net {
        first: nic,
        names: vec![nic.device.name.clone()],
        rate: Rate::from_gb_s(gb_s?.into()),
    })
}

/// In the order in which NCCL finds them. It falls back on sockets where no RDMA port is left.
pub fn usable_nets<'a>(topology: &'a Topology, settings: &Settings) -> Vec<Net<'a>> {
    let all = || topology.nics.iter().chain(&topology.other_interfaces);
    let has_rdma = |nic: &&Nic| nic.is_rdma != Some(false) && !settings.is_on("NCCL_IB_DISABLE");
    let mut nets: Vec<_> =
        all().filter(has_rdma).filter_map(|nic| net(nic, "NCCL_IB_HCA", settings)).collect();
    if nets.is_empty() {
        let sockets = all().filter(|nic| nic.is_rdma == Some(false));
        nets = sockets.filter_map(|nic| net(nic, "NCCL_SOCKET_IFNAME", settings)).collect();
    }
    nets.sort_by_key(|net| (net.first.device.bus_id.is_none(), net.first.device.bus_id));
    // A file of NCCL's is taken as it stands.
    if topology.origin == Origin::Sysfs && settings.get("NCCL_IB_MERGE_NICS") != Some("0") {
        nets.dedup_by(merge);
    }
    nets
}

fn merge(later: &mut Net, kept: &mut Net) -> bool {
    let slot = |net: &Net| net.first.device.bus_id.map(BusId::slot);
    let is_same_card =
        slot(kept).is_some() && slot(kept) == slot(later) && kept.first.is_rdma == Some(true);
    if is_same_card {
        kept.names.append(&mut later.names);
        kept.rate = Rate(kept.rate.0 + later.rate.0).min(Rate::AMPLE);
    }
    is_same_card
}
