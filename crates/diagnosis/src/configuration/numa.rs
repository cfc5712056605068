//! `unknown-numa` and `numa-balancing`. Neither matters on a host with one node.

use commprobe_topology::Origin;
use commprobe_topology::facts::HostFacts;

use super::symptom::Symptom;
use super::{Checkup, Machine, endpoints};
use crate::{Action, FindingKind, Severity, Subject, When};

/// The other bit of the setting only moves pages between tiers of memory.
const BALANCES_NODES: u32 = 1;

pub fn unknown_numa(severity: Severity, subject: Subject, evidence: &str) -> Symptom {
    Symptom::new(FindingKind::UnknownNuma, severity, subject, evidence)
        .fix(When::Repair, "have the firmware, or the hypervisor, give each PCI device its node")
        .fix(
            When::AtLaunch,
            "set `NCCL_TOPO_FILE` to the maker's topology file for this kind of host",
        )
}

pub fn check_placement(checkup: &mut Checkup, machine: &Machine) {
    // A topology file may say what the firmware does not.
    let topology = machine.ranks.first().map_or(&machine.topology, |rank| machine.view_of(rank));
    let nodes = topology.cpu_nodes().count();
    if nodes < 2 || topology.origin == Origin::NvidiaSmi {
        return;
    }
    let severity = if topology.gpus.is_empty() { Severity::Info } else { Severity::Warning };
    let evidence = format!(
        "nothing says which of the {nodes} NUMA nodes is near, so NCCL cannot keep proxies and \
         buffers there."
    );
    for device in endpoints(topology).filter(|one| one.bus_id.is_some() && one.numa_node.is_none())
    {
        let subject = machine.subject(Some(&device.name));
        checkup.raise(unknown_numa(severity, subject, &evidence).involving(device));
    }
}

pub fn check_balancing(checkup: &mut Checkup, machine: &Machine, facts: &HostFacts) {
    let topology = &machine.topology;
    match facts.numa_balancing {
        _ if topology.nodes.len() < 2 => {}
        // A live kernel without the file was built without the feature.
        None if !machine.is_live => {
            checkup.skip(
                &[FindingKind::NumaBalancing],
                "the copy lacks proc/sys/kernel/numa_balancing",
                None,
            );
        }
        Some(mode) if mode & BALANCES_NODES != 0 => {
            let severity =
                if topology.gpus.is_empty() { Severity::Info } else { Severity::Warning };
            let evidence = format!(
                "kernel.numa_balancing is {mode}, so the kernel stops a job's threads to scan \
                 their memory, and may move them to another node."
            );
            let symptom = Symptom::new(FindingKind::NumaBalancing, severity, machine.subject(None), evidence)
                .fix(When::Now, Action::run("sudo sysctl kernel.numa_balancing=0"))
                .fix(When::AtBoot, "add `numa_balancing=disable` to the kernel's command line")
                .risk("Programs that are not bound to a node keep their memory where they first touched it.");
            checkup.raise(symptom);
        }
        _ => {}
    }
}
