//! What a late rank did on its way that the other ranks did not.
//!
//! The others wait only at the end, and the cause may lie anywhere since the collective before. So
//! all of that time is compared.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use commprobe_report::{LateApproach, LateRank, Report, Sample, Sampled, Stack};
use commprobe_text::units::{counted, time};
use commprobe_trace::{Activity, Frame, Pid, Timestamp};

use super::case::Case;
use super::frames::{self, Frames};
use crate::{Reason, StackFrame, StackGroup};

/// The longest delays that make up this much of all are looked at. The rest is mostly skew.
const COVERED: f64 = 0.9;
/// An excess must be this many standard deviations, and account for this much of the delay.
const DEVIATIONS: f64 = 2.0;
const EXPLAINED: f64 = 0.35;
/// A function has to have this much of its reason's excess.
const DOMINANT: f64 = 0.6;
const MAX_OTHERS: usize = 64;
const MAX_PROFILED: usize = 200;
const MAX_ANCESTORS: usize = 4;

#[derive(Default)]
pub struct Explanation {
    pub reason: Option<Reason>,
    /// The user's own.
    pub place: Option<StackFrame>,
    pub sentences: Vec<String>,
    pub stacks: Vec<StackGroup>,
    pub profiles: [Vec<StackGroup>; 2],
}

/// The samples of one side.
#[derive(Default)]
struct Side<'a> {
    ranks: BTreeSet<u32>,
    samples: Vec<&'a Sample>,
    /// The collections of garbage that were timed, and their time, summed over its processes.
    collections: (u64, u64),
    /// The approaches' time, likewise.
    span_ns: u64,
}

/// A reason anywhere, in a function, or on one line of it.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
struct Suspect<'a> {
    reason: Reason,
    function: Option<(&'a str, &'a str)>,
    line: Option<u32>,
}

#[derive(Default)]
struct Score<'a> {
    samples: [f64; 2],
    /// Where the late side had it, and how deep in the stack.
    frame: Option<(usize, &'a Frame)>,
}

fn longest(approaches: &[LateApproach]) -> Vec<LateApproach> {
    let mut all = approaches.to_vec();
    all.sort_by_key(|approach| Reverse(approach.late_ns));
    let mut left = all.iter().map(|it| it.late_ns as f64).sum::<f64>() * COVERED;
    all.retain(|it| {
        let is_needed = left > 0.0;
        left -= it.late_ns as f64;
        is_needed
    });
    all
}

impl<'a> Side<'a> {
    /// `start` is its trace's, on the approaches' clock.
    fn add(
        &mut self,
        (pid, sampled): (Pid, &'a Sampled),
        start: Timestamp,
        approaches: &[LateApproach],
    ) {
        let before = self.samples.len();
        for [from, to] in approaches.iter().map(|it| [it.from, it.to].map(|at| at.since(start))) {
            let first = sampled.samples.partition_point(|sample| sample.at < from);
            let within = sampled.samples[first..].iter().take_while(|sample| sample.at < to);
            self.samples.extend(within.filter(|sample| sample.tid == pid.main_thread()));
            let first = sampled.collections.partition_point(|span| span[1] <= from);
            for [began, ended] in
                sampled.collections[first..].iter().take_while(|span| span[0] < to)
            {
                let ns = to.min(*ended).saturating_sub(from.max(*began));
                self.collections = (self.collections.0 + 1, self.collections.1.saturating_add(ns));
            }
            self.span_ns = self.span_ns.saturating_add(to.saturating_sub(from));
        }
        self.ranks.extend(sampled.rank.filter(|_| self.samples.len() > before));
    }

    fn groups(
        &self,
        is_wanted: impl Fn(&Stack, Activity) -> bool,
        part: fn(&Frames) -> &Frames,
    ) -> impl Iterator<Item = StackGroup> {
        let all = frames::tally(self.samples.iter().copied()).into_iter();
        all.filter(move |(stack, activity, _)| is_wanted(stack, *activity)).map(
            move |(stack, _, count)| {
                let share = count as f64 / self.samples.len() as f64;
                frames::group(self.ranks.iter().copied().collect(), share, part(stack))
            },
        )
    }

    /// One stack stands for all that agree in the user's frames, with their whole share.
    fn commonest(&self, is_wanted: impl Fn(&Stack, Activity) -> bool) -> Option<StackGroup> {
        let mut alike = BTreeMap::<Vec<_>, StackGroup>::new();
        for group in self.groups(is_wanted, frames::up_to_call) {
            let own = group.frames.iter().filter(|frame| frame.own).cloned().collect();
            alike.entry(own).and_modify(|first| first.share += group.share).or_insert(group);
        }
        alike.into_values().max_by(|one, other| one.share.total_cmp(&other.share))
    }
}

fn ranks(job: &[Report]) -> impl Iterator<Item = (&Report, (Pid, &Sampled))> + Clone {
    job.iter().flat_map(|report| {
        let all = report.evidence.sampled.iter().map(move |(pid, it)| (report, (*pid, it)));
        all.filter(|(report, (pid, _))| report.evidence.calls.judged.contains(pid))
    })
}

fn workers_of(report: &Report, rank: Pid) -> impl Iterator<Item = (Pid, &Sampled)> {
    let all = &report.evidence.sampled;
    let workers = all.iter().filter(move |(_, sampled)| {
        let ancestors = std::iter::successors(sampled.parent, |pid| all.get(pid)?.parent);
        ancestors.take(MAX_ANCESTORS).any(|pid| pid == rank)
            && sampled
                .samples
                .last()
                .is_some_and(|it| it.stack.iter().any(|it| it.is_loader_worker()))
    });
    workers.map(|(pid, sampled)| (*pid, sampled))
}

fn scores<'a>(sides: [&Side<'a>; 2]) -> BTreeMap<Suspect<'a>, Score<'a>> {
    let mut all = BTreeMap::<_, Score>::new();
    for (side, place) in sides.into_iter().zip(0..) {
        for (stack, activity, count) in frames::tally(side.samples.iter().copied()) {
            let Some(reason) = frames::reason(activity, stack) else { continue };
            let own = frames::own_frames(stack).zip(1..).flat_map(|(frame, depth)| {
                let function = Some((frame.name(), frame.path()));
                [None, frame.line]
                    .map(|line| (Suspect { reason, function, line }, Some((depth, frame))))
            });
            let anywhere = (Suspect { reason, function: None, line: None }, None);
            for (suspect, frame) in BTreeMap::from_iter(own.chain([anywhere])) {
                let score = all.entry(suspect).or_default();
                score.samples[place] += count as f64;
                score.frame = score.frame.or(frame);
            }
        }
    }
    all
}

/// `timed` is a reason that is known without the samples.
fn stands_out<'a>(
    own: &Side<'a>,
    others: &Side<'a>,
    late_ns: f64,
    timed: Option<Reason>,
) -> Option<(Reason, Option<StackFrame>)> {
    let scale = own.samples.len() as f64 / others.samples.len().max(1) as f64;
    let ns_per_sample = own.span_ns as f64 / own.samples.len().max(1) as f64;
    let all = scores([own, others]).into_iter().filter_map(|(suspect, score)| {
        let [ours, theirs] = score.samples;
        let excess = ours - theirs * scale;
        let is_sure = excess >= DEVIATIONS * (ours + theirs * scale * scale).sqrt();
        // With few of the others' samples, what they were never seen to do may be usual.
        (is_sure && scale <= 4.0 && timed.is_none_or(|it| it == suspect.reason)).then_some((
            suspect,
            score.frame,
            excess,
        ))
    });
    let all = Vec::from_iter(all);
    let best = all.iter().max_by(|one, other| one.2.total_cmp(&other.2));
    let explained = best.filter(|best| best.2 * ns_per_sample >= late_ns * EXPLAINED);
    let reason = timed.or(explained.map(|best| best.0.reason))?;
    let dominant = all
        .iter()
        .filter(|it| it.0.reason == reason && best.is_some_and(|best| it.2 >= best.2 * DOMINANT));
    let deepest = dominant.filter_map(|(suspect, frame, _)| Some((frame.as_ref()?, suspect.line)));
    let deepest = deepest.max_by_key(|((depth, _), line)| (*depth, line.is_some()));
    Some((
        reason,
        deepest.map(|((_, frame), line)| StackFrame { line, ..StackFrame::new(frame, true) }),
    ))
}

/// What the busy ones among a loader's workers do most.
fn of_workers(workers: &Side) -> Option<(String, StackGroup)> {
    let is_busy = |stack: &Stack, _| {
        let first = stack.iter().position(|frame| frame.is_loader_worker()).unwrap_or(0);
        stack[first..]
            .iter()
            .any(|frame| frame.path().ends_with("torch/utils/data/_utils/fetch.py"))
    };
    let group = StackGroup { workers: true, ..workers.commonest(is_busy)? };
    let place = group.frames.iter().find(|frame| frame.own)?;
    let tally = frames::tally(workers.samples.iter().copied());
    let is_there = |stack: &Stack| {
        frames::own_frames(stack).next_back().is_some_and(|it| StackFrame::new(it, true) == *place)
    };
    let (stack, activity, _) = tally.into_iter().find(|(stack, ..)| is_there(stack))?;
    Some((
        format!(
            "Its loader's workers are {} in {place}.",
            frames::reason(activity, stack)?.doing()
        ),
        group,
    ))
}

/// Absent if the ranks' stacks were not sampled.
pub fn explain(case: &Case, late: &[&LateRank]) -> Option<Explanation> {
    let [mut own, mut others, mut workers]: [Side; 3] = Default::default();
    let (start, mut late_ns) = (case.evidence.calls.start, 0.0);
    for LateRank { pid, approaches, .. } in late {
        let (approaches, sampled) = (longest(approaches), case.evidence.sampled.get(pid)?);
        late_ns += approaches.iter().map(|it| it.late_ns as f64).sum::<f64>();
        own.add((*pid, sampled), start, &approaches);
        workers_of(case.report, *pid).for_each(|worker| workers.add(worker, start, &approaches));
        let rest = ranks(case.job).filter(|(_, (_, other))| !std::ptr::eq(*other, sampled));
        for (report, other) in rest.clone().step_by(rest.count() / MAX_OTHERS + 1) {
            others.add(other, report.evidence.calls.start, &approaches);
        }
    }
    let usual_ns = others.collections.1 as f64 * own.span_ns as f64 / others.span_ns.max(1) as f64;
    let timed = (own.collections.1 as f64 - usual_ns > late_ns / 2.0).then_some(Reason::Gc);
    let found = stands_out(&own, &others, late_ns, timed).filter(|_| !late[0].is_gpu);
    let (reason, place) = found.map_or((None, None), |(reason, place)| (Some(reason), place));
    let is_the_reason = |stack: &Stack, activity| {
        let is_there = |place: &StackFrame| {
            frames::own_frames(stack).any(|it| {
                it.function == place.function && place.line.is_none_or(|line| it.line == Some(line))
            })
        };
        reason.is_none()
            || frames::reason(activity, stack) == reason && place.as_ref().is_none_or(is_there)
    };
    let mut sentences = Vec::from_iter(reason.map(|reason| match &place {
        Some(place) => format!("It is {}, in {place}.", reason.doing()),
        None => format!("It is {}.", reason.doing()),
    }));
    if let (Some(Reason::Gc), (count @ 1.., ns)) = (reason, own.collections) {
        sentences.push(format!(
            "{} took {} on its way to them.",
            counted(count, "timed collection"),
            time(ns)
        ));
    }
    let (of_workers, workers) =
        of_workers(&workers).filter(|_| reason == Some(Reason::DataLoader)).unzip();
    sentences.extend(of_workers);
    let stacks = [own.commonest(is_the_reason), workers, others.commonest(|_, _| true)];
    let profiles = [&own, &others]
        .map(|side| side.groups(|_, _| true, |whole| whole).take(MAX_PROFILED).collect());
    Some(Explanation {
        reason,
        place,
        sentences,
        stacks: stacks.into_iter().flatten().collect(),
        profiles,
    })
}

/// What to change in the job.
pub fn advice(reason: Reason, place: Option<&StackFrame>) -> Option<String> {
    let place = place.map_or_else(|| "this".to_owned(), |place| format!("what {place} does"));
    Some(match reason {
        Reason::Gc => "call `gc.freeze()` after start-up, or `gc.disable()`, and then `gc.collect()` on all ranks at the same step".to_owned(),
        Reason::DataLoader => "give the DataLoader a larger num_workers or prefetch_factor, or make its samples quicker to read".to_owned(),
        Reason::Io => format!("move {place} to a background thread, or to a faster disk"),
        Reason::Sleep => "take that sleep out of the step, or have all ranks sleep at once".to_owned(),
        Reason::Lock => "keep the thread that holds it, or Python's GIL, out of the step's way".to_owned(),
        Reason::Compute => format!("share {place} evenly among the ranks, or move it out of the step"),
        Reason::Stopped => "end the debugger, profiler or script that stops it".to_owned(),
        Reason::Gpu => return None,
    })
}
