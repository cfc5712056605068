//! Finds a job's proxies, and what each should be near.

use std::collections::{BTreeMap, BTreeSet};
use std::time::Duration;

use anyhow::{Result, bail};
use commprobe_host::{limits, process, ranks};
use commprobe_report::{Report, Role};
use commprobe_text::units::listed;
use commprobe_topology::rank::Rank;
use commprobe_topology::{Device, Topology};
use commprobe_trace::Pid;

use super::load;
use super::plan::{CpuLoad, FoundBy, Home, Proxy, Situation, Thread};

const NCCL_PROXY_NAMES: [&str; 4] = ["NCCL Progress", "NCCL GIN P", "NCCL RMA P", "RCCL Progress"];
/// A thread that wants a CPU for less of the time is not polling.
const LEAST_DEMAND: f64 = 0.2;

/// `recording` is a short trace of the job, where one could be taken. `named` are the user's own choice.
pub fn situation(
    roots: &[u32],
    named: &[u32],
    recording: Option<&Report>,
    length: Duration,
) -> Result<Situation> {
    let (family, topology) = (process::family(roots.iter().copied()), commprobe_host::topology());
    let ranks = ranks::read(roots, &family, &topology);
    let mut load = load::watch(&family, length);
    recording.iter().for_each(|report| add_interrupts(&mut load.cpus, report));
    let traced = recording.iter().flat_map(|report| &report.threads);
    let posting = traced.filter(|it| it.role == Role::Proxy).map(|it| it.tid.0).collect();
    if let Some(tid) = named.iter().find(|tid| load.threads.iter().all(|it| it.tid != **tid)) {
        bail!("this job has no thread {tid}: it may have ended, so trace the job again");
    }
    let may_poll_itself =
        ranks.iter().filter(|rank| rank.lacks_nccl).filter_map(|rank| rank.pid).collect();
    let found = find(&load.threads, named, &posting, &may_poll_itself);
    if found.is_empty() {
        let names =
            Vec::from_iter(busy(&load.threads).map(|it| format!("{} ({})", it.tid, it.name)));
        match names[..] {
            [] => bail!(
                "found no proxy: no thread of this job posts, polls or is busy. Try again while it communicates"
            ),
            _ => bail!(
                "found no proxy: no thread was seen to post or poll, and a busy one may be anything. Run this with \
                 sudo while the job communicates, or name one with --thread: {}",
                listed(&names)
            ),
        }
    }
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
            cpuset: limits::cpuset(pid).map(|cpuset| cpuset.cpus),
            has_nccl: rank.is_none_or(|rank| !rank.lacks_nccl),
            home: home(pid, rank, recording, &topology),
            memory_node: recording.and_then(|report| memory_node(pid, report)),
            thread,
        });
    }
    Ok(Situation { topology, cpus: load.cpus, proxies, others })
}

/// Most kernels only sample their time in interrupts, at the timer's ticks. A trace has it exactly.
fn add_interrupts(cpus: &mut BTreeMap<u16, CpuLoad>, recording: &Report) {
    for worker in &recording.evidence.workers {
        for irq in worker.interferences.iter().filter(|it| it.is_devices_irq()) {
            let Some(load) = irq.cpu.and_then(|cpu| cpus.get_mut(&cpu)) else { continue };
            let share = irq.cost_ns as f64 / worker.span_ns.max(1) as f64;
            load.in_interrupts = load.in_interrupts.max(share);
        }
    }
}

/// Each process gets the surest way that finds anything in it.
fn find(
    threads: &[Thread],
    named: &[u32],
    posting: &BTreeSet<u32>,
    may_poll_itself: &BTreeSet<u32>,
) -> BTreeMap<u32, FoundBy> {
    let mut found = BTreeMap::new();
    for process in threads.chunk_by(|one, next| one.pid == next.pid) {
        let tids = |is_proxy: &dyn Fn(&Thread) -> bool| -> Vec<_> {
            process.iter().filter(|it| is_proxy(it)).map(|it| it.tid).collect()
        };
        // A rank with no proxy of NCCL's, and with one busy thread, leaves no choice.
        let is_plain = may_poll_itself.contains(&process[0].pid) && busy(process).count() == 1;
        let ways = [
            (FoundBy::User, tids(&|it| named.contains(&it.tid))),
            (FoundBy::Recording, tids(&|it| posting.contains(&it.tid))),
            (
                FoundBy::Name,
                tids(&|it| NCCL_PROXY_NAMES.iter().any(|name| it.name.starts_with(name))),
            ),
            (FoundBy::Load, Vec::from_iter(busy(process).filter(|_| is_plain).map(|it| it.tid))),
        ];
        if let Some((way, tids)) = ways.into_iter().find(|way| !way.1.is_empty()) {
            found.extend(tids.into_iter().map(|tid| (tid, way)));
        }
    }
    found
}

fn busy(threads: &[Thread]) -> impl Iterator<Item = &Thread> {
    threads.iter().filter(|thread| thread.demand() >= LEAST_DEMAND)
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
    // NCCL opens the RDMA devices even where it then uses sockets.
    let mut sent = recording
        .iter()
        .flat_map(|it| &it.hops)
        .filter(|it| it.sender.pid == Some(Pid(pid)))
        .peekable();
    let may_use_rdma = sent.peek().is_none() || !sent.all(|hop| hop.is_outside_verbs());
    let opened = rank.filter(|_| may_use_rdma).map(|rank| &rank.open_nics);
    recording
        .and_then(|report| nic(busiest_nic(pid, report)?))
        .or_else(|| on_one_node(process?.nics.iter().map(|it| nic(&it.name))))
        .or_else(|| on_one_node(opened?.iter().map(|name| nic(name))))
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

fn memory_node(pid: u32, report: &Report) -> Option<u32> {
    let process = report.placement.processes.iter().find(|it| it.pid == Pid(pid))?;
    let memory = process.buffers.iter().chain(&process.queues).flat_map(|it| &it.bytes_by_node);
    memory.max_by_key(|(_, bytes)| **bytes).map(|(node, _)| *node)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_rank_gets_the_surest_way_and_none_is_guessed() {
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
            (50, 50, "ib_write_lat", 1.0),
            (60, 60, "python", 0.0),
            (60, 61, "spinner", 1.0),
            (70, 70, "python", 1.0),
            (70, 71, "python", 1.0),
        ];
        let found = find(&threads.map(thread), &[70], &[11, 71].into(), &[10, 30, 50].into());
        let expected = [
            (11, FoundBy::Recording),
            (21, FoundBy::Name),
            (50, FoundBy::Load),
            (70, FoundBy::User),
        ];
        assert_eq!(found, expected.into());
    }
}
