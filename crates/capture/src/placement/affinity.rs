//! Records the CPUs that each traced thread may run on.

use std::collections::HashMap;

use commprobe_abi::placement::{MASK_CPUS, MaskEvent};
use commprobe_host::process;
use commprobe_topology::cpu_list;
use commprobe_trace::placement_source::AFFINITY;
use commprobe_trace::{
    Event, EventKind, Note, Released, Source, State, Tid, Timestamp, UNKNOWN_CPU,
};
use nix::sched::sched_getaffinity;
use nix::unistd::Pid;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::catalogue::Catalogue;
use crate::clock::SECOND;
use crate::recorder::{Recorder, Stream};
use crate::sink::Sink;
use crate::{clock, host};

/// A job can invent threads and masks without end.
const MAX_SETS: usize = 1 << 14;
const MAX_THREADS: usize = 1 << 17;
const POLL_EVERY_NS: u64 = SECOND;

pub struct Affinity {
    /// Empty if the host has more than a mask can hold.
    online: Vec<u16>,
    online_read_at: u64,
    sets: HashMap<Vec<u16>, u32>,
    next_set: u32,
    last_set: FxHashMap<u32, u32>,
    /// The sets that no thread had at the last release, nor has had since.
    unused: FxHashSet<u32>,
    /// Absent while the kernel reports each change.
    next_poll: Option<u64>,
}

fn online_cpus() -> Option<Vec<u16>> {
    let online = cpu_list::parse(&host::read("/sys/devices/system/cpu/online")?)?;
    online.iter().all(|cpu| usize::from(*cpu) < MASK_CPUS).then_some(online)
}

impl Affinity {
    pub fn start(sees_changes: bool, recorder: &mut Recorder) -> Self {
        let online = online_cpus();
        if online.is_none() {
            let why = format!("needs a host that lists up to {MASK_CPUS} CPUs");
            recorder.note(&Source::note(AFFINITY, State::Off, why));
        }
        Self {
            online: online.unwrap_or_default(),
            online_read_at: 0,
            sets: HashMap::new(),
            next_set: 0,
            last_set: FxHashMap::default(),
            unused: FxHashSet::default(),
            next_poll: (!sees_changes).then_some(0),
        }
    }

    pub fn changed(&mut self, recorder: &mut Recorder, event: &MaskEvent) {
        let has = |cpu: usize| event.mask[cpu / 8] >> (cpu % 8) & 1 == 1;
        self.record(recorder, (event.time, event.task.tid), true, has);
    }

    /// Reads the present masks of a process's threads.
    pub fn read(&mut self, recorder: &mut Recorder, pid: u32) {
        for tid in process::tids(pid) {
            let time = clock::now();
            if let Ok(mask) = sched_getaffinity(Pid::from_raw(tid as i32)) {
                let has = |cpu| mask.is_set(cpu).unwrap_or(false);
                self.record(recorder, (time, tid), false, has);
            }
        }
    }

    /// Brings the next poll forward, so that even a short job's proxies are read.
    pub fn expect_new_threads(&mut self) {
        self.next_poll = self.next_poll.and(Some(0));
    }

    pub fn poll(&mut self, sink: &mut Sink) {
        let now = clock::now();
        if now >= self.online_read_at + POLL_EVERY_NS && sink.catalogue.pids().next().is_some() {
            (self.online, self.online_read_at) = (online_cpus().unwrap_or_default(), now);
        }
        if self.next_poll.is_some_and(|due| due <= now) {
            self.next_poll = Some(now + POLL_EVERY_NS);
            sink.catalogue.pids().for_each(|pid| self.read(&mut sink.recorder, pid));
        }
    }

    /// Forgets the threads that have ended, and the sets that only they had.
    pub fn release(&mut self, catalogue: &Catalogue, released: &mut Released) {
        let ended = self
            .last_set
            .extract_if(|tid, _| !catalogue.knows_task(*tid) && !process::exists(*tid));
        released.tids.extend(ended.map(|(tid, _)| Tid(tid)));
        released
            .cpu_sets
            .extend(self.sets.extract_if(|_, id| self.unused.contains(id)).map(|(_, id)| id));
        self.unused = self.sets.values().copied().collect();
        self.last_set.values().for_each(|id| _ = self.unused.remove(id));
    }

    fn record(
        &mut self,
        recorder: &mut Recorder,
        (time, tid): (u64, u32),
        exact: bool,
        has: impl Fn(usize) -> bool,
    ) {
        let cpus: Vec<u16> = self.online.iter().copied().filter(|cpu| has((*cpu).into())).collect();
        let Some(cpu_set) = self.id_of(recorder, cpus) else { return };
        self.unused.remove(&cpu_set);
        if self.last_set.len() == MAX_THREADS {
            self.last_set.clear();
        }
        if self.last_set.insert(tid, cpu_set) != Some(cpu_set) {
            let kind = EventKind::Allowed { cpu_set, exact };
            recorder.event(
                Stream::Placement,
                Event { time: Timestamp(time), tid: Tid(tid), cpu: UNKNOWN_CPU, kind },
            );
        }
    }

    fn id_of(&mut self, recorder: &mut Recorder, cpus: Vec<u16>) -> Option<u32> {
        if cpus.is_empty() || self.sets.contains_key(&cpus) {
            return self.sets.get(&cpus).copied();
        }
        if self.sets.len() == MAX_SETS {
            recorder.caveat("The job used too many different CPU masks for all to be recorded.");
            return None;
        }
        let id = self.next_set;
        self.next_set = id.wrapping_add(1);
        recorder.note(&Note::CpuSet { id, cpus: cpu_list::format(cpus.iter().copied()) });
        self.sets.insert(cpus, id);
        Some(id)
    }
}
