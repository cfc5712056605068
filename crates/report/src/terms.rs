//! The ledger's vocabulary.

use serde::{Serialize, Serializer};
use strum::{Display, IntoStaticStr, VariantArray};

/// Where in a step its α was spent.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, IntoStaticStr, VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Phase {
    Pickup,
    Doorbell,
    Flight,
    Poll,
    Flush,
    Handoff,
}

/// What the responsible thread was doing meanwhile.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, IntoStaticStr, VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Cause {
    Running,
    Preempted,
    Throttled,
    Wakeup,
    Migration,
    Irq,
    Tracer,
    Unexplained,
}

/// Which ends of a hop were seen.
#[derive(
    Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, IntoStaticStr, VariantArray,
)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
#[derive(Default)]
pub enum Basis {
    #[default]
    OneWay,
    SenderAck,
    ReceiverOnly,
}

/// They index arrays, which strum's slices cannot.
macro_rules! as_arrays {
    ($($term:ty),*) => {$(
        impl $term {
            pub const COUNT: usize = Self::VARIANTS.len();
            pub const ALL: [Self; Self::COUNT] = *Self::VARIANTS.first_chunk().unwrap();

            pub fn name(self) -> &'static str {
                self.into()
            }
        }
    )*};
}

as_arrays!(Phase, Cause, Basis);

/// A step's nanoseconds in each phase that was seen. In JSON it is an object.
#[derive(Clone, Copy, Debug, Default)]
pub struct PhaseTimes(pub [Option<u64>; Phase::COUNT]);

#[derive(Clone, Copy, Debug)]
pub struct CauseTimes(pub [u64; Cause::COUNT]);

impl PhaseTimes {
    pub fn iter(self) -> impl Iterator<Item = (Phase, u64)> {
        Phase::ALL.into_iter().zip(self.0).filter_map(|(phase, ns)| Some((phase, ns?)))
    }
}

impl CauseTimes {
    pub fn iter(self) -> impl Iterator<Item = (Cause, u64)> {
        Cause::ALL.into_iter().zip(self.0)
    }
}

impl Serialize for PhaseTimes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

impl Serialize for CauseTimes {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.iter())
    }
}

/// What a thread does for the job, by the calls that it was seen to make.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Serialize, Display)]
#[serde(rename_all = "kebab-case")]
#[strum(serialize_all = "kebab-case")]
pub enum Role {
    #[default]
    Other,
    /// Takes data from a proxy.
    Compute,
    /// Posts or polls.
    Proxy,
}

/// Adds without overflow, which the figures of a damaged or hostile trace could cause.
#[inline(always)]
pub fn add(total: &mut u64, amount: u64) {
    *total = total.saturating_add(amount);
}

#[derive(Clone, Copy, Default)]
pub struct Tally {
    pub count: u64,
    pub total_ns: u64,
    pub max_ns: u64,
}

impl Tally {
    pub fn add(&mut self, ns: u64) {
        self.count += 1;
        add(&mut self.total_ns, ns);
        self.max_ns = self.max_ns.max(ns);
    }
}
