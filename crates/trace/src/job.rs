//! Notes on how a job's processes were started, how they ended, and where they stood at the end.

use std::net::SocketAddr;

use commprobe_topology::limits::{Cpuset, Quota};
use serde::{Deserialize, Serialize};

use crate::{ConnectionId, Pid, Tid, Timestamp};

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Launcher {
    Mpirun,
    Srun,
    Torchrun,
    Kubernetes,
    #[serde(other)]
    Other,
}

/// What a cluster's scheduler calls a job. Processes outside any have neither name.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct JobId {
    pub slurm_job: Option<u32>,
    pub pod_uid: Option<String>,
}

/// What ended a while ago, and no later event names.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Released {
    /// With their queue pairs and regions.
    pub pids: Vec<Pid>,
    pub tids: Vec<Tid>,
    /// Those that running processes have destroyed, each after its pid.
    pub queue_pairs: Vec<(Pid, ConnectionId)>,
    pub collective_kinds: Vec<u32>,
    pub cpu_sets: Vec<u32>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct LaunchContext {
    pub pid: Pid,
    /// One may run inside another.
    pub launchers: Vec<Launcher>,
    /// Its environment tells OpenMP to bind threads.
    pub binds_openmp: bool,
    pub quota: Option<Quota>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub cpuset: Option<Cpuset>,
    /// Its limit on locked memory, unless it has none or is exempt.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub memlock_bytes: Option<u64>,
}

/// The end of a process's main thread.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ExitStatus {
    pub pid: Pid,
    pub time: Timestamp,
    /// As `wait` gives it.
    pub status: u32,
}

/// What a thread was doing when the recording ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct ThreadState {
    pub pid: Pid,
    pub tid: Tid,
    /// As `ps` shows it.
    pub state: char,
    /// The kernel function in which it slept.
    pub waits_in: Option<String>,
}

/// What a rank's host knew of its peers when the recording ended.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Peers {
    pub pid: Pid,
    /// How many ranks its launcher has started.
    pub ranks: Option<u32>,
    /// Those of them on this host that no longer run, each with its number if that follows.
    pub gone: Vec<Option<u32>>,
    pub sockets: Vec<Socket>,
}

/// An established TCP connection.
#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Socket {
    pub local: SocketAddr,
    pub peer: SocketAddr,
    pub unacknowledged_bytes: u32,
    /// How often in a row it has sent them again in vain.
    pub timeouts: u32,
}
