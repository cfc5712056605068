//! Time against size as straight segments. A new one begins where a protocol switches or a cache ends.

use serde::{Deserialize, Serialize};

pub use super::line::Point;
use super::line::{Line, Trimmed};
use super::statistics::median;

/// The search takes the fifth power of this. A longer sweep is thinned.
const MAX_SIZES: usize = 48;
const SHORTEST_SEGMENT: usize = 3;
/// A point within this share of its line is never an outlier, however quiet the sweep.
const LEAST_TOLERANCE: f64 = 0.1;
/// About 3.5 standard deviations, in units of the median distance from the neighbours' line.
const TOLERANCE_IN_ROUGHNESS: f64 = 4.0;
/// In outliers, so that one stray point never earns a segment.
const SEGMENT_COST: f64 = 1.25;
const FEWEST_SIZES_TO_HOLD_OUT: usize = 6;

#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct Segment {
    pub from_bytes: u64,
    pub to_bytes: u64,
    /// Its line's time at size zero. Negative where larger sizes get less bandwidth.
    pub latency_us: f64,
    pub us_per_byte: f64,
    #[serde(skip)]
    pub(super) margins: Option<Line>,
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[serde(transparent)]
pub struct Curve {
    pub segments: Vec<Segment>,
}

/// One point for each size above zero, in order, with the median of its times.
pub fn by_size(measured: &[(u64, f64)]) -> Vec<Point> {
    let mut usable = measured.to_vec();
    usable.retain(|(bytes, time_us)| *bytes > 0 && (1e-6..1e15).contains(time_us));
    usable.sort_by_key(|point| point.0);
    let points = usable.chunk_by(|a, b| a.0 as f64 == b.0 as f64).filter_map(|same| {
        Some(Point { bytes: same[0].0 as f64, time_us: median(same.iter().map(|it| it.1))? })
    });
    points.collect()
}

/// Medians of neighbours. Groups span equal ratios of size, so that the small sizes survive.
fn thinned(points: &[Point]) -> Vec<Point> {
    let (first, last) = match points {
        [first, .., last] if points.len() > MAX_SIZES => (first.bytes, last.bytes),
        _ => return points.to_vec(),
    };
    let group = |it: &Point| ((it.bytes / first).log(last / first) * (MAX_SIZES - 1) as f64) as u32;
    let middles = points.chunk_by(|a, b| group(a) == group(b)).filter_map(|near| {
        let bytes = median(near.iter().map(|it| it.bytes))?;
        Some(Point { bytes, time_us: median(near.iter().map(|it| it.time_us))? })
    });
    middles.collect()
}

fn tolerance(points: &[Point]) -> f64 {
    // An outlier disturbs three of these, so a short sweep cannot tell one from noise.
    let roughness = points.windows(3).filter(|_| points.len() >= 9).map(|three| {
        let share = (three[1].bytes - three[0].bytes) / (three[2].bytes - three[0].bytes);
        let between = three[0].time_us + share * (three[2].time_us - three[0].time_us);
        (between / three[1].time_us).ln().abs()
    });
    (median(roughness).unwrap_or(0.0) * TOLERANCE_IN_ROUGHNESS).clamp(LEAST_TOLERANCE, 0.4)
}

/// The cheapest way to cut the points into lines, by dynamic programming.
fn best_cut(points: &[Point]) -> Vec<Trimmed> {
    let (tolerance, shortest) = (tolerance(points), SHORTEST_SEGMENT.min(points.len()));
    let mut best_up_to: Vec<Option<(f64, Vec<Trimmed>)>> = vec![Some((0.0, Vec::new()))];
    for end in 1..=points.len() {
        let choices = (0..(end + 1).saturating_sub(shortest)).filter_map(|start| {
            let (cost, lines) = best_up_to[start].as_ref()?;
            let last = Trimmed::fit(&points[start..end], tolerance);
            Some((cost + last.cost + SEGMENT_COST, lines, last))
        });
        let best = choices.min_by(|a, b| a.0.total_cmp(&b.0));
        let best = best.map(|(cost, lines, last)| (cost, [&lines[..], &[last]].concat()));
        best_up_to.push(best);
    }
    best_up_to.pop().flatten().map(|best| best.1).unwrap_or_default()
}

impl Segment {
    pub fn time_us(&self, bytes: f64) -> f64 {
        self.latency_us + self.us_per_byte * bytes
    }
}

impl Curve {
    /// With the sizes that it leaves out as outliers. Fewer than two points give no segment.
    pub fn fit(points: &[Point]) -> (Self, Vec<u64>) {
        let points = thinned(points);
        if points.len() < 2 {
            return Default::default();
        }
        let lines = best_cut(&points);
        let is_kept = |point: &Point| lines.iter().any(|line| line.kept.contains(point));
        let outliers = points.iter().filter(|it| !is_kept(it)).map(|it| it.bytes as u64).collect();
        let segments = lines.iter().filter_map(|Trimmed { line, kept, .. }| {
            Some(Segment {
                from_bytes: kept.first()?.bytes as u64,
                to_bytes: kept.last()?.bytes as u64,
                latency_us: line.latency_us,
                us_per_byte: line.us_per_byte,
                margins: line.margins(kept),
            })
        });
        (Self { segments: segments.collect() }, outliers)
    }

    /// Between two segments, the time moves evenly on logarithmic axes.
    pub fn time_us(&self, bytes: f64) -> Option<f64> {
        let begun = self.segments.iter().take_while(|it| it.from_bytes as f64 <= bytes).count();
        let below = self.segments.get(begun.saturating_sub(1))?;
        let (end, start) = (below.to_bytes as f64, below.from_bytes as f64);
        let time_us = match self.segments.get(begun) {
            Some(above) if bytes > end => {
                let next = above.from_bytes as f64;
                let rise = above.time_us(next) / below.time_us(end);
                below.time_us(end) * rise.powf((bytes / end).log(next / end))
            }
            // A line that starts below zero must not be followed there.
            _ if bytes < start => below.time_us(bytes).max(below.time_us(start) * bytes / start),
            _ => below.time_us(bytes),
        };
        Some(time_us).filter(|time_us| time_us.is_finite() && *time_us >= 0.0)
    }

    pub fn median_error_percent<'a>(&self, points: impl Iterator<Item = &'a Point>) -> Option<f64> {
        let error = |it: &Point| Some((self.time_us(it.bytes)? / it.time_us - 1.0).abs() * 100.0);
        median(points.filter_map(error))
    }
}

/// Fits every other size, and gives the median error on the rest.
pub fn holdout_error_percent(points: &[Point]) -> Option<f64> {
    if points.len() < FEWEST_SIZES_TO_HOLD_OUT {
        return None;
    }
    let half: Vec<_> = points.iter().step_by(2).copied().collect();
    Curve::fit(&half).0.median_error_percent(points.iter().skip(1).step_by(2))
}
