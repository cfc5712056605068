//! The last seconds of a trace, analysed afresh at each look, and each hop's tail over time.

use std::collections::VecDeque;
use std::io;

use rustc_hash::FxHashMap;

use super::ledger::Step;
use super::report::{Report, StepEntry};
use super::{Analyser, Basis, summary};
use crate::trace::recent::Excerpt;

const SLOWEST_KEPT: usize = 10;
const LOOKS_KEPT: usize = 60;

/// A hop's id and basis, which stay the same from look to look.
pub type HopKey = (String, Basis);

#[derive(Default)]
pub struct HopHistory {
    /// The slowest first.
    pub slowest: Vec<StepEntry>,
    /// For each look, the p99 of the steps since the one before. The latest comes last.
    pub trend: Vec<Option<u64>>,
}

pub struct Look {
    pub report: Report,
    pub histories: FxHashMap<HopKey, HopHistory>,
}

#[derive(Default)]
pub struct Live {
    trends: FxHashMap<HopKey, VecDeque<Option<u64>>>,
    seen_until: u64,
}

#[derive(Default)]
struct Gathered {
    slowest: Vec<Step>,
    new_alphas: Vec<u64>,
}

impl Gathered {
    #[inline]
    fn add(&mut self, step: &Step, seen_until: u64) {
        let alpha = step.alpha();
        if step.end > seen_until {
            self.new_alphas.push(alpha);
        }
        if self.slowest.get(SLOWEST_KEPT - 1).is_none_or(|least| alpha > least.alpha()) {
            self.slowest.truncate(SLOWEST_KEPT - 1);
            let place = self.slowest.partition_point(|slower| slower.alpha() >= alpha);
            self.slowest.insert(place, *step);
        }
    }

    fn new_p99(&mut self) -> Option<u64> {
        let rank = (self.new_alphas.len() * 99).div_ceil(100).checked_sub(1)?;
        Some(*self.new_alphas.select_nth_unstable(rank).1)
    }
}

impl Live {
    pub fn look(&mut self, excerpt: &Excerpt) -> io::Result<Look> {
        let mut analyser = Analyser::listing();
        let mut hops: Vec<Gathered> = Vec::new();
        let mut gather = |analyser: &mut Analyser| {
            let Some(listed) = &mut analyser.listed else { return };
            hops.resize_with(analyser.hops.all.len(), Gathered::default);
            for (step, _) in listed.iter().filter(|(step, _)| step.complete) {
                hops[step.hop].add(step, self.seen_until);
            }
            listed.clear();
        };
        excerpt.each_block(|block| {
            block.notes.iter().for_each(|note| analyser.note(note));
            // Few enough for the listed steps to stay in the cache.
            for events in block.events.chunks(256) {
                events.iter().for_each(|event| analyser.event(event));
                gather(&mut analyser);
            }
            Ok(())
        })?;
        analyser.close();
        gather(&mut analyser);
        self.seen_until = excerpt.end;
        let histories = self.histories(&analyser, hops);
        Ok(Look { report: summary::report(&analyser, None), histories })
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
            trend.drain(..trend.len().saturating_sub(LOOKS_KEPT - 1));
            trend.iter().any(Option::is_some)
        });
        histories
    }
}
