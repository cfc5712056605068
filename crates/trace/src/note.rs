//! The untimed part of a trace: names, limits and the state of the capture.
//!
//! A note comes before the events that need it. A later note about the same thing replaces it.

use commprobe_topology::{BusId, Topology};
use serde::{Deserialize, Serialize};

use super::{
    ConnectionId, DeviceEvent, ExitStatus, GpuSample, JobId, LaunchContext, NicCounters, Peers,
    QueueNodes, Region, Released, Stacks, ThreadState,
};
use crate::{Pid, Tid, Timestamp};

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "note", rename_all = "snake_case")]
pub enum Note {
    Start(Start),
    Source(Source),
    Topology(Box<Topology>),
    Process(Process),
    Task {
        tid: Tid,
        pid: Pid,
        name: String,
    },
    Irq {
        irq: u32,
        name: String,
    },
    #[serde(rename = "queue_pair")]
    Connection(Connection),
    CollectiveKind(CollectiveKind),
    /// A set of CPUs in Linux's list syntax, which events name by its id.
    CpuSet {
        id: u32,
        cpus: String,
    },
    QueueNodes(QueueNodes),
    Region(Region),
    DeviceEvent(DeviceEvent),
    NicCounters(NicCounters),
    GpuSample(GpuSample),
    #[serde(rename = "surroundings")]
    LaunchContext(LaunchContext),
    #[serde(rename = "ending")]
    ExitStatus(ExitStatus),
    #[serde(rename = "standing")]
    ThreadState(ThreadState),
    Stacks(Box<Stacks>),
    Peers(Peers),
    /// A further process of commprobe's own, in the place of the last such one.
    Helper {
        pid: Pid,
    },
    /// Only in a recording without an end.
    Released(Released),
    /// The most that a hypervisor took from any one CPU during the recording.
    Stolen {
        most_ms: u64,
    },
    /// For how long each CPU ran any task or interrupt during the recording, less the recorder's own time.
    CpuLoad {
        busy_ms: Vec<(u16, u64)>,
    },
    Windows(Windows),
    Cost {
        probe: Probe,
        cost: Cost,
    },
    /// The same moment on three clocks.
    Clock {
        time: Timestamp,
        unix_ns: u64,
        cycles: u64,
    },
    /// Totals so far. The source's events up to `watermark` are in the file, but for late ones.
    Progress {
        source: String,
        watermark: Timestamp,
        lost: u64,
        late: u64,
    },
    /// Something that limits what this trace can show.
    Caveat {
        text: String,
        #[serde(default, skip_serializing_if = "Option::is_none")]
        omits: Option<Omission>,
    },
    /// The launched command ended within moments.
    ExitedAtOnce,
    End {
        time: Timestamp,
    },
    /// From a later release, and not needed to read the events.
    #[serde(other)]
    Unknown,
}

/// Calls that were not recorded, and that nobody could count.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Omission {
    /// Those made while the recorder was held up.
    Pause,
    FirstSteps,
    Calls,
    #[serde(other)]
    Processes,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Start {
    pub time: Timestamp,
    pub version: String,
    pub host: String,
    pub kernel: String,
    /// What was traced, in a few words. It holds no arguments, which may be secrets.
    pub subject: String,
    pub tracer_pids: Vec<Pid>,
    /// Each NUMA node's number and list of CPUs.
    pub nodes: Vec<(u32, String)>,
}

#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Source {
    pub name: String,
    pub state: State,
    pub detail: String,
    /// It is off only because it has found nothing to trace.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub is_standing_by: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum State {
    On,
    Off,
    Failed,
}

/// The name of a soft interrupt starts so, and goes on with the kernel's, such as `NET_RX`.
pub const SOFT_IRQ_PREFIX: &str = "soft ";

impl Source {
    pub const SCHED: &str = "sched";
    pub const IRQ: &str = "irq";
    pub const CALLS: &str = "calls";
    pub const INJECT: &str = "inject";
    pub const STACKS: &str = "stacks";

    pub fn note(name: &str, state: State, detail: impl Into<String>) -> Note {
        Note::Source(Self {
            name: name.to_owned(),
            state,
            detail: detail.into(),
            is_standing_by: false,
        })
    }
}

/// A traced process.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Process {
    pub pid: Pid,
    pub name: String,
    /// The number in its environment, which a launcher's own processes may have too.
    pub rank: Option<u32>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub parent: Option<Pid>,
    pub has_rdma_device_open: bool,
    /// The one GPU that it was seen to use.
    pub gpu: Option<BusId>,
    /// Only in a recording without an end.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub job: Option<JobId>,
}

/// What NCCL's collectives of one communicator have in common.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct CollectiveKind {
    pub id: u32,
    /// Its hash, as NCCL logs it.
    pub communicator: String,
    pub function: Option<String>,
    pub algorithm: Option<String>,
    pub protocol: Option<String>,
}

/// Uprobes are on only in windows. These are the totals so far.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Windows {
    pub budget_percent: f64,
    pub count: u64,
    /// With every probe in place.
    pub open_ns: u64,
    /// With any probe in place.
    pub charged_ns: u64,
    /// The probed calls that only build a request, and so have no event.
    pub staging_calls: u64,
}

/// How a queue pair's calls were seen.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Probe {
    #[default]
    Uprobe,
    Marks,
    Tap,
    /// A connection of which only NCCL's profiler events were seen.
    Plugin,
    /// A library's socket, of which the kernel's events were seen.
    Tcp,
}

impl Probe {
    pub const ALL: [Self; 5] = [Self::Uprobe, Self::Marks, Self::Tap, Self::Plugin, Self::Tcp];

    /// Its name as a source.
    pub fn name(self) -> &'static str {
        match self {
            Self::Uprobe => "uprobe",
            Self::Marks => "marks",
            Self::Tap => "tap",
            Self::Plugin => "plugin",
            Self::Tcp => "tcp",
        }
    }
}

/// What a probe adds to the traced thread, as calibrated on the host.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Cost {
    /// To a post, or to a poll that finds something.
    pub call_ns: u64,
    /// To a call that is stamped once, such as posting a receive.
    pub point_ns: u64,
    pub empty_poll_ns: u64,
}

/// What carries a connection's data, which decides how its events pair and what its steps show.
#[derive(Clone, Copy, Debug, PartialEq)]
pub enum PathKind {
    Verbs,
    /// A transport of NCCL's that only its profiler shows, such as its sockets.
    NcclNet,
    /// A built-in collective's socket.
    Tcp,
    /// A library's socket, as the kernel shows it. Its threads are not taken for proxies.
    KernelTcp,
    /// What one of libfabric's endpoints sends to one address. Its other end is not seen.
    Fabric,
    /// A built-in collective's FIFO, where size costs no time.
    Memory,
}

/// One end of a connection that is no queue pair.
#[derive(Clone, Debug, Default, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct NetEnd {
    /// The same at both ends.
    pub connection: String,
    pub sends: bool,
}

impl NetEnd {
    /// Stands for whichever device the transport uses.
    pub const DEVICE: &str = "nccl-net";

    pub fn other(&self) -> Self {
        Self { connection: self.connection.clone(), sends: !self.sends }
    }
}

/// One end of a connection: a queue pair, unless it has `net`.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Connection {
    pub id: ConnectionId,
    pub pid: Pid,
    pub probe: Probe,
    pub number: u32,
    pub device: Option<String>,
    pub port: Option<u8>,
    /// The port's nominal rate.
    pub bytes_per_second: Option<u64>,
    /// It is a FIFO in shared memory, where size costs no time.
    pub in_memory: bool,
    /// Its completion queues, by numbers that are unique in the trace.
    pub send_cq: Option<u32>,
    pub recv_cq: Option<u32>,
    /// A GID or a LID.
    pub address: Option<String>,
    pub peer_address: Option<String>,
    pub peer_number: Option<u32>,
    /// Every call since it connected was traced.
    pub from_start: bool,
    /// It then has no numbers, queues or addresses.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub net: Option<NetEnd>,
    /// The recorder did not ask for its address, so numbers alone tell its peer on this device.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub pairs_by_number: bool,
}

impl Connection {
    #[inline]
    pub fn kind(&self) -> PathKind {
        match (&self.net, self.probe) {
            _ if self.in_memory => PathKind::Memory,
            (None, _) => PathKind::Verbs,
            (Some(_), Probe::Marks) => PathKind::Tcp,
            (Some(_), Probe::Tcp) => PathKind::KernelTcp,
            (Some(_), Probe::Tap) => PathKind::Fabric,
            (Some(_), _) => PathKind::NcclNet,
        }
    }

    pub fn knows_peer(&self) -> bool {
        self.peer_number.is_some() || self.net.is_some()
    }
}
