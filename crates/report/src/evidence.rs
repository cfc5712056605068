//! What the diagnosis needs beyond the report. It is no part of the JSON. Times count from the
//! trace's start.

use std::collections::{BTreeMap, BTreeSet};

use commprobe_topology::cpu_list::CpuSet;
use commprobe_topology::limits::Quota;
use commprobe_trace::{LaunchContext, Pid, SOFT_IRQ_PREFIX, ThreadState, Tid};

use super::{CallEvidence, End, Sampled, StepEntry};
use crate::{Cause, Role, add};

#[derive(Debug, Default)]
pub struct Evidence {
    /// The threads on which the job waits.
    pub workers: Vec<Worker>,
    /// Their processes, and those with queue pairs or ranks.
    pub members: BTreeMap<Pid, Member>,
    pub calls: CallEvidence,
    pub sampled: BTreeMap<Pid, Sampled>,
    pub throttlings: Vec<Throttling>,
    pub failures: Vec<Failure>,
    /// The slowest of each hop, for each cause that took most of a step.
    pub slow_steps: Vec<SlowStep>,
    /// Each node's CPUs, for those that have any.
    pub nodes: BTreeMap<u32, CpuSet>,
    /// For how long each CPU ran anything but the job. Empty where that was not noted.
    pub foreign_ns: BTreeMap<u16, u64>,
    /// The node of each RDMA device that has one.
    pub nic_nodes: BTreeMap<String, u32>,
    pub is_virtual: bool,
    /// Soft-RoCE's flight is a kernel thread's work, and says nothing of a link.
    pub software_devices: BTreeSet<String>,
    pub ports: Vec<PortLoad>,
    /// The most that a hypervisor took from one CPU.
    pub stolen_ns: u64,
    /// CPUs stood still again and again, whether or not the hypervisor owned up to it.
    pub is_unsteady: bool,
    /// Over all the job's traces: the median flight without uprobes, and with.
    pub usual_flights: [Option<u64>; 2],
}

impl Evidence {
    /// When the trace ended. One whose calls were not being recorded may have been moving data.
    pub fn is_polling(&self, pid: Pid) -> bool {
        let member = self.members.get(&pid).filter(|member| !member.is_unseen_at_end);
        let mut thread_states = member.into_iter().flat_map(|it| &it.thread_states);
        thread_states.any(|it| it.state == 'R' && self.workers.iter().any(|one| one.tid == it.tid))
    }
}

/// What a port sent, to all its peers.
#[derive(Debug)]
pub struct PortLoad {
    pub device: String,
    pub nominal_bytes_per_second: Option<u64>,
    pub bytes: u64,
    pub large_steps: u64,
    /// It was sending for at least this long.
    pub busy_ns: u64,
}

#[derive(Debug)]
pub struct Worker {
    pub pid: Pid,
    pub tid: Tid,
    pub rank: Option<u32>,
    pub role: Role,
    pub name: Option<String>,
    /// For how long it was traced.
    pub span_ns: u64,
    pub on_cpu_ns: u64,
    /// Otherwise it is not known which of its stalls held anything up.
    pub calls_are_seen: bool,
    /// The costliest first.
    pub interferences: Vec<Interference>,
    /// The mask that held longest.
    pub allowed: Option<CpuSet>,
    pub busiest_cpu: Option<u16>,
    pub on_cpu_by_node: BTreeMap<u32, u64>,
    pub sibling: Option<Sibling>,
    pub asleep_since: Option<u64>,
}

/// The tasks or interrupts of one name that took time from a thread.
#[derive(Clone, Debug)]
pub struct Interference {
    pub cause: Cause,
    pub name: Option<String>,
    /// The one that took most first.
    pub pids: Vec<Pid>,
    /// That one was traced too.
    pub is_of_job: bool,
    pub count: u64,
    pub cost_ns: u64,
    pub at_least_ns: u64,
    /// The part of the cost that began with a yield, and that no transfer is known to have waited for.
    pub yielded_ns: u64,
    pub longest_ns: u64,
    pub longest_at: u64,
    pub cpu: Option<u16>,
}

impl Interference {
    /// The others are the timer's and other CPUs', which follow a thread wherever it goes.
    pub fn is_devices_irq(&self) -> bool {
        let name = self.name.as_deref().unwrap_or_default();
        let is_numbered = name.starts_with(|c: char| c.is_ascii_digit());
        let is_ticks = |soft| matches!(soft, "TIMER" | "HRTIMER" | "SCHED" | "RCU");
        let is_soft = name.strip_prefix(SOFT_IRQ_PREFIX).is_some_and(|soft| !is_ticks(soft));
        self.cause == Cause::Irq && (is_numbered || is_soft)
    }
}

/// A traced thread on the same physical core.
#[derive(Debug)]
pub struct Sibling {
    pub name: Option<String>,
    pub pid: Option<Pid>,
    pub cpus: [u16; 2],
    /// Both ran at once for at least this long.
    pub together_ns: u64,
}

#[derive(Clone, Copy, Debug, Default)]
pub struct Delays {
    pub count: u64,
    pub total_ns: u64,
    pub longest_ns: u64,
    pub longest_at: u64,
}

impl Delays {
    /// Counts one that lasted `ns` until `end`.
    pub fn add(&mut self, end: u64, ns: u64) {
        self.count += u64::from(ns > 0);
        add(&mut self.total_ns, ns);
        if ns > self.longest_ns {
            (self.longest_ns, self.longest_at) = (ns, end.saturating_sub(ns));
        }
    }
}

#[derive(Debug, Default)]
pub struct Member {
    pub is_unseen_at_end: bool,
    pub name: String,
    pub rank: Option<u32>,
    pub slurm_job: Option<u32>,
    pub launch_context: LaunchContext,
    /// The traced processes that it has connections to.
    pub peers: BTreeSet<Pid>,
    /// Those in the job's other traces, by the trace's place and the pid.
    pub remote_peers: BTreeSet<(usize, Pid)>,
    pub has_polling_remote_peer: bool,
    /// Its lateness was checked against the critical path across the traces.
    pub is_on_a_path: bool,
    pub has_untraced_peer: bool,
    /// Its threads that want a CPU for a fifth of the time or more, and their masks.
    pub busy_threads: Vec<(Tid, Option<CpuSet>)>,
    pub main_thread_allowed: Option<CpuSet>,
    pub main_thread_stalled_ns: u64,
    pub has_run: bool,
    /// Since when all its threads had been asleep or stopped at the end.
    pub idle_since: Option<u64>,
    /// Its unusually slow answers, less its stalls.
    pub late: Delays,
    pub owing_since: Option<u64>,
    pub last_transfer: Option<u64>,
    pub last_step: Option<StepEntry>,
    /// Its transfers that had not completed when the trace ended.
    pub unacknowledged: u64,
    /// What traced peers had sent to it, and it had not taken.
    pub unclaimed: u64,
    /// The addresses that the first kind were for, where those were not traced.
    pub awaited: BTreeSet<String>,
    /// When it ended, and its status as `wait` gives it.
    pub ending: Option<(u64, u32)>,
    pub thread_states: Vec<ThreadState>,
}

impl Member {
    pub fn is_stopped(&self) -> bool {
        self.thread_states.iter().any(|it| matches!(it.state, 'T' | 't'))
    }
}

#[derive(Debug)]
pub struct Throttling {
    pub quota: Option<Quota>,
    pub tids: Vec<Tid>,
    /// The time for which any of them was throttled.
    pub union_ns: u64,
}

/// A queue pair's first failed completion.
#[derive(Debug)]
pub struct Failure {
    /// Absent, with the thread, if the failure fell between two windows.
    pub status: Option<u8>,
    pub count: u64,
    pub at: u64,
    pub tid: Option<Tid>,
    pub near: End,
    pub far: End,
}

#[derive(Debug)]
pub struct SlowStep {
    pub cause: Cause,
    /// The sender's and the receiver's.
    pub pids: [Option<Pid>; 2],
    pub entry: StepEntry,
}
