//! A fit as text.

use super::{figure, gb_s, microseconds};
use crate::model::Fit;
use crate::units;

fn with_interval(value: Option<f64>, interval: Option<[f64; 2]>, unit: &str) -> String {
    let interval = interval.map(|[low, high]| format!(" ({} to {})", figure(low), figure(high)));
    value.map_or("unknown".to_owned(), |value| {
        format!("{} {unit}{}", figure(value), interval.unwrap_or_default())
    })
}

/// One line of α and β, and one of how the fit went if there is something to say. No final newline.
pub fn summary(fit: &Fit) -> String {
    let mut terms = vec![
        format!("α {}", with_interval(fit.alpha_us, fit.alpha_interval_us, "µs")),
        format!("β {}", with_interval(fit.beta_gb_s, fit.beta_interval_gb_s, "GB/s")),
    ];
    terms.extend(fit.latency_us.and_then(|latency| match fit.scale.steps {
        Some(1) => None,
        Some(steps @ 2..) => Some(format!("latency {} in {steps} steps", microseconds(latency))),
        _ => Some(format!("latency {}", microseconds(latency))),
    }));
    if fit.beta_gb_s.is_none() {
        terms.extend(fit.algbw_gb_s.map(|rate| format!("algbw {}", gb_s(rate))));
    }
    let sizes = |sizes: &[u64]| {
        let shown: Vec<_> = sizes.iter().map(|size| units::bytes(*size)).collect();
        Some(shown.join(", ")).filter(|shown| !shown.is_empty())
    };
    let quality = [
        sizes(&fit.switch_bytes).map(|sizes| format!("the line changes at {sizes}")),
        sizes(&fit.outlier_bytes).map(|sizes| format!("outliers at {sizes}")),
        fit.holdout_median_error_percent
            .map(|error| format!("median error on held-out sizes {error:.1} %")),
    ];
    let quality: Vec<_> = quality.into_iter().flatten().collect();
    [terms.join(" · "), quality.join(" · ")].join("\n").trim_end().to_owned()
}
