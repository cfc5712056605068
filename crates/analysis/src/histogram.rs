//! Latency histograms that are made on demand, under one memory cap.

use std::borrow::Cow;

use commprobe_report::{BUCKETS_PER_DECADE, Bucket};
use hdrhistogram::Histogram;

const MEMORY_CAP: usize = 96 << 20;
const MAX_LISTED: usize = 64;
/// Percentiles are within 1 %.
pub const SIGNIFICANT_DIGITS: u8 = 2;
/// An hour. Longer times count as this in percentiles.
pub const MAX_LATENCY_NS: u64 = 3_600_000_000_000;

#[derive(Default)]
pub struct MemoryUsed(usize);

impl MemoryUsed {
    /// As if all but this much of the cap had been used.
    pub fn leaving(bytes: usize) -> Self {
        Self(MEMORY_CAP.saturating_sub(bytes))
    }
}

#[derive(Default)]
pub struct Latencies {
    pub count: u64,
    pub total: u64,
    pub max: u64,
    values: Values,
}

#[derive(Clone)]
enum Values {
    /// A histogram takes kilobytes, and a job may have a hundred thousand hops of a few steps.
    Listed(Vec<u64>),
    Counted(Box<Histogram<u64>>),
    /// The cap was reached. Percentiles of only some of the values would mislead.
    Dropped,
}

impl Default for Values {
    fn default() -> Self {
        Self::Listed(Vec::new())
    }
}

impl Values {
    fn bytes(&self) -> usize {
        match self {
            Self::Listed(all) => all.len() * size_of::<u64>(),
            Self::Counted(histogram) => histogram.distinct_values() * size_of::<u64>(),
            Self::Dropped => 0,
        }
    }

    fn histogram(&self) -> Option<Cow<'_, Histogram<u64>>> {
        match self {
            Self::Listed(all) if !all.is_empty() => {
                let mut histogram = Histogram::new(SIGNIFICANT_DIGITS).ok()?;
                all.iter().try_for_each(|ns| histogram.record(*ns)).ok()?;
                Some(Cow::Owned(histogram))
            }
            Self::Counted(histogram) => Some(Cow::Borrowed(histogram)),
            _ => None,
        }
    }

    fn with(mut self, ns: u64) -> Option<Self> {
        match &mut self {
            Self::Listed(all) if all.len() < MAX_LISTED => all.push(ns),
            Self::Counted(histogram) => histogram.record(ns).ok()?,
            _ => return Self::Counted(Box::new(self.histogram()?.into_owned())).with(ns),
        }
        Some(self)
    }
}

impl Latencies {
    #[inline]
    pub fn add(&mut self, ns: u64, used: &mut MemoryUsed) {
        match &mut self.values {
            Values::Counted(histogram) if ns <= self.max => {
                histogram.saturating_record(ns.min(MAX_LATENCY_NS))
            }
            _ => self.grow(ns, used),
        }
        self.count += 1;
        self.total = self.total.saturating_add(ns);
    }

    #[cold]
    fn grow(&mut self, ns: u64, used: &mut MemoryUsed) {
        self.max = self.max.max(ns);
        used.0 -= self.values.bytes();
        let grown = std::mem::take(&mut self.values).with(ns.min(MAX_LATENCY_NS));
        self.values =
            grown.filter(|it| used.0 + it.bytes() <= MEMORY_CAP).unwrap_or(Values::Dropped);
        used.0 += self.values.bytes();
    }

    pub fn duplicate(&self, used: &mut MemoryUsed) -> Self {
        let fits = used.0 + self.values.bytes() <= MEMORY_CAP;
        let values = if fits { self.values.clone() } else { Values::Dropped };
        used.0 += values.bytes();
        Self { values, ..*self }
    }

    pub fn percentile(&self, percent: f64) -> Option<u64> {
        Some(self.values.histogram()?.value_at_percentile(percent).min(self.max))
    }

    /// The values in buckets that are evenly spaced on a log scale. Empty buckets are left out.
    pub fn buckets(&self) -> Vec<Bucket> {
        let edge = |index: f64| 10f64.powf(index / f64::from(BUCKETS_PER_DECADE)).ceil() as u64;
        let mut buckets: Vec<Bucket> = Vec::new();
        let histogram = self.values.histogram();
        for value in histogram.iter().flat_map(|histogram| histogram.iter_recorded()) {
            let ns = value.value_iterated_to().min(self.max);
            let index = ((ns.max(1) as f64).log10() * f64::from(BUCKETS_PER_DECADE)).floor();
            let from_ns = if index == 0.0 { 0 } else { edge(index) };
            match buckets.last_mut() {
                Some(last) if last.from_ns == from_ns => last.steps += value.count_at_value(),
                _ => buckets.push(Bucket {
                    from_ns,
                    to_ns: edge(index + 1.0),
                    steps: value.count_at_value(),
                }),
            }
        }
        buckets
    }
}
