//! What the user asked for.

use std::time::Duration;

use commprobe_model::{Algorithm, Operation};
use serde::{Deserialize, Serialize};

use super::delay::Delay;

pub const MAX_LOCAL_RANKS: u32 = 64;
pub const MAX_RANKS: u32 = 1024;
pub const MAX_CHANNELS: u32 = 32;
pub const MAX_BYTES: u64 = 64 << 30;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Transport {
    /// Shared memory
    Shm,
    /// TCP sockets
    Tcp,
    /// RDMA writes with immediate, and clear-to-send credits
    Verbs,
    /// One GPU writes into another's memory
    P2p,
}

impl Transport {
    pub fn name(self) -> &'static str {
        match self {
            Self::Shm => "shm",
            Self::Tcp => "tcp",
            Self::Verbs => "verbs",
            Self::P2p => "p2p",
        }
    }

    pub fn is_in_memory(self) -> bool {
        matches!(self, Self::Shm | Self::P2p)
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum Proxy {
    /// A thread of its own, as in NCCL
    Thread,
    /// The rank's main thread
    Inline,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize, clap::ValueEnum)]
#[serde(rename_all = "lowercase")]
pub enum DeviceKind {
    Cpu,
    Cuda,
}

/// Each list has an entry for each rank of a host, and repeats if it is shorter.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct Overrides {
    pub nics: Vec<String>,
    pub gpus: Vec<u32>,
    pub proxy_cpus: Vec<u16>,
    pub proxy: Option<Proxy>,
    pub gid_index: Option<u8>,
}

/// A size is run until one of the limits is reached.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Length {
    pub warmup: u64,
    pub iterations: Option<u64>,
    pub duration: Option<Duration>,
}

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Plan {
    pub operation: Operation,
    pub algorithm: Algorithm,
    pub group: Option<u32>,
    pub channels: Option<u32>,
    pub slot_bytes: Option<u64>,
    pub transport: Option<Transport>,
    pub device: DeviceKind,
    pub overrides: Overrides,
    pub wants_gdr: bool,
    pub always_flushes: bool,
    /// In bytes, rising.
    pub sizes: Vec<u64>,
    pub length: Length,
    /// Stands for a model's work between two collectives.
    pub compute: Duration,
    pub delays: Vec<Delay>,
    pub is_marking: bool,
    pub timeout: Duration,
}
