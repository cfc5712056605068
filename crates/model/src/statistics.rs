//! Medians and confidence intervals.

use statrs::distribution::{Binomial, ContinuousCDF, DiscreteCDF, StudentsT};

/// How often an interval may miss, on each side.
const TAIL: f64 = 0.025;

fn sorted(values: impl IntoIterator<Item = f64>) -> Vec<f64> {
    let mut values: Vec<_> = values.into_iter().collect();
    values.sort_by(f64::total_cmp);
    values
}

pub fn median(values: impl IntoIterator<Item = f64>) -> Option<f64> {
    let values = sorted(values);
    let upper = values.get(values.len() / 2)?;
    Some(upper.midpoint(values[(values.len() - 1) / 2]))
}

/// The 95 % interval of the median, from order statistics. Fewer than six values give none.
pub fn median_interval(values: impl IntoIterator<Item = f64>) -> Option<[f64; 2]> {
    let values = sorted(values);
    let below = Binomial::new(0.5, values.len() as u64).ok()?;
    let ranks: Vec<_> = (0..values.len() as u64 / 2).collect();
    let outside = ranks.partition_point(|rank| below.cdf(*rank) <= TAIL).checked_sub(1)?;
    Some([values[outside], values[values.len() - 1 - outside]])
}

/// How many standard errors a 95 % interval reaches to each side.
pub fn student_reach(freedom: usize) -> Option<f64> {
    Some(StudentsT::new(0.0, 1.0, freedom as f64).ok()?.inverse_cdf(1.0 - TAIL))
}
