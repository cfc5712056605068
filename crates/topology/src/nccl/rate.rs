//! NCCL's estimates of what links carry, one way.

use std::fmt;

use serde::{Serialize, Serializer};

use crate::{Gpu, Link, Processor};

/// In MB/s, so that sums and comparisons are exact. It is shown in GB/s.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Rate(pub u32);

impl Rate {
    /// Of what never limits.
    pub const AMPLE: Self = Self(5_000_000);

    pub fn from_gb_s(gb_s: f64) -> Self {
        Self((gb_s * 1e3).round() as u32).min(Self::AMPLE)
    }

    pub fn gb_s(self) -> f64 {
        f64::from(self.0) / 1e3
    }

    pub fn times(self, count: u32) -> Self {
        Self(self.0.saturating_mul(count)).min(Self::AMPLE)
    }

    /// NCCL takes an unknown link for generation 3, x16.
    pub fn of_pcie(link: Link) -> Self {
        let gt_s = f64::from(link.gt_s.unwrap_or(8.0));
        let per_lane = gt_s * if gt_s < 8.0 { 0.075 } else { 0.09375 };
        Self::from_gb_s(per_lane * f64::from(link.width.unwrap_or(16)))
    }

    pub fn of_one_nvlink(gpu: &Gpu) -> Self {
        Self(match gpu.sm {
            Some(100..) => 40_100,
            Some(90..) => 20_600,
            Some(86) => 12_000,
            Some(60..70) => 18_000,
            _ => 20_000,
        })
    }

    pub fn between_sockets(processor: &Processor) -> Self {
        let model = processor.model.filter(|_| processor.family == Some(6)).unwrap_or(0);
        Self(match (processor.arch.as_deref(), processor.vendor.as_deref(), model) {
            (Some("ppc64"), ..) => 32_000,
            (_, Some("AuthenticAMD"), _) => 16_000,
            (_, Some("GenuineIntel"), 0xcf..) => 40_000,
            (_, Some("GenuineIntel"), 0x8f..) => 22_000,
            (_, Some("GenuineIntel"), 0x55..) => 10_000,
            _ => 6_000,
        })
    }
}

/// The number alone.
impl fmt::Display for Rate {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        write!(out, "{}", (self.gb_s() * 100.0).round() / 100.0)
    }
}

impl Serialize for Rate {
    fn serialize<S: Serializer>(&self, out: S) -> Result<S::Ok, S::Error> {
        out.serialize_f64(self.gb_s())
    }
}
