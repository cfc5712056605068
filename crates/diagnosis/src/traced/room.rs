//! The CPUs that one process of a job could be given, by what the trace saw of its host.

use commprobe_report::{Cause, Interference, Member, ProcessPlacement, Role, Worker};
use commprobe_topology::cpu_list::CpuSet;
use commprobe_trace::{LaunchContext, Launcher, Pid, Tid};

use super::case::Case;
use crate::owners::Owner;

/// An outsider that took this part of a thread's time is worth getting away from.
const DISTURBING_PART: u64 = 100;
/// Where that leaves too few CPUs, it must have taken this part of what the worst taker did.
const GRAVE_PART: u64 = 4;

pub struct Room<'a> {
    case: &'a Case<'a>,
    pub context: &'a LaunchContext,
    /// Its cpuset, or the whole host. Empty if the trace does not tell.
    pub allowed: CpuSet,
    /// The node of its NIC, or else of its GPU.
    pub node: Option<u32>,
    /// Its GPU is on that node, so a launcher that follows GPUs finds it.
    pub is_led_by_gpu: bool,
}

pub fn placement<'a>(case: &Case<'a>, pid: Pid) -> Option<&'a ProcessPlacement> {
    case.report.placement.processes.iter().find(|process| process.pid == pid)
}

pub fn gpu_node(case: &Case, pid: Pid) -> Option<u32> {
    placement(case, pid)?.gpu.as_ref()?.numa_node
}

/// The one node that all of a process's NICs are on, or else its GPU's.
fn home_node(case: &Case, pid: Pid) -> Option<u32> {
    let process = placement(case, pid)?;
    let mut devices =
        process.nics.iter().chain(process.gpu.iter().filter(|_| process.nics.is_empty()));
    let node = devices.next()?.numa_node?;
    devices.all(|device| device.numa_node == Some(node)).then_some(node)
}

fn threads_of(member: &Member) -> usize {
    member.busy_threads.len().max(1)
}

impl<'a> Room<'a> {
    pub fn of(case: &'a Case<'a>, pid: Pid) -> Self {
        let context = &case.member(pid).launch_context;
        let host = || case.evidence.nodes.values().flat_map(CpuSet::iter).collect();
        let allowed = context.cpuset.as_ref().map_or_else(host, |cpuset| cpuset.cpus.clone());
        let node = home_node(case, pid);
        let is_led_by_gpu = node.is_some() && gpu_node(case, pid) == node;
        Self { case, context, allowed, node, is_led_by_gpu }
    }

    /// Whether Slurm's one task on this host is torchrun, and not each rank.
    pub fn is_one_task(&self) -> bool {
        self.context.launchers.contains(&Launcher::Torchrun)
    }

    /// The most that Slurm could give each task here. A job that asks for more never starts.
    pub fn most_cpus_per_task(&self, present: usize) -> usize {
        let evidence = self.case.evidence;
        let traced = evidence.members.values().filter(|member| member.rank.is_some()).count();
        // The allocation also holds the tasks that were not traced.
        let allocated =
            self.context.cpuset.as_ref().and_then(|it| it.cpus.len().checked_div(present));
        let tasks = if self.is_one_task() { 1 } else { traced.max(allocated.unwrap_or(1)).max(1) };
        (evidence.nodes.values().map(CpuSet::len).sum::<usize>() / tasks).max(1)
    }

    pub fn owner(&self) -> Owner {
        let file = self.context.cpuset.as_ref().and_then(|cpuset| cpuset.file.as_deref());
        Owner::of(file, &self.context.launchers)
    }

    pub fn on_node(&self, node: u32) -> CpuSet {
        self.case
            .evidence
            .nodes
            .get(&node)
            .map(|cpus| cpus.intersection(&self.allowed))
            .unwrap_or_default()
    }

    /// A move away from its device would be a new fault.
    pub fn near(&self) -> CpuSet {
        let near = self.node.map(|node| self.on_node(node)).filter(|cpus| !cpus.is_empty());
        near.unwrap_or_else(|| self.allowed.clone())
    }

    /// Whether one list of CPUs can suit all the job's processes on this host.
    pub fn suits_all(&self) -> bool {
        self.case
            .evidence
            .members
            .keys()
            .all(|pid| home_node(self.case, *pid).is_none_or(|it| Some(it) == self.node))
    }

    /// Where tasks and interrupts from outside the job got in its way.
    pub fn disturbed(&self) -> CpuSet {
        let takers = self.case.evidence.workers.iter().flat_map(|worker| &worker.interferences);
        let worst_ns = takers.map(|it| it.cost_ns).max().unwrap_or(0);
        let [all, gravely] = [0, worst_ns / GRAVE_PART].map(|ns| self.disturbed_by_at_least(ns));
        let leaves_enough = |cpus| self.allowed.without(cpus).len() >= self.busy_threads();
        if !leaves_enough(&all) && leaves_enough(&gravely) { gravely } else { all }
    }

    fn disturbed_by_at_least(&self, ns: u64) -> CpuSet {
        let each = self.case.evidence.workers.iter().flat_map(|worker| {
            let is_outsider = |it: &&Interference| {
                let is_foreign =
                    it.cause == Cause::Preempted && !it.is_of_job || it.is_devices_irq();
                is_foreign && it.cost_ns >= ns.max(worker.span_ns / DISTURBING_PART)
            };
            worker.interferences.iter().filter(is_outsider).filter_map(|it| it.cpu)
        });
        each.collect()
    }

    /// Of `cpus`, those that no outsider keeps busy, and that no thread which `stays` is tied to.
    pub fn free(&self, cpus: &CpuSet, stays: impl Fn(Pid, Tid) -> bool) -> CpuSet {
        let evidence = self.case.evidence;
        let loaded = evidence.foreign_ns.iter().filter(|(_, ns)| **ns > self.case.duration() / 2);
        let tied = evidence.members.iter().flat_map(|(pid, member)| {
            let staying = member.busy_threads.iter().filter(|(tid, _)| stays(*pid, *tid));
            staying
                .filter_map(|(_, mask)| mask.as_ref().filter(|mask| mask.len() == 1))
                .flat_map(CpuSet::iter)
        });
        cpus.without(&self.disturbed()).without(&loaded.map(|(cpu, _)| *cpu).chain(tied).collect())
    }

    /// How many of the job's threads on this host want a CPU of their own.
    pub fn busy_threads(&self) -> usize {
        self.case.evidence.members.values().map(threads_of).sum()
    }

    pub fn busy_threads_of(&self, pid: Pid) -> usize {
        threads_of(self.case.member(pid))
    }

    pub fn proxies(&self) -> impl Iterator<Item = &'a Worker> + use<'a> {
        self.case.evidence.workers.iter().filter(|worker| worker.role == Role::Proxy)
    }
}
