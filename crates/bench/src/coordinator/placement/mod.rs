//! Chooses the transports, and each rank's GPU, NIC and CPUs.

use std::collections::BTreeSet;
use std::net::IpAddr;

use anyhow::{Context, Result, bail, ensure};

use crate::facts::{Facts, Nic};
use crate::plan::{DeviceKind, Overrides, Plan, Proxy, Transport};
use crate::rendezvous::protocol::{Member, Seat};

pub struct Roster {
    /// These two go by rank.
    pub facts: Vec<Facts>,
    addresses: Vec<IpAddr>,
    /// The ranks of each host. Taken in this order, a ring leaves each host once.
    pub hosts: Vec<Vec<u32>>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Transports {
    pub within_host: Transport,
    pub between_hosts: Transport,
    /// The one that needs a NIC, if any is in use.
    pub network: Option<Transport>,
}

fn in_turn<T>(choices: &[T], turn: usize) -> Option<&T> {
    choices.get(turn.checked_rem(choices.len())?)
}

impl Roster {
    pub fn new(facts: Vec<Facts>, addresses: Vec<IpAddr>) -> Self {
        let mut hosts = Vec::<Vec<u32>>::new();
        let place = |rank: u32| (&facts[rank as usize].host, &facts[rank as usize].realm);
        for rank in 0..facts.len() as u32 {
            match hosts.iter_mut().find(|ranks| place(ranks[0]) == place(rank)) {
                Some(ranks) => ranks.push(rank),
                None => hosts.push(vec![rank]),
            }
        }
        Self { facts, addresses, hosts }
    }

    pub fn of(&self, rank: u32) -> &Facts {
        &self.facts[rank as usize]
    }

    pub fn members(&self) -> Vec<Member> {
        let hosts = self.hosts.iter().enumerate();
        hosts
            .flat_map(|(host, ranks)| ranks.iter().map(move |rank| Member { rank: *rank, host }))
            .collect()
    }

    pub fn transports(&self, plan: &Plan, members: &[Member]) -> Result<Transports> {
        let is_spread = members.iter().any(|member| member.host != members[0].host);
        let named = &plan.overrides.nics;
        let has_rdma = |facts: &Facts| {
            let is_wanted = |nic: &Nic| {
                if named.is_empty() { !nic.is_excluded } else { named.contains(&nic.name) }
            };
            facts.rdma_nics.iter().any(is_wanted)
        };
        let all_have_rdma = members.iter().all(|member| has_rdma(self.of(member.rank)));
        let best = if all_have_rdma { Transport::Verbs } else { Transport::Tcp };
        let is_cuda = plan.device == DeviceKind::Cuda;
        let (within_host, between_hosts) = match plan.transport {
            Some(Transport::Shm) if is_spread => bail!(
                "shared memory cannot reach another host: leave out --transport, or give tcp or verbs"
            ),
            Some(Transport::P2p) => (Transport::P2p, best),
            Some(only) => (only, only),
            None if !is_spread && !named.is_empty() => (best, best),
            None if is_cuda => (Transport::P2p, best),
            None if all_have_rdma && !is_spread => (best, best),
            None => (Transport::Shm, best),
        };
        let widest = if is_spread { between_hosts } else { within_host };
        Ok(Transports {
            within_host,
            between_hosts,
            network: Some(widest).filter(|used| !used.is_in_memory()),
        })
    }

    /// Seats the ranks of one host.
    pub fn seats(
        &self,
        ranks: &[u32],
        overrides: &Overrides,
        plan: &Plan,
        network: Option<Transport>,
    ) -> Result<Vec<Seat>> {
        let (mut seats, mut nodes) = (Vec::new(), Vec::new());
        for (turn, rank) in ranks.iter().enumerate() {
            let facts = self.of(*rank);
            let blame = || format!("rank {rank} on {}", facts.host);
            let gpu = (plan.device == DeviceKind::Cuda).then(|| choose_gpu(facts, overrides, turn));
            let gpu = gpu.transpose().with_context(blame)?;
            let nic = network.map(|transport| choose_nic(facts, overrides, transport, gpu, turn));
            let nic = nic.transpose().with_context(blame)?.flatten();
            nodes.push(nic.and_then(|nic| nic.node).or(gpu.and_then(|gpu| facts.gpus[gpu].node)));
            seats.push(Seat {
                nic: nic.map(|nic| nic.name.clone()),
                address: nic.and_then(|nic| nic.address).unwrap_or(self.addresses[*rank as usize]),
                gpu: gpu.map(|gpu| gpu as u32),
                proxy: Proxy::Inline,
                proxy_cpu: in_turn(&overrides.proxy_cpus, turn).copied(),
                compute_cpu: None,
                yields: false,
            });
        }
        let facts: Vec<_> = ranks.iter().map(|rank| self.of(*rank)).collect();
        let wanted =
            if plan.device == DeviceKind::Cuda { Some(Proxy::Inline) } else { overrides.proxy };
        let seated = |proxy, spare| with_cpus(&seats, &facts, &nodes, proxy, spare);
        let fitting = match wanted {
            Some(proxy) => seated(proxy, 0),
            // A recorder needs a CPU too.
            None => seated(Proxy::Thread, 1).or_else(|| seated(Proxy::Inline, 0)),
        };
        let proxy = wanted.unwrap_or(Proxy::Inline);
        Ok(fitting.unwrap_or_else(|| {
            seats.into_iter().map(|seat| Seat { proxy, yields: true, ..seat }).collect()
        }))
    }
}

fn choose_gpu(facts: &Facts, overrides: &Overrides, turn: usize) -> Result<usize> {
    let count = facts.gpus.len();
    let gpu = in_turn(&overrides.gpus, turn).map_or(turn % count.max(1), |gpu| *gpu as usize);
    ensure!(
        gpu < count,
        "there is no GPU {gpu}, as CUDA sees {count}: check --gpu and CUDA_VISIBLE_DEVICES"
    );
    Ok(gpu)
}

/// TCP needs no NIC of its own, and then goes the way by which the ranks met.
fn choose_nic<'a>(
    facts: &'a Facts,
    overrides: &Overrides,
    transport: Transport,
    gpu: Option<usize>,
    turn: usize,
) -> Result<Option<&'a Nic>> {
    let all = facts.nics(transport);
    if let Some(name) = in_turn(&overrides.nics, turn) {
        let names: Vec<_> =
            facts.rdma_nics.iter().chain(&facts.interfaces).map(|nic| nic.name.as_str()).collect();
        return all.iter().find(|nic| nic.name == *name).map(Some).with_context(|| {
            format!(
                "{name} is no working NIC for {}: these work: {}",
                transport.name(),
                names.join(", ")
            )
        });
    } else if transport == Transport::Tcp {
        return Ok(None);
    }
    let usable: Vec<_> = all.iter().filter(|nic| !nic.is_excluded).collect();
    let nccls = gpu.and_then(|gpu| facts.gpus[gpu].nic.as_ref());
    let is_near = |nic: &&Nic| facts.cpus.iter().any(|cpu| facts.node_of(*cpu) == nic.node);
    let near: Vec<_> = usable.iter().copied().filter(is_near).collect();
    let chosen = (usable.iter().find(|nic| Some(&nic.name) == nccls))
        .or(in_turn(&near, turn))
        .or(in_turn(&usable, turn));
    let why = facts.why_no_rdma.as_deref().unwrap_or(match overrides.gid_index {
        _ if !all.is_empty() => "NCCL_IB_HCA rules out every NIC: name one with --nic",
        Some(_) => "no active RDMA port has that GID: check `ibv_devinfo -v`",
        None => "no RDMA port is active: check `ibv_devinfo`",
    });
    chosen.map(|nic| Some(*nic)).with_context(|| format!("{why}, or use --transport tcp or shm"))
}

/// Gives every spinning thread a CPU of its own, on its node if one is free there. Nothing, if that
/// would leave fewer than `spare`.
fn with_cpus(
    seats: &[Seat],
    facts: &[&Facts],
    nodes: &[Option<u32>],
    proxy: Proxy,
    spare: usize,
) -> Option<Vec<Seat>> {
    let mut seats: Vec<_> = seats.iter().map(|seat| Seat { proxy, ..seat.clone() }).collect();
    let named: Vec<_> = seats.iter().filter_map(|seat| seat.proxy_cpu).collect();
    let mut taken: BTreeSet<_> = named.iter().copied().collect();
    let all: BTreeSet<_> = facts.iter().flat_map(|facts| &facts.cpus).chain(&named).collect();
    let count = facts.iter().filter_map(|facts| facts.cpu_quota).min().unwrap_or(all.len());
    let threads = seats.len() * if proxy == Proxy::Thread { 2 } else { 1 };
    if threads + spare > count || taken.len() < named.len() {
        return None;
    }
    let mut take = |index: usize| {
        let (facts, node) = (facts[index], nodes[index]);
        let free = facts.cpus.iter().copied().filter(|cpu| !taken.contains(cpu));
        // Much of the system's own work runs on CPU 0.
        let cpu = free.min_by_key(|cpu| {
            (node.is_some() && facts.node_of(*cpu) != node, *cpu == 0 && threads < all.len())
        })?;
        taken.insert(cpu);
        Some(cpu)
    };
    for (index, seat) in seats.iter_mut().enumerate() {
        seat.proxy_cpu = Some(seat.proxy_cpu.or_else(|| take(index))?);
    }
    for (index, seat) in seats.iter_mut().enumerate().filter(|_| proxy == Proxy::Thread) {
        seat.compute_cpu = Some(take(index)?);
    }
    Some(seats)
}

#[cfg(test)]
mod tests;
