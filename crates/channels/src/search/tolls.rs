//! What a channel takes off each wire of a path.

use std::ops::Range;

use commprobe_topology::nccl::{Distance, Medium, Node, Route, Routes};

use super::{Lane, Shape};

/// The parts into which a channel's speed is cut, so that every toll and its half are whole.
pub const WHOLE: i64 = 80;
/// Intel's processors cut the traffic between devices into small packets.
const THROUGH_INTEL: i64 = WHOLE * 6 / 5;
/// Before Ampere, what a NIC writes to a GPU also sends some traffic back.
const ECHO: i64 = WHOLE / 8;

pub struct Toll {
    /// Wires, and the parts of a channel's speed that each must carry.
    pub parts: Vec<(usize, i64)>,
    pub hops: usize,
    pub distance: Distance,
    /// That of the path back, which a tree uses too.
    pub distance_back: Distance,
}

pub struct Tolls {
    /// By the sender, then the receiver.
    pub between: Vec<Vec<Toll>>,
    /// By GPU, then net.
    pub inward: Vec<Vec<Toll>>,
    pub outward: Vec<Vec<Toll>>,
}

fn toll(routes: &Routes, route: &Route, back: &Route, is_from_gpu: bool) -> Toll {
    let (wiring, processor) = (&routes.wiring, &routes.wiring.topology.processor);
    let is_cut_up = is_from_gpu
        && route.distance == Distance::Phb
        && processor.vendor.as_deref() == Some("GenuineIntel");
    let parts = route.wires.iter().flat_map(|&position| {
        let wire = wiring.wires[position];
        let forward =
            if is_cut_up && matches!(wire.medium, Medium::Pcie(_)) { THROUGH_INTEL } else { WHOLE };
        let backward = match wiring.nodes[wire.to] {
            Node::Gpu(gpu) if !is_from_gpu && wiring.gpus[gpu].sm < Some(80) => Some(ECHO),
            // POWER's NVLinks carry only one way at a time.
            Node::Cpu(_) if wire.medium == Medium::NvLink => Some(WHOLE),
            _ => None,
        };
        [(position, forward)].into_iter().chain(backward.map(|parts| (position ^ 1, parts)))
    });
    Toll {
        parts: parts.collect(),
        hops: route.wires.len(),
        distance: route.distance,
        distance_back: back.distance,
    }
}

impl Tolls {
    pub fn new(routes: &Routes) -> Self {
        let Routes { between, access, .. } = routes;
        let from = |a: usize| {
            (0..between.len()).map(|b| toll(routes, &between[a][b], &between[b][a], true)).collect()
        };
        let inward = access
            .iter()
            .map(|row| row.iter().map(|it| toll(routes, &it.inward, &it.outward, false)).collect());
        let outward = access
            .iter()
            .map(|row| row.iter().map(|it| toll(routes, &it.outward, &it.inward, true)).collect());
        Self {
            between: (0..between.len()).map(from).collect(),
            inward: inward.collect(),
            outward: outward.collect(),
        }
    }

    /// Each path of a whole ring.
    pub fn of_ring(&self, Lane { gpus, nets }: &Lane) -> Vec<&Toll> {
        let mut all = Vec::from_iter(gpus.windows(2).map(|pair| &self.between[pair[0]][pair[1]]));
        let Some((&first, &last)) = gpus.first().zip(gpus.last()) else { return all };
        match *nets {
            Some([entry, exit]) => {
                all.extend([&self.inward[first][entry], &self.outward[last][exit]])
            }
            None => all.push(&self.between[last][first]),
        }
        all
    }
}

impl Shape {
    /// Those of a channel's GPUs that send to the network.
    pub fn sending_places(self, gpus: usize) -> Range<usize> {
        match self {
            Self::Ring => gpus.saturating_sub(1)..gpus,
            Self::BalancedTree => 0..gpus.min(2),
            Self::Tree => 0..gpus.min(1),
        }
    }

    pub fn senders(self, gpus: &[usize]) -> &[usize] {
        &gpus[self.sending_places(gpus.len())]
    }
}
