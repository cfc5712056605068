//! Where a trace's forgotten part left the traced threads. One that spins, sleeps or starves from
//! then on causes no further event.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::notes::EarlierNotes;
use crate::{Event, Leave, UNKNOWN_CPU, What};

const MOST_THREADS: usize = 1 << 15;

#[derive(Default)]
pub struct EarlierThreads {
    /// Each thread's CPU, and the event that puts it in its present state.
    states: FxHashMap<u32, (u16, What)>,
    cpu_sets: FxHashMap<u32, u32>,
    holders: FxHashMap<u16, u32>,
    window_is_open: bool,
    sched_gap_until: u64,
    /// By pid.
    verbs_gaps_until: BTreeMap<u32, u64>,
}

impl EarlierThreads {
    #[inline]
    pub fn add(&mut self, &Event { time, tid, cpu, what }: &Event, notes: &EarlierNotes) {
        const RUNNING: What = What::Found { runnable: true };
        const ASLEEP: What = What::Found { runnable: false };
        let is_blind = time < self.sched_gap_until;
        match what {
            What::Exit => self.forget(tid),
            What::Allowed { cpu_set, .. } if self.cpu_sets.len() < MOST_THREADS => {
                self.cpu_sets.insert(tid, cpu_set);
            }
            What::Window { open } => self.window_is_open = open,
            What::SchedGap { until } => {
                self.sched_gap_until = self.sched_gap_until.max(until);
                self.states.clear();
                self.holders.clear();
            }
            What::VerbsGap { pid, until } => {
                self.verbs_gaps_until.retain(|_, until| *until > time);
                let pid = if self.verbs_gaps_until.len() < MOST_THREADS { pid } else { 0 };
                let known = self.verbs_gaps_until.entry(pid).or_default();
                *known = until.max(*known);
            }
            _ if is_blind => {}
            What::Switch { next, leave } => {
                self.holders.insert(cpu, next);
                // A thread's last switch comes after its exit, and must not bring it back.
                if let Some(state) = self.states.get_mut(&tid) {
                    *state = (cpu, if leave == Leave::Slept { ASLEEP } else { what });
                }
                self.set(next, cpu, RUNNING, notes);
            }
            What::Irq { .. } => self.set(tid, cpu, RUNNING, notes),
            What::Spawn => self.set(tid, cpu, What::Wake { throttled: false }, notes),
            What::Wake { .. } if self.states.get(&tid).is_none_or(|state| state.1 == ASLEEP) => {
                self.set(tid, cpu, what, notes);
            }
            What::Found { .. } if !self.states.contains_key(&tid) => {
                self.set(tid, cpu, what, notes);
            }
            What::Migrate { to } => _ = self.states.entry(tid).and_modify(|state| state.0 = to),
            _ => {}
        }
    }

    pub fn forget(&mut self, tid: u32) {
        self.states.remove(&tid);
        self.cpu_sets.remove(&tid);
    }

    fn set(&mut self, tid: u32, cpu: u16, what: What, notes: &EarlierNotes) {
        let has_room = self.states.len() < MOST_THREADS;
        match self.states.get_mut(&tid) {
            Some(state) => *state = (cpu, what),
            None if has_room && notes.is_traced(tid) => _ = self.states.insert(tid, (cpu, what)),
            None => {}
        }
    }

    /// The events with which a recording that began at `time` would open.
    pub fn restated(&self, time: u64) -> Vec<Event> {
        let states = self.states.iter().map(|(&tid, &(cpu, what))| match what {
            What::Switch { leave, .. } => {
                let holder = self.holders.get(&cpu).copied().filter(|holder| *holder != tid);
                (tid, cpu, What::Switch { next: holder.unwrap_or(0), leave })
            }
            _ => (tid, cpu, what),
        });
        let masks = (self.cpu_sets.iter())
            .map(|(&tid, &cpu_set)| (tid, UNKNOWN_CPU, What::Allowed { cpu_set, exact: false }));
        let until = self.sched_gap_until;
        let gaps = self.verbs_gaps_until.iter().filter(|gap| *gap.1 > time);
        let of_all = (gaps.map(|(&pid, &until)| What::VerbsGap { pid, until }))
            .chain((until > time).then_some(What::SchedGap { until }))
            .chain(self.window_is_open.then_some(What::Window { open: true }));
        let all = states.chain(masks).chain(of_all.map(|what| (0, UNKNOWN_CPU, what)));
        all.map(|(tid, cpu, what)| Event { time, tid, cpu, what }).collect()
    }
}
