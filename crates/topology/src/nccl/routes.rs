//! The paths that NCCL uses once P2P, GPUDirect and PXN have had their say, and its choice among NICs.

use super::shortest::{Route, Signposts};
use super::wiring::{Node, Wiring};
use super::{Distance, NicPolicy, Rate, Settings};

/// GPUs and nets are known by their positions in the wiring's lists.
pub struct Routes<'a> {
    pub wiring: Wiring<'a>,
    /// By the sender, then the receiver.
    pub between: Vec<Vec<Route>>,
    /// By GPU, then net.
    pub access: Vec<Vec<Access>>,
    pub gdr_level: Distance,
    pub policy: NicPolicy,
    p2p_level: Distance,
}

/// How a GPU and a net reach each other.
pub struct Access {
    /// By the shortest way, whether or not NCCL would take it.
    pub direct: Distance,
    pub outward: Route,
    pub inward: Route,
    /// The GPU through which sends go, under PXN.
    pub relay: Option<usize>,
}

/// The positions of the best.
fn best<'a>(routes: impl Iterator<Item = &'a Route> + Clone) -> Vec<usize> {
    let top = routes.clone().map(Route::merit).max();
    routes.enumerate().filter(|pair| Some(pair.1.merit()) == top).map(|pair| pair.0).collect()
}

/// The shortest paths to each GPU, net and CPU.
struct Map<'a> {
    wiring: &'a Wiring<'a>,
    posts: Vec<Option<Signposts>>,
    gpus: Vec<usize>,
    nets: Vec<usize>,
}

impl<'a> Map<'a> {
    fn new(wiring: &'a Wiring<'a>, settings: &Settings) -> Self {
        let may_relay = !settings.is_on("NCCL_NVB_DISABLE");
        let posts = wiring.nodes.iter().enumerate().map(|(at, node)| {
            let is_goal = matches!(node, Node::Cpu(_) | Node::Gpu(_) | Node::Net(_));
            is_goal.then(|| Signposts::to(wiring, at, may_relay))
        });
        let all =
            |kind: fn(usize) -> Node| (0..).map_while(|at| wiring.position(kind(at))).collect();
        Self { wiring, posts: posts.collect(), gpus: all(Node::Gpu), nets: all(Node::Net) }
    }

    fn route(&self, from: usize, to: usize) -> Route {
        let none = || Route { wires: Vec::new(), distance: Distance::Net, rate: Rate(0) };
        self.posts[to].as_ref().map_or_else(none, |posts| posts.route_from(self.wiring, from))
    }

    /// The nearest to each GPU.
    fn cpus(&self) -> Vec<usize> {
        let all = self.wiring.cpus();
        let nearest =
            |gpu: &usize| all.iter().copied().min_by_key(|cpu| self.route(*gpu, *cpu).wires.len());
        self.gpus.iter().filter_map(nearest).collect()
    }

    fn by_way_of(&self, from: usize, cpu: usize, to: usize) -> Route {
        self.route(from, cpu).then(&self.route(cpu, to))
    }
}

impl<'a> Routes<'a> {
    pub fn new(wiring: Wiring<'a>, settings: &Settings) -> Self {
        let is_amd = wiring.topology.processor.vendor.as_deref() == Some("AuthenticAMD");
        let p2p_level = match settings.level("NCCL_P2P_LEVEL") {
            _ if settings.is_on("NCCL_P2P_DISABLE") => Distance::Loc,
            Some(level) => level,
            None if is_amd && wiring.gpus.len() <= 2 => Distance::Sys,
            None => Distance::Pxb,
        };
        let has_c2c = wiring.gpus.iter().any(|gpu| gpu.has_c2c);
        let usual_gdr_level = if has_c2c { Distance::P2c } else { Distance::Pxb };
        let gdr_level = settings.level("NCCL_NET_GDR_LEVEL").unwrap_or(usual_gdr_level);
        let (copy, policy) = (wiring.clone(), settings.nic_policy());
        let map = Map::new(&copy, settings);
        let cpus = map.cpus();
        let between = |from: &usize| {
            let route = |(to, cpu): (&usize, &usize)| {
                let shortest = Some(map.route(*from, *to)).filter(|it| it.distance <= p2p_level);
                shortest.unwrap_or_else(|| map.by_way_of(*from, *cpu, *to))
            };
            map.gpus.iter().zip(&cpus).map(route).collect()
        };
        let access = |gpu: usize, net: usize| {
            let (outward, inward) = (map.route(gpu, net), map.route(net, gpu));
            Access { direct: outward.distance, outward, inward, relay: None }
        };
        let access = |gpu: &usize| map.nets.iter().map(|net| access(*gpu, *net)).collect();
        let between = map.gpus.iter().map(between).collect();
        let access = map.gpus.iter().map(access).collect();
        let mut this = Self { wiring, between, access, gdr_level, policy, p2p_level };
        this.mark_pairs_that_use_the_network(settings);
        this.mark_c2c_paths(&map, &cpus);
        (0..map.nets.len()).for_each(|net| this.settle(net, &map, &cpus, settings));
        this
    }

    /// NCCL prefers the network where both GPUs have a near NIC that is faster than their own path.
    fn mark_pairs_that_use_the_network(&mut self, settings: &Settings) {
        let near_nic = |row: &Vec<Access>| {
            row.iter().filter(|it| it.direct <= Distance::Pxb).map(|it| it.outward.rate).max()
        };
        let may_use_nics = !settings.is_on("NCCL_NET_DISABLE_INTRA");
        let nics =
            Vec::from_iter(self.access.iter().map(|row| near_nic(row).filter(|_| may_use_nics)));
        for (from, row) in self.between.iter_mut().enumerate() {
            for (to, route) in row.iter_mut().enumerate().filter(|pair| pair.0 != from) {
                let is_slower = Some(route.rate) < nics[from].min(nics[to]);
                let is_usable = match route.distance {
                    distance if distance > self.p2p_level => {
                        !is_slower && !settings.is_on("NCCL_SHM_DISABLE")
                    }
                    Distance::Nvb => true,
                    _ => !is_slower,
                };
                route.distance = if is_usable { route.distance } else { Distance::Net };
            }
        }
    }

    fn mark_c2c_paths(&mut self, map: &Map, cpus: &[usize]) {
        for (gpu, cpu) in cpus.iter().enumerate().filter(|pair| map.wiring.gpus[pair.0].has_c2c) {
            for net in self.best_nets(gpu) {
                let halves =
                    [map.gpus[gpu], map.nets[net]].map(|end| map.route(end, *cpu).distance);
                let access = &mut self.access[gpu][net];
                if halves[0].joined(halves[1]) == Distance::P2c && access.direct > Distance::P2c {
                    access.direct = Distance::P2c;
                    (access.outward.distance, access.inward.distance) =
                        (Distance::P2c, Distance::P2c);
                }
            }
        }
    }

    /// Each change bears on which GPU a net belongs to, so NCCL's order is kept.
    fn settle(&mut self, net: usize, map: &Map, cpus: &[usize], settings: &Settings) {
        let mut owner = self.owner(net);
        for (gpu, cpu) in cpus.iter().enumerate() {
            let relay = owner.filter(|owner| *owner != gpu && !settings.is_on("NCCL_PXN_DISABLE"));
            let mut has_changed = relay.is_some_and(|relay| self.relay_if_better(gpu, net, relay))
                && self.best_gpus(net).contains(&gpu);
            if self.access[gpu][net].outward.distance < Distance::Phb
                && self.has_gdr(gpu, net) == Some(false)
            {
                let (access, own, port) =
                    (&mut self.access[gpu][net], map.gpus[gpu], map.nets[net]);
                (access.outward, access.inward) =
                    (map.by_way_of(own, *cpu, port), map.by_way_of(port, *cpu, own));
                (access.relay, has_changed) = (None, true);
            }
            owner = if has_changed { self.owner(net) } else { owner };
        }
    }

    fn relay_if_better(&mut self, gpu: usize, net: usize, relay: usize) -> bool {
        let (own, onward) = (&self.access[gpu][net].outward, &self.access[relay][net].outward);
        let is_better = onward.distance <= Distance::P2c
            && self.between[relay][gpu].distance <= Distance::Nvl
            && (onward.rate > own.rate || own.distance > Distance::Pxn);
        if is_better {
            let outward =
                Route { distance: Distance::Pxn, ..self.between[gpu][relay].then(onward) };
            (self.access[gpu][net].outward, self.access[gpu][net].relay) = (outward, Some(relay));
        }
        is_better
    }

    /// Whether one writes straight to the other's memory.
    pub fn has_p2p(&self, from: usize, to: usize) -> bool {
        self.between[from][to].distance <= self.p2p_level
    }

    /// Unknown where the path allows it, and nothing says whether the drivers do.
    pub fn has_gdr(&self, gpu: usize, net: usize) -> Option<bool> {
        let sender = self.access[gpu][net].relay.unwrap_or(gpu);
        let by_net = self.wiring.nets[net].first.supports_gdr;
        let is_refused = [by_net, self.wiring.gpus[gpu].supports_gdr].contains(&Some(false));
        let is_far = self.access[sender][net].outward.distance > self.gdr_level;
        if is_refused || is_far { Some(false) } else { by_net }
    }

    /// The nets that are as good as any other for this GPU.
    pub fn best_nets(&self, gpu: usize) -> Vec<usize> {
        best(self.access[gpu].iter().map(|access| &access.outward))
    }

    pub fn best_gpus(&self, net: usize) -> Vec<usize> {
        best(self.access.iter().map(move |row| &row[net].inward))
    }

    /// The nets that its channels use in turn. GPUs that share nets start at different ones.
    pub fn chosen_nets(&self, gpu: usize) -> Vec<usize> {
        let nets = self.best_nets(gpu);
        let Some(first) = nets.first() else { return nets };
        let share = match self.policy {
            NicPolicy::Shared => nets.len().div_ceil(self.best_gpus(*first).len().max(1)),
            NicPolicy::All => nets.len(),
            NicPolicy::AtMost(most) => nets.len().min(most),
        };
        let index = self.wiring.gpus[gpu].index;
        let mirrored =
            || index.reverse_bits().checked_shr(u32::BITS - nets.len().ilog2()).unwrap_or(0);
        let start = if nets.len().is_power_of_two() { mirrored() } else { index } as usize;
        (0..share).map(|channel| nets[(start + channel) % nets.len()]).collect()
    }

    /// The GPU that uses this net on its earliest channel.
    pub fn owner(&self, net: usize) -> Option<usize> {
        let users = self.best_gpus(net).into_iter().filter_map(|gpu| {
            Some((self.chosen_nets(gpu).iter().position(|chosen| *chosen == net)?, gpu))
        });
        users.min().map(|pair| pair.1)
    }
}
