//! Notes a job's launchers and limits, how busy the CPUs were, and where its threads stand when the recording ends.

use std::collections::BTreeMap;
use std::time::Duration;

use commprobe_abi::launcher::{self, Family};
use commprobe_host::limits;
use commprobe_host::process::{self, Environment};
use commprobe_host::reasons::OrLog;
use commprobe_host::sysfs::Folder;
use commprobe_trace::{LaunchContext, Launcher, Note, Pid, ThreadState, Tid};
use nix::time::{ClockId, clock_gettime};
use procfs::{CpuTime, CurrentSI, KernelStats};
use rustc_hash::FxHashMap;

use super::sink::Sink;
use crate::peers;
use crate::source::EventSource;

const KUBERNETES_VARIABLE: &str = "KUBERNETES_SERVICE_HOST";
const OPENMP_VARIABLES: [&str; 4] =
    ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"];
const MAX_THREAD_STATES: usize = 8192;

pub struct JobNotes {
    noted: FxHashMap<u32, LaunchContext>,
    times_at_start: BTreeMap<u16, CpuTime>,
    own_ms_at_start: u64,
}

impl JobNotes {
    pub fn new() -> Self {
        Self { noted: FxHashMap::default(), times_at_start: cpu_times(), own_ms_at_start: own_ms() }
    }

    /// A process may have been started by a wrapper, or moved to another cgroup since.
    pub fn look_at(&mut self, sink: &mut Sink, pid: u32) {
        if let Some(found) = launch_context(pid).filter(|found| self.noted.get(&pid) != Some(found))
        {
            sink.recorder.note(&Note::LaunchContext(found.clone()));
            self.noted.insert(pid, found);
        }
    }
}

impl EventSource for JobNotes {
    fn upkeep(&mut self, sink: &mut Sink) {
        self.noted.retain(|pid, _| sink.catalogue.is_traced(*pid));
        sink.progress.retain(|pid| sink.catalogue.is_traced(pid));
        let new: Vec<_> =
            sink.catalogue.pids().filter(|pid| !self.noted.contains_key(pid)).collect();
        new.into_iter().for_each(|pid| self.look_at(sink, pid));
    }

    fn finish(mut self: Box<Self>, sink: &mut Sink, _end: u64) {
        let pids: Vec<_> = sink.catalogue.pids().collect();
        closing_notes(pids.iter().copied().map(Pid))
            .iter()
            .for_each(|note| sink.recorder.note(note));
        pids.into_iter().for_each(|pid| self.look_at(sink, pid));
        let times = &cpu_times();
        let gains = |ms: fn(&CpuTime) -> u64| {
            let each = self.times_at_start.iter();
            each.filter_map(move |(cpu, before)| {
                Some((*cpu, ms(times.get(cpu)?).saturating_sub(ms(before))))
            })
        };
        let stolen = gains(|it| it.steal_ms().unwrap_or(0)).map(|(_, ms)| ms);
        sink.recorder.note(&Note::Stolen { most_ms: stolen.max().unwrap_or(0) });
        // Which CPU had the recorder is not known, and none must look busy because of it.
        let own_ms = own_ms().saturating_sub(self.own_ms_at_start);
        let others = gains(busy_ms).map(|(cpu, ms)| (cpu, ms.saturating_sub(own_ms)));
        sink.recorder.note(&Note::CpuLoad { busy_ms: others.collect() });
    }
}

/// How these processes stand now, which is all that a hung job shows.
pub fn closing_notes(pids: impl IntoIterator<Item = Pid>) -> Vec<Note> {
    let pids = Vec::from_iter(pids);
    thread_states(pids.clone()).chain(peers::of(pids).into_iter().map(Note::Peers)).collect()
}

/// What each thread of these processes is doing now.
pub fn thread_states(pids: impl IntoIterator<Item = Pid>) -> impl Iterator<Item = Note> {
    let threads =
        pids.into_iter().flat_map(|pid| process::thread_stats(pid.0).map(move |it| (pid, it)));
    threads.take(MAX_THREAD_STATES).map(|(pid, stat)| {
        let (tid, state) = (stat.pid as u32, stat.state);
        let folder = Folder(format!("/proc/{pid}/task/{tid}").into());
        let waits_in = folder.text("wchan").filter(|name| name != "0");
        Note::ThreadState(ThreadState { pid, tid: Tid(tid), state, waits_in })
    })
}

fn cpu_times() -> BTreeMap<u16, CpuTime> {
    let times = KernelStats::current().map(|stats| stats.cpu_time).unwrap_or_default();
    limits::online_cpus().unwrap_or_default().iter().zip(times).collect()
}

fn own_ms() -> u64 {
    let time = clock_gettime(ClockId::CLOCK_PROCESS_CPUTIME_ID);
    time.map_or(0, |time| Duration::from(time).as_millis() as u64)
}

fn busy_ms(time: &CpuTime) -> u64 {
    let in_interrupts = time.irq_ms().unwrap_or(0) + time.softirq_ms().unwrap_or(0);
    time.user_ms() + time.nice_ms() + time.system_ms() + in_interrupts
}

fn launch_context(pid: u32) -> Option<LaunchContext> {
    let environment =
        Environment::of(pid).or_log(pid, "its launcher is unknown").unwrap_or_default();
    let binds = |name| {
        environment.get(name).is_some_and(|value| {
            !["false", "none", "disabled"].iter().any(|off| value.eq_ignore_ascii_case(off))
        })
    };
    // The environment of a process that is ending reads as empty.
    process::stat(pid).filter(|stat| stat.vsize > 0)?;
    let signed =
        launcher::ALL.iter().filter(|it| it.sign.and_then(|name| environment.get(name)).is_some());
    let launchers = signed.map(|launcher| match launcher.family {
        Family::Torchrun => Launcher::Torchrun,
        Family::Mpirun => Launcher::Mpirun,
        Family::Srun => Launcher::Srun,
    });
    Some(LaunchContext {
        pid: Pid(pid),
        launchers: launchers
            .chain(environment.get(KUBERNETES_VARIABLE).map(|_| Launcher::Kubernetes))
            .collect(),
        binds_openmp: OPENMP_VARIABLES.into_iter().any(binds),
        quota: limits::quota(pid),
        cpuset: limits::cpuset(pid)
            .filter(|cpuset| Some(&cpuset.cpus) != limits::online_cpus().as_ref()),
        memlock_bytes: limits::memlock(pid).and_then(|memlock| memlock.limit_bytes),
    })
}
