//! Where each rank stood when the trace ended, and for how long it had.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use commprobe_report::{Report, Sample, Sampled};
use commprobe_trace::{Backend, Communicator, Pid};

use crate::traced::frames::{self, Inside};
use crate::{Reason, StackFrame, StackGroup};

/// A process without a sample for this long is no longer sampled, and a thread has ended.
const STALE_NS: u64 = 1_500_000_000;
/// Its probes must have seen nothing for this long.
const COUNTED_NS: u64 = 400_000_000;

#[derive(Clone)]
pub struct Party<'a> {
    pub trace: usize,
    pub pid: Pid,
    pub rank: Option<u32>,
    pub sampled: &'a Sampled,
    pub communicators: Vec<Communicator>,
    pub inside: Option<Inside>,
    pub still_ns: u64,
    /// It was seen to make progress before.
    pub has_moved: bool,
    /// Any call of its would have been seen.
    pub is_counted: bool,
    /// The thread that waits, or else its main thread, has not run.
    pub is_frozen: bool,
    /// Its main thread's, since it last made progress.
    samples: Vec<&'a Sample>,
}

/// The latest of a thread's samples, back to where it entered or left a call.
struct Run<'a> {
    inside: Option<Inside>,
    samples: Vec<&'a Sample>,
    /// The time of the sample before.
    since: Option<u64>,
}

impl<'a> Run<'a> {
    /// Where counts vouch for the standstill, a lone stack that could not be unwound ends no run.
    fn of(samples: &[&'a Sample], is_counted: bool) -> Option<Self> {
        let mut known = BTreeMap::new();
        let mut inside = |sample: &Sample| {
            let found = || frames::inside(&sample.stack).map(|(inside, _)| inside);
            known.entry(Arc::as_ptr(&sample.stack).addr()).or_insert_with(found).clone()
        };
        let last = inside(samples.last()?)
            .or_else(|| inside(samples.iter().nth_back(1).filter(|_| is_counted)?));
        let (mut run, mut odd) = (Self { inside: last, samples: Vec::new(), since: None }, None);
        for sample in samples.iter().rev() {
            if inside(sample) == run.inside {
                run.samples.push(sample);
                odd = None;
            } else if odd.replace(sample.at).is_some() || !is_counted || inside(sample).is_some() {
                run.since = Some(sample.at);
                break;
            }
        }
        Some(run)
    }
}

fn parties_of<'a>(
    trace: usize,
    report: &'a Report,
    pid: Pid,
    sampled: &'a Sampled,
) -> Option<Vec<Party<'a>>> {
    // Sampling outlasts the sources that see progress, and that time is no standstill.
    let end = sampled.samples.last()?.at.min(report.capture.duration_ns);
    let member = report.evidence.members.get(&pid);
    let has_ended = member.is_some_and(|it| it.ending.is_some());
    (!has_ended && end.saturating_add(STALE_NS) >= report.capture.duration_ns).then_some(())?;
    let progress_at = sampled.progress_at.max(member.and_then(|it| it.last_transfer));
    let is_counted = !sampled.communicators.is_empty()
        || sampled.counted_since.is_some_and(|since| end.saturating_sub(since) >= COUNTED_NS);
    let mut threads = BTreeMap::<_, Vec<_>>::new();
    let first = sampled.samples.partition_point(|sample| Some(sample.at) < progress_at);
    let main = sampled.of_thread(pid.main_thread()).next_back()?;
    sampled.samples[first..].iter().for_each(|it| threads.entry(it.tid).or_default().push(it));
    let main = Run::of(&threads.remove(&pid.main_thread()).unwrap_or(vec![main]), is_counted)?;
    if main.samples.iter().take(1).any(|it| it.stack.iter().any(|frame| frame.is_loader_worker())) {
        return None;
    }
    let mut seats = BTreeMap::<_, Vec<_>>::new();
    sampled
        .communicators
        .iter()
        .for_each(|it| seats.entry((it.ranks, it.hash)).or_default().push(*it));
    let threaded = seats.into_values().next_back().filter(|seats| seats.len() > 1);
    // A framework's own threads wait for the GPU at any time.
    let counts = |inside: &Inside| inside.backend != Backend::Nccl || threaded.is_some();
    let threads =
        threads.values().filter(|all| all.last().is_some_and(|it| it.at + STALE_NS >= end));
    let runs = threads.filter_map(|all| Run::of(all, is_counted));
    let (waiting, working): (Vec<_>, Vec<_>) =
        runs.partition(|run| run.inside.as_ref().is_some_and(counts));
    let party = |lead: &Run<'a>, shown: &Run<'a>| {
        let moved_at = progress_at.max(lead.since).max(main.since);
        Party {
            trace,
            pid,
            rank: sampled.rank,
            sampled,
            communicators: sampled.communicators.clone(),
            inside: lead.inside.clone(),
            still_ns: end.saturating_sub(moved_at.unwrap_or(sampled.samples[0].at)),
            has_moved: moved_at.is_some(),
            is_counted,
            is_frozen: lead.samples.len() > 1
                && lead.samples.iter().rev().skip(1).all(|it| !it.has_run),
            samples: shown.samples.clone(),
        }
    };
    let Some(mut seats) = threaded.clone() else {
        let lead = waiting.iter().min_by_key(|run| run.since).filter(|_| main.inside.is_none());
        return Some(vec![party(lead.unwrap_or(&main), &main)]);
    };
    // Nothing tells which thread is which rank. Those that are furthest on are the ones that wait.
    seats.sort_by_key(|seat| Reverse(seat.enqueued.iter().map(|it| u128::from(*it)).sum::<u128>()));
    let is_users = |run: &&Run| {
        run.samples.iter().take(1).any(|it| frames::own_frames(&it.stack).next().is_some())
    };
    let runs = [&main].into_iter().filter(|run| run.inside.is_some()).chain(&waiting);
    let runs = runs.chain(working.iter().filter(is_users)).chain(std::iter::repeat(&main));
    let each = seats.into_iter().zip(runs);
    Some(
        each.map(|(seat, run)| Party {
            rank: Some(seat.rank),
            communicators: vec![seat],
            ..party(run, run)
        })
        .collect(),
    )
}

/// The job's ranks, without their launchers and helpers.
pub fn of(job: &[Report]) -> Vec<Party<'_>> {
    let each = job.iter().enumerate().flat_map(|(trace, report)| {
        let sampled = report.evidence.sampled.iter();
        sampled.filter_map(move |(pid, sampled)| parties_of(trace, report, *pid, sampled)).flatten()
    });
    let mut all = Vec::from_iter(each);
    let communicates = |it: &Party| it.inside.is_some() || !it.communicators.is_empty();
    // Without a launcher's numbers, the ranks are known only as each other's siblings.
    let unnumbered = all.iter().filter(|it| it.rank.is_none() && communicates(it));
    let parents = BTreeSet::from_iter(unnumbered.map(|it| (it.trace, it.sampled.parent)));
    all.retain(|it| it.rank.is_some() || parents.contains(&(it.trace, it.sampled.parent)));
    // A rank's number passes to its helpers.
    all.sort_by_key(|it| (it.rank, !communicates(it), it.sampled.last_call.is_none(), it.pid));
    all.dedup_by(|one, other| one.rank.is_some() && one.rank == other.rank);
    let size = all.iter().flat_map(|it| &it.communicators).map(|it| it.ranks).max();
    let largest = all.iter().flat_map(|it| &it.communicators).filter(|it| Some(it.ranks) == size);
    if let [world] = Vec::from_iter(BTreeSet::from_iter(largest.map(|it| it.hash)))[..] {
        for party in &mut all {
            party.rank = party.rank.or(party
                .communicators
                .iter()
                .find(|it| it.hash == world)
                .map(|it| it.rank));
        }
    }
    all
}

impl Party<'_> {
    pub fn is_in_collective(&self) -> bool {
        self.inside
            .as_ref()
            .is_some_and(|it| it.operation.is_collective() || it.backend == Backend::Nccl)
    }

    /// How many ranks the job has, as far as this one knows.
    pub fn job_size(&self) -> Option<u32> {
        self.communicators.iter().map(|it| it.ranks).chain(self.sampled.peers.ranks).max()
    }

    /// What most of its samples show.
    pub fn reason(&self) -> Option<Reason> {
        let mut counts = BTreeMap::<_, usize>::new();
        for (stack, activity, count) in frames::tally(self.samples.iter().copied()) {
            *counts.entry(frames::reason(activity, stack)).or_default() += count;
        }
        counts.into_iter().find(|(_, count)| 2 * count > self.samples.len())?.0
    }

    /// The commonest first, each without what lies inside the call that it waits in.
    pub fn stacks(&self) -> Vec<StackGroup> {
        let mut counts = BTreeMap::<_, usize>::new();
        for (stack, _, count) in frames::tally(self.samples.iter().copied()) {
            *counts.entry(frames::up_to_call(stack)).or_default() += count;
        }
        let mut all = Vec::from_iter(counts);
        all.sort_by_key(|(_, count)| Reverse(*count));
        let each = all.into_iter().map(|(stack, count)| StackGroup {
            inside: self.inside.as_ref().map(|inside| inside.name.clone()),
            ..frames::group(
                Vec::from_iter(self.rank),
                count as f64 / self.samples.len() as f64,
                stack,
            )
        });
        each.collect()
    }

    /// The user's innermost frame.
    pub fn place(&self) -> Option<StackFrame> {
        self.stacks().into_iter().next()?.frames.into_iter().find(|frame| frame.own)
    }
}
