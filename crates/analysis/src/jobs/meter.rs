//! Counts a job's steps, and sorts their α into fixed buckets.

use commprobe_report::{Basis, Phase, add};
use commprobe_trace::recent::Lane;
use commprobe_trace::{Event, EventKind, Note};

use crate::ledger::Step;
use crate::pairing::Transfer;
use crate::{Analyser, Observer};

/// From 100 ns to 1 s. Each bucket includes its upper edge.
pub const BUCKET_EDGES_NS: [u64; 22] = {
    let (mut edges, mut at) = ([0; 22], 0);
    while at < edges.len() {
        edges[at] = [100, 250, 500][at % 3] * 10u64.pow(at as u32 / 3);
        at += 1;
    }
    edges
};

#[derive(Clone, Copy, Default)]
pub struct Distribution {
    /// The last is for what lies above every edge.
    pub counts: [u64; BUCKET_EDGES_NS.len() + 1],
    pub total_ns: u64,
}

impl Distribution {
    #[inline]
    fn record(&mut self, ns: u64) {
        self.counts[BUCKET_EDGES_NS.partition_point(|edge| *edge < ns)] += 1;
        add(&mut self.total_ns, ns);
    }

    pub fn count(&self) -> u64 {
        self.counts.iter().sum()
    }
}

#[derive(Clone, Default)]
pub struct Steps {
    pub count: u64,
    pub longest_alpha_ns: u64,
    /// Of the steps whose completion was seen. For each basis: each phase, and then the whole.
    alphas: [[Distribution; Phase::COUNT + 1]; Basis::COUNT],
}

impl Steps {
    pub fn add(&mut self, more: &Self) {
        self.count += more.count;
        self.longest_alpha_ns = self.longest_alpha_ns.max(more.longest_alpha_ns);
        for (sum, more) in self.alphas.iter_mut().flatten().zip(more.alphas.iter().flatten()) {
            sum.counts.iter_mut().zip(more.counts).for_each(|(sum, more)| *sum += more);
            add(&mut sum.total_ns, more.total_ns);
        }
    }

    /// Those that were seen. The whole α has no phase.
    pub fn alphas(&self) -> impl Iterator<Item = (Basis, Option<Phase>, &Distribution)> {
        let all = Basis::ALL.into_iter().zip(&self.alphas).flat_map(|(basis, phases)| {
            (0..).zip(phases).map(move |(at, it)| (basis, Phase::ALL.get(at).copied(), it))
        });
        all.filter(|(.., distribution)| distribution.count() > 0)
    }
}

impl Observer for Steps {
    fn step(&mut self, _: &Analyser, step: &Step, transfer: &Transfer) {
        self.count += 1;
        if !step.complete {
            return;
        }
        let (alpha, [phases @ .., whole]) =
            (step.alpha(), &mut self.alphas[transfer.basis as usize]);
        whole.record(alpha);
        self.longest_alpha_ns = self.longest_alpha_ns.max(alpha);
        for (phase, ns) in phases.iter_mut().zip(step.phases) {
            if let Some(ns) = ns {
                phase.record(ns);
            }
        }
    }
}

pub(super) struct Meter {
    analyser: Analyser,
    steps: Steps,
}

impl Default for Meter {
    fn default() -> Self {
        Self { analyser: Analyser::with_histograms_of(0), steps: Steps::default() }
    }
}

impl Lane for Meter {
    fn note(&mut self, note: &Note) {
        self.analyser.note(note);
    }

    #[inline]
    fn event(&mut self, event: &Event) {
        // These only name the steps, and their tables take megabytes.
        if !matches!(
            event.kind,
            EventKind::Collective(_)
                | EventKind::CollectiveSize { .. }
                | EventKind::Kernel { .. }
                | EventKind::ProxyOp(_)
                | EventKind::StepState { .. }
                | EventKind::Label { .. }
        ) {
            self.analyser.event(event, &mut self.steps);
        }
    }
}

impl Meter {
    /// The steps since the last call.
    pub fn take(&mut self) -> Steps {
        std::mem::take(&mut self.steps)
    }

    pub fn close(mut self) -> Steps {
        self.analyser.close(&mut self.steps);
        self.steps
    }
}
