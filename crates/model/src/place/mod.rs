//! What groups of ranks put on each link of a host, and a placement that puts less.

mod network;
mod search;

use std::collections::BTreeSet;

use commprobe_topology::{Origin, Topology};
use serde::Serialize;

pub use self::network::Network;
use self::network::UNKNOWN_GB_S;
use super::Operation;

/// Keeps the search to about a second on any host.
const MAX_ROUTED_FLOWS: usize = 30_000_000;

/// What `model place` prints.
#[derive(Serialize)]
pub struct Placement {
    schema: u32,
    pub operation: Operation,
    pub bytes: u64,
    #[serde(flatten)]
    pub given: Routed,
    pub proposal: Option<Routed>,
    /// Every order of the GPUs was tried.
    pub exhaustive: bool,
    pub notes: Vec<&'static str>,
}

#[derive(Serialize)]
pub struct Routed {
    /// GPU numbers, in the order of each ring.
    pub groups: Vec<Vec<u32>>,
    pub byte_hops: u64,
    pub busiest_link: Option<Load>,
    /// Those that carry anything, the busiest first.
    pub links: Vec<Load>,
}

#[derive(Clone, Serialize)]
pub struct Load {
    pub ends: [String; 2],
    pub kind: &'static str,
    pub gb_s: Option<f64>,
    /// Of both directions.
    pub bytes: u64,
    pub flows: u64,
    /// Of the busier direction.
    pub time_us: Option<f64>,
}

struct Traffic<'a> {
    network: &'a Network,
    /// The positions of the GPUs in use. A seat is a position in this list.
    gpus: Vec<usize>,
    /// The seats of each flow's ends, and its bytes.
    flows: Vec<(usize, usize, u64)>,
}

fn flows(operation: Operation, seats: &[usize], bytes: u64) -> Vec<(usize, usize, u64)> {
    let ranks = seats.len();
    let share = |parts: usize| (u128::from(bytes) * parts as u128 / ranks as u128) as u64;
    let ring = |links: usize, bytes| {
        (0..links).map(|at| (seats[at], seats[(at + 1) % ranks], bytes)).collect()
    };
    match operation {
        _ if ranks < 2 => Vec::new(),
        Operation::AllReduce => ring(ranks, share(2 * (ranks - 1))),
        Operation::ReduceScatter | Operation::AllGather => ring(ranks, share(ranks - 1)),
        Operation::Broadcast => ring(ranks - 1, bytes),
        Operation::PingPong => vec![(seats[0], seats[1], bytes), (seats[1], seats[0], bytes)],
        Operation::AllToAll => {
            let pairs = seats.iter().flat_map(|from| seats.iter().map(move |to| (*from, *to)));
            pairs.filter(|(from, to)| from != to).map(|(from, to)| (from, to, share(1))).collect()
        }
    }
}

impl Traffic<'_> {
    /// The bytes and the flows of each lane, with the GPUs seated in this order.
    fn lanes(&self, order: &[usize]) -> Vec<(u64, u64)> {
        let mut lanes = vec![(0u64, 0); self.network.links.len() * 2];
        for (from, to, bytes) in &self.flows {
            for lane in self.network.route(self.gpus[order[*from]], self.gpus[order[*to]]) {
                lanes[*lane] = (lanes[*lane].0.saturating_add(*bytes), lanes[*lane].1 + 1);
            }
        }
        lanes
    }

    fn time_us(&self, link: usize, bytes: u64) -> f64 {
        bytes as f64 / self.network.links[link].gb_s.unwrap_or(UNKNOWN_GB_S) / 1e3
    }

    /// The busiest link sets the time, so it counts before the byte-hops.
    fn cost(&self, order: &[usize]) -> (f64, u64) {
        self.lanes(order).iter().enumerate().fold(
            (0.0, 0),
            |(longest, total), (lane, (bytes, _))| {
                (self.time_us(lane / 2, *bytes).max(longest), bytes.saturating_add(total))
            },
        )
    }

    fn loads(&self, order: &[usize]) -> Vec<Load> {
        let lanes = self.lanes(order);
        let loads = lanes.as_chunks().0.iter().zip(&self.network.links).enumerate().map(
            |(at, ([out, back], link))| {
                let time_us = self.time_us(at, out.0.max(back.0));
                let load = Load {
                    ends: link.ends.clone(),
                    kind: link.kind,
                    gb_s: link.gb_s,
                    bytes: out.0.saturating_add(back.0),
                    flows: out.1 + back.1,
                    time_us: link.gb_s.map(|_| time_us),
                };
                (time_us, load)
            },
        );
        let mut loads: Vec<_> = loads.filter(|it| it.1.flows > 0).collect();
        loads.sort_by(|a, b| b.0.total_cmp(&a.0).then(b.1.bytes.cmp(&a.1.bytes)));
        loads.into_iter().map(|it| it.1).collect()
    }
}

impl Placement {
    /// `groups` hold positions among the topology's GPUs. They all run at once, and may overlap.
    pub fn new(
        topology: &Topology,
        groups: &[Vec<usize>],
        operation: Operation,
        bytes: u64,
    ) -> Self {
        let network = Network::of(topology);
        let gpus = Vec::from_iter(BTreeSet::from_iter(groups.iter().flatten().copied()));
        let seat = |gpu: &usize| gpus.partition_point(|other| other < gpu);
        let seated: Vec<Vec<_>> =
            groups.iter().map(|group| group.iter().map(seat).collect()).collect();
        let flows = seated.iter().flat_map(|seats| flows(operation, seats, bytes)).collect();
        let traffic = Traffic { network: &network, gpus, flows };
        let routed = |order: &[usize]| {
            let number = |seat: &usize| topology.gpus[traffic.gpus[order[*seat]]].index;
            let links = traffic.loads(order);
            Routed {
                groups: seated.iter().map(|seats| seats.iter().map(number).collect()).collect(),
                byte_hops: traffic.cost(order).1,
                busiest_link: links.first().cloned(),
                links,
            }
        };
        let as_given: Vec<_> = (0..traffic.gpus.len()).collect();
        let tries = MAX_ROUTED_FLOWS / (traffic.flows.len() + network.links.len() + 1);
        let (best, exhaustive) =
            search::cheapest_order(as_given.len(), tries, |order| traffic.cost(order));
        let proposal = (best != as_given).then(|| routed(&best));
        let hides_links = topology.origin != Origin::NvidiaSmi
            && topology.gpus.iter().all(|gpu| gpu.links.is_none());
        let notes = Vec::from_iter(hides_links.then_some("This source shows no NVLinks. If the host has some, give `nvidia-smi topo -m` to --from."));
        Self { schema: 1, operation, bytes, given: routed(&as_given), proposal, exhaustive, notes }
    }
}
