//! Finds a job's proxies, and what each should be near.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;

use commprobe_host::sysfs::Folder;
use commprobe_host::{process, ranks};
use commprobe_report::{Report, Role};
use commprobe_topology::rank::Rank;
use commprobe_topology::{Device, Topology};
use commprobe_trace::Pid;

use super::plan::{FoundBy, Home, Proxy, Situation, Thread};
use super::{cpuset, load};

const NCCL_PROXY_NAMES: [&str; 4] = ["NCCL Progress", "NCCL GIN P", "NCCL RMA P", "RCCL Progress"];
/// A thread that wants a CPU for less of the time is not polling.
const LEAST_DEMAND: f64 = 0.2;

/// `recording` is a short trace of the job, where one could be taken.
pub fn situation(roots: &[u32], recording: Option<&Report>) -> Situation {
    let (family, topology) = (process::family(roots.iter().copied()), commprobe_host::topology());
    let ranks = ranks::read(roots, &family, &topology);
    let load = load::watch(&family);
    let traced = recording.iter().flat_map(|report| &report.threads);
    let posting = traced.filter(|it| it.role == Role::Proxy).map(|it| it.tid.0).collect();
    let rank_pids = ranks.iter().filter_map(|rank| rank.pid).collect();
    let found = find(&load.threads, &posting, &rank_pids);
    let (mut proxies, mut others) = (Vec::new(), Vec::new());
    for thread in load.threads {
        let Some(found_by) = found.get(&thread.tid).copied() else {
            others.push(thread);
            continue;
        };
        let (pid, rank) = (thread.pid, ranks.iter().find(|rank| rank.pid == Some(thread.pid)));
        proxies.push(Proxy {
            rank: process::rank(pid),
            found_by,
            cpuset: cpuset::allowed(pid),
            home: home(pid, rank, recording, &topology),
            memory_node: recording.and_then(|report| memory_node(pid, report)),
            thread,
        });
    }
    Situation { topology, cpus: load.cpus, proxies, others }
}

/// Each process gets the surest way that finds anything in it.
fn find(
    threads: &[Thread],
    posting: &BTreeSet<u32>,
    ranks: &BTreeSet<u32>,
) -> BTreeMap<u32, FoundBy> {
    let mut found = BTreeMap::new();
    for process in threads.chunk_by(|one, next| one.pid == next.pid) {
        let tids = |is_proxy: &dyn Fn(&Thread) -> bool| -> Vec<_> {
            process.iter().filter(|it| is_proxy(it)).map(|it| it.tid).collect()
        };
        let ways = [
            (FoundBy::Recording, tids(&|it| posting.contains(&it.tid))),
            (
                FoundBy::Name,
                tids(&|it| NCCL_PROXY_NAMES.iter().any(|name| it.name.starts_with(name))),
            ),
            (
                FoundBy::Load,
                Vec::from_iter(likeliest(process).filter(|_| ranks.contains(&process[0].pid))),
            ),
        ];
        if let Some((way, tids)) = ways.into_iter().find(|way| !way.1.is_empty()) {
            found.extend(tids.into_iter().map(|tid| (tid, way)));
        }
    }
    if found.is_empty() {
        found.extend(likeliest(threads).map(|tid| (tid, FoundBy::Load)));
    }
    found
}

/// A proxy is always runnable, is seldom the main thread, and spends its yields in the kernel.
fn likeliest(threads: &[Thread]) -> Option<u32> {
    let busy = threads.iter().filter(|thread| thread.demand() >= LEAST_DEMAND);
    let likelihood = |it: &&Thread| {
        (it.tid != it.pid, it.in_kernel > it.run_share() / 4.0, (it.demand() * 100.0) as u32)
    };
    busy.max_by_key(likelihood).map(|thread| thread.tid)
}

fn home(
    pid: u32,
    rank: Option<&Rank>,
    recording: Option<&Report>,
    host: &Topology,
) -> Option<Home> {
    let placed =
        |device: &Device| Some(Home { device: device.name.clone(), node: device.numa_node? });
    let nic = |name: &str| placed(&host.nic(name)?.device);
    let process =
        recording.and_then(|it| it.placement.processes.iter().find(|it| it.pid == Pid(pid)));
    let traced_gpu = || placed(&host.gpu(&process?.gpu.as_ref()?.name)?.device);
    let assigned_gpu = || on_one_node(rank?.gpus(host).iter().map(|gpu| placed(&gpu.device)));
    recording
        .and_then(|report| nic(busiest_nic(pid, report)?))
        .or_else(|| on_one_node(process?.nics.iter().map(|it| nic(&it.name))))
        .or_else(|| on_one_node(open_nics(pid).iter().map(|name| nic(name))))
        .or_else(traced_gpu)
        .or_else(assigned_gpu)
}

fn on_one_node(homes: impl Iterator<Item = Option<Home>>) -> Option<Home> {
    let homes: Vec<_> = homes.collect::<Option<_>>()?;
    let node = homes.first()?.node;
    let names: Vec<_> = homes.iter().map(|home| home.device.as_str()).collect();
    homes.iter().all(|home| home.node == node).then(|| Home { device: names.join(","), node })
}

fn busiest_nic(pid: u32, report: &Report) -> Option<&str> {
    let mut steps = BTreeMap::<_, u64>::new();
    for hop in report.hops.iter().filter(|hop| !hop.is_outside_verbs()) {
        let own_ends =
            [&hop.sender, &hop.receiver].into_iter().filter(|end| end.pid == Some(Pid(pid)));
        for device in own_ends.filter_map(|end| end.device.as_deref()) {
            *steps.entry(device).or_default() += hop.steps;
        }
    }
    steps.into_iter().max_by_key(|entry| entry.1).map(|entry| entry.0)
}

fn open_nics(pid: u32) -> BTreeSet<String> {
    let files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let nics = files.filter_map(|file| {
        let path = fs::read_link(file.path()).ok()?;
        let device = path.strip_prefix("/dev/infiniband").ok()?;
        Folder("/sys/class/infiniband_verbs".into()).join(device).text("ibdev")
    });
    nics.collect()
}

fn memory_node(pid: u32, report: &Report) -> Option<u32> {
    let process = report.placement.processes.iter().find(|it| it.pid == Pid(pid))?;
    let memory = process.buffers.iter().chain(&process.queues).flat_map(|it| &it.bytes_by_node);
    memory.max_by_key(|(_, bytes)| **bytes).map(|(node, _)| *node)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rank_gets_the_surest_way_and_a_data_loader_gets_none() {
        let thread = |(pid, tid, name, waiting): (u32, u32, &str, f64)| Thread {
            pid,
            tid,
            name: name.to_owned(),
            waiting,
            ..Thread::default()
        };
        let threads = [
            (10, 10, "python", 1.0),
            (10, 11, "python", 0.1),
            (20, 20, "python", 1.0),
            (20, 21, "NCCL Progress 8", 0.0),
            (30, 30, "python", 1.0),
            (30, 31, "python", 0.9),
            (30, 32, "python", 0.0),
            (40, 40, "pt_data_worker", 1.0),
        ];
        let found = find(&threads.map(thread), &[11].into(), &[10, 20, 30].into());
        assert_eq!(
            found,
            [(11, FoundBy::Recording), (21, FoundBy::Name), (31, FoundBy::Load)].into()
        );
    }
}
