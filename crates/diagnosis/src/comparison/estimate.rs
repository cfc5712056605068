//! Means and their intervals from batches of time, which absorb the correlation between steps.

use statrs::distribution::{ContinuousCDF, StudentsT};

const FEWEST_BATCHES: usize = 5;
/// So few batches cannot tell a stronger correlation from a trend.
const STRONGEST_CORRELATION: f64 = 0.8;

/// One stretch of time: how much there was, and of how many steps or nanoseconds.
#[derive(Clone, Copy)]
pub struct Batch {
    pub amount: f64,
    pub of: f64,
}

#[derive(Clone, Copy, Debug)]
pub struct Estimate {
    pub mean: f64,
    /// Absent with too few batches.
    error: Option<Error>,
}

#[derive(Clone, Copy, Debug)]
struct Error {
    variance: f64,
    freedom: f64,
}

impl Estimate {
    /// Absent if no batch has anything.
    pub fn of(batches: impl IntoIterator<Item = Batch>) -> Option<Self> {
        let batches: Vec<_> = batches.into_iter().filter(|batch| batch.of > 0.0).collect();
        let whole =
            Some(batches.iter().map(|batch| batch.of).sum::<f64>()).filter(|of| *of > 0.0)?;
        let mean = batches.iter().map(|batch| batch.amount).sum::<f64>() / whole;
        let residuals: Vec<_> =
            batches.iter().map(|batch| (batch.amount - mean * batch.of) / whole).collect();
        Some(Self { mean, error: (batches.len() >= FEWEST_BATCHES).then(|| error(&residuals)) })
    }

    /// Welch's interval for `after` less this, which misses with probability `risk`.
    pub fn interval_to(&self, after: &Self, risk: f64) -> Option<[f64; 2]> {
        let (errors, change) = ([self.error?, after.error?], after.mean - self.mean);
        let variance: f64 = errors.iter().map(|error| error.variance).sum();
        if variance <= 0.0 {
            return Some([change; 2]);
        }
        let shares = errors.iter().map(|it| (it.variance / variance).powi(2) / it.freedom);
        let student = StudentsT::new(0.0, 1.0, shares.sum::<f64>().recip()).ok()?;
        let reach = student.inverse_cdf(1.0 - risk / 2.0) * variance.sqrt();
        Some([change - reach, change + reach])
    }
}

/// Neighbouring batches that resemble each other count as fewer.
fn error(residuals: &[f64]) -> Error {
    let count = residuals.len() as f64;
    let squares: f64 = residuals.iter().map(|residual| residual * residual).sum();
    let products: f64 = residuals.windows(2).map(|pair| pair[0] * pair[1]).sum();
    let measured = if squares > 0.0 { products / squares } else { 0.0 };
    // A short series understates its correlation by about this much.
    let correlation = (measured + (1.0 + 3.0 * measured) / count).clamp(0.0, STRONGEST_CORRELATION);
    let inflation = (1.0 + correlation) / (1.0 - correlation);
    Error {
        variance: squares * count / (count - 1.0) * inflation,
        freedom: (count / inflation - 1.0).max(4.0),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Twenty batches of 200 steps, each of which keeps `memory` of the one before.
    fn run(seed: &mut u64, memory: f64, mean: f64) -> Estimate {
        let mut level = 0.0;
        let mut step = || {
            *seed = seed.wrapping_mul(6_364_136_223_846_793_005).wrapping_add(1);
            let noise = (*seed >> 11) as f64 / (1u64 << 53) as f64 - 0.5;
            level = memory * level + noise * (1.0 - memory * memory).sqrt();
            mean + level
        };
        let batches = (0..30).map(|_| Batch { amount: (0..200).map(|_| step()).sum(), of: 200.0 });
        Estimate::of(batches.collect::<Vec<_>>().split_off(10)).unwrap()
    }

    fn alarms_in_1000(memory: f64, shift: f64) -> usize {
        let mut seed = 7;
        let intervals = (0..1000).map(|_| {
            let before = run(&mut seed, memory, 10.0);
            before.interval_to(&run(&mut seed, memory, 10.0 + shift), 0.05).unwrap()
        });
        intervals.filter(|[low, high]| *low > 0.0 || *high < 0.0).count()
    }

    #[test]
    fn correlated_steps_raise_no_more_false_alarms_than_promised() {
        // The last one remembers for longer than a batch lasts.
        for memory in [0.0, 0.9, 0.99, 0.997] {
            let alarms = alarms_in_1000(memory, 0.0);
            assert!(alarms <= 65, "{alarms} at {memory}");
        }
    }

    #[test]
    fn a_real_shift_is_found() {
        assert!(alarms_in_1000(0.9, 0.2) > 990);
    }

    #[test]
    fn a_few_batches_give_a_mean_and_no_interval() {
        let few = Estimate::of([Batch { amount: 6.0, of: 2.0 }; 4]).unwrap();
        assert_eq!((few.mean, few.interval_to(&few, 0.05)), (3.0, None));
        assert!(Estimate::of([Batch { amount: 0.0, of: 0.0 }; 9]).is_none());
    }
}
