//! Threads and buffers on the wrong node, and NUMA balancing's work inside a proxy.

use std::collections::BTreeSet;

use commprobe_report::{PlacedDevice, ProcessPlacement, Role, Worker};
use commprobe_text::units::{bytes, count, percent, time};
use commprobe_topology::cpu_list::CpuSet;

use super::case::{Case, Cost, its, times};
use super::placement_fixes::{launch_near, mostly_far_bytes};
use super::room::Room;
use crate::wording::{cpus, plain};
use crate::{Action, Finding, FindingKind, Severity};

/// A scan this long is listed even if the scans add up to little.
const LONG_SCAN_NS: u64 = 500_000;

pub fn find(case: &Case) -> Vec<Finding> {
    let mut findings: Vec<_> =
        case.evidence.workers.iter().filter_map(|worker| balancing(case, worker)).collect();
    for process in &case.report.placement.processes {
        let workers = case.workers_of(process.pid);
        let far_thread = workers
            .iter()
            .filter(|worker| worker.role != Role::Compute)
            .find_map(|worker| far_thread(case, process, worker));
        // Pages lie where their thread first touched them, so a far thread explains far memory.
        findings.extend(far_thread.or_else(|| far_memory(case, process)));
    }
    findings
}

/// The device that its threads should be near, and that device's node. With NICs on several nodes,
/// that is one on the node where the thread does not run.
fn home<'a>(
    process: &'a ProcessPlacement,
    worker: Option<&Worker>,
) -> Option<(&'a PlacedDevice, u32)> {
    let devices = process.nics.iter().chain(process.gpu.iter().filter(|_| process.nics.is_empty()));
    let time_on = |node| worker.and_then(|worker| worker.on_cpu_by_node.get(&node).copied());
    devices
        .filter_map(|device| Some((device, device.numa_node?)))
        .min_by_key(|pair| time_on(pair.1))
}

fn node_of(case: &Case, cpus: &CpuSet) -> Option<u32> {
    case.evidence.nodes.iter().find(|node| cpus.is_subset(node.1)).map(|node| *node.0)
}

/// How much of it was remote: of its calls if any were seen, and else of its time.
fn remoteness(
    case: &Case,
    process: &ProcessPlacement,
    worker: &Worker,
) -> (u64, u64, [&'static str; 2]) {
    let locality = case.thread(worker.tid).map(|thread| thread.locality).unwrap_or_default();
    let calls = [locality.doorbells.nic, locality.polls.nic].into_iter().flatten();
    if let Some((remote, all)) =
        calls.map(|share| (share.remote, share.of)).reduce(|a, b| (a.0 + b.0, a.1 + b.1))
    {
        return (remote, all, ["made", "doorbells and polls"]);
    }
    let near: BTreeSet<_> =
        process.nics.iter().chain(&process.gpu).filter_map(|device| device.numa_node).collect();
    let far =
        worker.on_cpu_by_node.iter().filter(|pair| !near.contains(pair.0)).map(|pair| *pair.1);
    (far.fold(0, u64::saturating_add), worker.on_cpu_ns, ["spent", "time"])
}

/// Each remote step's extra α, on hops that had local steps to compare with.
fn remote_cost(case: &Case, worker: &Worker) -> Option<Cost> {
    let hops = case
        .report
        .hops
        .iter()
        .filter(|hop| [hop.sender.pid, hop.receiver.pid].contains(&Some(worker.pid)));
    let extra = hops.filter_map(|hop| {
        let (local, remote) =
            (hop.placement.local_alpha_ns.as_ref()?, hop.placement.remote_alpha_ns.as_ref()?);
        (local.steps.min(remote.steps) >= 100)
            .then_some(remote.p50?.saturating_sub(local.p50?).saturating_mul(remote.steps))
    });
    extra.reduce(u64::max).filter(|ns| *ns > 0).map(|ns| Cost::estimate(ns, worker.span_ns))
}

fn far_thread(case: &Case, process: &ProcessPlacement, worker: &Worker) -> Option<Finding> {
    let ((device, node), (remote, all, [verb, noun])) =
        (home(process, Some(worker))?, remoteness(case, process, worker));
    let cost = remote_cost(case, worker).filter(|_| remote > 0);
    let by_share = (remote > all / 2).then_some(Severity::Warning);
    let severity = cost.and_then(Cost::severity).max(by_share)?;
    let name = plain(&device.name);
    let what = format!(
        "{verb} {} of its {noun} away from {name}'s NUMA node, {node}.",
        percent(remote, all)
    );
    let far_buffers =
        process.buffers.as_ref().and_then(|buffers| buffers.remote_bytes).filter(|far| *far > 0);
    let mut finding = case
        .on_worker(FindingKind::RemoteNumaCpu, severity, worker, &what)
        .say_if(why_far(case, worker, node));
    finding = finding.say_if(
        far_buffers.map(|far| format!("{} of its registered buffers are far too.", bytes(far))),
    );
    finding.device = Some(device.name.clone());
    let finding = match cost {
        Some(cost) => finding.priced(cost),
        None => finding.say("There were too few local steps to measure the cost against."),
    };
    let far = percent(remote, all);
    Some(finding.in_short(format!(
        "{} runs away from {name}'s NUMA node, {node}, for {far} of its work.",
        its(worker)
    )))
}

fn why_far(case: &Case, worker: &Worker, near: u32) -> Option<String> {
    let allowed = worker.allowed.as_ref()?;
    let main = case.member(worker.pid).main_thread_allowed.as_ref();
    let own_node = node_of(case, allowed);
    let is_there =
        |other: &Worker| other.allowed.as_ref().and_then(|cpus| node_of(case, cpus)) == own_node;
    let workers = &case.evidence.workers;
    Some(match own_node {
        _ if main.and_then(|cpus| node_of(case, cpus)) == Some(near) && own_node != Some(near) => {
            format!(
                "The main thread is bound to node {near}, and this one has {}, as if it began before the binding.",
                cpus(allowed)
            )
        }
        Some(node)
            if workers.iter().any(|other| other.pid != worker.pid)
                && workers.iter().all(is_there) =>
        {
            format!("All ranks on this host are confined to node {node}.")
        }
        Some(node) => format!("It may run only on {}, of node {node}.", cpus(allowed)),
        None => format!("It is free to run on {}.", cpus(allowed)),
    })
}

fn far_memory(case: &Case, process: &ProcessPlacement) -> Option<Finding> {
    let (buffers, (device, node)) = (process.buffers.as_ref()?, home(process, None)?);
    let (far, located) = mostly_far_bytes(process)?;
    let (there, _) = buffers.bytes_by_node.iter().max_by_key(|pair| *pair.1)?;
    let evidence = format!(
        "{} has {}{} of its {} of registered buffers away from {}'s NUMA node, {node}, mostly on node {there}. A memory policy put them \
         there, or they were first touched before the binding took effect. The cost cannot be measured.",
        case.process_name(process.pid),
        if buffers.estimated { "about " } else { "" },
        bytes(far),
        bytes(located),
        plain(&device.name),
    );
    let finding =
        case.finding(FindingKind::RemoteNumaMemory, Severity::Warning, Some(process.pid), evidence);
    let gist = format!(
        "Most of its buffers are on NUMA node {there}, and {} is on node {node}.",
        plain(&device.name)
    );
    let at_launch = launch_near(&Room::of(case, process.pid), node, true);
    let finding = Finding { device: Some(device.name.clone()), ..finding }.in_short(gist);
    Some(
        finding
            .fixed("none, because registered pages are pinned", at_launch)
            .only_at_launch_if_ended(case),
    )
}

fn balancing(case: &Case, worker: &Worker) -> Option<Finding> {
    let activity = case.thread(worker.tid)?.activity;
    let scans = activity.numa_scans.filter(|scans| scans.count > 0)?;
    let moved = activity.balancing_migrations.unwrap_or_default();
    let cost = Cost::between(0, scans.total_ns.saturating_add(moved.total_ns), worker.span_ns);
    let severity = cost.severity().or((scans.max_ns >= LONG_SCAN_NS).then_some(Severity::Info))?;
    let what = format!(
        "ran NUMA balancing's scan of its process's memory {}, for up to {}.",
        times(scans.count),
        time(scans.max_ns)
    );
    let faults = activity
        .local_hint_faults
        .zip(activity.remote_hint_faults)
        .map(|(local, remote)| local.saturating_add(remote));
    let faults = faults.filter(|faults| *faults > 0).map(|faults| {
        format!(
            "It also took {} hint faults, and moved {} pages.",
            count(faults),
            count(moved.pages)
        )
    });
    let risk = Some("Pages of every process on the host then stay where they are.".to_owned());
    let finding =
        Finding { risk, ..case.on_worker(FindingKind::NumaBalancing, severity, worker, &what) };
    let gist = format!(
        "{} was stopped {}, for NUMA balancing to scan its memory.",
        its(worker),
        times(scans.count)
    );
    Some(finding.in_short(gist).say_if(faults).priced(cost).fixed(
        Action::run("sudo sysctl kernel.numa_balancing=0"),
        "root can put that setting in /etc/sysctl.d, or boot with `numa_balancing=disable`",
    ))
}
