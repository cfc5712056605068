//! The value that every view renders. The fields of those parts that derive `Serialize` are keys
//! of the JSON, which `docs/reference/json.md` promises.

mod calls;
mod cluster;
mod evidence;
mod placement;
mod stacks;
mod terms;

use std::collections::{BTreeMap, BTreeSet};

use commprobe_trace::{ConnectionId, Omission, PathKind, Pid, Source, State, Tid};
use serde::Serialize;
use strum::Display;

pub use self::calls::*;
pub use self::cluster::*;
pub use self::evidence::*;
pub use self::placement::*;
pub use self::stacks::*;
pub use self::terms::*;

#[derive(Debug)]
pub struct Report {
    pub capture: Capture,
    /// What a reader must know before trusting the figures, or their absence.
    pub notices: Vec<Notice>,
    pub proxy_time: Option<ProxyTime>,
    pub ports: Vec<Port>,
    pub hops: Vec<Hop>,
    pub collectives: Vec<Collective>,
    pub calls: Vec<CallTotals>,
    pub ranks: Vec<Rank>,
    pub threads: Vec<Thread>,
    /// Empty in a report of several traces, each of which has its own.
    pub placement: Placement,
    pub slowest_steps: Vec<StepEntry>,
    /// Only a report of several traces has it, and the `host` of ends, threads and steps.
    pub cluster: Option<Box<Cluster>>,
    pub evidence: Evidence,
}

impl Report {
    /// Steps that the kernel saw on TCP say nothing of whether the job is well.
    pub fn has_proxy_steps(&self) -> bool {
        self.hops.iter().any(|hop| hop.path != PathKind::KernelTcp)
    }

    /// For each hop's number in a single trace, its place in `hops`.
    pub fn places_of_hops(&self) -> Vec<usize> {
        let mut places = Vec::from_iter(0..self.hops.len());
        places.sort_by_key(|place| self.hops[*place].number);
        places
    }

    pub fn steps(&self) -> u64 {
        let counted = self.hops.iter().filter(|hop| !hop.is_counted_at_sender());
        counted.map(|hop| hop.steps).fold(0, u64::saturating_add)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Capture {
    pub subject: String,
    pub host: String,
    pub kernel: String,
    pub started_unix_ns: Option<u64>,
    pub duration_ns: u64,
    pub lost_events: u64,
    /// What else is missing, and could not be counted.
    pub unrecorded: BTreeSet<Omission>,
    pub late_events: u64,
    pub truncated: bool,
    pub overhead_percent: Option<f64>,
    pub sources: Vec<SourceState>,
    pub windows: Option<Windows>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stack_samples: Option<StackSamples>,
}

#[derive(Clone, Debug, Serialize)]
pub struct SourceState {
    pub name: String,
    pub state: State,
    pub detail: String,
}

impl Capture {
    pub fn has_losses(&self) -> bool {
        self.lost_events > 0 || !self.unrecorded.is_empty()
    }

    pub fn sees_scheduler(&self) -> bool {
        self.sources.iter().any(|source| source.name == Source::SCHED && source.state == State::On)
    }
}

#[derive(Clone, Debug, Serialize)]
pub struct Windows {
    pub count: u64,
    pub budget_percent: f64,
    /// The share of the trace in which every call was seen.
    pub coverage_percent: f64,
}

/// NCCL's collectives of one communicator, function, algorithm and protocol.
#[derive(Debug, Serialize)]
pub struct Collective {
    pub communicator: String,
    pub function: Option<String>,
    pub algorithm: Option<String>,
    pub protocol: Option<String>,
    /// Summed over the traced ranks.
    pub calls: u64,
    #[serde(flatten)]
    pub totals: StepSums,
    /// The part of them that only the receiver saw.
    #[serde(skip)]
    pub receipts: StepSums,
    /// The time that its steps spent in each of NCCL's states.
    pub states: BTreeMap<&'static str, StateTime>,
}

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct StepSums {
    pub steps: u64,
    pub bytes: u64,
    pub alpha_ns: u64,
}

impl StepSums {
    #[inline]
    pub fn add(&mut self, more: Self) {
        add(&mut self.steps, more.steps);
        add(&mut self.bytes, more.bytes);
        add(&mut self.alpha_ns, more.alpha_ns);
    }
}

#[derive(Debug, Default, Serialize)]
pub struct StateTime {
    pub steps: u64,
    pub total_ns: u64,
}

/// Where in NCCL a step belongs. The ranks are the communicator's.
#[derive(Debug, Default, Serialize)]
pub struct NcclStep {
    pub communicator: Option<String>,
    pub function: Option<String>,
    pub sequence: Option<u32>,
    pub channel: u8,
    pub rank: u32,
    pub peer: u32,
    pub step: u32,
}

#[derive(Debug, Serialize)]
pub struct Notice {
    pub kind: NoticeKind,
    pub text: String,
}

/// A merged report lists its traces' notices in this order.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum NoticeKind {
    Caveat,
    CompletionError,
    Duplicate,
    ExitedAtOnce,
    HiddenCollectives,
    LeftOut,
    LostEvents,
    MissingHosts,
    NoNetworkHop,
    NoPosts,
    OtherJob,
    PartialOverlap,
    SampledCalls,
    Summed,
    Truncated,
    UnknownClock,
    Unpaired,
    Unreadable,
    Unseen,
    Windows,
}

/// The proxies' wall time from their first step to their last.
#[derive(Debug, Default, Serialize)]
pub struct ProxyTime {
    pub waiting_ns: u64,
    pub bytes_ns: u64,
    pub alpha_ns: u64,
}

#[derive(Debug, Serialize)]
pub struct Port {
    pub device: String,
    pub sent_bytes_per_second: Option<f64>,
    pub nominal_bytes_per_second: Option<u64>,
}

#[derive(Debug, Serialize)]
pub struct Hop {
    /// What its steps know it by, in its own trace.
    #[serde(skip)]
    pub number: usize,
    pub id: String,
    #[serde(skip)]
    pub path: PathKind,
    pub from: Option<String>,
    pub to: Option<String>,
    pub basis: Basis,
    pub communicator: Option<String>,
    pub channel: Option<u8>,
    pub sender: End,
    pub receiver: End,
    pub steps: u64,
    pub bytes: u64,
    pub bytes_per_second: Option<f64>,
    pub empty_steps: u64,
    pub unsized_steps: u64,
    /// Those of which the tap kept only a count and their bytes, while the recorder was behind.
    pub summed_steps: u64,
    /// Steps whose completion was seen. Only they enter α's percentiles.
    pub timed_steps: u64,
    pub estimated_steps: u64,
    pub perturbed_steps: u64,
    /// Only where the kernel's TCP was traced.
    pub retransmits: Option<u64>,
    pub bandwidth_bound: bool,
    pub size_ns: Option<u64>,
    pub queued_ns: Option<u64>,
    pub alpha_ns: Alpha,
    pub placement: HopPlacement,
    pub culprits: Vec<Culprit>,
}

impl Hop {
    /// Its transport is no verbs device's, and a CPU may be what moves its data.
    pub fn is_outside_verbs(&self) -> bool {
        matches!(self.path, PathKind::NcclNet | PathKind::KernelTcp | PathKind::Fabric)
    }

    /// Another trace has the sending end of the same steps.
    fn is_counted_at_sender(&self) -> bool {
        self.basis == Basis::ReceiverOnly && self.sender.host.is_some()
    }
}

#[derive(Clone, Debug, Default, Serialize)]
pub struct End {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    pub rank: Option<u32>,
    pub communicator_rank: Option<u32>,
    pub pid: Option<Pid>,
    pub process: Option<String>,
    pub device: Option<String>,
    pub address: Option<String>,
    pub queue_pairs: Vec<u32>,
    /// The hash of the communicator that `communicator_rank` counts in.
    #[serde(skip)]
    pub communicator: Option<u64>,
    /// Its first queue pair or its net end, in its own trace.
    #[serde(skip)]
    pub id: Option<ConnectionId>,
}

#[derive(Debug, Serialize)]
pub struct Alpha {
    pub p50: Option<u64>,
    pub p99: Option<u64>,
    pub max: Option<u64>,
    pub total: Option<u64>,
    pub phases: BTreeMap<Phase, u64>,
    pub causes: Option<BTreeMap<Cause, u64>>,
    pub phase_spread: BTreeMap<Phase, Spread>,
    pub histogram: Vec<Bucket>,
}

#[derive(Debug, Serialize)]
pub struct Spread {
    pub steps: u64,
    pub p50: Option<u64>,
    pub p99: Option<u64>,
    pub max: u64,
}

pub const BUCKETS_PER_DECADE: u32 = 8;

#[derive(Debug, Serialize)]
pub struct Bucket {
    pub from_ns: u64,
    pub to_ns: u64,
    pub steps: u64,
}

#[derive(Debug, Serialize)]
pub struct Culprit {
    pub name: String,
    pub pid: Option<Pid>,
    pub cause: Cause,
    pub count: u64,
    pub total_ns: u64,
}

#[derive(Debug, Serialize)]
pub struct Thread {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    pub pid: Option<Pid>,
    pub tid: Tid,
    pub name: Option<String>,
    pub role: Role,
    pub rank: Option<u32>,
    pub cpus: Option<String>,
    pub posts: u64,
    pub completions: u64,
    pub empty_polls: u64,
    pub migrations: Option<u64>,
    pub cross_node_migrations: Option<u64>,
    pub remote_posts: Option<u64>,
    pub locality: Locality,
    /// In order of time. Only the latest are kept.
    pub allowed_cpus: Vec<AllowedCpus>,
    pub allowed_cpu_changes: Option<u64>,
    pub activity: Activity,
    pub scheduling: Option<Scheduling>,
}

#[derive(Debug, Serialize)]
pub struct Scheduling {
    pub on_cpu_ns: u64,
    pub asleep_ns: u64,
    pub stalls: u64,
    pub stalled_ns: u64,
    pub longest_stall_ns: u64,
    pub lost_ns: BTreeMap<Cause, u64>,
    pub switches: BTreeMap<&'static str, u64>,
    pub culprits: Vec<Culprit>,
}

impl Scheduling {
    pub fn lifetime_ns(&self) -> u64 {
        self.on_cpu_ns.saturating_add(self.asleep_ns).saturating_add(self.stalled_ns)
    }
}

#[derive(Debug, Default, Serialize)]
pub struct StepEntry {
    #[serde(skip_serializing_if = "Option::is_none")]
    pub host: Option<String>,
    pub hop: String,
    pub from: Option<String>,
    pub to: Option<String>,
    pub basis: Basis,
    /// Since the trace began.
    pub start_ns: Option<u64>,
    pub bytes: Option<u64>,
    pub alpha_ns: Option<u64>,
    pub phases: PhaseTimes,
    pub causes: Option<CauseTimes>,
    pub culprit: Option<String>,
    pub size_ns: Option<u64>,
    pub queued_ns: Option<u64>,
    pub estimated: bool,
    pub perturbed: bool,
    pub nccl: Option<NcclStep>,
}
