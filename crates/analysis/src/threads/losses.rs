//! Which of a thread's stalls held something up, and for how long.
//!
//! A stall is judged by what the thread does next. If it posts, or finds a completion at once, the
//! stall held that up. If it first polls in vain, yields or sleeps, it had nothing to do.
//!
//! Neither NCCL's profiler nor a queue without a request shows a vain poll. So where the thread was
//! idle as far as is known, the stall counts only if that call follows it promptly.

use std::collections::VecDeque;

use commprobe_report::{Cause, Tally, add};
use commprobe_trace::Timestamp;
use rustc_hash::FxHashMap;

use super::intervals::Intervals;
use crate::names::CulpritId;
use crate::threads::timeline::Stretch;

const MAX_UNJUDGED: usize = 256;
/// Further culprits are counted without their names.
const MAX_CULPRITS: usize = 256;
/// A thread that has work gets to it within this time, or within this part of its stall.
const PROMPT_NS: u64 = 100_000;
const PROMPT_PART: u64 = 4;
/// Only a thread that has run for this long has its throttled times listed.
const BUSY_NS: u64 = 2_000_000;

#[derive(Clone, Copy, Default)]
pub struct Loss {
    pub all: Tally,
    /// The part of `all` that began with the thread's own yield.
    pub yielded: Tally,
    /// Those that held something up, less the time in which the NIC still had work.
    pub held: Tally,
    /// The part of `held` in which the pipeline was seen to stand empty.
    pub drained_ns: u64,
    /// When the longest of `all` began, and the CPU that it was on.
    pub longest: (Timestamp, Option<u16>),
}

#[derive(Default)]
pub struct Losses {
    pub by_culprit: FxHashMap<(Cause, Option<CulpritId>), Loss>,
    pub throttled: Intervals,
    /// That is how its present wait began.
    pub has_yielded: bool,
    /// Each with whether the thread may have been idle.
    unjudged: VecDeque<(Stretch, bool)>,
}

/// What is known of the call that follows a thread's stalls.
pub struct Resumption {
    pub time: Timestamp,
    /// The thread last found nothing to do at this time.
    pub idle_at: Timestamp,
    /// The NIC had work from before the stalls until this time.
    pub busy_until: Timestamp,
    /// Nothing moved from this time on, if that is known.
    pub drained_from: Option<Timestamp>,
}

impl Losses {
    fn loss(&mut self, stretch: &Stretch) -> &mut Loss {
        let has_room = self.by_culprit.len() < MAX_CULPRITS;
        let culprit = stretch.culprit.filter(|_| {
            has_room || self.by_culprit.contains_key(&(stretch.cause, stretch.culprit))
        });
        self.by_culprit.entry((stretch.cause, culprit)).or_default()
    }

    /// `ns` is the part of the stretch that nothing more specific covers.
    pub fn add(&mut self, stretch: Stretch, ns: u64, cpu: Option<u16>, on_cpu_ns: u64) {
        let (has_yielded, loss) = (self.has_yielded, self.loss(&stretch));
        if has_yielded {
            loss.yielded.add(ns);
        }
        if ns > loss.all.max_ns {
            loss.longest = (stretch.start, cpu);
        }
        loss.all.add(ns);
        if stretch.cause == Cause::Throttled && on_cpu_ns >= BUSY_NS {
            self.throttled.push(stretch.start, stretch.end);
        }
        if self.unjudged.len() == MAX_UNJUDGED {
            self.unjudged.pop_front();
        }
        let own = Stretch { start: stretch.end - ns, ..stretch };
        self.unjudged.push_back((own, has_yielded));
    }

    #[inline]
    pub fn has_unjudged(&self) -> bool {
        !self.unjudged.is_empty()
    }

    pub fn found_nothing(&mut self) {
        self.unjudged.clear();
    }

    /// What it found shows nothing either way.
    pub fn doubt(&mut self) {
        self.unjudged.iter_mut().for_each(|(_, may_be_idle)| *may_be_idle = true);
    }

    /// A thread that is still waiting for its CPU at the end may have had work all along.
    pub fn close(&mut self, end: Timestamp) {
        self.judge(&Resumption {
            time: end,
            idle_at: end,
            busy_until: Timestamp::NEVER,
            drained_from: None,
        });
    }

    pub fn judge(&mut self, resumption: &Resumption) {
        let doubtful = self.unjudged.iter().skip_while(|(_, may_be_idle)| !may_be_idle);
        let stalled: u64 = doubtful
            .clone()
            .map(|(stall, _)| stall.end.since(stall.start))
            .fold(0, u64::saturating_add);
        let since = doubtful.map(|(stall, _)| stall.start).min().unwrap_or(resumption.time);
        let ran = resumption.time.since(since).saturating_sub(stalled);
        let is_prompt = ran <= PROMPT_NS.max(stalled / PROMPT_PART);
        while let Some((stall, may_be_idle)) = self.unjudged.pop_front() {
            let after = |time: Timestamp| stall.end.since(stall.start.max(time));
            let held = after(resumption.busy_until);
            if held > 0 && stall.end >= resumption.idle_at && (is_prompt || !may_be_idle) {
                let loss = self.loss(&stall);
                loss.held.add(held);
                add(&mut loss.drained_ns, resumption.drained_from.map_or(0, after).min(held));
            }
        }
    }
}
