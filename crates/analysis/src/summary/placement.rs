//! Judges calls as local or remote, and places hops and processes in the topology.

use std::collections::{BTreeMap, BTreeSet};

use commprobe_report::{
    EndPlacement, Locality, Memory, PlacedDevice, Placement, ProcessPlacement, Remoteness, Share,
};
use commprobe_topology::Device;
use commprobe_trace::{ConnectionId, Pid, RegionKind, Tid};
use rustc_hash::FxHashMap;

use crate::Analyser;
use crate::pairing::Qp;
use crate::threads::Thread;

#[derive(Default)]
pub struct Localities {
    all: Locality,
    by_thread: FxHashMap<Tid, Locality>,
    by_qp: FxHashMap<ConnectionId, Locality>,
}

fn merge(sum: &mut Locality, part: &Locality) {
    for (sum, part) in [
        (&mut sum.posts, part.posts),
        (&mut sum.doorbells, part.doorbells),
        (&mut sum.polls, part.polls),
    ] {
        for (sum, part) in [
            (&mut sum.nic, part.nic),
            (&mut sum.queue, part.queue),
            (&mut sum.buffers, part.buffers),
        ] {
            if let Some(part) = part {
                let sum = sum.get_or_insert_default();
                (sum.remote, sum.of) = (sum.remote + part.remote, sum.of + part.of);
            }
        }
    }
}

impl Localities {
    pub fn judge(analyser: &Analyser) -> Self {
        let (placement, mut judged) = (&analyser.placement, Self::default());
        for (site, calls) in placement.sites.iter(&placement.cpu_nodes) {
            let nodes = placement.qp_nodes[site.qp.index()];
            let info = &analyser.pairing.queues()[site.qp].info;
            let buffers = placement.regions.home_of_buffers(info.pid).filter(|_| !info.in_memory);
            let against = |of: u64, queue: Option<u32>| {
                let [nic, queue, buffers] = [nodes.nic, queue, buffers].map(|node| {
                    let node = node.filter(|_| of > 0)?;
                    Some(Share { remote: if node == site.node { 0 } else { of }, of })
                });
                Remoteness { nic, queue, buffers }
            };
            let sending = Locality {
                posts: against(calls.posts, nodes.queues.queue_pair),
                doorbells: against(calls.doorbells, nodes.queues.queue_pair),
                polls: against(calls.polls[0], nodes.queues.send_cq),
            };
            let polls = against(calls.polls[1], nodes.queues.recv_cq);
            for part in [sending, Locality { polls, ..Locality::default() }] {
                merge(&mut judged.all, &part);
                merge(judged.by_thread.entry(site.tid).or_default(), &part);
                merge(judged.by_qp.entry(site.qp).or_default(), &part);
            }
        }
        judged
    }

    pub fn of_thread(&self, tid: Tid) -> Locality {
        self.by_thread.get(&tid).copied().unwrap_or_default()
    }
}

fn nic<'a>(analyser: &'a Analyser, qp: &Qp) -> Option<&'a Device> {
    let name = qp.info.device.as_ref().filter(|_| !qp.info.in_memory)?;
    Some(&analyser.placement.topology.as_ref()?.nic(name)?.device)
}

fn gpu(analyser: &Analyser, pid: Pid) -> Option<&Device> {
    let bus_id = analyser.names.process(pid)?.gpu?;
    let mut gpus = analyser.placement.topology.as_ref()?.gpus.iter().map(|gpu| &gpu.device);
    gpus.find(|gpu| gpu.bus_id == Some(bus_id))
}

fn placed(device: &Device) -> PlacedDevice {
    let name = device.name.chars().take(64).collect();
    PlacedDevice { name, bus_id: device.bus_id, numa_node: device.numa_node }
}

/// One end of a hop, from its queue pairs.
pub fn end(
    analyser: &Analyser,
    localities: &Localities,
    qps: &[ConnectionId],
    receives: bool,
) -> Option<EndPlacement> {
    let (first, placement) = (*qps.first()?, &analyser.placement);
    let (qp, nodes) = (&analyser.pairing.queues()[first], placement.qp_nodes[first.index()].queues);
    let (nic, gpu) = (nic(analyser, qp), gpu(analyser, qp.info.pid));
    let mut locality = Locality::default();
    qps.iter()
        .filter_map(|qp| localities.by_qp.get(qp))
        .for_each(|part| merge(&mut locality, part));
    let path = || placement.topology.as_ref()?.path(gpu?, nic?).class;
    Some(EndPlacement {
        nic: nic.map(placed),
        gpu: gpu.map(placed),
        path: path(),
        queue_pair_node: nodes.queue_pair,
        completion_queue_node: if receives { nodes.recv_cq } else { nodes.send_cq },
        locality,
    })
}

pub fn cross_node_migrations(analyser: &Analyser, thread: &Thread) -> Option<u64> {
    let nodes = &analyser.placement.cpu_nodes;
    let crossings = thread.migrations.iter().map(|((from, to), count)| {
        Some(if nodes.get(*from)? == nodes.get(*to)? { 0 } else { *count })
    });
    crossings.sum::<Option<u64>>().filter(|_| analyser.capture.sees_scheduler)
}

fn against_nics(memory: &Memory, nics: &[PlacedDevice]) -> Memory {
    let near: Option<BTreeSet<u32>> = nics.iter().map(|nic| nic.numa_node).collect();
    let near = near.filter(|near| !near.is_empty() && !memory.bytes_by_node.is_empty());
    let remote_bytes = near.map(|near| {
        let far = memory.bytes_by_node.iter().filter(|(node, _)| !near.contains(node));
        far.map(|(_, bytes)| *bytes).fold(0, u64::saturating_add)
    });
    Memory { remote_bytes, ..memory.clone() }
}

/// Those with a NIC, a GPU or registered memory, by rank.
fn processes(analyser: &Analyser) -> Vec<ProcessPlacement> {
    let regions = &analyser.placement.regions;
    let with_gpu = analyser.names.processes().filter(|it| it.gpu.is_some()).map(|it| it.pid);
    let mut nics: BTreeMap<Pid, BTreeMap<&str, &Device>> =
        regions.pids().chain(with_gpu).map(|pid| (pid, BTreeMap::new())).collect();
    for qp in &analyser.pairing.queues().qps {
        if let Some(nic) = nic(analyser, qp) {
            nics.entry(qp.info.pid).or_default().insert(&nic.name, nic);
        }
    }
    let entries = nics.into_iter().map(|(pid, nics)| {
        let (process, nics) =
            (analyser.names.process(pid), Vec::from_iter(nics.into_values().map(placed)));
        let memory = |kind| regions.of(pid, kind).map(|memory| against_nics(memory, &nics));
        ProcessPlacement {
            pid,
            name: process.map(|process| process.name.clone()),
            rank: analyser.ranks.of_process(pid),
            gpu: gpu(analyser, pid).map(placed),
            buffers: memory(RegionKind::Buffer),
            queues: memory(RegionKind::Queue),
            nics,
        }
    });
    let mut entries: Vec<_> = entries.collect();
    entries.sort_by_key(|process| (process.rank, process.pid));
    entries
}

pub fn all(analyser: &Analyser, localities: &Localities) -> Placement {
    let Analyser { placement, capture, threads, .. } = analyser;
    let topology = placement.topology.as_deref();
    let crossings = threads.iter().map(|thread| cross_node_migrations(analyser, thread));
    Placement {
        nodes: capture.start.nodes.iter().filter(|(_, cpus)| !cpus.is_empty()).count(),
        locality: localities.all,
        cross_node_migrations: crossings.sum::<Option<u64>>().filter(|_| capture.sees_scheduler),
        activity: placement.work.report(capture),
        processes: processes(analyser),
        device_events: placement.devices.report(topology, capture.start.time),
        unlisted_device_events: placement.devices.unlisted,
        nic_counters: placement.counters.report(),
        gpus: placement.gpus.report(topology, capture.end()),
    }
}
