//! α and β within and between hosts, from many measurements.

use serde::Serialize;

use super::Sides;
use super::statistics::median;
use super::store::Measurement;

/// What `model export` prints, and `model predict --fit` reads.
#[derive(Serialize)]
pub struct Medians {
    schema: u32,
    /// Absent for all hosts.
    pub host: Option<String>,
    pub measurements: usize,
    #[serde(flatten)]
    pub sides: Sides<Side>,
    pub notes: Vec<&'static str>,
}

#[derive(Serialize)]
pub struct Side {
    pub alpha_us: Option<f64>,
    pub alpha_spread: Option<Spread>,
    pub beta_gb_s: Option<f64>,
    pub beta_spread: Option<Spread>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Spread {
    pub count: usize,
    pub min: f64,
    pub max: f64,
}

impl Side {
    /// `alpha` gives a measurement's α on this side, where it can be told.
    fn of(measurements: &[&Measurement], alpha: impl Fn(&Measurement) -> Option<f64>) -> Self {
        let alphas: Vec<_> =
            measurements.iter().filter_map(|it| alpha(it)).filter(|it| *it >= 0.0).collect();
        let betas: Vec<_> = measurements.iter().filter_map(|it| it.beta_gb_s).collect();
        let spread = |values: &[f64]| {
            let (min, max) = (
                values.iter().copied().reduce(f64::min)?,
                values.iter().copied().reduce(f64::max)?,
            );
            Some(Spread { count: values.len(), min, max })
        };
        Self {
            alpha_spread: spread(&alphas),
            beta_spread: spread(&betas),
            alpha_us: median(alphas),
            beta_gb_s: median(betas),
        }
    }
}

impl Medians {
    pub fn of(host: Option<String>, measurements: &[Measurement]) -> Self {
        let (within, between): (Vec<_>, Vec<_>) =
            measurements.iter().partition(|it| it.steps.inter == 0);
        let intra = Side::of(&within, |it| Some(it.latency_us? / f64::from(it.steps.intra.max(1))));
        // The steps within hosts are taken off, and the rest of the latency is the network's.
        let inter_alpha = |it: &Measurement| {
            let inside =
                if it.steps.intra == 0 { 0.0 } else { intra.alpha_us? * f64::from(it.steps.intra) };
            Some((it.latency_us? - inside) / f64::from(it.steps.inter))
                .filter(|alpha| *alpha >= 0.0)
        };
        let inter = Side::of(&between, inter_alpha);
        let mut mixed = between.iter().filter(|it| it.steps.intra > 0);
        let notes = [
            mixed.clone().any(|it| it.latency_us.is_some() && inter_alpha(it).is_none()).then_some(
                "A run with several ranks on each host gives α between hosts only beside a like run within one host.",
            ),
            mixed.any(|it| it.beta_gb_s.is_none())
                .then_some("A run with several ranks on each host gives a rail's β only if recorded with --rails."),
        ];
        let notes = notes.into_iter().flatten().collect();
        Self {
            schema: 1,
            host,
            measurements: measurements.len(),
            sides: Sides { intra, inter },
            notes,
        }
    }
}
