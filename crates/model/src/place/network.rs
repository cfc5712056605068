//! The links of one host, and those that traffic between two of its GPUs crosses.

use std::collections::BTreeMap;

use commprobe_topology::nccl::Rate;
use commprobe_topology::{Class, Device, Gpu, LinkEnd, Origin, Topology};

/// NCCL's figure for a PCIe link that it knows nothing of.
pub const UNKNOWN_GB_S: f64 = 12.0;

pub struct Link {
    pub ends: [String; 2],
    pub kind: &'static str,
    /// NCCL's estimate, one way.
    pub gb_s: Option<f64>,
}

/// One direction of a link: its position times two, and one more if from its second end.
pub type Lane = usize;

pub struct Network {
    pub links: Vec<Link>,
    /// By the positions of the sender and the receiver among the host's GPUs.
    routes: Vec<Vec<Vec<Lane>>>,
}

/// A GPU, a switch or a NUMA node, and the rate of the link above it.
type Stop = (String, Option<f64>);

struct Builder<'a> {
    topology: &'a Topology,
    /// From each GPU up to its NUMA node.
    ways_up: Vec<Vec<Stop>>,
    hides_switch: bool,
    links: Vec<Link>,
    positions: BTreeMap<[String; 2], usize>,
}

impl Network {
    pub fn of(topology: &Topology) -> Self {
        let gpus = &topology.gpus;
        let is_matrix = topology.origin == Origin::NvidiaSmi;
        let mut builder = Builder {
            topology,
            ways_up: if is_matrix {
                ways_by_class(topology)
            } else {
                gpus.iter().map(|gpu| way_by_tree(topology, gpu)).collect()
            },
            hides_switch: topology.hides_nvswitch(),
            links: Vec::new(),
            positions: BTreeMap::new(),
        };
        let routes = (0..gpus.len())
            .map(|from| (0..gpus.len()).map(|to| builder.route(from, to)).collect())
            .collect();
        Self { links: builder.links, routes }
    }

    pub fn route(&self, from: usize, to: usize) -> &[Lane] {
        &self.routes[from][to]
    }

    /// The rate of a ring through the first GPUs, in order. Absent unless all its links' are known.
    pub fn ring_gb_s(&self, gpus: usize) -> Option<f64> {
        let mut flows = BTreeMap::<Lane, f64>::new();
        for lane in (0..gpus).flat_map(|from| self.route(from, (from + 1) % gpus)) {
            *flows.entry(*lane).or_default() += 1.0;
        }
        let shares = flows.iter().map(|(lane, flows)| Some(self.links[lane / 2].gb_s? / flows));
        shares.collect::<Option<Vec<_>>>()?.into_iter().reduce(f64::min)
    }
}

impl Builder<'_> {
    fn lane(&mut self, from: &str, to: &str, kind: &'static str, gb_s: Option<f64>) -> Lane {
        let is_reversed = from > to;
        let ends = if is_reversed { [to, from] } else { [from, to] }.map(str::to_owned);
        let position = self.positions.entry(ends).or_insert_with_key(|ends| {
            self.links.push(Link {
                ends: ends.clone(),
                kind,
                gb_s: gb_s.filter(|rate| *rate > 0.0),
            });
            self.links.len() - 1
        });
        *position * 2 + usize::from(is_reversed)
    }

    /// As in NCCL: NVLink, then NVLink through one other GPU, then PCIe.
    fn route(&mut self, from: usize, to: usize) -> Vec<Lane> {
        let gpus = &self.topology.gpus;
        let (sender, receiver) = (&gpus[from], &gpus[to]);
        if from == to {
            return Vec::new();
        }
        if sender.links_between(receiver).is_some() {
            return self.linked(sender, receiver);
        }
        let width = |relay: &Gpu| {
            Some(sender.links_between(relay)?.count.min(relay.links_between(receiver)?.count))
        };
        match gpus
            .iter()
            .rev()
            .filter_map(|relay| Some((width(relay)?, relay)))
            .max_by_key(|it| it.0)
        {
            Some((_, relay)) => [self.linked(sender, relay), self.linked(relay, receiver)].concat(),
            None => self.over_pcie(from, to),
        }
    }

    fn linked(&mut self, from: &Gpu, to: &Gpu) -> Vec<Lane> {
        let Some(link) = from.links_between(to) else { return Vec::new() };
        let kind = if link.fabric == commprobe_topology::Fabric::Xgmi { "XGMI" } else { "NVLink" };
        let rate = |gpu: &Gpu| {
            let count = gpu
                .links_to(LinkEnd::Switch)
                .filter(|_| link.to == LinkEnd::Switch)
                .unwrap_or(link)
                .count;
            Some(Rate::of_one_nvlink(gpu).times(count).gb_s())
        };
        let (sender, receiver) = (&from.device.name, &to.device.name);
        if link.to == LinkEnd::Switch || self.hides_switch {
            vec![
                self.lane(sender, "NVSwitch", kind, rate(from)),
                self.lane("NVSwitch", receiver, kind, rate(to)),
            ]
        } else {
            vec![self.lane(sender, receiver, kind, rate(from))]
        }
    }

    fn over_pcie(&mut self, from: usize, to: usize) -> Vec<Lane> {
        let [mut up, mut down] = [from, to].map(|gpu| self.ways_up[gpu].clone());
        while let ([.., a, _], [.., b, _]) = (&up[..], &down[..])
            && a.0 == b.0
        {
            up.pop();
            down.pop();
        }
        let mut lanes: Vec<_> =
            up.windows(2).map(|it| self.lane(&it[0].0, &it[1].0, "PCIe", it[0].1)).collect();
        if let Some((near, far)) = up.last().zip(down.last()).filter(|(near, far)| near.0 != far.0)
        {
            let processor = &self.topology.processor;
            let rate = processor.arch.as_ref().map(|_| Rate::between_sockets(processor).gb_s());
            lanes.push(self.lane(&near.0, &far.0, "sockets", rate));
        }
        lanes
            .extend(down.windows(2).rev().map(|it| self.lane(&it[1].0, &it[0].0, "PCIe", it[0].1)));
        lanes
    }
}

fn way_by_tree(topology: &Topology, gpu: &Gpu) -> Vec<Stop> {
    let mut way: Vec<Stop> = topology
        .ancestry(gpu.device.bus_id)
        .map(|pci| {
            (
                format!("switch {}", pci.bus_id),
                pci.capable_link().gb_s().map(|_| Rate::of_pcie(pci.capable_link()).gb_s()),
            )
        })
        .collect();
    let own_rate = way.first().and_then(|own| own.1);
    way.splice(..way.len().min(1), [(gpu.device.name.clone(), own_rate)]);
    way.push((
        gpu.device.numa_node.map_or("the host".to_owned(), |node| format!("NUMA {node}")),
        None,
    ));
    way
}

/// A matrix names no switch, so each is known by the devices that it joins.
fn ways_by_class(topology: &Topology) -> Vec<Vec<Stop>> {
    let devices: Vec<&Device> = topology.devices().collect();
    let mut ways: Vec<_> =
        topology.gpus.iter().map(|gpu| vec![(gpu.device.name.clone(), None)]).collect();
    let mut leaders: Vec<_> = (0..devices.len()).collect();
    let levels = [
        (Class::Pix, "switch"),
        (Class::Pxb, "upper switch"),
        (Class::Phb, "host bridge"),
        (Class::Node, "socket"),
    ];
    for (level, noun) in levels {
        let before = leaders.clone();
        for (a, b) in (0..devices.len()).flat_map(|a| (0..a).map(move |b| (a, b))) {
            let class =
                topology.stated.get(&devices[a].name).and_then(|row| row.get(&devices[b].name));
            let share_cpus = level == Class::Node
                && devices[a].cpus.is_some()
                && devices[a].cpus == devices[b].cpus;
            let (kept, merged) = (leaders[a].min(leaders[b]), leaders[a].max(leaders[b]));
            if kept != merged && (class == Some(&level) || share_cpus) {
                leaders
                    .iter_mut()
                    .filter(|leader| **leader == merged)
                    .for_each(|leader| *leader = kept);
            }
        }
        for (gpu, way) in ways.iter_mut().enumerate() {
            let members =
                |leaders: &[usize]| leaders.iter().filter(|it| **it == leaders[gpu]).count();
            let leader = devices[leaders[gpu]];
            match leader.numa_node {
                Some(node) if level == Class::Node => way.push((format!("NUMA {node}"), None)),
                _ if level == Class::Node || members(&leaders) > members(&before) => {
                    way.push((format!("{noun} of {}", leader.name), None));
                }
                _ => {}
            }
        }
    }
    ways
}
