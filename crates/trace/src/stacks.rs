//! Samples of a process's stacks, and how far its collectives had come.

use serde::{Deserialize, Serialize};

use crate::{Operation, Pid, Tid, Timestamp};

/// One process over a fraction of a second. It has its own names, so any part of a trace stands alone.
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Stacks {
    pub pid: Pid,
    /// When the counts were read.
    pub time: Timestamp,
    pub frames: Vec<Frame>,
    /// Places in `frames`, the outermost first.
    pub stacks: Vec<Vec<u16>>,
    pub samples: Vec<Sample>,
    /// The samples that were dropped because the stack changed while it was read.
    pub torn: u32,
    /// It grows with each call that begins or ends. Absent while they are not probed.
    pub calls: Option<u64>,
    pub communicators: Vec<Communicator>,
    /// When Python began and ended each collection of garbage.
    pub collections: Vec<[Timestamp; 2]>,
}

#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(default)]
pub struct Frame {
    pub function: Option<String>,
    /// Its source, or without debugging information, its binary.
    pub file: Option<String>,
    pub line: Option<u32>,
    pub origin: Origin,
}

#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(rename_all = "lowercase")]
pub enum Origin {
    Python,
    /// The process's own executable.
    Program,
    #[default]
    #[serde(other)]
    Library,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub struct Sample {
    pub time: Timestamp,
    pub tid: Tid,
    /// A place in `stacks`.
    pub stack: u16,
    pub activity: Activity,
    /// It has had a CPU since its sample before.
    pub has_run: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Activity {
    /// It has a CPU, or wants one.
    Running,
    /// It collects Python's garbage, or waits for the thread that does.
    Collecting,
    Sleeping,
    Locked,
    Io,
    Stopped,
    #[serde(other)]
    Blocked,
}

/// One of NCCL's, as the process's memory has it.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
pub struct Communicator {
    pub hash: u64,
    pub rank: u32,
    pub ranks: u32,
    /// Of each of [`Self::OPERATIONS`], without a graph's replays.
    pub enqueued: [u64; 5],
}

impl Communicator {
    pub const OPERATIONS: [Operation; 5] = [
        Operation::Broadcast,
        Operation::Reduce,
        Operation::AllGather,
        Operation::ReduceScatter,
        Operation::AllReduce,
    ];
}

impl Frame {
    pub fn name(&self) -> &str {
        self.function.as_deref().unwrap_or_default()
    }

    pub fn path(&self) -> &str {
        self.file.as_deref().unwrap_or_default()
    }

    /// A rank takes a batch from PyTorch's loader. Its workers have such frames further out.
    pub fn is_in_loader(&self) -> bool {
        self.path().ends_with("torch/utils/data/dataloader.py")
    }

    pub fn is_loader_worker(&self) -> bool {
        self.path().ends_with("torch/utils/data/_utils/worker.py") && self.name() == "_worker_loop"
    }
}

impl Stacks {
    /// Roughly what it takes in memory.
    pub fn bytes(&self) -> usize {
        let names =
            self.frames.iter().map(|it| size_of::<Frame>() + it.name().len() + it.path().len());
        let stacks = self.stacks.iter().map(|stack| size_of_val(stack) + size_of_val(&stack[..]));
        names.chain(stacks).sum::<usize>()
            + size_of_val(&self.samples[..])
            + size_of_val(&self.communicators[..])
            + size_of_val(&self.collections[..])
    }
}
