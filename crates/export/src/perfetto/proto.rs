//! The few messages of Perfetto's trace format that an export needs. The numbers are the format's.

use prost::{Enumeration, Message, Oneof};

/// Encoded traces can be joined end to end, so each packet is written as a trace of its own.
#[derive(Message)]
pub struct Trace {
    #[prost(message, optional, tag = 1)]
    pub packet: Option<Packet>,
}

#[derive(Message)]
pub struct Packet {
    #[prost(message, optional, tag = 1)]
    pub kernel_events: Option<KernelEvents>,
    #[prost(message, optional, tag = 2)]
    pub tasks: Option<Tasks>,
    #[prost(uint64, optional, tag = 8)]
    pub timestamp: Option<u64>,
    #[prost(uint32, tag = 10)]
    pub sequence_id: u32,
    #[prost(message, optional, tag = 11)]
    pub event: Option<Event>,
    #[prost(uint32, tag = 13)]
    pub sequence_flags: u32,
    #[prost(message, optional, tag = 60)]
    pub track: Option<Track>,
    /// Keeps the CPUs and ids of hosts apart. The first has none.
    #[prost(uint32, tag = 98)]
    pub machine: u32,
}

/// In `sequence_flags`: nothing before this packet is needed to read those after it.
pub const STATE_CLEARED: u32 = 1;

#[derive(Clone, Message)]
pub struct Track {
    #[prost(uint64, tag = 1)]
    pub uuid: u64,
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(uint64, optional, tag = 5)]
    pub parent_uuid: Option<u64>,
    #[prost(int32, tag = 11)]
    pub child_ordering: i32,
    #[prost(int32, tag = 12)]
    pub order: i32,
    #[prost(int32, tag = 15)]
    pub merging: i32,
    #[prost(string, tag = 16)]
    pub merge_key: String,
}

/// In `child_ordering`: by each child's `order`.
pub const EXPLICIT_ORDER: i32 = 3;
/// In `merging`: siblings are shown as one row if they have the same `merge_key`.
pub const MERGE_BY_KEY: i32 = 3;

#[derive(Message)]
pub struct Event {
    #[prost(message, repeated, tag = 4)]
    pub arguments: Vec<Argument>,
    #[prost(enumeration = "Kind", tag = 9)]
    pub kind: i32,
    #[prost(uint64, tag = 11)]
    pub track_uuid: u64,
    #[prost(string, tag = 22)]
    pub category: String,
    #[prost(string, tag = 23)]
    pub name: String,
    #[prost(fixed64, optional, tag = 47)]
    pub starts_flow: Option<u64>,
    #[prost(fixed64, optional, tag = 48)]
    pub ends_flow: Option<u64>,
}

#[derive(Clone, Copy, Debug, Enumeration)]
pub enum Kind {
    Unspecified = 0,
    Begin = 1,
    End = 2,
    Instant = 3,
}

#[derive(Message)]
pub struct Argument {
    #[prost(string, tag = 10)]
    pub name: String,
    #[prost(oneof = "Value", tags = "2, 3, 6")]
    pub value: Option<Value>,
}

#[derive(Oneof)]
pub enum Value {
    #[prost(bool, tag = 2)]
    Flag(bool),
    #[prost(uint64, tag = 3)]
    Number(u64),
    #[prost(string, tag = 6)]
    Text(String),
}

#[derive(Message)]
pub struct KernelEvents {
    #[prost(uint32, required, tag = 1)]
    pub cpu: u32,
    #[prost(message, repeated, tag = 2)]
    pub events: Vec<KernelEvent>,
}

#[derive(Message)]
pub struct KernelEvent {
    #[prost(uint64, required, tag = 1)]
    pub timestamp: u64,
    #[prost(uint32, required, tag = 2)]
    pub tid: u32,
    #[prost(message, optional, tag = 4)]
    pub switch: Option<Switch>,
    #[prost(message, optional, tag = 20)]
    pub waking: Option<Waking>,
}

#[derive(Message)]
pub struct Switch {
    #[prost(string, tag = 1)]
    pub previous_name: String,
    #[prost(uint32, required, tag = 2)]
    pub previous_tid: u32,
    /// As the kernel has it: 0 is runnable, and 1 asleep.
    #[prost(uint64, required, tag = 4)]
    pub previous_state: u64,
    #[prost(string, tag = 5)]
    pub next_name: String,
    #[prost(uint32, required, tag = 6)]
    pub next_tid: u32,
}

#[derive(Message)]
pub struct Waking {
    #[prost(string, tag = 1)]
    pub name: String,
    #[prost(uint32, tag = 2)]
    pub tid: u32,
    #[prost(uint32, required, tag = 5)]
    pub cpu: u32,
}

#[derive(Message)]
pub struct Tasks {
    #[prost(message, repeated, tag = 1)]
    pub processes: Vec<Process>,
    #[prost(message, repeated, tag = 2)]
    pub threads: Vec<Thread>,
}

#[derive(Message)]
pub struct Process {
    #[prost(uint32, tag = 1)]
    pub pid: u32,
    /// Its first word is shown as the name.
    #[prost(string, repeated, tag = 3)]
    pub command: Vec<String>,
}

#[derive(Message)]
pub struct Thread {
    #[prost(uint32, tag = 1)]
    pub tid: u32,
    #[prost(string, tag = 2)]
    pub name: String,
    #[prost(uint32, tag = 3)]
    pub pid: u32,
}
