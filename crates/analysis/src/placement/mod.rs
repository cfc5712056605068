//! Which NUMA node each CPU, NIC, queue and buffer is on. `docs/reference/placement.md` gives the rules.

pub mod counters;
pub mod devices;
pub mod gpus;
pub mod memory;
pub mod sides;
pub mod sites;

use commprobe_report::{Basis, add};
use commprobe_topology::{Topology, cpu_list};
use commprobe_trace::{
    Connection, ConnectionId, Event, EventKind, Note, QueueNodes, Start, Summed,
};
use rustc_hash::FxHashMap;

use self::counters::Counters;
use self::devices::Devices;
use self::gpus::Gpus;
use self::memory::Regions;
use self::sides::Side;
use self::sites::Sites;
use super::names::Names;
use super::pairing::{Queues, Transfer};
use super::threads::Threads;
use crate::threads::activity::Work;
use crate::threads::allowed::CpuSets;

/// The kernel's own limit.
const MAX_NODES: usize = 1024;

/// The node of each CPU.
#[derive(Default)]
pub struct CpuNodes(Vec<Option<u32>>);

impl CpuNodes {
    fn of_host(start: &Start) -> Self {
        let mut nodes = Vec::new();
        for (node, cpus) in start.nodes.iter().take(MAX_NODES) {
            for cpu in cpu_list::parse(cpus).into_iter().flatten().map(usize::from) {
                nodes.resize(nodes.len().max(cpu + 1), None);
                nodes[cpu] = Some(*node);
            }
        }
        Self(nodes)
    }

    #[inline]
    pub fn get(&self, cpu: u16) -> Option<u32> {
        *self.0.get(usize::from(cpu))?
    }
}

#[derive(Clone, Copy, Default)]
pub struct QpNodes {
    pub nic: Option<u32>,
    pub queues: QueueNodes,
}

#[derive(Default)]
pub struct Placement {
    pub topology: Option<Box<Topology>>,
    pub cpu_nodes: CpuNodes,
    /// By queue pair.
    pub qp_nodes: Vec<QpNodes>,
    pub sites: Sites,
    pub regions: Regions,
    pub work: Work,
    pub devices: Devices,
    pub counters: Counters,
    pub gpus: Gpus,
    cpu_sets: CpuSets,
    /// A queue pair that completes to each CQ, and so shares its NIC.
    cq_users: FxHashMap<u32, ConnectionId>,
}

impl Placement {
    /// `queue_pairs` is how many the trace has declared.
    pub fn note(&mut self, note: &Note, queue_pairs: usize) {
        self.qp_nodes.resize(queue_pairs, QpNodes::default());
        self.sites.make_room(queue_pairs);
        match note {
            Note::Start(start) => {
                (self.cpu_nodes, self.gpus.start) = (CpuNodes::of_host(start), start.time);
            }
            Note::Topology(topology) if topology.excess().is_none() => {
                self.topology = Some(topology.clone());
            }
            Note::Connection(queue_pair) => _ = self.declare(queue_pair),
            Note::QueueNodes(nodes) => {
                let known = self.qp_nodes.get_mut(nodes.qp.index());
                known.into_iter().for_each(|known| known.queues = *nodes);
            }
            Note::CpuSet { id, cpus } => self.cpu_sets.add(*id, cpus),
            Note::Region(region) => self.regions.add(region),
            Note::DeviceEvent(event) => self.devices.add(event),
            Note::NicCounters(reading) => self.counters.add(reading),
            Note::GpuSample(sample) => self.gpus.add(sample),
            _ => {}
        }
    }

    fn declare(&mut self, queue_pair: &Connection) -> Option<()> {
        let known = self.qp_nodes.get_mut(queue_pair.id.index())?;
        if self.cq_users.len() < 1 << 18 {
            for cq in [queue_pair.send_cq, queue_pair.recv_cq].into_iter().flatten() {
                self.cq_users.entry(cq).or_insert(queue_pair.id);
            }
        }
        let device = queue_pair.device.as_ref().filter(|_| !queue_pair.in_memory)?;
        known.nic = self.topology.as_ref()?.nic(device)?.device.numa_node;
        Some(())
    }

    /// Takes an event that only this module is concerned with.
    pub fn event(&mut self, event: &Event, threads: &mut Threads, names: &Names) {
        if let EventKind::Sum { kind: Summed::UnlistedDeviceEvents, count, .. } = event.kind {
            return add(&mut self.devices.unlisted, count);
        }
        let thread = threads.get_or_add(event.tid, names).placement.get_or_insert_default();
        match event.kind {
            EventKind::Allowed { cpu_set, exact } => {
                let cpus = self.cpu_sets.get(cpu_set);
                cpus.into_iter().for_each(|cpus| thread.allowed.change(event.time, cpus, exact));
            }
            _ => [&mut thread.work, &mut self.work].into_iter().for_each(|work| work.add(event)),
        }
    }

    #[inline]
    pub fn count_call(&mut self, event: &Event) {
        self.sites.count(event, &self.cq_users, &self.cpu_nodes);
    }

    /// A step is remote if its doorbell or its poll was.
    #[inline]
    pub fn side(&self, transfer: &Transfer, queues: &Queues) -> Side {
        let is_remote = |qp: ConnectionId, cpu| {
            Some(self.qp_nodes.get(qp.index())?.nic? != self.cpu_nodes.get(cpu)?)
        };
        let posted = transfer.posted.map_or(Some(false), |it| is_remote(transfer.qp, it.cpu));
        let polled = transfer.seen.and_then(|seen| match transfer.basis {
            Basis::OneWay => is_remote(queues[transfer.qp].peer?, seen.cpu),
            Basis::SenderAck | Basis::ReceiverOnly => is_remote(transfer.qp, seen.cpu),
        });
        match (posted, polled) {
            (Some(true), _) | (_, Some(true)) => Side::Remote,
            (Some(false), Some(false)) => Side::Local,
            _ => Side::Unknown,
        }
    }
}
