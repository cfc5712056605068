//! The job's calls to its collective library, and who was late for them.

use std::collections::BTreeSet;

use commprobe_trace::{Backend, Operation, Pid, Timestamp};
use serde::Serialize;

use super::Delays;

/// The calls of one function and size, summed over the traced ranks.
#[derive(Debug, Serialize)]
pub struct CallTotals {
    pub backend: Backend,
    pub function: Operation,
    pub bytes: Option<u64>,
    pub count: u64,
    /// How many of them the two times are of.
    pub timed: u64,
    pub total_ns: Option<u64>,
    pub max_ns: Option<u64>,
}

#[derive(Debug, Serialize)]
pub struct Rank {
    pub rank: Option<u32>,
    pub host: String,
    pub pid: Pid,
    pub calls: u64,
    /// These two are absent where none of its calls was matched with another rank's.
    pub waited_ns: Option<u64>,
    pub late_ns: Option<u64>,
    /// One round of its calls, where they repeat.
    pub iteration_ns: Option<u64>,
    /// Its time in rooted and point-to-point calls, which are not judged.
    #[serde(skip)]
    pub unjudged_ns: u64,
}

#[derive(Debug, Default)]
pub struct CallEvidence {
    pub late: Vec<LateRank>,
    /// Enough of their calls were matched to tell whether they were late.
    pub judged: BTreeSet<Pid>,
    /// The time that the matched calls cover.
    pub span_ns: u64,
    pub has_all_ranks: bool,
    /// By any one rank of the job.
    pub most_waited_ns: u64,
    /// When the trace began, on the clock that all the job's calls were matched on.
    pub start: Timestamp,
}

#[derive(Clone, Debug)]
pub struct LateRank {
    pub pid: Pid,
    pub rank: Option<u32>,
    pub pattern: Pattern,
    pub delays: Delays,
    pub collectives: u64,
    /// Its host had enqueued the collectives in time.
    pub is_gpu: bool,
    pub waiters: BTreeSet<u32>,
    /// Those of its longest delays.
    pub approaches: Vec<LateApproach>,
}

/// From when a rank left one collective, to when it came late to the next.
#[derive(Clone, Copy, Debug)]
pub struct LateApproach {
    pub from: Timestamp,
    pub to: Timestamp,
    pub late_ns: u64,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Pattern {
    /// It is last far more often than chance would have it.
    Steady,
    /// It is late by far more than the job's ordinary skew.
    Pauses,
}
