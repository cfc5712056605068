//! What NCCL would make of a topology: each GPU's NICs, transports and proxy CPUs.

mod distance;
mod nets;
mod overlay;
mod routes;
mod settings;

use serde::Serialize;

pub use self::distance::{Distance, between_sockets_gb_s, link_gb_s, nvlink_gb_s};
use self::routes::Routes;
pub use self::settings::Settings;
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
    /// The GPUs that it reaches directly. It reaches the others through host memory.
    pub p2p_peers: Vec<String>,
    pub proxy_cpus: Option<CpuSet>,
}

/// The choices of the GPUs that the job can see, in the topology's order.
pub fn choices(topology: &Topology, settings: &Settings) -> Vec<Choice> {
    let mut gpus = settings.visible_gpus(topology);
    gpus.sort_by_cached_key(|gpu| {
        (topology.pci.iter().position(|pci| Some(pci.bus_id) == gpu.device.bus_id), gpu.index)
    });
    let nets = nets::usable(topology, settings);
    let routes = Routes::new(topology, settings, &gpus, &nets);
    let choice = |position: usize| Choice {
        gpu: gpus[position].device.name.clone(),
        p2p_peers: p2p_peers(topology, settings, &gpus, gpus[position]),
        proxy_cpus: proxy_cpus(settings, gpus[position]),
        ..network_choice(topology, settings, &routes, position)
    };
    let positions = topology
        .gpus
        .iter()
        .filter_map(|gpu| gpus.iter().position(|other| other.index == gpu.index));
    positions.map(choice).collect()
}

fn network_choice(topology: &Topology, settings: &Settings, routes: &Routes, gpu: usize) -> Choice {
    let names = |nets: &[usize]| {
        nets.iter().flat_map(|net| routes.nets[*net].names.clone()).collect::<Vec<_>>()
    };
    let bus_id = routes.gpus[gpu].device.bus_id;
    let observed = settings
        .observed_nics
        .iter()
        .filter(|seen| Some(seen.0) == bus_id)
        .map(|seen| seen.1.clone());
    let observed: Vec<_> = observed.collect();
    let (best, chosen) = (routes.best_nets(gpu), routes.chosen_nets(gpu));
    let first = match observed.first() {
        Some(name) => routes.nets.iter().position(|net| net.names.contains(name)),
        None => chosen.first().copied(),
    };
    let why = match first {
        _ if !observed.is_empty() => "seen in use".to_owned(),
        Some(net) => explain(topology, routes, gpu, net, best.len()),
        None if topology.nics.is_empty() => "no NIC is known".to_owned(),
        None => "no NIC is both up and allowed by the settings".to_owned(),
    };
    let route = first.map(|net| routes.route(gpu, net));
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
            .map(|relay| routes.gpus[relay].device.name.clone()),
        ..Choice::default()
    }
}

fn explain(topology: &Topology, routes: &Routes, gpu: usize, net: usize, ties: usize) -> String {
    let own = routes.route(gpu, net).outward;
    let others = (0..routes.nets.len()).map(|other| routes.route(gpu, other).outward);
    let has_widths = topology.origin != Origin::NvidiaSmi;
    let merit = match others.filter(|other| *other != own).map(|other| other.gb_s).reduce(f32::max)
    {
        _ if routes.nets.len() == 1 => return "the only usable NIC".to_owned(),
        None => "no path is better".to_owned(),
        Some(next) if next < own.gb_s => {
            format!("the widest path, at NCCL's {} GB/s against {next}", own.gb_s)
        }
        Some(_) if has_widths => "the nearest of the widest paths".to_owned(),
        Some(_) => "the nearest, if all links are equally wide".to_owned(),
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
    let (nic, distance) = (routes.nets[net].first, routes.route(gpu, net).direct);
    Some(match routes.has_gdr(gpu, net) {
        Some(true) | None => return None,
        _ if nic.is_rdma == Some(false) => "sockets cannot use it".to_owned(),
        _ if nic.supports_gdr == Some(false) => format!("{} does not support it", nic.device.name),
        _ if routes.gpus[gpu].supports_gdr == Some(false) => {
            "the GPU does not support it".to_owned()
        }
        _ => format!("{distance} is beyond NCCL_NET_GDR_LEVEL ({})", routes.gdr_level),
    })
}

fn p2p_peers(topology: &Topology, settings: &Settings, visible: &[&Gpu], gpu: &Gpu) -> Vec<String> {
    let is_amd_pair =
        topology.processor.vendor.as_deref() == Some("AuthenticAMD") && visible.len() <= 2;
    let level = match settings.level("NCCL_P2P_LEVEL") {
        _ if settings.is_on("NCCL_P2P_DISABLE") => Distance::Loc,
        Some(level) => level,
        None if is_amd_pair => Distance::Sys,
        None => Distance::Pxb,
    };
    let others = topology.gpus.iter().filter(|other| other.index != gpu.index);
    let peers = others.filter(|other| visible.iter().any(|seen| seen.index == other.index));
    let near = peers.filter(|peer| distance::between_gpus(topology, visible, gpu, peer) <= level);
    near.map(|peer| peer.device.name.clone()).collect()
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
