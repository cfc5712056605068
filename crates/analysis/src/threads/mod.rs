//! What is known about each traced thread.

pub mod activity;
pub mod allowed;
pub mod intervals;
pub mod losses;
pub mod state;
pub mod timeline;

use std::collections::BTreeSet;

use commprobe_report::{Cause, Role, Tally, add};
use commprobe_trace::{Event, EventKind, Leave, Pid, Probe, Stage, Tid, Timestamp, UNKNOWN_CPU};
use rustc_hash::{FxHashMap, FxHashSet};

use self::activity::Work;
use self::allowed::Allowed;
use self::losses::Losses;
use self::state::RunState;
use self::timeline::{Stretch, Timeline};
use super::names::{CulpritId, Names};
use super::pairing::Queues;

/// A step that outlasts this many stretches of its thread is partly `unexplained`.
const MAX_STRETCHES: usize = 2048;
/// A thread with no role needs only enough to explain its first call.
const STRETCHES_KEPT_IN_CASE: usize = 16;
pub const MAX_LONG_LOSSES: usize = 1024;
/// A shorter loss is nothing that another host would notice.
const LONG_LOSS_NS: u64 = 8000;
const MAX_THREADS: usize = 1 << 15;
const MAX_CULPRITS: usize = 256;

/// Time taken, by who took it.
#[derive(Default)]
pub struct Culprits(pub FxHashMap<(CulpritId, Cause), Tally>);

impl Culprits {
    pub fn add(&mut self, culprit: CulpritId, cause: Cause, ns: u64) {
        if self.0.len() >= MAX_CULPRITS {
            let least = self.0.iter().min_by_key(|(_, tally)| tally.total_ns).map(|(key, _)| *key);
            self.0.retain(|key, _| Some(*key) != least);
        }
        self.0.entry((culprit, cause)).or_default().add(ns);
    }
}

/// How the wall time of a proxy's steps divides. Time in which steps overlap counts once.
#[derive(Clone, Copy, Default)]
pub struct Occupancy {
    pub first: Option<Timestamp>,
    pub frontier: Timestamp,
    /// The length of the stretches before `first`, each in a window of its own.
    pub earlier_ns: u64,
    pub alpha_ns: u64,
    pub bytes_ns: u64,
}

impl Occupancy {
    /// The time until its next step is not the proxy's waiting: nothing is known about it.
    pub fn pause(&mut self) {
        (self.earlier_ns, self.first) = (self.span_ns(), None);
    }

    pub fn span_ns(&self) -> u64 {
        self.earlier_ns.saturating_add(self.first.map_or(0, |first| self.frontier.since(first)))
    }
}

#[derive(Default)]
pub struct Calls {
    pub posts: u64,
    /// Calls stamped once: receives and profiler callbacks.
    pub points: u64,
    pub completions: u64,
    pub empty_polls: u64,
    /// Calls stamped at both ends: posts of a chain, and polls that found something.
    pub bracketed: u64,
    pub first: Timestamp,
    pub last: Timestamp,
    /// Its last post or completion.
    pub last_transfer: Timestamp,
    /// The windows in which it had one.
    pub busy_windows: u64,
    /// What the tap took to set itself up before its first call.
    pub setup_before_ns: u64,
}

/// What only some threads have.
#[derive(Default)]
pub struct ThreadPlacement {
    pub allowed: Allowed,
    pub work: Work,
}

#[derive(Default)]
pub struct Thread {
    pub tid: Tid,
    pub pid: Option<Pid>,
    pub role: Role,
    /// It has steps, though it has no role.
    pub uses_tcp: bool,
    pub state: RunState,
    pub timeline: Timeline,
    pub calls: Calls,
    pub occupancy: Occupancy,
    pub cpus: BTreeSet<u16>,
    last_cpu: Option<u16>,
    pub on_cpu_ns: u64,
    pub on_cpu_by_cpu: FxHashMap<u16, u64>,
    pub asleep_ns: u64,
    pub last_sleep: Option<(Timestamp, Timestamp)>,
    pub ended: Option<Timestamp>,
    pub losses: Losses,
    /// Since they were last taken.
    pub long_losses: Vec<Stretch>,
    pub last_woken: Timestamp,
    pub stalls: Tally,
    pub lost_ns: [u64; Cause::COUNT],
    pub culprits: Culprits,
    pub switches: [u64; Leave::ALL.len()],
    /// Counts by the CPUs left and entered.
    pub migrations: FxHashMap<(u16, u16), u64>,
    pub placement: Option<Box<ThreadPlacement>>,
}

impl Thread {
    #[inline]
    pub fn seen_on(&mut self, cpu: u16) {
        if self.last_cpu != Some(cpu) && cpu != UNKNOWN_CPU {
            self.last_cpu = Some(cpu);
            self.cpus.insert(cpu);
        }
    }

    /// Puts `stretch` on the timeline, and gives how much of it was new.
    pub fn mark(&mut self, stretch: Stretch) -> u64 {
        let capacity = if self.role == Role::Other && !self.uses_tcp {
            STRETCHES_KEPT_IN_CASE
        } else {
            MAX_STRETCHES
        };
        self.timeline.fill(stretch, capacity)
    }

    /// Books time in which the thread had work to do, and could not.
    pub fn lose(&mut self, stretch: Stretch) {
        let ns = self.mark(stretch);
        add(&mut self.lost_ns[stretch.cause as usize], ns);
        let is_long = ns >= LONG_LOSS_NS && self.role != Role::Other;
        if is_long && self.long_losses.len() < MAX_LONG_LOSSES {
            self.long_losses.push(Stretch { start: stretch.end - ns, ..stretch });
        }
        if ns > 0 {
            self.losses.add(stretch, ns, self.last_cpu, self.on_cpu_ns);
            stretch
                .culprit
                .into_iter()
                .for_each(|culprit| self.culprits.add(culprit, stretch.cause, ns));
        }
    }

    pub fn set_up(&mut self, start: Timestamp, end: Timestamp) {
        let stretch = Stretch { start, end, cause: Cause::Tracer, culprit: None };
        if self.calls.first == Timestamp::NEVER {
            let ns = self.mark(stretch);
            add(&mut self.calls.setup_before_ns, ns);
        } else {
            self.lose(stretch);
        }
    }

    pub fn ran(&mut self, ns: u64) {
        add(&mut self.on_cpu_ns, ns);
        self.last_cpu
            .into_iter()
            .for_each(|cpu| add(self.on_cpu_by_cpu.entry(cpu).or_default(), ns));
    }

    pub fn slept(&mut self, start: Timestamp, end: Timestamp) {
        let ns = self.mark(Stretch { start, end, cause: Cause::Wakeup, culprit: None });
        add(&mut self.asleep_ns, ns);
        self.last_sleep = Some((start, end));
    }

    /// How much of `start..end` was taken from it. Sleeping is its own doing.
    pub fn stalled_between(&self, start: Timestamp, end: Timestamp) -> u64 {
        let mut ns = 0;
        self.timeline.overlaps(start, end, |stretch| {
            ns += if stretch.cause == Cause::Wakeup { 0 } else { stretch.end.since(stretch.start) };
        });
        ns
    }

    #[inline]
    pub fn count_call(&mut self, event: &Event, names: &Names) {
        self.seen_on(event.cpu);
        let calls = &mut self.calls;
        let mut role = Role::Proxy;
        match event.kind {
            EventKind::Post(post) => {
                calls.posts += 1;
                calls.bracketed += u64::from(!post.chained);
            }
            EventKind::Mark(mark) if mark.kind.is_send() => {
                calls.posts += 1;
                calls.bracketed += 1;
            }
            EventKind::Completion(_) | EventKind::BareCompletion { .. } | EventKind::Mark(_) => {
                calls.completions += 1;
                calls.bracketed += u64::from(event.time != calls.last);
            }
            EventKind::EmptyPolls { count } => add(&mut calls.empty_polls, count),
            // Programs post their first receives from whichever thread sets the connection up.
            EventKind::PostRecv { .. } => {
                calls.points += 1;
                role = Role::Other;
            }
            // Their cost is that of the profiler's callbacks, which are counted already.
            EventKind::Message(message) => match message.stage {
                Stage::Sent => calls.posts += 1,
                Stage::Left | Stage::Received => calls.completions += 1,
                Stage::Expected => {}
            },
            EventKind::Label { .. } => role = Role::Other,
            EventKind::Handoff { .. } => role = Role::Compute,
            _ => {}
        }
        if event.kind.moves_a_transfer() {
            calls.last_transfer = event.time;
        }
        self.role = self.role.max(role);
        if calls.first == Timestamp::NEVER {
            calls.first = event.time;
            // Its CPU mask may have been read before it had a name.
            self.pid = self.pid.or_else(|| names.task(event.tid)?.pid);
        }
        calls.last = calls.last.max(event.time);
    }
}

#[derive(Default)]
pub struct Threads {
    all: Vec<Thread>,
    by_tid: FxHashMap<Tid, usize>,
    /// Guesses at the index of a tid. Each step needs several look-ups, and hashing dominated them.
    guesses: [u16; 32],
    pub left_out: usize,
}

impl Threads {
    pub fn iter(&self) -> impl Iterator<Item = &Thread> {
        self.all.iter()
    }

    pub fn iter_mut(&mut self) -> impl Iterator<Item = &mut Thread> {
        self.all.iter_mut()
    }

    #[inline]
    pub fn get(&mut self, tid: Tid) -> Option<&mut Thread> {
        self.index_of(tid).map(|index| &mut self.all[index])
    }

    #[inline(always)]
    fn index_of(&mut self, tid: Tid) -> Option<usize> {
        let guess = &mut self.guesses[tid.0 as usize % 32];
        if self.all.get(usize::from(*guess)).is_none_or(|thread| thread.tid != tid) {
            *guess = *self.by_tid.get(&tid)? as u16;
        }
        Some(usize::from(*guess))
    }

    #[inline]
    pub fn get_or_add(&mut self, tid: Tid, names: &Names) -> &mut Thread {
        match self.index_of(tid) {
            Some(index) => &mut self.all[index],
            None => self.add(tid, names),
        }
    }

    #[cold]
    fn add(&mut self, tid: Tid, names: &Names) -> &mut Thread {
        if self.all.len() == MAX_THREADS {
            // Short-lived helpers make way, the least busy first.
            self.all.sort_by_key(|thread| {
                std::cmp::Reverse((thread.role, thread.state != RunState::Gone, thread.on_cpu_ns))
            });
            self.all.truncate(MAX_THREADS / 2);
            self.left_out += MAX_THREADS / 2;
            self.by_tid =
                self.all.iter().enumerate().map(|(at, thread)| (thread.tid, at)).collect();
        }
        self.by_tid.insert(tid, self.all.len());
        let pid = names.task(tid).and_then(|task| task.pid);
        self.all.push_mut(Thread { tid, pid, ..Thread::default() })
    }

    pub fn pause_probed(&mut self, queues: &Queues, opened: Option<Timestamp>) {
        let probed = queues.qps.iter().filter(|qp| qp.info.probe == Probe::Uprobe);
        let probed: FxHashSet<_> = probed.map(|qp| Some(qp.info.pid)).collect();
        for thread in self.all.iter_mut().filter(|thread| probed.contains(&thread.pid)) {
            let was_busy = opened.is_some_and(|opened| thread.calls.last_transfer >= opened);
            thread.calls.busy_windows += u64::from(was_busy);
            thread.occupancy.pause();
        }
    }

    /// Gives the thread's process.
    #[inline]
    pub fn count_callback(&mut self, event: &Event, names: &Names) -> Option<Pid> {
        let thread = self.get_or_add(event.tid, names);
        thread.calls.points += 1;
        thread.pid = thread.pid.or_else(|| names.task(event.tid)?.pid);
        thread.pid
    }
}
