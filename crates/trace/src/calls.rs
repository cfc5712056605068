//! Calls to a collective library.

use serde::Serialize;
use strum::{Display, VariantArray};

/// The order is that of the codes in the file, as is [`Operation`]'s.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Display, VariantArray,
)]
#[serde(rename_all = "lowercase")]
pub enum Backend {
    #[strum(to_string = "NCCL")]
    Nccl,
    Gloo,
    #[strum(to_string = "MPI")]
    Mpi,
}

#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Display, VariantArray,
)]
pub enum Operation {
    AllReduce,
    AllGather,
    ReduceScatter,
    AllToAll,
    Barrier,
    AllGatherV,
    AllToAllV,
    Broadcast,
    Reduce,
    Gather,
    Scatter,
    Send,
    Recv,
    SendRecv,
    /// For requests that were begun without blocking.
    Wait,
}

impl Backend {
    pub fn from_code(code: u8) -> Option<Self> {
        Self::VARIANTS.get(usize::from(code)).copied()
    }
}

impl Operation {
    pub fn from_code(code: u8) -> Option<Self> {
        Self::VARIANTS.get(usize::from(code)).copied()
    }

    /// Whether nobody can leave it before the last rank has arrived.
    pub fn synchronises(self) -> bool {
        self <= Self::Barrier
    }

    pub fn is_collective(self) -> bool {
        self < Self::Send
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct CallBegin {
    pub backend: Backend,
    pub operation: Operation,
    /// One rank's share.
    pub bytes: Option<u64>,
    /// Of its communicator. Under MPI that is not known, and this counts the job's.
    pub ranks: Option<u32>,
    /// It returns without waiting, and no end is recorded.
    pub only_starts: bool,
}
