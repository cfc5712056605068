//! The host's NUMA nodes, with the job's proxies and buffers placed among their devices.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use commprobe_report::{ProcessPlacement, Remoteness, Report, Role, Share, Thread};
use commprobe_text::units::{bytes, percent};
use commprobe_topology::Topology;
use commprobe_topology::cpu_list::CpuSet;
use serde::Serialize;

use crate::text::threads;
use crate::topo::outline;
use crate::topo::outline::Item;

const NODES_SHOWN: usize = 64;
const PROXIES_SHOWN: usize = 32;
const PROCESSES_SHOWN: usize = 32;

#[derive(Default, Serialize)]
pub struct Node {
    name: String,
    details: Vec<String>,
    proxies: Vec<Chip>,
    buffers: Vec<Chip>,
    devices: Vec<Chip>,
}

#[derive(Default, Serialize)]
struct Chip {
    /// What paths know it by.
    key: String,
    name: String,
    details: Vec<String>,
    /// How it is remote, if it is.
    warnings: Vec<String>,
    /// The keys of what it uses on other nodes.
    remote_paths: Vec<String>,
    children: Vec<Chip>,
}

#[derive(Serialize)]
pub struct Places {
    nodes: Vec<Node>,
    is_cut: bool,
}

fn device(item: Item) -> Chip {
    Chip {
        key: format!("device {}", item.name),
        name: item.name,
        details: item.details.into_iter().chain(item.link).collect(),
        children: item.children.into_iter().map(device).collect(),
        ..Chip::default()
    }
}

/// Where it ran longest, or else the one node that has all the CPUs that it was seen on.
fn home_of(report: &Report, thread: &Thread) -> Option<u32> {
    let worker = report.evidence.workers.iter().find(|worker| worker.tid == thread.tid);
    let longest = worker.and_then(|it| it.on_cpu_by_node.iter().max_by_key(|(_, ns)| **ns));
    longest.map(|(node, _)| *node).or_else(|| {
        let cpus = CpuSet::from_list(thread.cpus.as_ref()?)?;
        report.evidence.nodes.iter().find(|node| cpus.is_subset(node.1)).map(|node| *node.0)
    })
}

fn remote_calls(
    thread: &Thread,
    what: &str,
    pick: fn(Remoteness) -> Option<Share>,
) -> Option<String> {
    let kinds = [(thread.locality.doorbells, "doorbells"), (thread.locality.polls, "polls")];
    let shares = kinds.into_iter().filter_map(|(calls, noun)| {
        let share = pick(calls).filter(|share| share.remote > 0)?;
        Some(format!("{} of {noun}", percent(share.remote, share.of)))
    });
    Some(format!("remote to its {what}: {}", shares.reduce(|all, one| all + ", " + &one)?))
}

fn proxy(report: &Report, thread: &Thread, home: Option<u32>) -> Chip {
    let to_nic = remote_calls(thread, "NIC", |calls| calls.nic);
    let to_buffers = remote_calls(thread, "buffers", |calls| calls.buffers);
    let is_far = |node: Option<u32>| node.zip(home).is_some_and(|(node, home)| node != home);
    let mut remote_paths = Vec::new();
    if let Some(process) = report.placement.processes.iter().find(|it| Some(it.pid) == thread.pid) {
        let nics = process.nics.iter().filter(|nic| to_nic.is_some() && is_far(nic.numa_node));
        remote_paths.extend(nics.map(|nic| format!("device {}", nic.name)));
        let nodes = process.buffers.iter().flat_map(|memory| memory.bytes_by_node.keys());
        let far = nodes.filter(|node| to_buffers.is_some() && is_far(Some(**node)));
        remote_paths.extend(far.map(|node| buffer_key(process, Some(*node))));
    }
    let cpus = thread.cpus.as_ref().map(|cpus| format!("ran on CPU {cpus}"));
    Chip {
        name: threads::name(thread),
        details: [format!("tid {}", thread.tid)].into_iter().chain(cpus).collect(),
        warnings: to_nic.into_iter().chain(to_buffers).collect(),
        remote_paths,
        ..Chip::default()
    }
}

fn buffer_key(process: &ProcessPlacement, node: Option<u32>) -> String {
    format!("buffers {} {node:?}", process.pid)
}

/// A process's registered bytes on each node, and those that could not be located.
fn buffers(process: &ProcessPlacement) -> Vec<(Option<u32>, Chip)> {
    let Some(memory) = &process.buffers else { return Vec::new() };
    let located = memory.bytes_by_node.values().copied().fold(0, u64::saturating_add);
    let unlocated =
        Some(memory.bytes.saturating_sub(located)).filter(|it| *it > memory.bytes / 1000);
    let parts = memory.bytes_by_node.iter().take(NODES_SHOWN).map(|(node, it)| (Some(*node), *it));
    let chips = parts.chain(unlocated.map(|size| (None, size))).map(|(node, size)| {
        let is_remote = node.is_some()
            && memory.remote_bytes > Some(0)
            && process.nics.iter().all(|nic| nic.numa_node != node);
        let name = format!("{}[{}]", process.name.as_deref().unwrap_or("pid"), process.pid);
        let far_nics = process.nics.iter().filter(|_| is_remote);
        let chip = Chip {
            key: buffer_key(process, node),
            name: process.rank.map_or(name.clone(), |rank| format!("{rank}: {name}")),
            details: vec![format!(
                "{}{}",
                if memory.estimated { "about " } else { "" },
                bytes(size)
            )],
            warnings: Vec::from_iter(is_remote.then(|| "remote to its NIC".to_owned())),
            remote_paths: far_nics.map(|nic| format!("device {}", nic.name)).collect(),
            children: Vec::new(),
        };
        (node, chip)
    });
    chips.collect()
}

pub fn of(report: &Report, topology: Option<&Topology>) -> Places {
    let mut nodes = BTreeMap::new();
    for (id, cpus) in &report.evidence.nodes {
        node(&mut nodes, Some(*id)).details = vec![format!("CPUs {cpus}")];
    }
    if let Some(topology) = topology {
        let ids = topology.nodes.iter().map(|node| Some(node.id)).chain([None]);
        for (item, id) in outline::of(topology).into_iter().zip(ids) {
            let node = node(&mut nodes, id);
            node.details = item.details;
            node.devices = item.children.into_iter().map(device).collect();
        }
    }
    let mut proxies: Vec<_> = report.threads.iter().filter(|it| it.role == Role::Proxy).collect();
    proxies.sort_by_key(|thread| (Reverse(thread.remote_posts), thread.rank));
    for thread in proxies.iter().take(PROXIES_SHOWN) {
        let home = home_of(report, thread);
        node(&mut nodes, home).proxies.push(proxy(report, thread, home));
    }
    let all_processes = report.placement.processes.iter();
    let mut processes: Vec<_> = all_processes.filter(|it| it.buffers.is_some()).collect();
    processes.sort_by_key(|it| Reverse(it.buffers.as_ref().and_then(|memory| memory.remote_bytes)));
    for (id, chip) in processes.iter().take(PROCESSES_SHOWN).flat_map(|it| buffers(it)) {
        node(&mut nodes, id).buffers.push(chip);
    }
    let is_cut = proxies.len() > PROXIES_SHOWN
        || processes.len() > PROCESSES_SHOWN
        || nodes.len() > NODES_SHOWN;
    Places { nodes: nodes.into_values().take(NODES_SHOWN).collect(), is_cut }
}

/// What is on no known node comes last.
fn node(all: &mut BTreeMap<(bool, Option<u32>), Node>, id: Option<u32>) -> &mut Node {
    all.entry((id.is_none(), id)).or_insert_with(|| Node {
        name: id.map_or("NUMA node unknown".to_owned(), |id| format!("NUMA {id}")),
        ..Node::default()
    })
}
