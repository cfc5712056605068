//! Where a trace's forgotten part left the traced threads. One that spins, sleeps or starves from
//! then on causes no further event.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::notes::EarlierNotes;
use crate::{Event, EventKind, Leave, Pid, Tid, Timestamp, UNKNOWN_CPU};

const MAX_THREADS: usize = 1 << 15;

#[derive(Default)]
pub struct EarlierThreads {
    /// Each thread's CPU, and the event that puts it in its present state.
    states: FxHashMap<Tid, (u16, EventKind)>,
    cpu_sets: FxHashMap<Tid, u32>,
    holders: FxHashMap<u16, Tid>,
    window_is_open: bool,
    sched_gap_until: Timestamp,
    /// By pid.
    verbs_gaps_until: BTreeMap<Pid, Timestamp>,
}

impl EarlierThreads {
    #[inline]
    pub fn add(&mut self, &Event { time, tid, cpu, kind }: &Event, notes: &EarlierNotes) {
        const RUNNING: EventKind = EventKind::Found { runnable: true };
        const ASLEEP: EventKind = EventKind::Found { runnable: false };
        let is_blind = time < self.sched_gap_until;
        match kind {
            EventKind::Exit => self.forget(tid),
            EventKind::Allowed { cpu_set, .. } if self.cpu_sets.len() < MAX_THREADS => {
                self.cpu_sets.insert(tid, cpu_set);
            }
            EventKind::Window { open } => self.window_is_open = open,
            EventKind::SchedGap { until } => {
                self.sched_gap_until = self.sched_gap_until.max(until);
                self.states.clear();
                self.holders.clear();
            }
            EventKind::CallGap { pid, until } | EventKind::Summing { pid, until } => {
                self.verbs_gaps_until.retain(|_, until| *until > time);
                let pid = if self.verbs_gaps_until.len() < MAX_THREADS { pid } else { Pid::ANY };
                let known = self.verbs_gaps_until.entry(pid).or_default();
                *known = until.max(*known);
            }
            _ if is_blind => {}
            EventKind::Switch { next, leave } => {
                self.holders.insert(cpu, next);
                // A thread's last switch comes after its exit, and must not bring it back.
                if let Some(state) = self.states.get_mut(&tid) {
                    *state = (cpu, if leave == Leave::Slept { ASLEEP } else { kind });
                }
                self.set(next, cpu, RUNNING, notes);
            }
            EventKind::Irq { .. } => self.set(tid, cpu, RUNNING, notes),
            EventKind::Spawn => self.set(tid, cpu, EventKind::Wake { throttled: false }, notes),
            EventKind::Wake { .. }
                if self.states.get(&tid).is_none_or(|state| state.1 == ASLEEP) =>
            {
                self.set(tid, cpu, kind, notes);
            }
            EventKind::Found { .. } if !self.states.contains_key(&tid) => {
                self.set(tid, cpu, kind, notes);
            }
            EventKind::Migrate { to } => {
                _ = self.states.entry(tid).and_modify(|state| state.0 = to)
            }
            _ => {}
        }
    }

    pub fn forget(&mut self, tid: Tid) {
        self.states.remove(&tid);
        self.cpu_sets.remove(&tid);
    }

    fn set(&mut self, tid: Tid, cpu: u16, kind: EventKind, notes: &EarlierNotes) {
        let has_room = self.states.len() < MAX_THREADS;
        match self.states.get_mut(&tid) {
            Some(state) => *state = (cpu, kind),
            None if has_room && notes.is_traced(tid) => _ = self.states.insert(tid, (cpu, kind)),
            None => {}
        }
    }

    /// The events with which a recording that began at `time` would open.
    pub fn restated(&self, time: Timestamp) -> Vec<Event> {
        let states = self.states.iter().map(|(&tid, &(cpu, kind))| match kind {
            EventKind::Switch { leave, .. } => {
                let holder = self.holders.get(&cpu).copied().filter(|holder| *holder != tid);
                (tid, cpu, EventKind::Switch { next: holder.unwrap_or(Tid::IDLE), leave })
            }
            _ => (tid, cpu, kind),
        });
        let masks = (self.cpu_sets.iter()).map(|(&tid, &cpu_set)| {
            (tid, UNKNOWN_CPU, EventKind::Allowed { cpu_set, exact: false })
        });
        let until = self.sched_gap_until;
        let gaps = self.verbs_gaps_until.iter().filter(|gap| *gap.1 > time);
        let of_all = (gaps.map(|(&pid, &until)| EventKind::CallGap { pid, until }))
            .chain((until > time).then_some(EventKind::SchedGap { until }))
            .chain(self.window_is_open.then_some(EventKind::Window { open: true }));
        let all = states.chain(masks).chain(of_all.map(|kind| (Tid::IDLE, UNKNOWN_CPU, kind)));
        all.map(|(tid, cpu, kind)| Event { time, tid, cpu, kind }).collect()
    }
}
