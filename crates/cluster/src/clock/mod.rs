//! Clock offsets from the traffic itself. `docs/internals/many-hosts.md` gives the rules.
//!
//! Each paired transfer bounds the offset between two clocks (`bounds`). A steady drift must pass
//! between all those bounds (`pair`), and the pairs together bound each host (`hosts`).

mod bounds;
pub mod hosts;
mod pair;

pub use self::bounds::{Bounds, Direction, Limits};
pub use self::pair::PairClock;

/// Two clocks are taken to drift apart by no more than one part in this many. The kernel lets NTP
/// slew each by 500 ppm.
pub const DRIFT_PARTS: i64 = 1000;

/// Times in a trace are below 2⁶³, so no difference overflows.
#[inline]
fn minus(one: u64, other: u64) -> i64 {
    one.wrapping_sub(other) as i64
}

/// What is known of an offset at one moment.
#[derive(Clone, Copy, Debug, Default)]
pub struct Between {
    pub low: Option<i64>,
    pub high: Option<i64>,
}

impl Between {
    pub fn reversed(self) -> Self {
        Self { low: self.high.map(i64::saturating_neg), high: self.low.map(i64::saturating_neg) }
    }

    /// Its middle, and how far the truth can be from that.
    pub fn middle(self) -> Option<(i64, u64)> {
        let (low, high) = self.low.zip(self.high).filter(|(low, high)| low <= high)?;
        Some((low.midpoint(high), high.abs_diff(low).div_ceil(2)))
    }
}
