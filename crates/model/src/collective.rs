//! The collectives, and how many steps and bytes each needs.

use serde::{Deserialize, Serialize};

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Operation {
    #[value(aliases = ["allreduce", "all_reduce"])]
    AllReduce,
    #[value(aliases = ["reducescatter", "reduce_scatter"])]
    ReduceScatter,
    #[value(aliases = ["allgather", "all_gather"])]
    AllGather,
    Broadcast,
    #[value(aliases = ["alltoall", "all_to_all"])]
    AllToAll,
    #[value(aliases = ["pingpong", "ping_pong"])]
    PingPong,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, clap::ValueEnum, Serialize, Deserialize)]
#[serde(rename_all = "kebab-case")]
pub enum Algorithm {
    Ring,
    Tree,
    Hierarchical,
    Direct,
}

impl Operation {
    pub fn name(self) -> &'static str {
        match self {
            Self::AllReduce => "all-reduce",
            Self::ReduceScatter => "reduce-scatter",
            Self::AllGather => "all-gather",
            Self::Broadcast => "broadcast",
            Self::AllToAll => "all-to-all",
            Self::PingPong => "ping-pong",
        }
    }

    /// nccl-tests' bus bandwidth is `size / time` times this.
    pub fn bus_factor(self, ranks: u32) -> f64 {
        let others_share = f64::from(ranks.saturating_sub(1)) / f64::from(ranks.max(1));
        match self {
            Self::AllReduce => 2.0 * others_share,
            Self::ReduceScatter | Self::AllGather | Self::AllToAll => others_share,
            Self::Broadcast | Self::PingPong => 1.0,
        }
    }
}

impl Algorithm {
    pub fn name(self) -> &'static str {
        match self {
            Self::Ring => "ring",
            Self::Tree => "tree",
            Self::Hierarchical => "hierarchical",
            Self::Direct => "direct",
        }
    }
}

/// Only all-reduce has a choice of algorithm.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Collective {
    pub operation: Operation,
    pub algorithm: Algorithm,
    pub ranks: u32,
    pub hosts: u32,
}

/// A figure for the links within a host, and one for those between hosts.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
pub struct Sides<T> {
    pub intra: T,
    pub inter: T,
}

impl Sides<u32> {
    pub fn total(self) -> u32 {
        self.intra.saturating_add(self.inter)
    }
}

impl Collective {
    /// On the fullest host.
    pub fn ranks_per_host(self) -> u32 {
        self.ranks.div_ceil(self.hosts.max(1)).max(1)
    }

    /// The steps that follow one another.
    pub fn steps(self) -> Sides<u32> {
        let ranks = self.ranks.max(1);
        let (hosts, local) = (self.hosts.clamp(1, ranks), self.ranks_per_host());
        let depth = |leaves: u32| u32::BITS - (leaves - 1).leading_zeros();
        let (passes, intra, inter) = match (self.operation, self.algorithm) {
            _ if ranks == 1 => (0, 0, 0),
            (Operation::AllReduce, Algorithm::Ring) => (2, ranks - hosts, hosts - 1),
            (Operation::AllReduce, Algorithm::Tree) if hosts == 1 => (2, depth(ranks), 0),
            (Operation::AllReduce, Algorithm::Tree) => (2, local - 1, depth(hosts)),
            (Operation::AllReduce, Algorithm::Hierarchical) => (2, local - 1, hosts - 1),
            (Operation::AllToAll, _) | (Operation::AllReduce, Algorithm::Direct) => {
                (1, local - 1, ranks - local)
            }
            (Operation::PingPong, _) => (1, u32::from(hosts == 1), u32::from(hosts > 1)),
            _ => (1, ranks - hosts, hosts - 1),
        };
        Sides { intra: intra.saturating_mul(passes), inter: inter.saturating_mul(passes) }
    }

    /// How many times its size the collective sends over one link, where all links are alike.
    pub fn traffic_factor(self) -> f64 {
        match (self.operation, self.algorithm) {
            _ if self.ranks <= 1 => 0.0,
            // Pipelined, so the depth does not count: the buffer goes up once and down once.
            (Operation::AllReduce, Algorithm::Tree) if self.ranks > 2 => 2.0,
            (Operation::AllReduce, Algorithm::Direct) => f64::from(self.ranks - 1),
            (operation, _) => operation.bus_factor(self.ranks),
        }
    }

    /// As commprobe's own benchmark runs it: its tree takes no notice of hosts.
    pub fn as_benchmarked(self) -> Self {
        match self.algorithm {
            Algorithm::Tree if self.hosts > 1 => Self { hosts: self.ranks, ..self },
            _ => self,
        }
    }
}
