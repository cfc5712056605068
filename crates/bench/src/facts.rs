//! What a rank finds on its host, from which the coordinator seats it.

use std::fs;
use std::net::IpAddr;
use std::path::Path;

use anyhow::Result;
use commprobe_host::affinity;
use commprobe_host::affinity::THIS_THREAD;
use commprobe_host::job::Job;
use commprobe_topology::cpu_list::CpuSet;
use commprobe_topology::{Topology, natural_order, nccl};
use nix::net::if_::InterfaceFlags;
use procfs::Current;
use serde::{Deserialize, Serialize};

use super::plan::{DeviceKind, Plan, Transport};
use super::transport::Adapter;

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Facts {
    pub host: String,
    /// Ranks can share memory if they also share this: the boot, and the network namespace.
    pub realm: String,
    /// Those that it may use, with the first thread of every core before any second.
    pub cpus: Vec<u16>,
    /// How many CPUs' worth of time a quota leaves it, if that is fewer.
    pub cpu_quota: Option<usize>,
    pub nodes: Vec<(u32, CpuSet)>,
    pub free_bytes: Option<u64>,
    /// Those with an active port, in order of name.
    pub rdma_nics: Vec<Nic>,
    pub why_no_rdma: Option<String>,
    pub interfaces: Vec<Nic>,
    pub gpus: Vec<Gpu>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Nic {
    pub name: String,
    pub node: Option<u32>,
    pub gb_s: Option<f64>,
    pub gid_index: Option<u8>,
    pub address: Option<IpAddr>,
    /// It is used only if it is asked for by name.
    pub is_excluded: bool,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Gpu {
    pub node: Option<u32>,
    /// The one that NCCL would give it.
    pub nic: Option<String>,
}

impl Facts {
    pub fn gather(plan: &Plan) -> Result<(Self, Vec<Adapter>)> {
        let has_gpus = plan.device == DeviceKind::Cuda;
        let topology = if has_gpus {
            commprobe_host::topology()
        } else {
            commprobe_host::sysfs::read(Path::new("/"))
        };
        let settings = Job::from_this_shell(Path::new("/")).settings;
        let (mut adapters, why_no_rdma) = match plan.transport {
            Some(Transport::Shm | Transport::Tcp) => (Vec::new(), None),
            _ => match Adapter::all(plan.overrides.gid_index) {
                Ok(adapters) => (adapters, None),
                Err(error) => (Vec::new(), Some(error.to_string())),
            },
        };
        adapters.sort_by_key(|adapter| natural_order(&adapter.nic.name));
        let describe = |adapter: &Adapter| Nic {
            gid_index: adapter.gid_index(),
            is_excluded: !settings.allows("NCCL_IB_HCA", &adapter.nic.name, adapter.port_number()),
            ..nic(&topology, &adapter.nic.name)
        };
        let (cpus, parallelism) = (allowed_cpus(&topology), std::thread::available_parallelism());
        let namespace = fs::read_link("/proc/self/ns/net").unwrap_or_default();
        let boot = fs::read_to_string("/proc/sys/kernel/random/boot_id").unwrap_or_default();
        let facts = Self {
            host: nix::unistd::gethostname()?.to_string_lossy().into_owned(),
            realm: format!("{} {}", boot.trim(), namespace.display()),
            cpu_quota: parallelism.ok().map(usize::from).filter(|count| *count < cpus.len()),
            cpus,
            nodes: topology
                .nodes
                .iter()
                .filter_map(|node| Some((node.id, node.cpus.clone()?)))
                .collect(),
            free_bytes: procfs::Meminfo::current().ok().and_then(|memory| memory.mem_available),
            rdma_nics: adapters.iter().map(describe).collect(),
            why_no_rdma,
            interfaces: interfaces(&topology),
            gpus: if has_gpus { gpus(&topology, &settings)? } else { Vec::new() },
        };
        Ok((facts, adapters))
    }

    pub fn node_of(&self, cpu: u16) -> Option<u32> {
        self.nodes.iter().find(|(_, cpus)| cpus.contains(cpu)).map(|(node, _)| *node)
    }

    pub fn nics(&self, transport: Transport) -> &[Nic] {
        if transport == Transport::Verbs { &self.rdma_nics } else { &self.interfaces }
    }
}

fn allowed_cpus(topology: &Topology) -> Vec<u16> {
    let mut cpus = Vec::from_iter(affinity::mask(THIS_THREAD).unwrap_or_default().iter());
    cpus.sort_by_cached_key(|cpu| {
        topology.cores.iter().find_map(|core| core.iter().position(|sibling| sibling == *cpu))
    });
    cpus
}

fn nic(topology: &Topology, name: &str) -> Nic {
    let carries = |nic: &&commprobe_topology::Nic| {
        nic.device.name == name
            || nic.ports.iter().any(|port| port.interface.as_deref() == Some(name))
    };
    let known = topology.nics.iter().chain(&topology.other_interfaces).find(carries);
    let rate = |nic: &commprobe_topology::Nic| {
        nic.ports.iter().find(|port| port.is_usable() && !nic.is_software)?.gbit_s
    };
    Nic {
        name: name.to_owned(),
        node: known.and_then(|nic| nic.device.numa_node),
        gb_s: known.and_then(rate).map(|gbit_s| f64::from(gbit_s) / 8.0),
        ..Nic::default()
    }
}

/// Those that are up, each with its IPv4 address or else a routable IPv6 one.
fn interfaces(topology: &Topology) -> Vec<Nic> {
    let mut found = Vec::new();
    for entry in nix::ifaddrs::getifaddrs().into_iter().flatten() {
        let address = entry.address.and_then(|address| {
            let v6 = address.as_sockaddr_in6().map(|v6| v6.ip());
            let v6 = v6.filter(|ip| !ip.is_unicast_link_local()).map(IpAddr::V6);
            address.as_sockaddr_in().map(|v4| IpAddr::V4(v4.ip())).or(v6)
        });
        if address.is_some() && entry.flags.contains(InterfaceFlags::IFF_RUNNING) {
            // Loopback, bridges and tunnels have no device.
            let device = format!("/sys/class/net/{}/device", entry.interface_name);
            let is_excluded = !Path::new(&device).exists();
            found.push(Nic { address, is_excluded, ..nic(topology, &entry.interface_name) });
        }
    }
    found.sort_by_key(|nic| (natural_order(&nic.name), nic.address));
    found.dedup_by(|one, other| one.name == other.name);
    found
}

fn gpus(topology: &Topology, settings: &nccl::Settings) -> Result<Vec<Gpu>> {
    let choices = nccl::choices(topology, settings);
    let describe = |bus_id| {
        let gpu = topology.gpu(topology.name_of(bus_id?)?)?;
        let choice = choices.iter().find(|choice| choice.gpu == gpu.device.name);
        let nic = choice.and_then(|choice| choice.nics.first().cloned());
        Some(Gpu { node: gpu.device.numa_node, nic })
    };
    Ok(crate::gpu::visible_gpus()?
        .into_iter()
        .map(|bus_id| describe(bus_id).unwrap_or_default())
        .collect())
}
