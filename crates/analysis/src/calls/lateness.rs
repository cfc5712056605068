//! Who came last to each collective, what that cost, and whether it is more than ordinary skew.

use std::cmp::Reverse;
use std::collections::{BTreeMap, BTreeSet};

use commprobe_report::{CallEvidence, Delays, LateApproach, LateRank, Pattern, add};
use commprobe_trace::{Backend, Timestamp};

use super::{Call, Caller, FIRST_CALLS, Kind, enqueues};
use crate::impact::lateness::Lengths;

const MAX_KINDS: usize = 64;
const MAX_APPROACHES: usize = 1024;
/// Waking a thread takes about this long.
const SMALLEST_NS: u64 = 20_000;
/// With ranks unseen, the calls may be of different collectives, so the gap must be this many
/// times the exits' skew.
const CONVINCING: u64 = 4;
/// A pause is this many times the median gap of its kind, and at least so long.
const UNUSUAL: u64 = 8;
const SHORTEST_PAUSE_NS: u64 = 500_000;
/// Last this many standard deviations more often than by chance.
const DEVIATIONS: f64 = 3.0;
/// The least shares of the job's time. Equal work takes two cores times that differ by a few per cent.
const STEADY_SHARE: f64 = 0.08;
const PAUSES_SHARE: f64 = 0.06;
const IN_TURN_SHARE: f64 = 0.25;
const FEWEST_PAUSES: u64 = 2;
const FEWEST_COLLECTIVES: u64 = 8;

/// One rank's record in the collectives of one kind.
#[derive(Default)]
struct Attendance {
    /// How often it would have been last by chance.
    chance: f64,
    /// The collectives that any rank delayed, and how many of those would be its own by chance.
    delayed: (u64, f64),
    /// The count and the sum of its delays, by the power of two of the pause in each.
    delays: BTreeMap<u32, (u64, u64)>,
}

impl Attendance {
    fn at_least(&self, ns: u64) -> (u64, u64) {
        sum(self.delays.range(ns.max(1).ilog2()..).map(|(_, bucket)| *bucket))
    }

    fn is_steady(&self) -> bool {
        let (count, (delayed, chance)) = (self.at_least(0).0 as f64, self.delayed);
        let variance = chance * (1.0 - chance / delayed as f64);
        count > chance + DEVIATIONS * variance.sqrt() && count >= self.chance / 2.0
    }
}

fn sum(all: impl Iterator<Item = (u64, u64)>) -> (u64, u64) {
    all.fold((0, 0), |sum, more| (sum.0 + more.0, sum.1.saturating_add(more.1)))
}

#[derive(Default)]
struct Record {
    collectives: u64,
    /// Without its first collectives, for which ranks wait as they start up.
    span_ns: u64,
    waited_in_span_ns: u64,
    last_left: Timestamp,
    /// How long after the first rank it left its last collective.
    lag_ns: u64,
    waits: Waits,
    /// It was last for this long too, with an excuse.
    excused_ns: u64,
    on_gpu_ns: u64,
    counted_to: Timestamp,
    longest: (u64, Timestamp),
    waiters: BTreeSet<u32>,
    kinds: BTreeMap<Kind, Attendance>,
    approaches: Vec<LateApproach>,
}

#[derive(Clone, Copy, Default)]
pub struct Waits {
    pub waited_ns: u64,
    pub late_ns: u64,
}

#[derive(Default)]
pub struct Lateness {
    records: BTreeMap<Caller, Record>,
    /// Between the last rank's arrival and the one before.
    gaps: BTreeMap<Kind, Lengths>,
    whole_collectives: u64,
}

/// What the calls say of their callers.
pub struct Judged {
    pub waits: BTreeMap<Caller, Waits>,
    /// Each with the beginning of its longest delay.
    late: Vec<(Caller, LateRank, Timestamp)>,
    seen: BTreeSet<Caller>,
    span_ns: u64,
    most_waited_ns: u64,
    has_all_ranks: bool,
}

impl Judged {
    /// For one trace, which began at `start`.
    pub fn evidence(&self, trace: usize, start: Timestamp) -> CallEvidence {
        let late =
            self.late.iter().filter(|late| late.0.trace == trace).map(|(_, late, at)| LateRank {
                delays: Delays { longest_at: at.since(start), ..late.delays },
                ..late.clone()
            });
        CallEvidence {
            late: late.collect(),
            judged: self.seen.iter().filter(|it| it.trace == trace).map(|it| it.pid).collect(),
            span_ns: self.span_ns,
            has_all_ranks: self.has_all_ranks,
            most_waited_ns: self.most_waited_ns,
            start,
        }
    }
}

/// For how long the others waited for the last one. It holds without a common clock.
fn kept_waiting(others: &[Call], last: &Call, is_whole: bool) -> Option<u64> {
    let before = others.last()?;
    let (gap, skew) = (last.arrived.since(before.arrived), last.left.0.abs_diff(before.left.0));
    // If it waited long itself, an unseen rank may have come later still.
    let is_sure = match is_whole {
        true => gap > skew,
        false => gap / CONVINCING > skew && gap > last.inside_ns(),
    };
    // A process that works on is blocked only at the end of its call, and the transfer comes last.
    let blocked_ns = others.iter().map(|call| call.blocked_ns).max()?;
    let blocked_ns = blocked_ns.saturating_sub(last.inside_ns());
    is_sure.then(|| gap.min(before.inside_ns().saturating_sub(last.inside_ns())).min(blocked_ns))
}

/// Every collective queues behind its GPU's work. A late host's does so for no longer than the
/// others', and is enqueued after the one before has ended.
fn was_enqueued_in_time(last: &Call, others: &[Call], late_ns: u64) -> bool {
    let usual_ns = others.last().map_or(0, |before| before.approach.queued_ns);
    last.approach.queued_ns >= last.approach.ns
        || last.approach.queued_ns.saturating_sub(usual_ns) > late_ns / 2
}

impl Lateness {
    /// Takes the calls of one collective, and tells whether they could be judged.
    pub fn add(&mut self, calls: &mut [Call]) -> bool {
        calls.sort_by_key(|call| call.arrived);
        let [.., before, last] = *calls else { return false };
        if enqueues::may_be_misplaced(&calls[0], calls) {
            return false;
        }
        let (others, ranks) = (&calls[..calls.len() - 1], calls.len() as u32);
        let is_whole = calls.iter().filter_map(|call| call.ranks).max() == Some(ranks);
        self.whole_collectives += u64::from(is_whole);
        let has_room = self.gaps.len() < MAX_KINDS || self.gaps.contains_key(&last.kind);
        let kind = if has_room {
            last.kind
        } else {
            Kind { bytes: None, communicator: None, ..last.kind }
        };
        self.gaps.entry(kind).or_default().add(last.arrived.since(before.arrived));
        let delay_ns = kept_waiting(others, &last, is_whole).filter(|ns| *ns >= SMALLEST_NS);
        if let Some(ns) = delay_ns {
            self.records.entry(last.caller).or_default().came_last(kind, ns, &last, others);
        }
        let first_exit = calls.iter().map(|call| call.left).min().unwrap_or(last.left);
        for call in &*calls {
            let record = self.records.entry(call.caller).or_default();
            let attendance = record.kinds.entry(kind).or_default();
            attendance.chance += 1.0 / f64::from(ranks);
            if delay_ns.is_some() {
                attendance.delayed.0 += 1;
                attendance.delayed.1 += 1.0 / f64::from(ranks);
            }
            record.collectives += 1;
            // Calls may overlap, and their time counts once.
            let (left, waiting_from) = (record.last_left, call.arrived.max(record.last_left));
            let waited_ns = last.arrived.since(waiting_from).min(call.blocked_ns);
            add(&mut record.waits.waited_ns, waited_ns);
            if record.collectives > FIRST_CALLS {
                add(
                    &mut record.span_ns,
                    call.left.since((call.arrived - call.approach.ns).max(left)),
                );
                add(&mut record.waited_in_span_ns, waited_ns);
            }
            (record.last_left, record.lag_ns) = (left.max(call.left), call.left.since(first_exit));
        }
        true
    }

    /// The count and the sum of the delays that stand out, and how.
    fn unusual(&self, record: &Record) -> [(Pattern, (u64, u64)); 2] {
        let (steady, others): (Vec<_>, Vec<_>) =
            record.kinds.iter().partition(|(_, it)| it.is_steady());
        let pauses = others.into_iter().map(|(kind, attendance)| {
            let usual = self.gaps.get(kind).and_then(Lengths::median).unwrap_or(0);
            attendance.at_least(SHORTEST_PAUSE_NS.max(usual.saturating_mul(UNUSUAL)))
        });
        let steady = steady.into_iter().map(|(_, attendance)| attendance.at_least(0));
        [(Pattern::Steady, sum(steady)), (Pattern::Pauses, sum(pauses))]
    }

    pub fn judged(&self) -> Judged {
        let span_ns = self.records.values().map(|record| record.span_ns).max().unwrap_or(0);
        let share = |ns: u64| ns as f64 / span_ns.max(1) as f64;
        let seen = || self.records.iter().filter(|(_, it)| it.collectives >= FEWEST_COLLECTIVES);
        // Where it mostly had no CPU, the scheduler's finding stands.
        let suspects = || seen().filter(|(_, it)| it.waits.late_ns > it.excused_ns);
        let all_ns = suspects().map(|(_, it)| it.waits.late_ns).fold(0, u64::saturating_add);
        let mut late = Vec::from_iter(suspects().map(|(caller, record)| {
            let [steady, pauses] = self.unusual(record);
            let pattern = if steady.1.1 > pauses.1.1 { steady.0 } else { pauses.0 };
            (*caller, record, pattern, sum([steady.1, pauses.1].into_iter()))
        }));
        let paused = sum(late.iter().filter(|it| it.2 == Pattern::Pauses).map(|it| it.3));
        late.retain(|(.., pattern, (_, ns))| match pattern {
            Pattern::Steady => share(*ns) >= STEADY_SHARE,
            _ => paused.0 >= FEWEST_PAUSES && share(paused.1) >= PAUSES_SHARE && *ns > 0,
        });
        if late.is_empty() && share(all_ns) >= IN_TURN_SHARE {
            late.extend(suspects().map(|(caller, record)| {
                (
                    *caller,
                    record,
                    Pattern::Pauses,
                    sum(record.kinds.values().map(|it| it.at_least(0))),
                )
            }));
        }
        let most = late.iter().map(|it| it.3.1).max().unwrap_or(0);
        let late = late.into_iter().filter(|it| it.3.1 >= most / 3);
        let late = late.map(|(caller, record, pattern, (count, total_ns))| {
            let late = LateRank {
                pid: caller.pid,
                rank: caller.rank,
                pattern,
                delays: Delays { count, total_ns, longest_ns: record.longest.0, longest_at: 0 },
                collectives: record.collectives,
                is_gpu: record.on_gpu_ns > record.waits.late_ns / 2,
                waiters: record.waiters.clone(),
                approaches: record.approaches.clone(),
            };
            (caller, late, record.longest.1)
        });
        Judged {
            waits: self.records.iter().map(|(caller, record)| (*caller, record.waits)).collect(),
            late: late.collect(),
            seen: seen().map(|(caller, _)| *caller).collect(),
            span_ns,
            most_waited_ns: self.records.values().map(|it| it.waited_in_span_ns).max().unwrap_or(0),
            has_all_ranks: self.whole_collectives >= FEWEST_COLLECTIVES,
        }
    }
}

impl Record {
    fn came_last(&mut self, kind: Kind, waited_ns: u64, call: &Call, others: &[Call]) {
        let own_ns = waited_ns.saturating_sub(self.lag_ns).min(call.approach.ns);
        let own_ns = own_ns.min(call.arrived.since(self.counted_to));
        // What held up the rank before it as well made no gap. NCCL's threads also wait while idle.
        let before = others.last().filter(|_| kind.backend != Backend::Nccl);
        let shared_ns = before.map_or(0, |before| before.approach.stalled_ns);
        let stalled_ns = call.approach.stalled_ns.saturating_sub(shared_ns);
        let ns = own_ns.saturating_sub(stalled_ns).saturating_sub(call.approach.elsewhere_ns);
        add(&mut self.excused_ns, own_ns - ns);
        if ns < SMALLEST_NS {
            return;
        }
        if self.approaches.len() == MAX_APPROACHES {
            self.approaches.sort_by_key(|approach| Reverse(approach.late_ns));
            self.approaches.truncate(MAX_APPROACHES / 4 * 3);
        }
        let from = self.counted_to.max(call.arrived - call.approach.ns);
        self.approaches.push(LateApproach { from, to: call.arrived, late_ns: ns });
        self.counted_to = call.arrived;
        add(&mut self.waits.late_ns, ns);
        add(&mut self.on_gpu_ns, if was_enqueued_in_time(call, others, ns) { ns } else { 0 });
        self.longest = self.longest.max((ns, call.arrived - ns));
        if self.waiters.len() < others.len() {
            self.waiters.extend(others.iter().filter_map(|call| call.caller.rank));
        }
        // Gloo's loop may spin for a whole time slice, which is no pause of the rank's.
        let pause_ns = ns.saturating_sub(call.approach.main_behind_own_ns).max(1);
        let delays = &mut self.kinds.entry(kind).or_default().delays;
        let bucket = delays.entry(pause_ns.ilog2()).or_default();
        *bucket = (bucket.0 + 1, bucket.1.saturating_add(ns));
    }
}
