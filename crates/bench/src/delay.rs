//! Known delays, for checking that the ledger puts time where it was spent.

use std::str::FromStr;
use std::time::Duration;

use commprobe_report::Phase;
use serde::{Deserialize, Serialize};

/// The other transfers show the undisturbed times.
const ONE_IN: u64 = 10;

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Delay {
    pub rank: u32,
    phase: usize,
    pub length: Duration,
}

impl FromStr for Delay {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let parse = || {
            let (phase, rest) = text.split_once('=')?;
            let (length, rank) = rest.split_once('@')?;
            Some(Self {
                rank: rank.parse().ok()?,
                phase: Phase::ALL.iter().position(|known| known.name() == phase)?,
                length: humantime::parse_duration(length).ok()?,
            })
        };
        let phases = Phase::ALL.map(Phase::name).join(", ");
        parse().ok_or_else(|| format!("write it as poll=200us@1, with one of the phases {phases}"))
    }
}

/// One rank's delay for each phase.
#[derive(Clone, Copy, Default)]
pub struct Delays([Option<Duration>; Phase::COUNT]);

impl Delays {
    pub fn of_rank(all: &[Delay], rank: u32) -> Self {
        let mut own = Self::default();
        for delay in all.iter().filter(|delay| delay.rank == rank) {
            own.0[delay.phase % Phase::COUNT] = Some(delay.length);
        }
        own
    }

    #[inline]
    pub fn get(&self, phase: Phase, transfer: u64) -> Option<Duration> {
        self.0[phase as usize].filter(|_| transfer % ONE_IN == ONE_IN - 1)
    }
}
