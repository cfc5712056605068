//! How far NCCL takes a path to be.

use std::fmt;

use serde::Serialize;

/// NCCL's classes, from near to far.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[serde(rename_all = "UPPERCASE")]
pub enum Distance {
    Loc,
    Nvl,
    Nvb,
    C2c,
    Pix,
    Pxb,
    P2c,
    Pxn,
    Phb,
    Sys,
    /// Two GPUs of one host reach each other through the network.
    Net,
}

impl Distance {
    const ALL: [Self; 11] = {
        use Distance::*;
        [Loc, Nvl, Nvb, C2c, Pix, Pxb, P2c, Pxn, Phb, Sys, Net]
    };

    pub fn parse(name: &str) -> Option<Self> {
        Self::ALL.into_iter().find(|distance| distance.to_string() == name)
    }

    pub fn farther(self) -> Self {
        Self::ALL.into_iter().find(|other| *other > self).unwrap_or(self)
    }

    /// Of two paths that meet at a CPU.
    pub(super) fn joined(self, other: Self) -> Self {
        match (self.min(other), self.max(other)) {
            (Self::C2c, Self::Phb) => Self::P2c,
            (_, farther) => farther,
        }
    }
}

impl fmt::Display for Distance {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&format!("{self:?}").to_uppercase())
    }
}
