//! Each hop's totals and histograms, and the slowest steps of all.

use commprobe_report::{Basis, Cause, Phase, add};
use commprobe_trace::{ConnectionId, Timestamp};

use super::histogram::{Latencies, MemoryUsed};
use super::ledger::Step;
use super::nccl::Origin;
use super::pairing::SummedSteps;
use super::placement::sides::{Side, Sides};
use super::threads::Culprits;

pub const MAX_SLOWEST: usize = 10;
/// Months of a hop at full speed. It keeps the sum over all hops from overflowing.
const MAX_SUMMED_STEPS: u64 = 1 << 44;

pub struct Hop {
    pub qp: ConnectionId,
    pub basis: Basis,
    pub totals: Totals,
    pub last_complete: Option<Box<Step>>,
}

#[derive(Default)]
pub struct Totals {
    pub steps: u64,
    pub bytes: u64,
    pub empty_steps: u64,
    pub unsized_steps: u64,
    pub summed_steps: u64,
    pub estimated_steps: u64,
    pub perturbed_steps: u64,
    pub first: Option<Timestamp>,
    pub last: Timestamp,
    pub size_ns: u64,
    pub queued_ns: u64,
    /// Of complete steps only.
    pub alpha: Latencies,
    pub sides: Sides,
    pub phases: [Latencies; Phase::COUNT],
    pub causes: Option<[u64; Cause::COUNT]>,
    pub culprits: Culprits,
    /// Of its first step that NCCL's profiler named.
    pub origin: Option<Origin>,
    /// It carried the data of several ranks, as under PXN.
    pub has_many_origins: bool,
    pub named_steps: u64,
}

#[derive(Default)]
pub struct Hops {
    pub all: Vec<Hop>,
    pub slowest: Slowest<MAX_SLOWEST>,
    by_qp: Vec<[Option<u32>; Basis::COUNT]>,
    memory: MemoryUsed,
}

impl Hops {
    pub fn with_histograms_of(bytes: usize) -> Self {
        Self { memory: MemoryUsed::leaving(bytes), ..Self::default() }
    }

    #[inline(always)]
    pub fn index(&mut self, qp: ConnectionId, basis: Basis) -> usize {
        if qp.index() >= self.by_qp.len() {
            self.by_qp.resize(qp.index() + 1, [None; Basis::COUNT]);
        }
        *self.by_qp[qp.index()][basis as usize].get_or_insert_with(|| {
            self.all.push(Hop { qp, basis, totals: Totals::default(), last_complete: None });
            self.all.len() as u32 - 1
        }) as usize
    }

    pub fn has(&self, qp: ConnectionId) -> bool {
        self.by_qp.get(qp.index()).is_some_and(|bases| bases.iter().any(Option::is_some))
    }

    /// Keeps the step if it is complete, and gives room for the next.
    #[inline]
    pub fn keep(&mut self, step: Box<Step>) -> Option<Box<Step>> {
        if step.complete { self.all[step.hop].last_complete.replace(step) } else { Some(step) }
    }

    pub fn add_summed(&mut self, summed: &SummedSteps, time: Timestamp) {
        // A traced receiver need not hear of a sender's writes.
        let known = self.by_qp.get(summed.hop.index()).copied().unwrap_or_default();
        let senders = [Basis::OneWay, Basis::SenderAck].map(|basis| known[basis as usize]);
        let usual = senders.into_iter().flatten().filter(|_| summed.basis != Basis::ReceiverOnly);
        let usual = usual.map(|hop| hop as usize).max_by_key(|hop| self.all[*hop].totals.steps);
        let hop = usual.unwrap_or_else(|| self.index(summed.hop, summed.basis));
        let totals = &mut self.all[hop].totals;
        let steps = summed.steps.min(MAX_SUMMED_STEPS - totals.summed_steps);
        totals.steps += steps;
        totals.summed_steps += steps;
        totals.unsized_steps += summed.bytes.map_or(steps, |_| 0);
        add(&mut totals.bytes, summed.bytes.unwrap_or(0));
        totals.last = totals.last.max(time);
    }

    #[inline]
    pub fn add(&mut self, step: &Step, side: Side) {
        let totals = &mut self.all[step.hop].totals;
        totals.steps += 1;
        if let Some(origin) = step.origin {
            let first = totals.origin.get_or_insert(origin);
            totals.has_many_origins |=
                first.communicator == origin.communicator && first.rank != origin.rank;
            totals.named_steps += 1;
        }
        add(&mut totals.bytes, step.bytes.unwrap_or(0));
        totals.empty_steps += u64::from(step.bytes == Some(0));
        totals.unsized_steps += u64::from(step.bytes.is_none());
        if step.end != Timestamp::NEVER {
            let start = step.start.unwrap_or(step.end);
            totals.first = Some(totals.first.map_or(start, |first| first.min(start)));
            totals.last = totals.last.max(step.end);
        }
        if step.start.is_none() {
            return;
        }
        totals.estimated_steps += u64::from(step.estimated);
        totals.perturbed_steps += u64::from(step.perturbed);
        add(&mut totals.size_ns, step.size_ns);
        add(&mut totals.queued_ns, step.queued_ns);
        for (latencies, ns) in totals.phases.iter_mut().zip(&step.phases) {
            ns.iter().for_each(|ns| latencies.add(*ns, &mut self.memory));
        }
        if let Some(causes) = &step.causes {
            let sums = totals.causes.get_or_insert_default();
            sums.iter_mut().zip(causes).for_each(|(sum, ns)| add(sum, *ns));
        }
        if let Some((culprit, cause, ns)) = step.culprit {
            totals.culprits.add(culprit, cause, ns);
        }
        let alpha = step.alpha();
        if step.complete {
            totals.sides.add(side, alpha, &totals.alpha, &mut self.memory);
            totals.alpha.add(alpha, &mut self.memory);
        }
        self.slowest.add(step, alpha);
    }
}

/// The steps with the most α, the slowest first.
#[derive(Default)]
pub struct Slowest<const COUNT: usize> {
    steps: Vec<Step>,
    /// A step must have more than this to get in.
    threshold: u64,
}

impl<const COUNT: usize> Slowest<COUNT> {
    #[inline]
    pub fn add(&mut self, step: &Step, alpha: u64) {
        if alpha > self.threshold {
            self.steps.truncate(COUNT - 1);
            self.steps.insert(self.steps.partition_point(|slower| slower.alpha() >= alpha), *step);
            self.threshold = self.steps.get(COUNT - 1).map_or(0, Step::alpha);
        }
    }

    pub fn iter(&self) -> impl Iterator<Item = &Step> {
        self.steps.iter()
    }
}
