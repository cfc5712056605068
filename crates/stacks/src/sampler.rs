//! Decides which threads get a sample, and keeps each process within its budget.

use std::collections::BTreeMap;
use std::rc::Rc;
use std::time::{Duration, Instant};

use commprobe_abi::snapshot::Snapshot;
use commprobe_host::process::{cpu_time, tids};
use commprobe_trace::{Communicator, Frame, Pid, Sample, Stacks, Tid, Timestamp};
use rustc_hash::FxHashMap;
use serde::{Deserialize, Serialize};

use crate::batch::Batch;
use crate::native::Binaries;
use crate::process::{Process, Threads};

/// Of one CPU, for each process.
const BUDGET: f64 = 0.003;
/// What may be saved up, and what a process starts with, since its first samples read its files.
const SAVED_S: f64 = 0.01;
const FIRST_S: f64 = 1.0;
/// A sample that takes longer than this has read a file.
const READING_S: f64 = 0.002;
/// For a process that is no rank, and for a rank's other threads while it makes no call.
const SELDOM: Duration = Duration::from_millis(400);
const MAX_THREADS: usize = 512;
/// The kernel's `TASK_DEAD`.
const DEAD: u32 = 0x80;

#[derive(Clone, Copy, Serialize, Deserialize)]
pub struct Wanted {
    pub pid: u32,
    /// It changes when the pid stands for another program.
    pub serial: u64,
    pub has_rank: bool,
    pub calls: Option<u64>,
}

#[derive(Clone, Copy, PartialEq)]
enum Role {
    Other,
    /// It waits for a batch.
    Loading,
    LoaderWorker,
    PoolWorker,
}

struct Followed {
    wanted: Wanted,
    process: Process,
    role: Role,
    /// Each thread's last sample.
    last: FxHashMap<u32, (Snapshot, Vec<Rc<Frame>>)>,
    batch: Batch,
    counts: (Option<u64>, Vec<Communicator>),
    /// Those have not changed in the last batch.
    is_quiet: bool,
    credit_s: f64,
    first_s: f64,
    credited: Instant,
    ticked: Instant,
    /// When all that is sampled seldom was.
    surveyed: Option<Instant>,
}

#[derive(Default)]
pub struct Sampler {
    followed: BTreeMap<u32, Followed>,
    binaries: Binaries,
    charged_up_to: Duration,
}

fn role(frames: &[Rc<Frame>]) -> Role {
    let is_pools = |frame: &Rc<Frame>| {
        [("multiprocessing/pool.py", "worker"), ("futures/process.py", "_process_worker")]
            .iter()
            .any(|(file, name)| frame.name() == *name && frame.path().ends_with(file))
    };
    if frames.iter().any(|frame| frame.is_loader_worker()) {
        Role::LoaderWorker
    } else if frames.iter().any(|frame| frame.is_in_loader()) {
        Role::Loading
    } else if frames.iter().any(is_pools) {
        Role::PoolWorker
    } else {
        Role::Other
    }
}

impl Followed {
    fn communicates(&self) -> bool {
        self.wanted.calls > Some(0) || !self.counts.1.is_empty()
    }

    fn is_rank(&self) -> bool {
        self.wanted.has_rank || self.communicates()
    }

    fn is_idle_helper(&self, is_any_loading: bool) -> bool {
        match self.role {
            Role::LoaderWorker => !is_any_loading,
            Role::PoolWorker => !self.communicates(),
            _ => false,
        }
    }

    fn tick(&mut self, threads: &mut impl Threads, known: &mut Binaries) {
        let (pid, is_survey) =
            (self.wanted.pid, self.surveyed.is_none_or(|it| it.elapsed() >= SELDOM));
        if is_survey {
            self.surveyed = Some(Instant::now());
            self.process.upkeep(known);
        }
        if is_survey || self.is_rank() || self.role == Role::LoaderWorker {
            self.sample(pid, true, threads, known);
            self.role = self.last.get(&pid).map_or(Role::Other, |(_, frames)| role(frames));
        }
        if is_survey && self.is_quiet && self.role != Role::LoaderWorker {
            // A proxy that moves data is never interrupted.
            let is_surely_quiet = self.counts.0.is_some() || !self.counts.1.is_empty();
            let all = Vec::from_iter(tids(pid).take(MAX_THREADS));
            self.last.retain(|tid, _| all.contains(tid));
            for tid in all.into_iter().filter(|tid| *tid != pid) {
                self.sample(tid, is_surely_quiet, threads, known);
            }
        }
    }

    fn sample(
        &mut self,
        tid: u32,
        may_interrupt: bool,
        threads: &mut impl Threads,
        known: &mut Binaries,
    ) -> Option<()> {
        let mut seen =
            threads.look(tid).filter(|it| it.state & DEAD == 0 && self.batch.has_room())?;
        (seen.on_cpu == 0 || may_interrupt).then_some(())?;
        let last = self.last.get(&tid).map(|(last, _)| last);
        let has_run = seen.on_cpu != 0 || last.is_some_and(|last| last.switches != seen.switches);
        if has_run || last.is_none() {
            let Some(taken) = self.process.stack(&seen, threads, known) else {
                self.batch.count_torn();
                return None;
            };
            seen = taken.0;
            self.last.insert(tid, taken);
        }
        let (time, activity) = (Timestamp(seen.time), self.process.activity(&seen));
        let sample = Sample { time, tid: Tid(tid), stack: 0, activity, has_run };
        self.batch.add(sample, &self.last.get(&tid)?.1);
        Some(())
    }

    fn has_credit(&mut self) -> bool {
        let passed = std::mem::replace(&mut self.credited, Instant::now()).elapsed();
        self.credit_s = SAVED_S.min(self.credit_s + passed.as_secs_f64() * BUDGET);
        self.credit_s > 0.0
    }

    fn charge(&mut self, cost_s: f64) {
        let excused_s = if cost_s > READING_S { cost_s.min(self.first_s) } else { 0.0 };
        self.first_s -= excused_s;
        self.credit_s -= cost_s - excused_s;
    }
}

impl Sampler {
    /// `begin` hears of each process before anything of it is read, here and below.
    pub fn want(&mut self, all: &[Wanted], mut begin: impl FnMut(u32)) {
        let mut before = std::mem::take(&mut self.followed);
        for &wanted in all {
            let known = before.remove(&wanted.pid).filter(|it| it.wanted.serial == wanted.serial);
            let followed = known.map(|known| Followed { wanted, ..known }).or_else(|| {
                begin(wanted.pid);
                let process = Process::open(wanted.pid, &mut self.binaries)?;
                self.charged_up_to = cpu_time();
                Some(Followed {
                    wanted,
                    counts: (wanted.calls, process.communicators()),
                    process,
                    role: Role::Other,
                    last: FxHashMap::default(),
                    batch: Batch::default(),
                    is_quiet: false,
                    credit_s: SAVED_S,
                    first_s: FIRST_S,
                    credited: Instant::now(),
                    ticked: Instant::now(),
                    surveyed: None,
                })
            });
            self.followed.extend(followed.map(|followed| (wanted.pid, followed)));
        }
    }

    pub fn tick(&mut self, threads: &mut impl Threads, mut begin: impl FnMut(u32)) {
        let is_any_loading = self.followed.values().any(|it| it.role == Role::Loading);
        let ranks = self
            .followed
            .values()
            .filter(|it| it.is_rank() && !it.is_idle_helper(is_any_loading))
            .count();
        // Waking up and sending the batches is done for the ranks.
        let mut spent = || {
            let now = cpu_time();
            now.saturating_sub(std::mem::replace(&mut self.charged_up_to, now)).as_secs_f64()
        };
        let shared_s = spent() / ranks.max(1) as f64;
        for (pid, followed) in &mut self.followed {
            if followed.is_idle_helper(is_any_loading) {
                continue;
            }
            followed.charge(if followed.is_rank() { shared_s } else { 0.0 });
            if followed.has_credit() {
                begin(*pid);
                followed.tick(threads, &mut self.binaries);
                followed.charge(spent());
            } else if followed.is_rank() && followed.ticked.elapsed() >= SELDOM {
                // Whatever it costs, a hang must show.
                begin(*pid);
                followed.sample(*pid, true, threads, &mut self.binaries);
                spent();
            } else {
                continue;
            }
            followed.ticked = Instant::now();
        }
    }

    /// How long it is until a rank can afford its next sample.
    pub fn time_to_credit(&self) -> Duration {
        let ranks = self.followed.values().filter(|it| it.is_rank() && !it.is_idle_helper(false));
        let debts = ranks.map(|it| Duration::from_secs_f64((-it.credit_s).max(0.0) / BUDGET));
        debts.min().unwrap_or_default()
    }

    /// What has been sampled since the last call.
    pub fn batches(&mut self, time: Timestamp, mut begin: impl FnMut(u32)) -> Vec<Stacks> {
        let each = self.followed.iter_mut().filter_map(|(pid, followed)| {
            begin(*pid);
            let counts = (followed.wanted.calls, followed.process.communicators());
            let before = std::mem::replace(&mut followed.counts, counts.clone());
            // Probes that have just been put in place, and have seen nothing, change nothing.
            followed.is_quiet =
                before.0.unwrap_or(0) == counts.0.unwrap_or(0) && before.1 == counts.1;
            let (batch, (calls, communicators)) = (followed.batch.take(), counts);
            let has_news = !batch.samples.is_empty() || batch.torn > 0 || !followed.is_quiet;
            has_news.then_some(Stacks { pid: Pid(*pid), time, calls, communicators, ..batch })
        });
        each.collect()
    }
}
