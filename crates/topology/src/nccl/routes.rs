//! NCCL 2.27's paths between GPUs and network devices, and its choice among them.

use super::distance::{Reach, linked_gb_s, pci_reach};
use super::nets::Net;
use super::{Distance, Settings};
use crate::{Gpu, Topology};

/// GPUs and nets are known by their positions in these lists.
pub struct Routes<'a> {
    pub gpus: &'a [&'a Gpu],
    pub nets: &'a [Net<'a>],
    /// By GPU, then net.
    routes: Vec<Vec<Route>>,
    pub gdr_level: Distance,
}

#[derive(Clone, Copy)]
pub struct Route {
    /// By the shortest way, whether or not NCCL would take it.
    pub direct: Distance,
    pub outward: Reach,
    inward: Reach,
    /// The GPU through which sends go, under PXN.
    pub relay: Option<usize>,
}

/// The positions of the best paths.
fn best(reaches: impl Iterator<Item = Reach> + Clone) -> Vec<usize> {
    let top = reaches.clone().reduce(|top, next| if next.is_better_than(top) { next } else { top });
    reaches.enumerate().filter(|pair| Some(pair.1) == top).map(|pair| pair.0).collect()
}

impl<'a> Routes<'a> {
    pub fn new(
        topology: &Topology,
        settings: &Settings,
        gpus: &'a [&'a Gpu],
        nets: &'a [Net<'a>],
    ) -> Self {
        let reach = |gpu: &Gpu, net: &Net, through_host| {
            pci_reach(topology, gpu, &net.first.device, through_host).narrowed(net.gb_s)
        };
        let route = |gpu, net| {
            let reach = reach(gpu, net, false);
            Route { direct: reach.distance, outward: reach, inward: reach, relay: None }
        };
        let routes =
            gpus.iter().map(|gpu| nets.iter().map(|net| route(gpu, net)).collect()).collect();
        let gdr_level = settings.level("NCCL_NET_GDR_LEVEL").unwrap_or(Distance::Pxb);
        let mut this = Self { gpus, nets, routes, gdr_level };
        // Each change bears on which GPU the next net belongs to, so NCCL's order is kept.
        for (net, device) in nets.iter().enumerate() {
            let mut owner = this.owner(net);
            for (gpu, sender) in gpus.iter().enumerate() {
                if let Some(owner) = owner.filter(|_| !settings.is_on("NCCL_PXN_DISABLE")) {
                    this.relay_if_better(gpu, net, owner);
                }
                if this.routes[gpu][net].outward.distance < Distance::Phb
                    && this.has_gdr(gpu, net) == Some(false)
                {
                    let (staged, direct) =
                        (reach(sender, device, true), this.routes[gpu][net].direct);
                    this.routes[gpu][net] =
                        Route { direct, outward: staged, inward: staged, relay: None };
                    owner = this.owner(net);
                }
            }
        }
        this
    }

    pub fn route(&self, gpu: usize, net: usize) -> Route {
        self.routes[gpu][net]
    }

    fn relay_if_better(&mut self, gpu: usize, net: usize, owner: usize) {
        let (own, owners) = (self.routes[gpu][net].outward, self.routes[owner][net].outward);
        let link = linked_gb_s(self.gpus[owner], self.gpus[gpu]).filter(|_| owner != gpu);
        if let Some(gb_s) = link
            && owners.distance <= Distance::Pxb
            && (owners.gb_s > own.gb_s || own.distance > Distance::Pxb)
        {
            // Without widths, a relay must not look narrower than the paths beside it.
            let gb_s = if owners.gb_s.is_finite() { owners.gb_s.min(gb_s) } else { owners.gb_s };
            self.routes[gpu][net].outward = Reach { distance: Distance::Pxn, gb_s };
            self.routes[gpu][net].relay = Some(owner);
        }
    }

    /// Unknown where the path allows it, and nothing says whether the drivers do.
    pub fn has_gdr(&self, gpu: usize, net: usize) -> Option<bool> {
        let sender = self.routes[gpu][net].relay.unwrap_or(gpu);
        let distance = match self.routes[sender][net].direct {
            Distance::P2c => Distance::C2c,
            distance => distance,
        };
        let by_net = self.nets[net].first.supports_gdr;
        let is_refused = [by_net, self.gpus[gpu].supports_gdr].contains(&Some(false));
        if is_refused || distance > self.gdr_level { Some(false) } else { by_net }
    }

    /// The nets that are as good as any other for this GPU.
    pub fn best_nets(&self, gpu: usize) -> Vec<usize> {
        best(self.routes[gpu].iter().map(|route| route.outward))
    }

    fn best_gpus(&self, net: usize) -> Vec<usize> {
        best(self.routes.iter().map(move |row| row[net].inward))
    }

    /// The nets that its channels use in turn. GPUs that share nets start at different ones.
    pub fn chosen_nets(&self, gpu: usize) -> Vec<usize> {
        let nets = self.best_nets(gpu);
        let Some(first) = nets.first() else { return nets };
        let share = nets.len().div_ceil(self.best_gpus(*first).len().max(1));
        let index = self.gpus[gpu].index;
        let mirrored =
            || index.reverse_bits().checked_shr(u32::BITS - nets.len().ilog2()).unwrap_or(0);
        let start = if nets.len().is_power_of_two() { mirrored() } else { index } as usize;
        (0..share).map(|channel| nets[(start + channel) % nets.len()]).collect()
    }

    /// The GPU that uses this net on its earliest channel.
    fn owner(&self, net: usize) -> Option<usize> {
        let users = self.best_gpus(net).into_iter().filter_map(|gpu| {
            Some((self.chosen_nets(gpu).iter().position(|chosen| *chosen == net)?, gpu))
        });
        users.min().map(|pair| pair.1)
    }
}
