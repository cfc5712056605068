//! Finds the calls that are parts of one collective.
//!
//! Nobody leaves before the last rank has arrived, so there is a moment at which all are inside.

use std::collections::VecDeque;

use commprobe_trace::Timestamp;
use rustc_hash::FxHashMap;

use super::lateness::{Judged, Lateness};
use super::{Call, Caller, Kind};

/// A collective is judged once this many later ones have begun, or they have this many calls.
const MAX_OPEN: usize = 512;
const MAX_OPEN_CALLS: usize = 1 << 15;
const MAX_REMEMBERED: usize = 1 << 16;
/// Two GPUs' times may disagree by this much once they are on the host's clock.
const GPU_LEEWAY_NS: u64 = 1_000_000;
/// A proxy that shares its CPU with a busy thread may see every kernel this late.
const PROXY_DELAY_NS: u64 = 20_000_000;

struct Collective {
    kind: Kind,
    sequence: Option<u32>,
    /// At the earliest.
    last_arrival: Timestamp,
    first_exit: Timestamp,
    calls: Vec<Call>,
}

impl Collective {
    /// A rank that seems to arrive after another has left has a clock that is late by that much, or more.
    fn set_clocks_back(&mut self) {
        for call in self.calls.iter_mut().filter(|call| call.is_timed_by_gpu) {
            let ns = call.arrived.since(self.first_exit);
            (call.arrived, call.left) = (call.arrived - ns, call.left - ns);
        }
    }
}

#[derive(Default)]
pub struct Matcher {
    /// How far the callers' clocks may disagree.
    leeway_ns: u64,
    open: VecDeque<Collective>,
    open_calls: usize,
    /// The number of the first that is open.
    first: usize,
    /// One more than the number of the collective that has each caller's latest call of a kind.
    joined: FxHashMap<(Caller, Kind), usize>,
    lateness: Lateness,
    /// The calls of each collective that has been judged, in the order of arrival. Only kept if it is there.
    pub matched: Option<Vec<Vec<Call>>>,
}

impl Matcher {
    /// For several clocks. Its caller must take what is `matched`.
    pub fn with_leeway(leeway_ns: u64) -> Self {
        Self { leeway_ns, matched: Some(Vec::new()), ..Self::default() }
    }

    /// Each caller's calls come in the order in which they ended.
    pub fn add(&mut self, call: Call) {
        if self.joined.len() == MAX_REMEMBERED {
            self.close();
        }
        let joined = self.joined.entry((call.caller, call.kind)).or_default();
        let from = joined.saturating_sub(self.first);
        let leeway_ns = self.leeway_ns + call.sequence.map_or(0, |_| GPU_LEEWAY_NS);
        let arrived = call.arrived - if call.is_timed_by_gpu { PROXY_DELAY_NS } else { 0 };
        let fitting = (from..).zip(self.open.range(from..)).filter(|(_, it)| {
            (it.kind, it.sequence) == (call.kind, call.sequence)
                && arrived <= it.first_exit + leeway_ns
                && it.last_arrival <= call.left + leeway_ns
        });
        let nearest = fitting.min_by_key(|(_, it)| it.first_exit.0.abs_diff(call.left.0));
        let place = nearest.map_or(self.open.len(), |(place, _)| place);
        *joined = self.first + place + 1;
        let Call { kind, sequence, left, .. } = call;
        match self.open.get_mut(place) {
            Some(known) => {
                known.last_arrival = known.last_arrival.max(arrived);
                known.first_exit = known.first_exit.min(left);
                known.calls.push(call);
            }
            None => {
                let (last_arrival, first_exit, calls) = (arrived, left, vec![call]);
                self.open.push_back(Collective { kind, sequence, last_arrival, first_exit, calls });
            }
        }
        self.open_calls += 1;
        while self.open.len() > MAX_OPEN || self.open_calls > MAX_OPEN_CALLS {
            self.judge_oldest();
        }
    }

    fn judge_oldest(&mut self) {
        if let Some(mut oldest) = self.open.pop_front() {
            (self.first, self.open_calls) = (self.first + 1, self.open_calls - oldest.calls.len());
            oldest.set_clocks_back();
            if self.lateness.add(&mut oldest.calls)
                && let Some(matched) = &mut self.matched
            {
                matched.push(oldest.calls);
            }
        }
    }

    pub fn close(&mut self) {
        while !self.open.is_empty() {
            self.judge_oldest();
        }
        self.joined.clear();
    }

    /// Of the collectives up to the last `close`.
    pub fn judged(&self) -> Judged {
        self.lateness.judged()
    }
}
