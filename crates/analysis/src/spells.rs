//! Each traced thread's time as spells in one state: running, waiting for a CPU, or asleep.

use commprobe_trace::{Event, EventKind, Leave, Tid, Timestamp};
use rustc_hash::{FxHashMap, FxHashSet};

use super::Analyser;

#[derive(Clone, Copy, PartialEq)]
pub enum State {
    Running,
    /// It has been woken, and has no CPU yet.
    Woken,
    /// It was preempted, or yielded.
    Runnable,
    Throttled,
    Asleep,
}

impl State {
    pub fn name(self) -> &'static str {
        match self {
            Self::Running => "running",
            Self::Woken => "woken",
            Self::Runnable => "runnable",
            Self::Throttled => "throttled",
            Self::Asleep => "asleep",
        }
    }
}

/// Times are nanoseconds since the trace began.
pub struct Spell {
    pub tid: Tid,
    pub state: State,
    /// Where it began.
    pub cpu: u16,
    pub start_ns: u64,
    pub end_ns: u64,
}

#[derive(Clone, Copy)]
struct Open {
    /// Absent for a thread that was found runnable: its next switch tells whether it had the CPU.
    state: Option<State>,
    cpu: u16,
    since: Timestamp,
}

#[derive(Default)]
pub struct Spells {
    open: FxHashMap<Tid, Open>,
    ended: Vec<Spell>,
    /// A thread is still switched in and out for a moment after its exit.
    exited: FxHashSet<Tid>,
    blind_until: Timestamp,
}

impl Spells {
    #[inline]
    pub fn event(&mut self, analyser: &Analyser, &Event { time, tid, cpu, kind }: &Event) {
        let open = |state| Some(Open { state, cpu, since: time });
        match kind {
            EventKind::SchedGap { until } => {
                self.end_all(analyser, time);
                self.blind_until = self.blind_until.max(until);
            }
            EventKind::Switch { next, leave } => {
                let state = match leave {
                    Leave::Slept => State::Asleep,
                    Leave::Throttled => State::Throttled,
                    Leave::Preempted | Leave::Yielded => State::Runnable,
                };
                self.change(analyser, (tid, time), true, open(Some(state)));
                self.change(analyser, (next, time), false, open(Some(State::Running)));
            }
            EventKind::Wake { throttled }
                if self.open.get(&tid).is_none_or(|it| it.state == Some(State::Asleep)) =>
            {
                let state = if throttled { State::Throttled } else { State::Woken };
                self.change(analyser, (tid, time), false, open(Some(state)));
            }
            EventKind::Spawn => {
                self.exited.remove(&tid);
                self.change(analyser, (tid, time), false, open(Some(State::Woken)));
            }
            EventKind::Found { runnable } if !self.open.contains_key(&tid) => {
                self.change(
                    analyser,
                    (tid, time),
                    false,
                    open((!runnable).then_some(State::Asleep)),
                );
            }
            EventKind::Exit => {
                self.change(analyser, (tid, time), true, None);
                self.exited.insert(tid);
            }
            _ => {}
        }
    }

    fn change(
        &mut self,
        analyser: &Analyser,
        (tid, time): (Tid, Timestamp),
        had_cpu: bool,
        next: Option<Open>,
    ) {
        if time < self.blind_until || !analyser.names.is_traced(tid) || self.exited.contains(&tid) {
            return;
        }
        let old = match next {
            Some(next) => self.open.insert(tid, next),
            None => self.open.remove(&tid),
        };
        let Some(old) = old else { return };
        let state = old.state.unwrap_or(if had_cpu { State::Running } else { State::Runnable });
        // Otherwise a switch was missed, and the state is unknown.
        if (state == State::Running) == had_cpu {
            self.end(analyser, tid, Open { state: Some(state), ..old }, time);
        }
    }

    fn end(&mut self, analyser: &Analyser, tid: Tid, open: Open, time: Timestamp) {
        let [start_ns, end_ns] = [open.since, time].map(|at| at.since(analyser.capture.start.time));
        let state = open.state.unwrap_or(State::Running);
        self.ended.extend((start_ns < end_ns).then_some(Spell {
            tid,
            state,
            cpu: open.cpu,
            start_ns,
            end_ns,
        }));
    }

    pub fn end_all(&mut self, analyser: &Analyser, time: Timestamp) {
        let mut open = Vec::from_iter(self.open.drain());
        open.sort_by_key(|(tid, _)| *tid);
        open.into_iter().for_each(|(tid, open)| self.end(analyser, tid, open, time));
    }

    pub fn take(&mut self) -> Vec<Spell> {
        std::mem::take(&mut self.ended)
    }
}
