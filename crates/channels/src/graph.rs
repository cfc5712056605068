//! One algorithm's channels on one host, whether predicted or read from what NCCL wrote.

use std::fmt;

use commprobe_topology::nccl::{Distance, Rate};
use serde::{Serialize, Serializer};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Pattern {
    Ring,
    Tree,
}

/// What its source does not say is absent, and so is all about the network on a single host.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Graph {
    pub pattern: Pattern,
    /// It can exceed the length of `channels`, where a log does not list them all.
    pub count: u32,
    /// Of each channel.
    pub intra_gb_s: Option<Rate>,
    pub inter_gb_s: Option<Rate>,
    /// The farthest class that the channels were allowed.
    pub intra_path: Option<Distance>,
    pub inter_path: Option<Distance>,
    /// Some channel sends through a neighbour of its GPU.
    pub pxn: Option<bool>,
    /// Some channel leaves by another NIC than it came in by.
    pub cross_nic: Option<bool>,
    pub channels: Vec<Channel>,
}

#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Channel {
    pub gpus: Vec<u32>,
    /// The one that it comes in by, and the one that it leaves by.
    pub nics: Vec<NetName>,
    /// The GPU that sends for it.
    pub pxn_via: Option<u32>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum NetName {
    /// Merged ports are joined by `+`.
    Known(String),
    /// NCCL's index is all that is known.
    Numbered(u32),
}

impl Graph {
    /// Where its search finds nothing, NCCL strings the GPUs together at this made-up speed.
    pub const FALLBACK: Rate = Rate(100);

    /// Nothing is known of it but its channels.
    pub fn of(pattern: Pattern, channels: Vec<Channel>) -> Self {
        let ends = channels.iter().filter_map(|it| <&[NetName; 2]>::try_from(&it.nics[..]).ok());
        Self {
            pattern,
            count: channels.len() as u32,
            intra_gb_s: None,
            inter_gb_s: None,
            intra_path: None,
            inter_path: None,
            pxn: channels.iter().any(|it| it.pxn_via.is_some()).then_some(true),
            cross_nic: ends.map(|[entry, exit]| entry != exit).max(),
            channels,
        }
    }

    pub fn is_fallback(&self) -> bool {
        self.intra_gb_s == Some(Self::FALLBACK)
    }

    pub fn speed(&self) -> Option<Rate> {
        self.inter_gb_s.or(self.intra_gb_s).filter(|_| !self.is_fallback())
    }

    pub fn name_nics(&mut self, name: impl Fn(u32) -> Option<String>) {
        for nic in self.channels.iter_mut().flat_map(|channel| &mut channel.nics) {
            if let NetName::Numbered(index) = *nic {
                *nic = name(index).map_or(NetName::Numbered(index), NetName::Known);
            }
        }
    }
}

impl Pattern {
    /// By NCCL's number. The others are of NVLS and CollNet.
    pub fn numbered(number: u32) -> Option<Self> {
        match number {
            1..=3 => Some(Self::Tree),
            4 => Some(Self::Ring),
            _ => None,
        }
    }
}

impl fmt::Display for NetName {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::Known(name) => out.write_str(name),
            Self::Numbered(index) => write!(out, "NET/{index}"),
        }
    }
}

impl Serialize for NetName {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.collect_str(self)
    }
}
