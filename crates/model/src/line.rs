//! One straight line through times and sizes.
//!
//! Errors are relative, since a sweep's times span six decades and the smallest matter as much.

use super::statistics::student_reach;

#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Point {
    pub bytes: f64,
    pub time_us: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Line {
    pub latency_us: f64,
    pub us_per_byte: f64,
}

/// The weighted sums of least squares.
struct Moments {
    weight: f64,
    mean: Point,
    size_spread: f64,
    covariance: f64,
}

impl Moments {
    fn of(points: &[Point]) -> Self {
        let sum = |term: &dyn Fn(&Point) -> f64| -> f64 {
            points.iter().map(|point| term(point) / point.time_us.powi(2)).sum()
        };
        let weight = sum(&|_| 1.0);
        let mean =
            Point { bytes: sum(&|it| it.bytes) / weight, time_us: sum(&|it| it.time_us) / weight };
        Self {
            weight,
            mean,
            size_spread: sum(&|it| (it.bytes - mean.bytes).powi(2)),
            covariance: sum(&|it| (it.bytes - mean.bytes) * (it.time_us - mean.time_us)),
        }
    }
}

impl Line {
    /// More bytes never take less time, so the line does not fall.
    pub fn least_squares(points: &[Point]) -> Self {
        let Moments { mean, size_spread, covariance, .. } = Moments::of(points);
        Self::at(mean, covariance / size_spread)
    }

    pub fn through(first: Point, second: Point) -> Self {
        Self::at(first, (second.time_us - first.time_us) / (second.bytes - first.bytes))
    }

    fn at(point: Point, slope: f64) -> Self {
        let us_per_byte = slope.max(0.0);
        Self { latency_us: point.time_us - us_per_byte * point.bytes, us_per_byte }
    }

    pub fn time_us(self, bytes: f64) -> f64 {
        self.latency_us + self.us_per_byte * bytes
    }

    pub fn error(self, point: Point) -> f64 {
        (self.time_us(point.bytes) / point.time_us - 1.0).abs()
    }

    /// Half the widths of the 95 % intervals of both terms. Two points give none.
    pub fn margins(self, points: &[Point]) -> Option<Self> {
        let freedom = points.len().checked_sub(2)?;
        let squares: f64 = points.iter().map(|point| self.error(*point).powi(2)).sum();
        let reach = student_reach(freedom)? * (squares / freedom as f64).sqrt();
        let Moments { weight, mean, size_spread, .. } = Moments::of(points);
        Some(Self {
            latency_us: reach * (weight.recip() + mean.bytes.powi(2) / size_spread).sqrt(),
            us_per_byte: reach / size_spread.sqrt(),
        })
    }
}

/// A line, and the points that it was fitted to.
#[derive(Clone)]
pub struct Trimmed {
    pub line: Line,
    pub kept: Vec<Point>,
    /// The squared errors in units of `tolerance`, with one for each point left out.
    pub cost: f64,
}

impl Trimmed {
    /// Leaves out points that err by more than `tolerance`, if a clear majority agrees without them.
    pub fn fit(points: &[Point], tolerance: f64) -> Self {
        let refit = |kept: Vec<Point>| {
            let line = Line::least_squares(&kept);
            let squares: f64 = kept.iter().map(|it| (line.error(*it) / tolerance).powi(2)).sum();
            Self { line, cost: squares + (points.len() - kept.len()) as f64, kept }
        };
        let near = |line: Line| points.iter().filter(move |it| line.error(**it) <= tolerance);
        let capped_cost = |line: Line| -> f64 {
            points.iter().map(|it| (line.error(*it) / tolerance).powi(2).min(1.0)).sum()
        };
        let through_pairs = points.iter().enumerate().flat_map(|(at, first)| {
            points[at + 1..].iter().map(|second| Line::through(*first, *second))
        });
        let best = through_pairs
            .filter(|line| 2 * near(*line).count() >= points.len() + 2)
            .map(|line| (capped_cost(line), line))
            .min_by(|a, b| a.0.total_cmp(&b.0));
        let whole = refit(points.to_vec());
        // A line through two noisy points is rough, so the points are chosen again after a refit.
        best.map(|(_, rough)| refit(near(rough).copied().collect()))
            .map(|first| match near(first.line).count() > first.kept.len() {
                true => refit(near(first.line).copied().collect()),
                false => first,
            })
            .filter(|trimmed| trimmed.cost < whole.cost)
            .unwrap_or(whole)
    }
}
