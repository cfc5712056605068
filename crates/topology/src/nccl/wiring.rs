//! A host as NCCL sees it: nodes, and the one-way wires between them.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use super::{Net, Rate};
use crate::{BusId, Device, Gpu, LinkEnd, Origin, PciDevice, Topology};

/// Grace's link to one GPU, at its narrowest.
const C2C: Rate = Rate(223_000);

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Node {
    /// A NUMA node.
    Cpu(Option<u32>),
    Switch(BusId),
    /// By its position in [`Wiring::gpus`].
    Gpu(usize),
    /// What holds one or more nets. Virtual interfaces share one that has no address.
    Card(Option<BusId>),
    /// By its position in [`Wiring::nets`].
    Net(usize),
    NvSwitch,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Medium {
    Port,
    /// The link above this device.
    Pcie(Option<BusId>),
    Sockets,
    NvLink,
    C2c,
}

/// A wire's opposite stands beside it, so their positions differ in the last bit.
#[derive(Clone, Copy, Debug)]
pub struct Wire {
    pub from: usize,
    pub to: usize,
    pub medium: Medium,
    pub rate: Rate,
}

#[derive(Clone)]
pub struct Wiring<'a> {
    pub topology: &'a Topology,
    /// Both are in NCCL's order, on which its choices among equals depend.
    pub gpus: Vec<&'a Gpu>,
    pub nets: Vec<&'a Net<'a>>,
    pub nodes: Vec<Node>,
    pub wires: Vec<Wire>,
    /// Each node's wires, in the order in which paths try them.
    pub leaving: Vec<Vec<usize>>,
}

#[derive(Clone, Copy)]
enum End<'a> {
    Gpu(usize, &'a Gpu),
    Net(&'a Net<'a>),
}

/// The generation of a Broadcom switch that shows itself as two levels, if this is that level of one.
fn broadcom_generation(switch: &PciDevice, is_lower_level: bool) -> Option<u8> {
    let makers = (switch.vendor?, switch.subsystem_vendor?);
    match (makers, switch.device?, switch.subsystem_device? >> 12) {
        ((0x1000, 0x1000), 0xc010, 0xa) => Some(4),
        ((0x1000, 0x1000), 0xc030, level) if level == u16::from(is_lower_level) => Some(5),
        _ => None,
    }
}

/// From a device's NUMA node down to the switch above it, with two-level switches as one.
fn way_down(topology: &Topology, device: &Device) -> Vec<Node> {
    let (mut way, mut may_absorb) = (vec![Node::Cpu(device.numa_node)], None);
    for level in Vec::from_iter(topology.ancestry(device.bus_id).skip(1)).into_iter().rev() {
        if may_absorb.take().is_none_or(|upper| broadcom_generation(level, true) != Some(upper)) {
            may_absorb = broadcom_generation(level, false);
            way.push(Node::Switch(level.bus_id));
        }
    }
    way
}

/// Each rank describes its own GPU and all NICs, and NCCL merges these in the order of the ranks. So
/// a branch stands where the first rank that knew of it put it.
fn in_nccls_order<'a>(
    topology: &Topology,
    ranks: &[&'a Gpu],
    nets: &'a [Net<'a>],
) -> Vec<(Vec<Node>, End<'a>)> {
    let gpus = ranks.iter().enumerate().map(|(rank, gpu)| (&gpu.device, End::Gpu(rank, gpu)));
    let mut all = Vec::from_iter(
        gpus.chain(nets.iter().map(|net| (&net.first.device, End::Net(net))))
            .map(|(device, end)| (way_down(topology, device), device.bus_id, end)),
    );
    let first_cpu = all.first().map(|first| first.0[0]);
    let rank_of = |end: &End| if let End::Gpu(rank, _) = end { *rank } else { 0 };
    let mut first_ranks = BTreeMap::new();
    for (way, bus_id, end) in &mut all {
        // An interface that sits nowhere goes with the first GPU.
        way[0] =
            first_cpu.filter(|_| bus_id.is_none() && way[0] == Node::Cpu(None)).unwrap_or(way[0]);
        for node in way.iter() {
            let first = first_ranks.entry(*node).or_insert(usize::MAX);
            *first = rank_of(end).min(*first);
        }
    }
    let places =
        BTreeMap::from_iter(topology.pci.iter().enumerate().map(|(at, it)| (it.bus_id, at)));
    let place = |node: &Node| match node {
        Node::Cpu(_) if topology.origin == Origin::Sysfs && Some(*node) == first_cpu => None,
        Node::Cpu(id) => {
            topology.pci.iter().position(|it| it.numa_node == *id).or(Some(usize::MAX))
        }
        Node::Switch(bus_id) | Node::Card(Some(bus_id)) => places.get(bus_id).copied(),
        _ => Some(usize::MAX),
    };
    all.sort_by_cached_key(|(way, bus_id, end)| {
        let above = way.iter().map(|node| (first_ranks[node], place(node)));
        Vec::from_iter(above.chain([(rank_of(end), place(&Node::Card(*bus_id)))]))
    });
    all.into_iter().map(|(way, _, end)| (way, end)).collect()
}

impl<'a> Wiring<'a> {
    /// For a job with a rank on each of `ranks`, of which it leaves out those that `is_kept` refuses.
    pub fn new(
        topology: &'a Topology,
        ranks: &[&'a Gpu],
        nets: &'a [Net<'a>],
        is_kept: impl Fn(&Gpu) -> bool,
    ) -> Self {
        let (gpus, nodes, wires, leaving) = Default::default();
        let mut this = Self { topology, gpus, nets: Vec::new(), nodes, wires, leaving };
        let mut known = BTreeMap::new();
        for (way, end) in in_nccls_order(topology, ranks, nets) {
            let mut below = |this: &mut Self, parent, node, bus_id| {
                *known.entry((parent, node)).or_insert_with(|| this.add_below(parent, node, bus_id))
            };
            let parent = way.iter().fold(None, |parent, node| {
                let bus_id = if let Node::Switch(bus_id) = node { Some(*bus_id) } else { None };
                Some(below(&mut this, parent, *node, bus_id))
            });
            match end {
                End::Gpu(_, gpu) if is_kept(gpu) => {
                    this.add_below(parent, Node::Gpu(this.gpus.len()), gpu.device.bus_id);
                    this.gpus.push(gpu);
                }
                End::Gpu(..) => {}
                End::Net(net) => {
                    // NCCL's verbs transport gives all functions of a card the address of the first.
                    let bus_id = net.first.device.bus_id;
                    let card = if topology.origin == Origin::Sysfs {
                        bus_id.map(BusId::slot)
                    } else {
                        bus_id
                    };
                    let card = below(&mut this, parent, Node::Card(card), bus_id);
                    let port = this.add(Node::Net(this.nets.len()));
                    this.join(card, port, Medium::Port, net.rate);
                    this.nets.push(net);
                }
            }
        }
        (0..this.gpus.len()).for_each(|gpu| this.add_links_of(gpu));
        let cpus = this.cpus();
        for (at, cpu) in cpus.iter().enumerate() {
            let rate = Rate::between_sockets(&topology.processor);
            cpus[..at].iter().for_each(|other| this.join(*other, *cpu, Medium::Sockets, rate));
        }
        for leaving in &mut this.leaving {
            let leads_up =
                |wire: usize| matches!(this.wires[wire].medium, Medium::Pcie(_)) && wire & 1 == 1;
            leaving.sort_by_key(|wire| (leads_up(*wire), Reverse(this.wires[*wire].rate)));
        }
        this
    }

    pub fn position(&self, node: Node) -> Option<usize> {
        self.nodes.iter().position(|own| *own == node)
    }

    pub fn cpus(&self) -> Vec<usize> {
        (0..self.nodes.len()).filter(|at| matches!(self.nodes[*at], Node::Cpu(_))).collect()
    }

    /// The node, and then each one above it in the PCI tree.
    pub fn way_up(&self, node: usize) -> impl Iterator<Item = usize> {
        std::iter::successors(Some(node), |node| Some(self.wires[self.wire_up(*node)?].to))
    }

    pub fn wire_up(&self, node: usize) -> Option<usize> {
        let is_in_tree =
            |wire: usize| matches!(self.wires[wire].medium, Medium::Pcie(_) | Medium::Port);
        self.leaving[node].iter().copied().find(|wire| wire & 1 == 1 && is_in_tree(*wire))
    }

    fn add(&mut self, node: Node) -> usize {
        self.nodes.push(node);
        self.leaving.push(Vec::new());
        self.nodes.len() - 1
    }

    fn add_below(&mut self, parent: Option<usize>, node: Node, bus_id: Option<BusId>) -> usize {
        let (new, device) = (self.add(node), bus_id.and_then(|it| self.topology.pci_device(it)));
        let rate = device.map_or(Rate::AMPLE, |device| Rate::of_pcie(device.capable_link()));
        parent.into_iter().for_each(|parent| self.join(parent, new, Medium::Pcie(bus_id), rate));
        new
    }

    fn join(&mut self, from: usize, to: usize, medium: Medium, rate: Rate) {
        self.leaving[from].push(self.wires.len());
        // Some makers' files link each GPU to itself, and NCCL counts that once.
        self.leaving[to].extend((from != to).then_some(self.wires.len() + 1));
        self.wires
            .extend([Wire { from, to, medium, rate }, Wire { from: to, to: from, medium, rate }]);
    }

    fn add_links_of(&mut self, position: usize) {
        let (gpu, Some(own)) = (self.gpus[position], self.position(Node::Gpu(position))) else {
            return;
        };
        let cpu = self.way_up(own).last();
        for link in gpu.links.iter().flatten() {
            let (other, count) = match link.to {
                LinkEnd::Cpu => (cpu, link.count),
                LinkEnd::Switch => (
                    self.position(Node::NvSwitch).or_else(|| Some(self.add(Node::NvSwitch))),
                    link.count,
                ),
                LinkEnd::Gpu(index) => {
                    let Some(peer) = self.gpus.iter().position(|it| it.index == index) else {
                        continue;
                    };
                    let back = self.gpus[peer].links_to(LinkEnd::Gpu(gpu.index));
                    let is_new = peer >= position || back.is_none();
                    let count = link.count.min(back.unwrap_or(*link).count);
                    (self.position(Node::Gpu(peer)).filter(|_| is_new), count)
                }
            };
            if let Some(other) = other.filter(|_| count > 0) {
                self.join(own, other, Medium::NvLink, Rate::of_one_nvlink(gpu).times(count));
            }
        }
        if let Some(cpu) = cpu.filter(|_| gpu.has_c2c) {
            self.join(own, cpu, Medium::C2c, C2C);
        }
    }
}
