//! What only several traces together can tell. Times "at" count from the start of the trace of the
//! rank that they concern.

use commprobe_trace::Pid;
use serde::Serialize;

use super::{Capture, NoticeKind, Placement, Port};
use crate::Cause;

#[derive(Debug, Serialize)]
pub struct Cluster {
    pub traces: Vec<Trace>,
    pub left_out: Vec<LeftOut>,
    /// The addresses that connections lead to, and that no trace has.
    pub missing_addresses: Vec<String>,
    /// Those below the highest rank that was seen.
    pub missing_ranks: Vec<u32>,
    pub hosts: Vec<Host>,
    pub links: Vec<Link>,
    /// The longest holder first.
    pub critical_path: Vec<Holder>,
    pub joined_collectives: u64,
    pub slow_collective_count: u64,
    /// Those that lost most.
    pub slow_collectives: Vec<SlowCollective>,
    pub outliers: Vec<Outlier>,
    #[serde(skip)]
    pub timeline: Timeline,
}

/// The ranks against time, which counts from the earliest trace's start.
#[derive(Debug, Default)]
pub struct Timeline {
    pub column_ns: u64,
    /// By rank.
    pub rows: Vec<TimelineRow>,
    /// The collectives that lost most, the worst first.
    pub episodes: Vec<Episode>,
}

#[derive(Debug)]
pub struct TimelineRow {
    pub party: Party,
    /// For each column, how long it kept others waiting, and how long it waited.
    pub late_ns: Vec<u64>,
    pub waited_ns: Vec<u64>,
}

/// One slow collective.
#[derive(Debug)]
pub struct Episode {
    pub name: String,
    pub lost_ns: u64,
    /// The row of the rank that the others waited for.
    pub late: Option<usize>,
    /// Each row, and when it arrived and left.
    pub visits: Vec<(usize, [u64; 2])>,
}

#[derive(Debug, Serialize)]
pub struct Trace {
    pub file: String,
    /// How long after the earliest trace it began.
    pub start_ns: Option<u64>,
    pub capture: Capture,
    pub ports: Vec<Port>,
    pub placement: Placement,
}

#[derive(Clone, Debug, Serialize)]
pub struct LeftOut {
    pub file: String,
    /// `Unreadable`, `Duplicate` or `OtherJob`.
    pub kind: NoticeKind,
    pub reason: String,
}

#[derive(Debug, Serialize)]
pub struct Host {
    pub name: String,
    pub ranks: Vec<u32>,
    /// Those that it sent.
    pub steps: u64,
    /// The share of their time for which its proxies were runnable and off the CPU.
    pub stalled_share: Option<f64>,
    /// Absent where the traffic does not bound it from both sides.
    pub clock: Option<Clock>,
}

/// How far a host's clock is ahead of the reference host's.
#[derive(Clone, Debug, Serialize)]
pub struct Clock {
    pub reference: String,
    /// The moment that the offsets hold for, on the reference's `CLOCK_MONOTONIC`.
    pub at_ns: i64,
    pub offset_ns: i64,
    pub wall_offset_ns: Option<i64>,
    /// Either offset is right to within this.
    pub error_ns: u64,
    pub drift_ppm: Option<f64>,
    pub drift_error_ppm: Option<f64>,
}

/// A hop whose ends are in two traces.
#[derive(Debug, Serialize)]
pub struct Link {
    pub sender: Party,
    pub receiver: Party,
    pub device: Option<String>,
    /// The sender's. A socket has none.
    pub queue_pair: Option<u32>,
    pub sent: u64,
    pub received: u64,
    pub paired: u64,
    /// By the estimated clocks, which leave none unless they fit badly.
    pub arrived_before_sent: Option<u64>,
    pub one_way_ns: Option<OneWay>,
    /// For how long slow flights on it held up the critical path.
    pub held_ns: u64,
}

/// From the post to the poll that found it. A figure below twice the error is absent.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct OneWay {
    pub p50: Option<u64>,
    pub p99: Option<u64>,
    pub max: Option<u64>,
    pub error: u64,
}

#[derive(Clone, Debug, Serialize)]
pub struct Party {
    pub host: String,
    pub rank: Option<u32>,
    pub pid: Pid,
}

/// A rank for which the critical path waited.
#[derive(Clone, Debug, Serialize)]
pub struct Holder {
    #[serde(flatten)]
    pub party: Party,
    pub held_ns: u64,
    pub count: u64,
    pub longest_ns: u64,
    pub longest_at_ns: u64,
    /// What took most of that time from its threads. `running` if nothing did: it was late itself.
    pub cause: Option<Cause>,
    pub culprit: Option<String>,
    /// The host's other ranks, if the path reached it over a hop that cannot be seen.
    pub or_ranks: Vec<u32>,
}

#[derive(Debug, Serialize)]
pub struct SlowCollective {
    pub communicator: String,
    pub function: Option<String>,
    pub sequence: u32,
    pub ranks: u32,
    /// The mean over its ranks, but for the quickest, which may have come last.
    pub duration_ns: u64,
    pub usual_ns: u64,
    /// How many transfers lead from the holder to the rank that waited longest.
    pub transfers_away: Option<u64>,
    /// Absent if no one rank explains half of the loss.
    pub holder: Option<Holder>,
}

#[derive(Debug, Serialize)]
pub struct Outlier {
    pub kind: OutlierKind,
    pub host: Option<String>,
    pub device: Option<String>,
    pub measure: OutlierMeasure,
    pub value: f64,
    /// The median among those of its kind.
    pub usual: f64,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum OutlierKind {
    Host,
    /// The NICs of one name on all hosts.
    Rail,
    Nic,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum OutlierMeasure {
    StalledShare,
    FlightNs,
    BytesPerSecond,
}
