//! Follows each traced thread on and off its CPU, and names who kept it waiting.

use std::collections::VecDeque;

use commprobe_abi::kernel::WATCHED_SWITCHES;
use commprobe_report::Cause;
use commprobe_trace::{Event, EventKind, Leave, Tid, Timestamp};
use rustc_hash::FxHashMap;

use super::names::Names;
use super::threads::{Thread, Threads};
use crate::threads::state::{RunState, Wait};
use crate::threads::timeline::Stretch;

pub const TICK: &str = "local_timer";
const FROZEN_TICK_NS: u64 = 1_000_000;
/// Stands for whichever tasks had the CPU while its switches were not recorded.
const UNSEEN: Tid = Tid(u32::MAX);
const MAX_TURNS: usize = 256;
/// A move this soon after a wake-up is the wake-up choosing a CPU, and ends no wait.
const PLACEMENT_NS: u64 = 20_000;
/// More than a job's clock and the kernel's ever disagree by.
const CLOCK_SKEW_NS: u64 = 1000;

/// Its switches are recorded only for a while after something befell a traced thread there.
#[derive(Default)]
struct Cpu {
    /// When each recent task left the CPU.
    turns: VecDeque<(Timestamp, Tid)>,
    /// Absent if an unrecorded switch may have followed the last one.
    current: Option<Tid>,
    /// How many more switches will be recorded, and since when none has been left out.
    watch: (u64, Timestamp),
    was_idle: bool,
}

impl Cpu {
    fn watch_from(&mut self, time: Timestamp) {
        self.watch = (WATCHED_SWITCHES, if self.watch.0 == 0 { time } else { self.watch.1 });
    }

    fn switch(&mut self, time: Timestamp, (previous, next): (Tid, Tid), is_traced: bool) {
        // An idle CPU runs any thread that can run, so that thread cannot have waited for a task.
        if self.current != Some(previous) && previous != Tid::IDLE {
            let is_watched = self.watch.0 > 0 && self.current.is_none();
            self.end_turn(if is_watched { self.watch.1 } else { time }, UNSEEN);
        }
        self.end_turn(time, previous);
        let left = if is_traced { WATCHED_SWITCHES } else { self.watch.0.saturating_sub(1) };
        self.watch = (if next == Tid::IDLE { 0 } else { left }, time);
        self.current = (self.watch.0 > 0).then_some(next);
        self.was_idle = next == Tid::IDLE;
    }

    fn end_turn(&mut self, time: Timestamp, holder: Tid) {
        if self.turns.len() == MAX_TURNS {
            self.turns.pop_front();
            self.turns[0].1 = UNSEEN;
        }
        self.turns.push_back((time, holder));
    }

    fn holder(&self) -> Tid {
        self.current.unwrap_or(if self.was_idle || self.turns.is_empty() {
            Tid::IDLE
        } else {
            UNSEEN
        })
    }
}

#[derive(Default)]
pub struct Scheduler {
    cpus: FxHashMap<u16, Cpu>,
    blind_until: Timestamp,
    /// Timer ticks that lasted longer than any handler runs, because the whole CPU stood still.
    pub frozen_ticks: u64,
}

fn traced<'a>(threads: &'a mut Threads, tid: Tid, names: &Names) -> Option<&'a mut Thread> {
    names.is_traced(tid).then(|| threads.get_or_add(tid, names))
}

/// The kernel can skip a program without counting it, so a thread may turn up on a CPU that it was
/// never seen to get. Nobody is blamed for a wait whose end is unknown.
#[inline]
pub fn seen_running(thread: &mut Thread, time: Timestamp) {
    if let RunState::Waiting(Wait { booked: start, .. }) | RunState::Asleep { since: start } =
        thread.state
        && time > start + CLOCK_SKEW_NS
    {
        thread.lose(Stretch { start, end: time, cause: Cause::Unexplained, culprit: None });
        thread.state = RunState::Running { since: time };
    }
}

impl Scheduler {
    pub fn event(&mut self, event: &Event, threads: &mut Threads, names: &Names) {
        let Event { time, tid, cpu, kind } = *event;
        match kind {
            EventKind::SchedGap { until } => return self.go_blind(time, until, threads, names),
            EventKind::Switch { next, leave } if time >= self.blind_until => {
                return self.switch(event, next, leave, threads, names);
            }
            _ => {}
        }
        let Some(thread) = traced(threads, tid, names) else { return };
        if matches!(kind, EventKind::Irq { .. } | EventKind::Hiccup { .. }) {
            seen_running(thread, time);
        }
        match kind {
            EventKind::Wake { .. } => self.cpus.entry(cpu).or_default().watch_from(time),
            EventKind::Migrate { to } => self.cpus.entry(to).or_default().watch_from(time),
            _ => {}
        }
        let lasting = |start, cause, culprit| Stretch { start, end: time, cause, culprit };
        match (kind, thread.state) {
            (EventKind::Migrate { to }, _) => self.migrate(thread, time, (cpu, to), names),
            (EventKind::Exit, _) => {
                self.stop(thread, time, names);
                (thread.state, thread.ended) = (RunState::Gone, Some(time));
            }
            _ if time < self.blind_until => {}
            (EventKind::Irq { irq, since }, state) => {
                thread.seen_on(cpu);
                let culprit = names.irq(irq);
                let is_tick = || culprit.is_some_and(|id| names.culprit(id).name == TICK);
                // Such a tick only happened to be under way.
                if time.since(since) >= FROZEN_TICK_NS && is_tick() {
                    self.frozen_ticks += 1;
                    thread.lose(lasting(since, Cause::Unexplained, None));
                } else {
                    thread.lose(lasting(since, Cause::Irq, culprit));
                }
                if state == RunState::Unknown {
                    thread.state = RunState::Running { since: time };
                }
            }
            (EventKind::Hiccup { since }, _) => {
                thread.lose(lasting(since, Cause::Unexplained, None))
            }
            (EventKind::Wake { throttled }, RunState::Asleep { .. } | RunState::Unknown) => {
                self.stop(thread, time, names);
                thread.last_woken = time;
                let otherwise = if throttled { Cause::Throttled } else { Cause::Wakeup };
                thread.state = RunState::Waiting(Wait::new(time, cpu, otherwise));
            }
            (EventKind::Spawn, _) => {
                thread.state = RunState::Waiting(Wait::new(time, cpu, Cause::Wakeup));
            }
            (EventKind::Found { runnable: true }, RunState::Unknown) => {
                thread.seen_on(cpu);
                thread.state = RunState::Found { since: time, cpu };
            }
            (EventKind::Found { .. }, RunState::Unknown) => {
                thread.state = RunState::Asleep { since: time }
            }
            _ => {}
        }
    }

    fn switch(&mut self, at: &Event, next: Tid, leave: Leave, all: &mut Threads, names: &Names) {
        let is_traced = names.is_traced(at.tid) || names.is_traced(next);
        self.cpus.entry(at.cpu).or_default().switch(at.time, (at.tid, next), is_traced);

        if let Some(thread) = traced(all, at.tid, names).filter(|t| t.state != RunState::Gone) {
            seen_running(thread, at.time);
            thread.seen_on(at.cpu);
            self.stop(thread, at.time, names);
            if matches!(leave, Leave::Slept | Leave::Yielded) {
                thread.losses.found_nothing();
            }
            thread.losses.has_yielded = leave == Leave::Yielded;
            thread.switches[leave as usize] += 1;
            let waiting = |otherwise| RunState::Waiting(Wait::new(at.time, at.cpu, otherwise));
            thread.state = match leave {
                Leave::Slept => RunState::Asleep { since: at.time },
                Leave::Throttled => waiting(Cause::Throttled),
                Leave::Preempted | Leave::Yielded => waiting(Cause::Unexplained),
            };
        }
        if let Some(thread) = traced(all, next, names).filter(|t| t.state != RunState::Gone) {
            thread.state = match thread.state {
                RunState::Found { since, .. } => {
                    RunState::Waiting(Wait::new(since, at.cpu, Cause::Unexplained))
                }
                RunState::Waiting(wait) => RunState::Waiting(Wait { cpu: at.cpu, ..wait }),
                state => state,
            };
            thread.seen_on(at.cpu);
            self.stop(thread, at.time, names);
            thread.state = RunState::Running { since: at.time };
        }
    }

    fn migrate(&self, thread: &mut Thread, time: Timestamp, cpus: (u16, u16), names: &Names) {
        *thread.migrations.entry(cpus).or_default() += 1;
        if let RunState::Found { since, cpu } = thread.state {
            thread.state = RunState::Waiting(Wait::new(since, cpu, Cause::Unexplained));
        }
        let RunState::Waiting(mut wait) = thread.state else { return };
        if wait.otherwise == Cause::Unexplained {
            wait.otherwise = Cause::Migration;
        }
        if wait.otherwise != Cause::Wakeup || time.since(wait.since) > PLACEMENT_NS {
            self.book_wait(thread, wait, time, names);
            wait.booked = wait.booked.max(time);
        }
        thread.state = RunState::Waiting(Wait { cpu: cpus.1, ..wait });
    }

    /// Books the thread's present state up to `end`.
    fn stop(&self, thread: &mut Thread, end: Timestamp, names: &Names) {
        match std::mem::take(&mut thread.state) {
            RunState::Running { since } | RunState::Found { since, .. } => {
                thread.ran(end.since(since));
            }
            RunState::Asleep { since } => thread.slept(since, end),
            RunState::Waiting(wait) => {
                self.book_wait(thread, wait, end, names);
                thread.losses.has_yielded = false;
                thread.stalls.add(end.since(wait.since));
            }
            RunState::Gone => thread.state = RunState::Gone,
            RunState::Unknown => {}
        }
    }

    /// Shares a wait among the tasks that had the CPU meanwhile.
    fn book_wait(&self, thread: &mut Thread, wait: Wait, until: Timestamp, names: &Names) {
        let mut start = wait.booked;
        let mut book = |(end, holder): (Timestamp, Tid)| {
            let (cause, culprit) = match holder {
                _ if holder == Tid::IDLE || holder == thread.tid => (wait.otherwise, None),
                UNSEEN => (Cause::Preempted, None),
                _ => names.blame(holder),
            };
            thread.lose(Stretch { start, end: end.min(until), cause, culprit });
            start = start.max(end);
        };
        match self.cpus.get(&wait.cpu).filter(|_| wait.otherwise != Cause::Throttled) {
            Some(cpu) => {
                let later = cpu.turns.iter().rev().take_while(|turn| turn.0 > wait.booked).count();
                cpu.turns.range(cpu.turns.len() - later..).copied().for_each(&mut book);
                book((until, cpu.holder()));
            }
            None => book((until, Tid::IDLE)),
        }
    }

    fn go_blind(&mut self, start: Timestamp, end: Timestamp, threads: &mut Threads, names: &Names) {
        self.close(start, threads, names);
        self.blind_until = self.blind_until.max(end);
        self.cpus.clear();
        for thread in threads.iter_mut() {
            thread.mark(Stretch { start, end, cause: Cause::Unexplained, culprit: None });
        }
    }

    pub fn close(&self, end: Timestamp, threads: &mut Threads, names: &Names) {
        threads.iter_mut().for_each(|thread| self.stop(thread, end, names));
    }
}
