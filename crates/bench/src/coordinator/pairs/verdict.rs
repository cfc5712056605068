//! The tests of a rack, and the NICs to which their failures point.

use std::collections::BTreeMap;

use serde::Serialize;

use crate::plan::Transport;

/// Without a threshold, a test is slow below this share of the usual one.
const SLOW_SHARE: f64 = 0.8;

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct Endpoint {
    pub host: String,
    pub nic: String,
}

#[derive(Debug, Serialize)]
pub struct Test {
    pub from: Endpoint,
    pub to: Endpoint,
    pub latency_us: Option<f64>,
    pub gb_s: Option<f64>,
    pub error: Option<String>,
    pub is_slow: bool,
}

#[derive(Debug, Default, Serialize)]
pub struct Pairs {
    pub schema: u32,
    pub transport: Option<Transport>,
    pub hosts: usize,
    pub size: u64,
    pub threshold_gb_s: Option<f64>,
    /// The upper median of all tests.
    pub usual_gb_s: Option<f64>,
    pub tests: Vec<Test>,
    /// Each entry is one NIC, or the two of a link if the tests cannot tell them apart.
    pub suspects: Vec<Vec<Endpoint>>,
    /// Hosts that have fewer working NICs than others, and how many.
    pub short_of_nics: Vec<(String, usize)>,
    pub is_complete: bool,
}

impl Pairs {
    pub fn has_fault(&self) -> bool {
        let fails =
            |test: &Test| test.error.is_some() || test.is_slow && self.threshold_gb_s.is_some();
        self.tests.iter().any(fails)
            || self.threshold_gb_s.is_some() && !self.short_of_nics.is_empty()
    }

    pub(super) fn judge(&mut self) {
        let mut rates: Vec<_> = self.tests.iter().filter_map(|test| test.gb_s).collect();
        rates.sort_by(f64::total_cmp);
        self.usual_gb_s = rates.get(rates.len() / 2).copied();
        let limit = self.threshold_gb_s.or(self.usual_gb_s.map(|usual| usual * SLOW_SHARE));
        for test in &mut self.tests {
            test.is_slow = test.gb_s.zip(limit).is_some_and(|(rate, limit)| rate < limit);
        }
        // Each NIC's partners, and whether a test between them went badly.
        let mut links = BTreeMap::<&Endpoint, BTreeMap<&Endpoint, bool>>::new();
        for test in &self.tests {
            for (one, other) in [(&test.from, &test.to), (&test.to, &test.from)] {
                *links.entry(one).or_default().entry(other).or_default() |=
                    test.is_slow || test.error.is_some();
            }
        }
        let is_culprit =
            |nic: &Endpoint| links[nic].len() > 1 && links[nic].values().all(|is_bad| *is_bad);
        self.suspects =
            links.keys().filter(|nic| is_culprit(nic)).map(|nic| vec![(*nic).clone()]).collect();
        for (one, partners) in links.iter().filter(|(nic, _)| !is_culprit(nic)) {
            let bad = partners
                .iter()
                .filter(|(other, is_bad)| **is_bad && one < *other && !is_culprit(other));
            self.suspects.extend(bad.map(|(other, _)| vec![(*one).clone(), (*other).clone()]));
        }
    }
}
