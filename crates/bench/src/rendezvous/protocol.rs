//! What the coordinator and a rank say to each other.

use std::net::IpAddr;

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::device::GpuTimes;
use crate::facts::Facts;
use crate::plan::{Length, Plan, Proxy, Transport};
use crate::schedule::Schedule;
use crate::transport::GpuPath;

/// The first words of a rank that a launcher started.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub struct Hello {
    /// Tells this job's ranks from another's.
    pub job: String,
    pub version: String,
    pub rank: u32,
    pub ranks: u32,
}

#[derive(Clone, Serialize, Deserialize)]
pub enum Order {
    Survey(Box<Plan>),
    Open(Box<Session>),
    Connect(Vec<Offer>),
    Run { elements: usize, length: Length, wants_marks: bool },
    Close,
    // A rank takes these at once, whatever it is doing.
    Ping,
    Cancel,
    Interrupt,
    Leave { error: Option<String> },
}

#[derive(Serialize, Deserialize)]
pub enum Reply {
    Facts(Box<Facts>),
    Offers(Vec<Offer>),
    Connected(Option<GpuPath>),
    Measured(Box<Measured>),
    Closed,
    Failed(Failure),
    Pong { progress: u64 },
}

#[derive(Debug, Serialize, Deserialize)]
pub struct Failure {
    pub why: String,
    /// It only gave up waiting.
    pub is_victim: bool,
}

/// Some ranks, connected for one schedule.
#[derive(Clone, Serialize, Deserialize)]
pub struct Session {
    pub schedule: Schedule,
    pub position: usize,
    pub members: Vec<Member>,
    pub within_host: Transport,
    pub between_hosts: Transport,
    pub seat: Seat,
}

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Member {
    pub rank: u32,
    pub host: usize,
}

/// What a rank uses of its host.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Seat {
    pub nic: Option<String>,
    /// Where it listens for TCP.
    pub address: IpAddr,
    pub gpu: Option<u32>,
    pub proxy: Proxy,
    pub proxy_cpu: Option<u16>,
    /// Of the main thread, if that is not the proxy.
    pub compute_cpu: Option<u16>,
    /// There are more spinning threads than CPUs.
    pub yields: bool,
}

/// A connection, by the positions of its ends.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Edge {
    pub from: usize,
    pub to: usize,
    pub channel: usize,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct End {
    pub edge: Edge,
    pub sends: bool,
}

impl End {
    pub fn opposite(self) -> Self {
        Self { sends: !self.sends, ..self }
    }

    pub fn position(self) -> usize {
        if self.sends { self.edge.from } else { self.edge.to }
    }
}

#[derive(Clone, Serialize, Deserialize)]
pub struct Offer {
    pub addressee: End,
    pub content: Value,
}

#[derive(Default, Serialize, Deserialize)]
pub struct Measured {
    pub iterations: u64,
    pub total_ns: u64,
    /// Times in nanoseconds, and how many iterations took each.
    pub times: Vec<(u64, u64)>,
    pub wrong: u64,
    pub gpu: Option<GpuTimes>,
    pub marks: Vec<(End, Vec<Mark>)>,
}

/// Its kind, transfer, start, end, bytes and flags. Times are the host's nanoseconds.
#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Mark(pub u8, pub u64, pub u64, pub u64, pub u32, pub u8);
