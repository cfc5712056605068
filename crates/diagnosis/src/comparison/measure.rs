//! One quantity in two traces, and whether it clearly changed.

use serde::Serialize;

use super::estimate::Estimate;

/// Two runs of one job differ by more than the steps of either show, so a change is clear only if
/// its whole interval lies beyond these.
pub const LEAST_RATIO: f64 = 0.2;
pub const LEAST_RATIO_OF_PROGRESS: f64 = 0.1;
pub const LEAST_NS: f64 = 200.0;
pub const LEAST_SHARE: f64 = 0.03;

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Verdict {
    Better,
    Worse,
    NoClearChange,
    TooLittleData,
}

impl Verdict {
    pub fn is_clear(self) -> bool {
        !matches!(self, Self::NoClearChange | Self::TooLittleData)
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Unit {
    Nanoseconds,
    PerSecond,
    Share,
}

#[derive(Debug, Serialize)]
pub struct Measure {
    pub before: f64,
    pub after: f64,
    /// Of `after` less `before`.
    pub interval: Option<[f64; 2]>,
    pub verdict: Verdict,
    #[serde(skip)]
    pub unit: Unit,
    #[serde(skip)]
    estimates: [Estimate; 2],
    #[serde(skip)]
    least_change: f64,
}

impl Measure {
    /// Absent unless both traces saw it. It has no verdict until it is judged.
    pub fn new(unit: Unit, [before, after]: [Option<Estimate>; 2]) -> Option<Self> {
        let estimates = [before?, after?];
        let [before, after] = estimates.map(|estimate| estimate.mean);
        let floor = match unit {
            Unit::Nanoseconds => LEAST_NS,
            Unit::PerSecond => 0.0,
            Unit::Share => LEAST_SHARE,
        };
        let least_change = floor.max(LEAST_RATIO * before.min(after));
        let verdict = Verdict::TooLittleData;
        Some(Self { before, after, interval: None, verdict, unit, estimates, least_change })
    }

    /// A change in a part of α counts only if it would count in the whole, beyond `margin`.
    pub fn part_of(mut self, whole: Option<&Self>, margin: f64) -> Self {
        self.least_change = whole.map_or(self.least_change, |whole| whole.least_change) + margin;
        self
    }

    /// Its interval leaves out zero, and yet lies too near it for a verdict.
    pub fn is_small_change(&self) -> bool {
        self.verdict == Verdict::NoClearChange
            && self.interval.is_some_and(|[low, high]| low > 0.0 || high < 0.0)
    }

    pub fn judge_as_progress(&mut self, risk: f64) {
        self.least_change = LEAST_RATIO_OF_PROGRESS * self.before.min(self.after);
        self.judge(risk);
    }

    pub fn judge(&mut self, risk: f64) {
        self.interval = self.estimates[0].interval_to(&self.estimates[1], risk);
        let (rise, fall) = match self.unit {
            Unit::PerSecond => (Verdict::Better, Verdict::Worse),
            _ => (Verdict::Worse, Verdict::Better),
        };
        self.verdict = match self.interval {
            None => Verdict::TooLittleData,
            Some([low, _]) if low > self.least_change => rise,
            Some([_, high]) if high < -self.least_change => fall,
            Some(_) => Verdict::NoClearChange,
        };
    }
}

#[cfg(test)]
mod tests {
    use super::super::estimate::Batch;
    use super::*;

    fn verdict(unit: Unit, means: [f64; 2]) -> Verdict {
        let steady = |amount| Estimate::of([Batch { amount, of: 1.0 }; 8]);
        let mut measure = Measure::new(unit, means.map(steady)).unwrap();
        measure.judge(0.05);
        measure.verdict
    }

    #[test]
    fn a_small_change_is_not_clear_however_steady() {
        assert_eq!(verdict(Unit::Nanoseconds, [3000.0, 3100.0]), Verdict::NoClearChange);
        assert_eq!(verdict(Unit::Share, [0.001, 0.01]), Verdict::NoClearChange);
    }

    #[test]
    fn more_time_is_worse_and_more_steps_are_better() {
        assert_eq!(verdict(Unit::Nanoseconds, [3000.0, 6000.0]), Verdict::Worse);
        assert_eq!(verdict(Unit::PerSecond, [3000.0, 6000.0]), Verdict::Better);
        assert_eq!(verdict(Unit::Share, [0.5, 0.0]), Verdict::Better);
    }
}
