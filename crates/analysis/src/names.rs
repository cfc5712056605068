//! Who is who: processes, tasks and interrupts.

use std::cell::Cell;

use commprobe_report::Cause;
use commprobe_trace::{Note, Pid, Process, Tid};
use rustc_hash::FxHashMap;

/// Past this many entries, a table takes no new one.
const MAX_ENTRIES: usize = 1 << 18;

/// A task or an interrupt that took time from a thread, under the name that it had then.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Culprit {
    pub name: String,
    /// Absent for an interrupt.
    pub pid: Option<Pid>,
}

pub type CulpritId = u32;

#[derive(Clone, Copy)]
struct Standing {
    tid: Tid,
    is_traced: bool,
    blame: (Cause, Option<CulpritId>),
}

#[derive(Default)]
pub struct Names {
    processes: FxHashMap<Pid, Process>,
    tasks: FxHashMap<Tid, CulpritId>,
    irqs: FxHashMap<u32, CulpritId>,
    culprits: Vec<Culprit>,
    ids: FxHashMap<Culprit, CulpritId>,
    tracer_pids: Vec<Pid>,
    helper: Option<Pid>,
    /// Since the last note. Each switch asks five times, mostly about the same few tasks.
    recent: [Cell<Option<Standing>>; 32],
}

impl Names {
    pub fn note(&mut self, note: &Note) {
        self.recent = Default::default();
        match note {
            Note::Start(start) => self.tracer_pids = start.tracer_pids.clone(),
            Note::Helper { pid } => self.helper = Some(*pid),
            Note::Process(process) if self.processes.len() < MAX_ENTRIES => {
                self.processes.insert(process.pid, process.clone());
            }
            Note::Task { tid, pid, name } if self.tasks.len() < MAX_ENTRIES => {
                let id = self.intern(name, Some(*pid));
                self.tasks.extend(id.map(|id| (*tid, id)));
            }
            Note::Irq { irq, name } if self.irqs.len() < MAX_ENTRIES => {
                let id = self.intern(name, None);
                self.irqs.extend(id.map(|id| (*irq, id)));
            }
            _ => {}
        }
    }

    fn intern(&mut self, name: &str, pid: Option<Pid>) -> Option<CulpritId> {
        let culprit = Culprit { name: name.chars().take(64).collect(), pid };
        if !self.ids.contains_key(&culprit) && self.culprits.len() < MAX_ENTRIES {
            self.ids.insert(culprit.clone(), self.culprits.len() as CulpritId);
            self.culprits.push(culprit.clone());
        }
        self.ids.get(&culprit).copied()
    }

    pub fn culprit(&self, id: CulpritId) -> &Culprit {
        &self.culprits[id as usize]
    }

    pub fn task(&self, tid: Tid) -> Option<&Culprit> {
        self.tasks.get(&tid).map(|id| self.culprit(*id))
    }

    pub fn irq(&self, irq: u32) -> Option<CulpritId> {
        self.irqs.get(&irq).copied()
    }

    /// The traced process with this pid.
    pub fn process(&self, pid: Pid) -> Option<&Process> {
        self.processes.get(&pid)
    }

    pub fn processes(&self) -> impl Iterator<Item = &Process> {
        self.processes.values()
    }

    pub fn has_rdma_device_open(&self) -> bool {
        self.processes.values().any(|process| process.has_rdma_device_open)
    }

    #[inline]
    pub fn is_traced(&self, tid: Tid) -> bool {
        self.standing(tid).is_traced
    }

    /// What it means for a runnable thread that the task `tid` has its CPU.
    #[inline]
    pub fn blame(&self, tid: Tid) -> (Cause, Option<CulpritId>) {
        self.standing(tid).blame
    }

    #[inline(always)]
    fn standing(&self, tid: Tid) -> Standing {
        let slot = &self.recent[tid.0 as usize % self.recent.len()];
        slot.get().filter(|known| known.tid == tid).unwrap_or_else(|| {
            let found = self.look_up(tid);
            slot.set(Some(found));
            found
        })
    }

    #[cold]
    fn look_up(&self, tid: Tid) -> Standing {
        let task = self.task(tid);
        let pid = task.and_then(|task| task.pid);
        let cause = match task {
            _ if pid.is_some_and(|it| self.tracer_pids.contains(&it) || self.helper == pid) => {
                Cause::Tracer
            }
            // The kernel moves a running thread by putting this one on its CPU.
            Some(task) if task.name.starts_with("migration/") => Cause::Migration,
            _ => Cause::Preempted,
        };
        let is_traced = pid.is_some_and(|pid| self.processes.contains_key(&pid));
        Standing { tid, is_traced, blame: (cause, self.tasks.get(&tid).copied()) }
    }
}
