//! What went on around one step: the neighbouring steps, and who had their threads' CPUs.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use commprobe_report::{Hop, Report, StepEntry};
use commprobe_trace::Tid;

use super::gaps::{self, Gap};
use crate::replay::{Stage, TimedStep, Turn, TurnKind};

const MAX_HOPS: usize = 10;
const MAX_CPUS: usize = 8;
const MAX_STEPS: usize = 120;
const MAX_TURNS: usize = 200;
/// Which CPUs matter is known only at the end, so until then the turns of all are kept.
const MAX_TURNS_ON_ANY_CPU: usize = 4096;
const SHORTEST_MARGIN_NS: u64 = 10_000;

/// A step to look at.
pub struct Spotlight<'a> {
    pub step: &'a StepEntry,
    /// The time to show before and after it, if that is more than usual.
    pub margin_ns: u64,
}

pub struct Scene {
    pub from_ns: u64,
    pub to_ns: u64,
    /// Places among the report's hops, in order.
    pub hops: Vec<usize>,
    pub steps: Vec<SceneStep>,
    pub turns: Vec<Turn>,
    pub gaps: Vec<Gap>,
    /// Those of the step in the spotlight.
    pub threads: BTreeSet<Tid>,
    /// Some of the shortest steps or turns in this time did not fit.
    pub is_thinned: bool,
}

pub struct SceneStep {
    pub hop: usize,
    pub is_spotlit: bool,
    pub alpha_ns: Option<u64>,
    pub stages: Vec<Stage>,
    threads: [Option<Tid>; 3],
}

/// The items of the lowest ranks, in bounded memory.
struct Best<R, T> {
    room: usize,
    items: Vec<(R, T)>,
    best_dropped: Option<R>,
}

impl<R: Ord + Copy, T> Best<R, T> {
    fn new(room: usize) -> Self {
        Self { room, items: Vec::new(), best_dropped: None }
    }

    fn add(&mut self, rank: R, item: T) {
        self.items.push((rank, item));
        if self.items.len() >= 2 * self.room {
            self.trim();
        }
    }

    fn trim(&mut self) {
        self.items.sort_by_key(|item| item.0);
        let dropped = self.items.get(self.room).map(|item| item.0);
        self.best_dropped = self.best_dropped.into_iter().chain(dropped).min();
        self.items.truncate(self.room);
    }

    fn finish(mut self) -> (Vec<T>, Option<R>) {
        self.trim();
        (self.items.into_iter().map(|item| item.1).collect(), self.best_dropped)
    }
}

/// Gathers a scene as the trace goes by.
pub struct Watch<'a> {
    spotlit: &'a StepEntry,
    /// The step's own hop first.
    hops: Vec<usize>,
    span: [u64; 2],
    margin_ns: u64,
    /// Ranked by their distance from the spotlit step, and then by length.
    steps: Best<(u64, bool, Reverse<u64>), SceneStep>,
    turns: Best<Reverse<u64>, Turn>,
}

/// The step's own hop, then those that share an end with it, then others.
fn nearest_hops(step: &StepEntry, hops: &[Hop]) -> Vec<usize> {
    let remoteness = |hop: &Hop| {
        let is_own = (&hop.id, hop.basis) == (&step.hop, step.basis);
        let shared = [&hop.from, &hop.to].map(|end| *end == step.from || *end == step.to);
        (!is_own, shared.iter().filter(|is_shared| !**is_shared).count())
    };
    let mut ranked: Vec<_> = hops.iter().map(remoteness).zip(0..).collect();
    ranked.sort_unstable();
    ranked.into_iter().take(MAX_HOPS).map(|(_, place)| place).collect()
}

impl<'a> Watch<'a> {
    pub fn new(spotlight: &Spotlight<'a>, report: &Report) -> Self {
        let step = spotlight.step;
        let parts = [step.alpha_ns, step.size_ns, step.queued_ns].into_iter().flatten();
        let (start, length) = (step.start_ns.unwrap_or(0), parts.fold(0, u64::saturating_add));
        Self {
            spotlit: step,
            hops: nearest_hops(step, &report.hops),
            span: [start, start.saturating_add(length)],
            margin_ns: (length / 4).max(SHORTEST_MARGIN_NS).max(spotlight.margin_ns),
            steps: Best::new(MAX_STEPS),
            turns: Best::new(MAX_TURNS_ON_ANY_CPU),
        }
    }

    fn distance(&self, start: u64, end: u64) -> u64 {
        self.span[0].saturating_sub(end).max(start.saturating_sub(self.span[1]))
    }

    pub fn see_step(&mut self, hop: usize, step: &TimedStep) {
        let Some((first, last)) = step.stages.first().zip(step.stages.last()) else { return };
        let distance = self.distance(first.start_ns, last.end_ns);
        if distance <= self.margin_ns && self.hops.contains(&hop) {
            let StepEntry { start_ns, alpha_ns, .. } = step.entry;
            let is_spotlit = self.hops.first() == Some(&hop)
                && (start_ns, alpha_ns) == (self.spotlit.start_ns, self.spotlit.alpha_ns);
            let (stages, threads) =
                (step.stages.clone(), [step.poster, step.poller, step.consumer]);
            let rank = (distance, !is_spotlit, Reverse(last.end_ns.saturating_sub(first.start_ns)));
            self.steps.add(rank, SceneStep { hop, is_spotlit, alpha_ns, stages, threads });
        }
    }

    pub fn see_turn(&mut self, turn: &Turn) {
        if self.distance(turn.start_ns, turn.end_ns) <= self.margin_ns {
            let copy = Turn { name: turn.name.clone(), ..*turn };
            self.turns.add(Reverse(turn.end_ns.saturating_sub(turn.start_ns)), copy);
        }
    }

    pub fn into_scene(mut self) -> Scene {
        let (steps, dropped_step) = self.steps.finish();
        // The window shrinks to what is whole, since a step that is left out would look like a pause.
        let margin = dropped_step.map_or(self.margin_ns, |(distance, ..)| distance);
        let (from_ns, to_ns) =
            (self.span[0].saturating_sub(margin), self.span[1].saturating_add(margin));
        let threads_of = |step: &SceneStep| step.threads.into_iter().flatten();
        let threads: BTreeSet<_> =
            steps.iter().filter(|step| step.is_spotlit).flat_map(threads_of).collect();
        let all_threads: BTreeSet<_> = steps.iter().flat_map(threads_of).collect();
        let (mut turns, dropped_turn) = self.turns.finish();
        let cpus = cpus_of([&threads, &all_threads], &turns);
        turns.retain(|it| cpus.contains(&it.cpu) && it.end_ns > from_ns && it.start_ns < to_ns);
        let is_thinned = margin == 0 || dropped_turn.is_some();
        let short = turns.split_off(turns.len().min(MAX_TURNS));
        let gaps = cpus
            .iter()
            .flat_map(|cpu| gaps::between(*cpu, [from_ns, to_ns], &turns, &short))
            .collect();
        self.hops.sort_unstable();
        Scene { from_ns, to_ns, hops: self.hops, steps, turns, gaps, threads, is_thinned }
    }
}

/// Those on which the first threads ran come first.
fn cpus_of(threads: [&BTreeSet<Tid>; 2], turns: &[Turn]) -> BTreeSet<u16> {
    let mut cpus = BTreeSet::new();
    for threads in threads {
        let is_theirs = |it: &&Turn| it.kind == TurnKind::Traced && threads.contains(&it.tid);
        for turn in turns.iter().filter(is_theirs) {
            if cpus.len() < MAX_CPUS {
                cpus.insert(turn.cpu);
            }
        }
    }
    cpus
}
