//! The samples of each process's stacks. Times count from the trace's start.

use std::sync::Arc;

use commprobe_trace::{Activity, Communicator, Frame, Operation, Peers, Pid, Tid};
use serde::Serialize;

/// The outermost frame first. Within a trace, equal ones mostly share their memory.
pub type Stack = Arc<[Arc<Frame>]>;

#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct StackSamples {
    pub taken: u64,
    /// These changed while they were read, and were dropped.
    pub torn: u64,
}

#[derive(Clone, Debug)]
pub struct Sample {
    pub at: u64,
    pub tid: Tid,
    pub stack: Stack,
    pub activity: Activity,
    /// It has had a CPU since its sample before.
    pub has_run: bool,
}

#[derive(Clone, Debug, Default)]
pub struct Sampled {
    pub rank: Option<u32>,
    pub parent: Option<Pid>,
    /// In order. A long trace keeps fewer of the older ones.
    pub samples: Vec<Sample>,
    pub collections: Vec<[u64; 2]>,
    /// When its counts of calls last changed, if they did.
    pub progress_at: Option<u64>,
    /// Since when each of its calls would have been seen.
    pub counted_since: Option<u64>,
    pub communicators: Vec<Communicator>,
    /// The last call that it was seen to begin, with its size.
    pub last_call: Option<(Operation, u64)>,
    pub peers: Peers,
}

impl Sampled {
    pub fn of_thread(&self, tid: Tid) -> impl DoubleEndedIterator<Item = &Sample> + Clone {
        self.samples.iter().filter(move |sample| sample.tid == tid)
    }
}
