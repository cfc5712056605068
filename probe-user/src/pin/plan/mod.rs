//! Chooses a CPU for each proxy. Nothing here touches the system.

mod rating;
mod situation;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use commprobe_topology::cpu_list::CpuSet;
use serde::Serialize;

use self::rating::{NOTICEABLE, Rater};
pub use self::situation::{CpuLoad, FoundBy, Home, Proxy, Situation, Thread};

#[derive(Default, Serialize)]
pub struct Plan {
    pub proxies: Vec<Placement>,
    /// Every mask that changes: the proxies', then those of the threads that make way.
    pub moves: Vec<Move>,
    pub launch: Vec<Launch>,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Action {
    Pin,
    WellPlaced,
    NoBetterCpu,
}

#[derive(Serialize)]
pub struct Placement {
    pub rank: Option<u32>,
    pub pid: u32,
    pub tid: u32,
    pub name: String,
    pub found_by: FoundBy,
    #[serde(skip)]
    pub has_nccl: bool,
    pub near: Option<Home>,
    pub cpuset: Option<CpuSet>,
    pub mask: CpuSet,
    pub action: Action,
    /// Absent if it keeps a mask of several CPUs.
    pub cpu: Option<u16>,
    pub leaves_mask: bool,
    pub notes: Vec<String>,
}

#[derive(Clone, Serialize)]
pub struct Move {
    pub pid: u32,
    pub tid: u32,
    #[serde(skip)]
    pub started: u64,
    pub name: String,
    pub is_proxy: bool,
    pub from: CpuSet,
    pub to: CpuSet,
}

/// The plan for one process, as settings for its next start.
#[derive(Serialize)]
pub struct Launch {
    pub rank: Option<u32>,
    pub pid: u32,
    pub has_nccl: bool,
    pub nccl_proxy_cpuset: String,
    /// For the whole rank, where NCCL has no such variable.
    pub taskset: CpuSet,
}

impl Plan {
    pub fn lacks_room(&self) -> bool {
        self.proxies.iter().any(|it| it.action == Action::NoBetterCpu)
    }
}

impl Move {
    fn of(thread: &Thread, is_proxy: bool, to: CpuSet) -> Self {
        let Thread { pid, tid, started, name, mask: from, .. } = thread.clone();
        Self { pid, tid, started, name, is_proxy, from, to }
    }
}

fn only_cpu(mask: &CpuSet) -> Option<u16> {
    mask.iter().next().filter(|_| mask.len() == 1)
}

fn place(rater: &Rater, proxy: &Proxy) -> Placement {
    let thread = &proxy.thread;
    let pinned = only_cpu(&thread.mask);
    let present = pinned.unwrap_or(thread.cpu);
    let present_flaws = rater.flaws(proxy, present);
    // A proxy that is tied to a busy CPU can no longer flee it.
    let better = rater.best(proxy).filter(|(cpu, flaws)| !flaws.contended && Some(*cpu) != pinned);
    let (action, cpu) = match better {
        Some((cpu, _)) => (Action::Pin, Some(cpu)),
        None if pinned.is_some() && present_flaws.words().is_empty() => {
            (Action::WellPlaced, pinned)
        }
        None => (Action::NoBetterCpu, pinned),
    };
    let describe = |cpu: u16, words: Vec<&str>| format!("CPU {cpu} {}.", words.join(", and "));
    let mut notes = Vec::new();
    if !present_flaws.words().is_empty() {
        notes.push(describe(present, present_flaws.words()));
    }
    if let Some((cpu, flaws)) = better.filter(|it| it.0 != present && !it.1.words().is_empty()) {
        notes.push(format!("It has no flawless choice: {}", describe(cpu, flaws.words())));
    }
    let leaves_mask = better.is_some_and(|(cpu, _)| !thread.mask.contains(cpu));
    if leaves_mask {
        notes.push(
            "The plan leaves its present mask, and stays inside the job's cpuset.".to_owned(),
        );
    }
    match &proxy.cpuset {
        None => {
            notes.push("Its cpuset cannot be read, so the plan stays inside its mask.".to_owned())
        }
        Some(cpuset) if action == Action::NoBetterCpu => {
            let near = proxy
                .home
                .as_ref()
                .map(|home| format!(" on node {}", home.node))
                .unwrap_or_default();
            notes.push(format!("Its cpuset ({cpuset}) has no better CPU{near}: give the job more CPUs, or run less on them."));
        }
        Some(_) => {}
    }
    Placement {
        rank: proxy.rank,
        pid: thread.pid,
        tid: thread.tid,
        name: thread.name.clone(),
        found_by: proxy.found_by,
        has_nccl: proxy.has_nccl,
        near: proxy.home.clone(),
        cpuset: proxy.cpuset.clone(),
        mask: thread.mask.clone(),
        action,
        cpu,
        leaves_mask,
        notes,
    }
}

/// Takes the proxies' cores out of the masks of the job's other busy threads, where that leaves any.
fn make_way(rater: &Rater, plan: &mut Plan) {
    let busy = rater.situation.others.iter().filter(|thread| thread.demand() >= NOTICEABLE);
    for thread in busy {
        let rest = rater.elsewhere(thread, &[]);
        if rest.is_empty() {
            let meets = |cpu| !rater.core(cpu).intersection(&thread.mask).is_empty();
            for placement in plan.proxies.iter_mut().filter(|it| it.cpu.is_some_and(meets)) {
                let (name, tid) = (&thread.name, thread.tid);
                placement.notes.push(format!(
                    "{name} (tid {tid}) has no other core, and still shares this one."
                ));
            }
        } else if rest != thread.mask {
            plan.moves.push(Move::of(thread, false, rest));
        }
    }
}

fn launch(topology: &commprobe_topology::Topology, process: &[&Placement]) -> Option<Launch> {
    let (first, cpus) =
        (process.first()?, process.iter().map(|it| it.cpu).collect::<Option<CpuSet>>()?);
    let allowed = first.cpuset.as_ref().unwrap_or(&first.mask);
    let nodes: Vec<_> = cpus.iter().map(|cpu| topology.node_of_cpu(cpu)).collect();
    Some(Launch {
        rank: first.rank,
        pid: first.pid,
        has_nccl: first.has_nccl,
        // NCCL reads a range as its first CPU.
        nccl_proxy_cpuset: cpus.iter().map(|cpu| cpu.to_string()).collect::<Vec<_>>().join(","),
        taskset: allowed.iter().filter(|cpu| nodes.contains(&topology.node_of_cpu(*cpu))).collect(),
    })
}

/// `pinned_before` has the CPU of each proxy that an earlier run pinned, by its thread's id.
pub fn plan(situation: &Situation, pinned_before: &BTreeMap<u32, u16>) -> Plan {
    let is_foreign = |tid: u32| situation.proxies.iter().all(|proxy| proxy.thread.tid != tid);
    let taken = pinned_before.iter().filter(|it| is_foreign(*it.0)).map(|it| *it.1).collect();
    let (mut rater, mut plan) = (Rater { situation, taken }, Plan::default());
    // Those that stay choose first, so that none is pushed out. Then the busiest.
    let mut proxies: Vec<_> = situation.proxies.iter().collect();
    proxies.sort_by_cached_key(|proxy| {
        let idleness = std::cmp::Reverse((proxy.thread.demand() * 4.0).round() as u32);
        (place(&rater, proxy).action == Action::Pin, idleness, proxy.rank, proxy.thread.tid)
    });
    for proxy in proxies {
        let placement = place(&rater, proxy);
        rater.taken.extend(placement.cpu);
        if placement.action == Action::Pin {
            plan.moves.push(Move::of(&proxy.thread, true, placement.cpu.into_iter().collect()));
        }
        plan.proxies.push(placement);
    }
    plan.proxies.sort_by_key(|it| (it.rank, it.pid, it.tid));
    make_way(&rater, &mut plan);
    let all: Vec<_> = plan.proxies.iter().collect();
    let processes = all.chunk_by(|one, next| one.pid == next.pid);
    plan.launch = processes.filter_map(|process| launch(&situation.topology, process)).collect();
    plan
}
