//! Notes a job's launchers and CPU quotas, and where its threads stand when the recording ends.

use commprobe_abi::launcher::{self, Family};
use commprobe_host::cgroup::Cgroup;
use commprobe_host::process::{self, Environment};
use commprobe_host::reasons::OrLog;
use commprobe_host::sysfs::Folder;
use commprobe_trace::{LaunchContext, Launcher, Note, Pid, Quota, ThreadState, Tid};
use procfs::{CurrentSI, KernelStats};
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
    stolen_at_start: Vec<u64>,
}

impl JobNotes {
    pub fn new() -> Self {
        Self { noted: FxHashMap::default(), stolen_at_start: stolen_ms() }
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
        let stolen = stolen_ms()
            .into_iter()
            .zip(self.stolen_at_start)
            .map(|(now, before)| now.saturating_sub(before));
        sink.recorder.note(&Note::Stolen { most_ms: stolen.max().unwrap_or(0) });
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

fn stolen_ms() -> Vec<u64> {
    let cpus = KernelStats::current().map(|stats| stats.cpu_time).unwrap_or_default();
    cpus.iter().map(|cpu| cpu.steal_ms().unwrap_or(0)).collect()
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
        quota: tightest_quota(pid),
    })
}

fn tightest_quota(pid: u32) -> Option<Quota> {
    let group = Cgroup::of(pid, "cpu")??;
    let quotas = group.folders().map(Folder).filter_map(|folder| {
        let (file, quota_us, period_us) = match folder.text("cpu.max") {
            Some(both) => both.split_once(' ').and_then(|(quota, period)| {
                Some(("cpu.max", quota.parse().ok()?, period.parse().ok()?))
            })?,
            None => (
                "cpu.cfs_quota_us",
                folder.number("cpu.cfs_quota_us")?,
                folder.number("cpu.cfs_period_us")?,
            ),
        };
        Some(Quota {
            file: folder.0.join(file).to_string_lossy().into_owned(),
            quota_us,
            period_us,
        })
    });
    quotas.min_by_key(|quota| quota.quota_us.saturating_mul(1000) / quota.period_us.max(1))
}
