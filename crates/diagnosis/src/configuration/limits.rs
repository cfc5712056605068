//! What holds a running rank back on any backend: `cpu-throttling`, and `remote-numa-cpu` by its open NICs.

use commprobe_topology::cpu_list::CpuSet;
use commprobe_topology::rank::Rank;

use super::binding::moving;
use super::symptom::Symptom;
use super::{Checkup, Machine};
use crate::owners::{Owner, RISK_OF_LIFTING, lift};
use crate::wording::{cpus, listed, plain};
use crate::{Action, FindingKind, Severity, When};

/// A rank polls on its main thread, and under NCCL on its proxy too.
pub fn spinning_threads(rank: &Rank) -> usize {
    if rank.lacks_nccl { 1 } else { 2 }
}

pub fn check(checkup: &mut Checkup, machine: &Machine) {
    for rank in &machine.ranks {
        quota(machine, rank)
            .into_iter()
            .chain(far_from_nics(machine, rank))
            .for_each(|it| checkup.raise(it));
    }
}

fn quota(machine: &Machine, rank: &Rank) -> Option<Symptom> {
    let quota = rank.quota.as_ref()?;
    let sharing = machine.ranks.iter().filter(|other| other.quota == rank.quota);
    let threads: usize = sharing.map(spinning_threads).sum();
    // Threads cannot use more than the CPUs that they may run on.
    let usable = rank.cpuset.as_ref().map_or(threads, |cpuset| cpuset.cpus.len().min(threads));
    (quota.cpus() < usable as f64).then_some(())?;
    let evidence = format!(
        "the CPU quota in {} is {:.2} CPUs, and polling alone takes {usable}. Once it is spent, all threads stop until the next period.",
        plain(&quota.file),
        quota.cpus(),
    );
    let symptom = Symptom::new(
        FindingKind::CpuThrottling,
        Severity::Warning,
        machine.subject_of(rank),
        evidence,
    );
    let at_launch = Owner::of(Some(&quota.file), &[]).without_quota();
    Some(symptom.fix(When::Now, lift(quota)).fix(When::AtLaunch, at_launch).risk(RISK_OF_LIFTING))
}

fn far_from_nics(machine: &Machine, rank: &Rank) -> Option<Symptom> {
    let topology = &machine.topology;
    // With a GPU, NCCL chooses the proxy's CPUs by that, and `empty-affinity` and `far-nic` tell.
    (rank.lacks_nccl || topology.gpus.is_empty()).then_some(())?;
    let nodes = rank.open_nics.iter().map(|name| topology.nic(name)?.device.numa_node);
    let nodes = nodes.collect::<Option<Vec<_>>>()?;
    let of_nics = topology.nodes.iter().filter(|node| nodes.contains(&node.id));
    let near =
        CpuSet::from_iter(of_nics.filter_map(|node| node.cpus.as_ref()).flat_map(CpuSet::iter));
    let allowed = rank.settings.allowed_cpus.as_ref()?;
    (!near.is_empty() && near.intersection(allowed).is_empty()).then_some(())?;
    let nics = listed(&Vec::from_iter(&rank.open_nics));
    let evidence = format!(
        "it may not run near {nics}, on {}, so each doorbell and poll crosses between NUMA nodes.",
        cpus(&near)
    );
    let symptom = Symptom::new(
        FindingKind::RemoteNumaCpu,
        Severity::Warning,
        machine.subject_of(rank),
        evidence,
    );
    let symptom = symptom.detail(format!("on {}", cpus(allowed)));
    let reachable =
        rank.cpuset.as_ref().map_or_else(|| near.clone(), |cpuset| cpuset.cpus.intersection(&near));
    Some(match reachable.is_empty() {
        true => symptom.fix(When::Repair, beyond_its_cpuset(rank, "CPUs of that node")),
        false => moving(symptom, &reachable)
            .fix(When::AtLaunch, Action::run(format!("taskset -c {reachable} COMMAND"))),
    })
}

pub fn beyond_its_cpuset(rank: &Rank, what: &str) -> String {
    let cpuset = rank.cpuset.as_ref();
    let owner = Owner::of(cpuset.and_then(|cpuset| cpuset.file.as_deref()), &[]);
    format!("no mask can leave its cpuset. {}", owner.can_give(what, cpuset))
}
