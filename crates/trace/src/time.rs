//! Moments, as a type of their own. A length of time is a `u64` of nanoseconds, named `…_ns`.

use std::ops::{Add, Sub};

use serde::{Deserialize, Serialize};

/// Nanoseconds of the recording host's `CLOCK_MONOTONIC`.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[serde(transparent)]
pub struct Timestamp(pub u64);

impl Timestamp {
    /// Before every moment. It stands for what has not happened, or was not seen.
    pub const NEVER: Self = Self(0);
    /// After every moment.
    pub const FOREVER: Self = Self(u64::MAX);

    /// Zero if `earlier` is later, as events from different sources may be.
    #[inline(always)]
    pub fn since(self, earlier: Self) -> u64 {
        self.0.saturating_sub(earlier.0)
    }

    #[inline(always)]
    pub fn known(self) -> Option<Self> {
        (self != Self::NEVER).then_some(self)
    }
}

/// These two stop at the ends of the range, since a trace's figures may be anything.
impl Add<u64> for Timestamp {
    type Output = Self;

    #[inline(always)]
    fn add(self, ns: u64) -> Self {
        Self(self.0.saturating_add(ns))
    }
}

impl Sub<u64> for Timestamp {
    type Output = Self;

    #[inline(always)]
    fn sub(self, ns: u64) -> Self {
        Self(self.0.saturating_sub(ns))
    }
}
