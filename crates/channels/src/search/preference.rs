//! The order in which NCCL tries NICs, and the GPUs at which a channel may come in.

use commprobe_topology::nccl::{Distance, NicPolicy, Node, Routes};

/// Each net has the class from which on it is tried.
type Candidates = Vec<(usize, Distance)>;

pub struct Preferences {
    pub entries: Candidates,
    /// By GPU.
    pub exits: Vec<Candidates>,
    /// By net.
    pub first_gpus: Vec<Vec<usize>>,
    /// By GPU, its own PCIe link.
    pub slots: Vec<Option<usize>>,
    pub has_nvswitch: bool,
}

/// These GPUs' own nets, and then the others from near to far.
fn candidates(routes: &Routes, gpus: &[usize]) -> Candidates {
    let own = gpus.iter().flat_map(|gpu| routes.chosen_nets(*gpu)).map(|net| (net, Distance::Loc));
    let paths = gpus.iter().flat_map(|gpu| routes.access[*gpu].iter().enumerate());
    let mut others = Vec::from_iter(paths.map(|(net, access)| (net, access.outward.distance)));
    others.sort_by_key(|other| other.1);
    let most = if let NicPolicy::AtMost(most) = routes.policy {
        most.saturating_mul(gpus.len())
    } else {
        usize::MAX
    };
    let mut all = Candidates::new();
    for (net, class) in own.chain(others) {
        if all.len() < most && all.iter().all(|known| known.0 != net) {
            all.push((net, class));
        }
    }
    all
}

impl Preferences {
    pub fn new(routes: &Routes) -> Self {
        let (wiring, gpus) = (&routes.wiring, Vec::from_iter(0..routes.wiring.gpus.len()));
        let first_gpus = |net| {
            let (mut nearest, owner) = (routes.best_gpus(net), routes.owner(net));
            nearest.sort_by_key(|gpu| Some(*gpu) != owner);
            nearest
        };
        Self {
            entries: candidates(routes, &gpus),
            exits: gpus.iter().map(|gpu| candidates(routes, &[*gpu])).collect(),
            first_gpus: (0..wiring.nets.len()).map(first_gpus).collect(),
            slots: gpus
                .iter()
                .map(|gpu| wiring.wire_up(wiring.position(Node::Gpu(*gpu))?))
                .collect(),
            has_nvswitch: wiring.position(Node::NvSwitch).is_some(),
        }
    }
}

pub fn within(candidates: &Candidates, class: Distance) -> &[(usize, Distance)] {
    &candidates[..candidates.partition_point(|candidate| candidate.1 <= class)]
}
