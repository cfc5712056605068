//! Each rank's part in each collective: when it arrived, and when it left.
//! `docs/internals/late-ranks.md` gives the rules.

mod enqueues;
mod gpu_clock;
mod lateness;
mod matching;
mod nccl;
mod repetition;

use std::collections::{BTreeMap, VecDeque};

use commprobe_report::{Tally, add};
use commprobe_trace::{Backend, CallBegin, Event, Operation, Pid, Tid, Timestamp};
use rustc_hash::FxHashMap;

use self::enqueues::Rounds;
pub use self::lateness::{Judged, Waits};
pub use self::matching::Matcher;
use self::nccl::NcclCalls;
use self::repetition::Repetition;
use crate::threads::Threads;
use crate::threads::state::RunState;

const MAX_CALLERS: usize = 1 << 12;
const MAX_THREADS: usize = 1 << 15;
/// Further sizes are counted as unknown.
const MAX_KINDS: usize = 256;
/// Ranks start up at their own pace, so the first calls show no fault.
const FIRST_CALLS: u64 = 2;
/// An idle proxy yields, and that delays nothing. One that has work gets to it within this time.
const PROMPT_NS: u64 = 500_000;

/// A rank. One process may have several.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Caller {
    pub rank: Option<u32>,
    pub pid: Pid,
    /// The place of its trace among several.
    pub trace: usize,
}

/// Calls that may be parts of one collective.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Kind {
    pub backend: Backend,
    pub operation: Operation,
    pub bytes: Option<u64>,
    /// NCCL's hash of it.
    pub communicator: Option<u64>,
}

impl Kind {
    fn of(CallBegin { backend, operation, bytes, .. }: CallBegin) -> Self {
        Self { backend, operation, bytes, communicator: None }
    }
}

/// One that no rank can leave before the last has arrived.
#[derive(Clone, Copy, Debug)]
pub struct Call {
    pub caller: Caller,
    pub kind: Kind,
    pub sequence: Option<u32>,
    /// How many ranks take part, or more.
    pub ranks: Option<u32>,
    pub arrived: Timestamp,
    pub left: Timestamp,
    /// Both are then too late by the least delay with which its proxy has seen a kernel.
    pub is_timed_by_gpu: bool,
    /// The part of its time inside in which its process did not work on meanwhile.
    pub blocked_ns: u64,
    pub approach: Approach,
}

/// What a rank did on its way to a call.
#[derive(Clone, Copy, Debug, Default)]
pub struct Approach {
    /// Since it last left a call that had blocked it. Zero if that is not known.
    pub ns: u64,
    /// The parts of that in which its threads waited for a CPU, and in other calls.
    pub stalled_ns: u64,
    pub elsewhere_ns: u64,
    /// How long its main thread waited behind the process's other threads.
    pub main_behind_own_ns: u64,
    /// How long before its arrival the host had enqueued it for the GPU.
    pub queued_ns: u64,
}

impl Call {
    pub fn inside_ns(&self) -> u64 {
        self.left.since(self.arrived)
    }
}

/// The time for which a process's threads have waited for a CPU.
#[derive(Clone, Copy, Default)]
struct Stalls {
    total_ns: u64,
    /// The part of that behind its own threads.
    own_ns: u64,
    main_behind_own_ns: u64,
    /// The end and the length of the latest long wait that began with a yield.
    after_yield: (Timestamp, u64),
}

impl Stalls {
    /// Gloo's and MPI's helper threads wait for their own process whenever it works.
    fn by_others(self) -> Self {
        Self { total_ns: self.total_ns.saturating_sub(self.own_ns), ..self }
    }
}

#[derive(Default)]
pub struct Participant {
    pub calls: u64,
    pub repetition: Repetition,
    /// The time in calls that are unequal by design.
    pub unjudged_ns: u64,
    /// With its size. Absent if that is unknown, or a later call may have been missed.
    pub last_call: Option<(Operation, u64)>,
    synchronised: u64,
    /// When it last left a call that had blocked it, and its process's stalls up to then.
    freed: Option<(Timestamp, Stalls)>,
    /// Its time in other calls since then.
    elsewhere_ns: u64,
}

impl Participant {
    fn approach(&self, now: Timestamp, stalls: Stalls) -> Approach {
        let Some((freed, then)) = self.freed.filter(|_| self.synchronised >= FIRST_CALLS) else {
            return Approach::default();
        };
        let (resumed, yielded_ns) = stalls.after_yield;
        let yielded_ns = if now.since(resumed) <= PROMPT_NS { yielded_ns } else { 0 };
        Approach {
            ns: now.since(freed),
            stalled_ns: stalls.total_ns.saturating_sub(then.total_ns).saturating_add(yielded_ns),
            elsewhere_ns: self.elsewhere_ns,
            main_behind_own_ns: stalls.main_behind_own_ns.saturating_sub(then.main_behind_own_ns),
            queued_ns: 0,
        }
    }

    fn free(&mut self, now: Timestamp, stalls: Stalls) {
        (self.freed, self.elsewhere_ns) = (Some((now, stalls)), 0);
    }
}

#[derive(Default)]
pub struct Totals {
    pub calls: u64,
    /// Of those that were timed.
    pub time: Tally,
}

/// A thread's call to Gloo or MPI.
struct Open {
    caller: Caller,
    begin: CallBegin,
    /// It is the wait for a collective that was counted as it was started.
    is_counted: bool,
    arrived: Timestamp,
    approach: Approach,
    /// How long its process's main thread had slept by then, if it is another thread.
    main_asleep_ns: Option<u64>,
}

#[derive(Default)]
pub struct Calls {
    pub participants: BTreeMap<Caller, Participant>,
    pub kinds: BTreeMap<(Backend, Operation, Option<u64>), Totals>,
    /// The job's progress: the collectives that its ranks have called.
    pub collectives: u64,
    /// The calls that a uprobe saw.
    pub probed: u64,
    /// The probes were off for a part of the time.
    pub is_sampled: bool,
    pub matcher: Matcher,
    is_unwatched: bool,
    stalls: FxHashMap<Pid, Stalls>,
    open: FxHashMap<Tid, Open>,
    /// The first collective that each thread has started without blocking, since it last waited.
    started: FxHashMap<Tid, CallBegin>,
    nccl: NcclCalls,
    rounds: FxHashMap<Pid, Rounds>,
    done: VecDeque<Call>,
}

fn main_asleep_ns(threads: &mut Threads, pid: Pid, event: &Event) -> Option<u64> {
    let main = threads.get(pid.main_thread()).filter(|main| main.tid != event.tid)?;
    match main.state {
        RunState::Unknown | RunState::Gone => None,
        RunState::Asleep { since } => Some(main.asleep_ns.saturating_add(event.time.since(since))),
        _ => Some(main.asleep_ns),
    }
}

impl Calls {
    fn participant(&mut self, caller: Caller) -> Option<(&mut Participant, Stalls)> {
        if self.participants.len() == MAX_CALLERS && !self.participants.contains_key(&caller) {
            return None;
        }
        Some((
            self.participants.entry(caller).or_default(),
            *self.stalls.entry(caller.pid).or_default(),
        ))
    }

    /// Comes before the scheduler gives the thread its CPU.
    #[inline]
    pub fn resume(&mut self, switch: &Event, tid: Tid, threads: &mut Threads) {
        if !self.stalls.is_empty()
            && let (now, previous) = (switch.time, threads.get(switch.tid).and_then(|it| it.pid))
            && let Some(thread) = threads.get(tid)
            && let RunState::Waiting(wait) = thread.state
            && let Some(stalls) = thread.pid.and_then(|pid| self.stalls.get_mut(&pid))
        {
            let (ns, (resumed, longest_ns)) = (now.since(wait.since), stalls.after_yield);
            if !thread.losses.has_yielded {
                add(&mut stalls.total_ns, ns);
                if previous == thread.pid {
                    let is_main = previous.is_some_and(|pid| pid.main_thread() == tid);
                    add(&mut stalls.own_ns, ns);
                    add(&mut stalls.main_behind_own_ns, if is_main { ns } else { 0 });
                }
            } else if ns > longest_ns || now.since(resumed) > PROMPT_NS {
                stalls.after_yield = (now, ns);
            }
        }
    }

    pub fn begin(
        &mut self,
        event: &Event,
        caller: Caller,
        begin: CallBegin,
        threads: &mut Threads,
    ) {
        if self.is_unwatched || self.open.len() + self.started.len() >= MAX_THREADS {
            return;
        }
        self.probed += 1;
        if begin.only_starts {
            self.count(caller, Kind::of(begin), event.time);
            match begin.backend {
                Backend::Nccl => self.begin_round(caller, Kind::of(begin), event.time),
                _ => _ = self.started.entry(event.tid).or_insert(begin),
            }
            return;
        }
        let started = (begin.operation == Operation::Wait).then(|| self.started.remove(&event.tid));
        let started = started.flatten().filter(|started| started.backend == begin.backend);
        let (begin, is_counted) = (started.unwrap_or(begin), started.is_some());
        if let Some((participant, stalls)) = self.participant(caller) {
            participant.last_call = begin.bytes.map(|bytes| (begin.operation, bytes));
            let (arrived, approach) =
                (event.time, participant.approach(event.time, stalls.by_others()));
            let main_asleep_ns = main_asleep_ns(threads, caller.pid, event);
            self.open.insert(
                event.tid,
                Open { caller, begin, is_counted, arrived, approach, main_asleep_ns },
            );
        }
    }

    pub fn end(&mut self, event: &Event, threads: &mut Threads) {
        let Some(open) = self.open.remove(&event.tid) else { return };
        let Open { caller, arrived, approach, .. } = open;
        let CallBegin { operation, ranks, .. } = open.begin;
        let (left, inside_ns) = (event.time, event.time.since(arrived));
        let asleep = open.main_asleep_ns.zip(main_asleep_ns(threads, caller.pid, event));
        let blocked_ns =
            asleep.map_or(inside_ns, |(before, now)| now.saturating_sub(before).min(inside_ns));
        let kind = Kind::of(open.begin);
        if !open.is_counted {
            self.count(caller, kind, arrived);
        }
        self.totals(kind).time.add(inside_ns);
        let Some((participant, stalls)) = self.participant(caller) else { return };
        if !operation.synchronises() {
            add(&mut participant.elsewhere_ns, blocked_ns);
            return add(&mut participant.unjudged_ns, blocked_ns);
        }
        participant.synchronised += 1;
        if blocked_ns >= inside_ns / 2 {
            participant.free(left, stalls.by_others());
        }
        self.done.push_back(Call {
            caller,
            kind,
            sequence: None,
            ranks,
            arrived,
            left,
            is_timed_by_gpu: false,
            blocked_ns,
            approach,
        });
    }

    fn count(&mut self, caller: Caller, kind: Kind, time: Timestamp) -> Option<()> {
        self.collectives += u64::from(kind.operation.is_collective());
        self.totals(kind).calls += 1;
        let (participant, _) = self.participant(caller)?;
        participant.calls += 1;
        if kind.backend == Backend::Nccl {
            participant.last_call = kind.bytes.map(|bytes| (kind.operation, bytes));
        }
        if kind.operation.synchronises() {
            participant.repetition.add(kind, time);
        }
        Some(())
    }

    fn totals(&mut self, Kind { backend, operation, bytes, .. }: Kind) -> &mut Totals {
        let has_room =
            self.kinds.len() < MAX_KINDS || self.kinds.contains_key(&(backend, operation, bytes));
        self.kinds.entry((backend, operation, bytes.filter(|_| has_room))).or_default()
    }

    /// Since when the thread has been in a call.
    pub fn inside_since(&self, tid: Tid) -> Option<Timestamp> {
        Some(self.open.get(&tid)?.arrived)
    }

    pub fn watch(&mut self, on: bool) {
        (self.is_unwatched, self.is_sampled) = (!on, true);
        self.gap();
    }

    /// Any number of calls may be missing here.
    pub fn gap(&mut self) {
        self.open.clear();
        self.started.clear();
        self.nccl = NcclCalls::default();
        self.forget_rounds();
        for participant in self.participants.values_mut() {
            (participant.freed, participant.repetition) = (None, Repetition::default());
            participant.last_call = None;
        }
    }

    /// Gives each call that has ended to the matcher, and then to the caller.
    pub fn next_call(&mut self) -> Option<Call> {
        self.done.pop_front().inspect(|call| self.matcher.add(*call))
    }
}
