//! The last seconds of a trace, analysed afresh at each look, and each hop's tail over time.

use std::collections::VecDeque;
use std::io;

use commprobe_report::{Basis, Report, StepEntry};
use commprobe_trace::Timestamp;
use commprobe_trace::recent::Excerpt;
use rustc_hash::FxHashMap;

use super::hops::{MAX_SLOWEST, Slowest};
use super::ledger::Step;
use super::pairing::Transfer;
use super::{Analyser, Observer, summary};

const MAX_LOOKS: usize = 60;

/// A hop's id and basis, which stay the same from look to look.
pub type HopKey = (String, Basis);

#[derive(Default)]
pub struct HopHistory {
    /// The slowest first.
    pub slowest: Vec<StepEntry>,
    /// For each look, the p99 of the steps since the one before. The latest comes last.
    pub trend: Vec<Option<u64>>,
}

pub struct LiveReport {
    pub report: Report,
    pub histories: FxHashMap<HopKey, HopHistory>,
}

#[derive(Default)]
pub struct Live {
    trends: FxHashMap<HopKey, VecDeque<Option<u64>>>,
    seen_until: Timestamp,
}

#[derive(Default)]
struct Gathered {
    slowest: Slowest<MAX_SLOWEST>,
    new_alphas: Vec<u64>,
}

impl Gathered {
    #[inline]
    fn add(&mut self, step: &Step, seen_until: Timestamp) {
        let alpha = step.alpha();
        if step.end > seen_until {
            self.new_alphas.push(alpha);
        }
        self.slowest.add(step, alpha);
    }

    fn new_p99(&mut self) -> Option<u64> {
        let rank = (self.new_alphas.len() * 99).div_ceil(100).checked_sub(1)?;
        Some(*self.new_alphas.select_nth_unstable(rank).1)
    }
}

struct Tails {
    hops: Vec<Gathered>,
    seen_until: Timestamp,
}

impl Observer for Tails {
    fn step(&mut self, analyser: &Analyser, step: &Step, _: &Transfer) {
        if step.complete {
            self.hops.resize_with(analyser.hops.all.len(), Gathered::default);
            self.hops[step.hop].add(step, self.seen_until);
        }
    }
}

impl Live {
    pub fn look(&mut self, excerpt: &Excerpt) -> io::Result<LiveReport> {
        let mut analyser = Analyser::default();
        let mut tails = Tails { hops: Vec::new(), seen_until: self.seen_until };
        excerpt.each_block(|block| analyser.feed(block, &mut tails))?;
        analyser.close(&mut tails);
        self.seen_until = excerpt.end;
        let histories = self.histories(&analyser, tails.hops);
        Ok(LiveReport { report: analyser.report(None), histories })
    }

    fn histories(
        &mut self,
        analyser: &Analyser,
        hops: Vec<Gathered>,
    ) -> FxHashMap<HopKey, HopHistory> {
        self.trends.values_mut().for_each(|trend| trend.push_back(None));
        let histories = hops.into_iter().filter_map(|mut hop| {
            let slowest: Vec<_> =
                hop.slowest.iter().map(|step| summary::step(analyser, step)).collect();
            let key = slowest.first().map(|step| (step.hop.clone(), step.basis))?;
            let trend = self.trends.entry(key.clone()).or_default();
            trend.pop_back();
            trend.push_back(hop.new_p99());
            Some((key, HopHistory { slowest, trend: trend.iter().copied().collect() }))
        });
        let histories = histories.collect();
        self.trends.retain(|_, trend| {
            trend.drain(..trend.len().saturating_sub(MAX_LOOKS - 1));
            trend.iter().any(Option::is_some)
        });
        histories
    }
}
