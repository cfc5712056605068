//! What NCCL would make of a topology: each GPU's NICs, transports and proxy CPUs.

mod distance;
mod nets;
mod overlay;
mod rate;
mod routes;
mod settings;
mod shortest;
mod wiring;

use serde::Serialize;

pub use self::distance::Distance;
pub use self::nets::{Net, usable_nets};
pub use self::rate::Rate;
pub use self::routes::{Access, Routes};
pub use self::settings::{NicPolicy, Settings};
pub use self::shortest::Route;
pub use self::wiring::{Medium, Node, Wire, Wiring};
use super::{Gpu, Origin, Topology};
use crate::cpu_list::CpuSet;

/// For one GPU of a job that uses all that it can see.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Choice {
    #[serde(skip)]
    pub gpu: String,
    /// The NICs of its channels, in turn.
    pub nics: Vec<String>,
    /// They were seen in use, and not predicted.
    pub observed: bool,
    /// All that NCCL finds equally good. Which of them a GPU starts at differs between versions.
    pub candidates: Vec<String>,
    /// To the first NIC, by the shortest way.
    pub path: Option<Distance>,
    pub why: String,
    /// Unknown where the path allows it, and nothing says whether the drivers do.
    pub gdr: Option<bool>,
    /// Why not, where GPUDirect RDMA would not be used.
    pub gdr_obstacle: Option<String>,
    /// The GPU through which its sends would go.
    pub pxn_via: Option<String>,
    /// Those through which it would send in rings, which end at other GPUs' NICs. It takes the search
    /// for channels to tell.
    pub ring_pxn_via: Option<Vec<String>>,
    /// The GPUs that it reaches directly. It reaches the others through host memory or the network.
    pub p2p_peers: Vec<String>,
    pub proxy_cpus: Option<CpuSet>,
}

/// The choices of the GPUs that the job can see, in the topology's order.
pub fn choices(topology: &Topology, settings: &Settings) -> Vec<Choice> {
    let topology = &*topology.with_implied_tree();
    let (ranks, nets) = (settings.visible_gpus(topology), usable_nets(topology, settings));
    let routes = Routes::new(Wiring::new(topology, &ranks, &nets, |_| true), settings);
    let position = |gpu: &Gpu| routes.wiring.gpus.iter().position(|it| it.index == gpu.index);
    let visible =
        Vec::from_iter(topology.gpus.iter().filter_map(|gpu| Some((position(gpu)?, gpu))));
    let choice = |&(own, gpu): &(usize, &Gpu)| Choice {
        gpu: gpu.device.name.clone(),
        p2p_peers: (visible.iter())
            .filter(|(other, _)| *other != own && routes.has_p2p(own, *other))
            .map(|(_, peer)| peer.device.name.clone())
            .collect(),
        proxy_cpus: proxy_cpus(settings, gpu),
        ..network_choice(topology, settings, &routes, own)
    };
    visible.iter().map(choice).collect()
}

fn network_choice(topology: &Topology, settings: &Settings, routes: &Routes, gpu: usize) -> Choice {
    let names = |nets: &[usize]| {
        nets.iter().flat_map(|net| routes.wiring.nets[*net].names.clone()).collect::<Vec<_>>()
    };
    let bus_id = routes.wiring.gpus[gpu].device.bus_id;
    let observed = settings
        .observed_nics
        .iter()
        .filter(|seen| Some(seen.0) == bus_id)
        .map(|seen| seen.1.clone());
    let observed: Vec<_> = observed.collect();
    let (best, chosen) = (routes.best_nets(gpu), routes.chosen_nets(gpu));
    let first = match observed.first() {
        Some(name) => routes.wiring.nets.iter().position(|net| net.names.contains(name)),
        None => chosen.first().copied(),
    };
    let why = match first {
        _ if !observed.is_empty() => "seen in use".to_owned(),
        Some(net) => explain(topology, routes, gpu, net, best.len()),
        None if topology.nics.is_empty() => "no NIC is known".to_owned(),
        None => "no NIC is both up and allowed by the settings".to_owned(),
    };
    let route = first.map(|net| &routes.access[gpu][net]);
    Choice {
        observed: !observed.is_empty(),
        nics: if observed.is_empty() { names(&chosen) } else { observed },
        candidates: names(&best),
        path: route.map(|route| route.direct),
        why,
        gdr: first.and_then(|net| routes.has_gdr(gpu, net)),
        gdr_obstacle: first.and_then(|net| gdr_obstacle(routes, gpu, net)),
        pxn_via: route
            .and_then(|route| route.relay)
            .map(|relay| routes.wiring.gpus[relay].device.name.clone()),
        ..Choice::default()
    }
}

fn explain(topology: &Topology, routes: &Routes, gpu: usize, net: usize, ties: usize) -> String {
    let own = &routes.access[gpu][net].outward;
    let others = routes.access[gpu].iter().map(|access| &access.outward);
    let has_widths = topology.origin != Origin::NvidiaSmi;
    let merit = match others.filter(|it| it.merit() != own.merit()).map(|it| it.rate).max() {
        _ if routes.wiring.nets.len() == 1 => return "the only usable NIC".to_owned(),
        None => "no path is better".to_owned(),
        Some(_) if !has_widths => "the nearest, if all links are equally wide".to_owned(),
        Some(next) if next < own.rate => {
            format!("the widest path, at NCCL's {} GB/s against {next}", own.rate)
        }
        Some(_) => "the nearest of the widest paths".to_owned(),
    };
    match ties {
        ..2 => merit,
        _ if routes.chosen_nets(gpu).len() == ties => {
            format!("{merit}; {ties} equals, used in turn")
        }
        _ => format!("{merit}; its share of {ties} equals"),
    }
}

fn gdr_obstacle(routes: &Routes, gpu: usize, net: usize) -> Option<String> {
    let (nic, distance) = (routes.wiring.nets[net].first, routes.access[gpu][net].direct);
    Some(match routes.has_gdr(gpu, net) {
        Some(true) | None => return None,
        _ if nic.is_rdma == Some(false) => "sockets cannot use it".to_owned(),
        _ if nic.supports_gdr == Some(false) => format!("{} does not support it", nic.device.name),
        _ if routes.wiring.gpus[gpu].supports_gdr == Some(false) => {
            "the GPU does not support it".to_owned()
        }
        _ => format!("{distance} is beyond NCCL_NET_GDR_LEVEL ({})", routes.gdr_level),
    })
}

/// The CPUs near the GPU that the launcher allows. Where that leaves none, the launcher's stay.
fn proxy_cpus(settings: &Settings, gpu: &Gpu) -> Option<CpuSet> {
    let allowed = settings.allowed_cpus.as_ref();
    let narrowed =
        |near: &CpuSet| match allowed.filter(|_| !settings.is_on("NCCL_IGNORE_CPU_AFFINITY")) {
            Some(allowed) => near.intersection(allowed),
            None => near.clone(),
        };
    let near = gpu.device.cpus.as_ref().map(narrowed).filter(|cpus| !cpus.is_empty());
    settings.proxy_cpuset().or(near).or(allowed.cloned())
}
