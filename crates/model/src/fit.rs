//! α and β from times at several sizes.

use commprobe_text::units;
use serde::Serialize;

use super::Collective;
use super::curve::{self, Curve, Point, Segment};

/// Up to this size, a lone time is all latency on any link that matters here.
const LATENCY_BOUND_BYTES: f64 = 256.0;
/// A lone time at this size or more says something of the bandwidth.
const BANDWIDTH_BOUND_BYTES: f64 = 65_536.0;

/// What turns a whole operation's time into one step's and one link's.
#[derive(Clone, Copy, Debug, Default, Serialize)]
pub struct Scale {
    pub steps: Option<u32>,
    pub traffic_factor: Option<f64>,
}

/// Intervals are of 95 %. What the points cannot give is absent, and `notes` say why.
#[derive(Clone, Debug, Default, Serialize)]
pub struct Fit {
    pub points: usize,
    /// One step's share of `latency_us`.
    pub alpha_us: Option<f64>,
    pub alpha_interval_us: Option<[f64; 2]>,
    /// One link's rate at the largest sizes.
    pub beta_gb_s: Option<f64>,
    pub beta_interval_gb_s: Option<[f64; 2]>,
    /// The whole operation's time at the smallest sizes.
    pub latency_us: Option<f64>,
    pub latency_interval_us: Option<[f64; 2]>,
    /// The rate at which the whole operation gets through further bytes.
    pub algbw_gb_s: Option<f64>,
    #[serde(flatten)]
    pub scale: Scale,
    pub segments: Curve,
    /// The first size of each segment but the first.
    pub switch_bytes: Vec<u64>,
    pub outlier_bytes: Vec<u64>,
    pub median_error_percent: Option<f64>,
    pub holdout_median_error_percent: Option<f64>,
    pub notes: Vec<String>,
}

impl From<Collective> for Scale {
    fn from(collective: Collective) -> Self {
        Self {
            steps: Some(collective.steps().total()),
            traffic_factor: Some(collective.traffic_factor()),
        }
    }
}

pub fn gb_s(us_per_byte: f64) -> f64 {
    1e-3 / us_per_byte
}

impl Fit {
    /// Fits the sizes in bytes and times in µs of commprobe's own benchmark.
    pub fn of_benchmark(measured: &[(u64, f64)], collective: Collective) -> Self {
        Self::new(measured, collective.as_benchmarked().into())
    }

    pub fn new(measured: &[(u64, f64)], scale: Scale) -> Self {
        let points = curve::by_size(measured);
        let (curve, outlier_bytes) = Curve::fit(&points);
        let mut fit = Self {
            points: measured.len(),
            scale,
            switch_bytes: curve.segments.iter().skip(1).map(|it| it.from_bytes).collect(),
            outlier_bytes,
            median_error_percent: curve.median_error_percent(points.iter()),
            holdout_median_error_percent: curve::holdout_error_percent(&points),
            ..Self::default()
        };
        match (curve.segments.first().zip(curve.segments.last()), points.first()) {
            (Some((first, last)), _) => {
                fit.take_latency(first);
                fit.take_bandwidth(last);
            }
            (None, Some(only)) => fit.take_lone(*only),
            (None, None) => fit.note("No size above zero has a time, so there is nothing to fit."),
        }
        if scale.steps == Some(0) {
            fit.note("One rank sends nothing, so there is no α or β, and a busbw of 0 is normal.");
        }
        Self { segments: curve, ..fit }
    }

    pub fn note(&mut self, text: impl Into<String>) {
        self.notes.push(text.into());
    }

    pub fn set_latency(&mut self, latency_us: f64, interval: Option<[f64; 2]>) {
        (self.latency_us, self.latency_interval_us) = (Some(latency_us), interval);
        if let Some(steps) = self.scale.steps.filter(|steps| *steps > 0).map(f64::from) {
            self.alpha_us = Some(latency_us / steps);
            self.alpha_interval_us = interval.map(|ends| ends.map(|end| end / steps));
        }
    }

    pub fn set_bandwidth(&mut self, algbw_gb_s: f64, interval: Option<[f64; 2]>) {
        self.algbw_gb_s = Some(algbw_gb_s);
        if let Some(factor) = self.scale.traffic_factor.filter(|factor| *factor > 0.0) {
            self.beta_gb_s = Some(algbw_gb_s * factor);
            self.beta_interval_gb_s = interval.map(|ends| ends.map(|end| end * factor));
        }
    }

    fn take_latency(&mut self, first: &Segment) {
        let share = first.latency_us / first.time_us(first.from_bytes as f64);
        let start = units::bytes(first.from_bytes);
        if share < -0.01 {
            return self.note(format!("The sizes start at {start}, too large to show a latency."));
        }
        if share < 0.5 || first.from_bytes as f64 >= BANDWIDTH_BOUND_BYTES {
            self.note(format!("The sizes start at {start}, so the latency is extrapolated."));
        }
        let around = |margin: f64| [-margin, margin].map(|by| (first.latency_us + by).max(0.0));
        self.set_latency(first.latency_us.max(0.0), first.margins.map(|it| around(it.latency_us)));
    }

    fn take_bandwidth(&mut self, last: &Segment) {
        let [start, end] = [last.from_bytes, last.to_bytes].map(|it| last.time_us(it as f64));
        let margin = last.margins.map(|margins| margins.us_per_byte);
        let is_significant = margin.is_some_and(|margin| margin < last.us_per_byte);
        let largest = units::bytes(last.to_bytes);
        if end < start * if is_significant { 1.05 } else { 1.25 } {
            return self
                .note(format!("Up to {largest} the time hardly grows, so β needs larger sizes."));
        }
        if last.latency_us > end / 2.0 {
            let reached =
                gb_s(end / last.to_bytes as f64) * self.scale.traffic_factor.unwrap_or(1.0);
            return self.note(format!(
                "At {largest} most of the time still does not grow with the size, so β needs larger sizes. It is at least {}/s.",
                units::bytes((reached * 1e9) as u64)
            ));
        }
        let around =
            |margin: f64| [margin, -margin].map(|by| gb_s((last.us_per_byte + by).max(0.0)));
        self.set_bandwidth(gb_s(last.us_per_byte), margin.map(around));
    }

    fn take_lone(&mut self, only: Point) {
        if only.bytes <= LATENCY_BOUND_BYTES {
            self.set_latency(only.time_us, None);
            self.note("One small size gives a latency. β needs larger sizes too.");
        } else if only.bytes >= BANDWIDTH_BOUND_BYTES {
            self.set_bandwidth(gb_s(only.time_us / only.bytes), None);
            self.note("One large size gives a lower bound of β. α needs smaller sizes too.");
        } else {
            self.note("One size cannot tell α from β. Measure a range of sizes.");
        }
    }
}
