//! Latency histograms that are made on demand, under one memory cap.

use hdrhistogram::Histogram;

use super::report::Bucket;

const MEMORY_CAP: usize = 96 << 20;
/// Percentiles are within 1 %.
pub const SIGNIFICANT_DIGITS: u8 = 2;
/// An hour. Longer times count as this in percentiles.
pub const LONGEST_NS: u64 = 3_600_000_000_000;
pub const BUCKETS_PER_DECADE: u32 = 8;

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
    /// Absent if the cap was reached before the first value.
    histogram: Option<Box<Histogram<u64>>>,
}

fn bytes(histogram: &Histogram<u64>) -> usize {
    histogram.distinct_values() * size_of::<u64>()
}

impl Latencies {
    #[inline]
    pub fn add(&mut self, ns: u64, used: &mut MemoryUsed) {
        if ns > self.max || self.count == 0 {
            self.grow(ns, used);
        } else if let Some(histogram) = &mut self.histogram {
            histogram.saturating_record(ns.min(LONGEST_NS));
        }
        self.count += 1;
        self.total = self.total.saturating_add(ns);
    }

    #[cold]
    fn grow(&mut self, ns: u64, used: &mut MemoryUsed) {
        self.max = ns;
        used.0 -= self.histogram.as_deref().map_or(0, bytes);
        if self.count == 0 {
            self.histogram = Histogram::new(SIGNIFICANT_DIGITS).ok().map(Box::new);
        }
        // Percentiles of only some of the values would mislead, so the histogram is all or nothing.
        self.histogram = self.histogram.take().and_then(|mut histogram| {
            histogram.record(ns.min(LONGEST_NS)).ok()?;
            (used.0 + bytes(&histogram) <= MEMORY_CAP).then_some(histogram)
        });
        used.0 += self.histogram.as_deref().map_or(0, bytes);
    }

    pub fn duplicate(&self, used: &mut MemoryUsed) -> Self {
        let size = self.histogram.as_deref().map_or(0, bytes);
        let fits = used.0 + size <= MEMORY_CAP;
        used.0 += if fits { size } else { 0 };
        Self { histogram: self.histogram.as_ref().filter(|_| fits).cloned(), ..*self }
    }

    pub fn percentile(&self, percent: f64) -> Option<u64> {
        Some(self.histogram.as_ref()?.value_at_percentile(percent).min(self.max))
    }

    /// The values in buckets that are evenly spaced on a log scale. Empty buckets are left out.
    pub fn buckets(&self) -> Vec<Bucket> {
        let edge = |index: f64| 10f64.powf(index / f64::from(BUCKETS_PER_DECADE)).ceil() as u64;
        let mut buckets: Vec<Bucket> = Vec::new();
        for value in self.histogram.iter().flat_map(|histogram| histogram.iter_recorded()) {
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
