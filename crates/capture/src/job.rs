//! Notes a job's launchers and CPU quotas, and where its threads stand when the recording ends.

use std::ffi::OsStr;

use commprobe_host::cgroup::Cgroup;
use commprobe_host::sysfs::Folder;
use commprobe_trace::{Launcher, Note, Quota, Standing, Surroundings};
use procfs::process::Process;
use procfs::{CurrentSI, KernelStats};
use rustc_hash::FxHashMap;

use super::sink::Sink;

/// Only whether each is set is kept.
const LAUNCHER_VARIABLES: [(&str, Launcher); 5] = [
    ("OMPI_COMM_WORLD_RANK", Launcher::Mpirun),
    ("MPI_LOCALRANKID", Launcher::Mpirun),
    ("SLURM_STEP_ID", Launcher::Srun),
    ("TORCHELASTIC_RUN_ID", Launcher::Torchrun),
    ("KUBERNETES_SERVICE_HOST", Launcher::Kubernetes),
];
const OPENMP_VARIABLES: [&str; 4] =
    ["OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"];
const MOST_STANDINGS: usize = 8192;

pub struct JobNotes {
    noted: FxHashMap<u32, Surroundings>,
    stolen_at_start: Vec<u64>,
}

impl JobNotes {
    pub fn new() -> Self {
        Self { noted: FxHashMap::default(), stolen_at_start: stolen_ms() }
    }

    /// Looks at the processes that are new since the last time.
    pub fn upkeep(&mut self, sink: &mut Sink) {
        self.noted.retain(|pid, _| sink.catalogue.is_traced(*pid));
        let new: Vec<_> =
            sink.catalogue.pids().filter(|pid| !self.noted.contains_key(pid)).collect();
        new.into_iter().for_each(|pid| self.look_at(sink, pid));
    }

    /// A process may have been started by a wrapper, or moved to another cgroup since.
    pub fn look_at(&mut self, sink: &mut Sink, pid: u32) {
        if let Some(found) = surroundings(pid).filter(|found| self.noted.get(&pid) != Some(found)) {
            sink.recorder.note(&Note::Surroundings(found.clone()));
            self.noted.insert(pid, found);
        }
    }

    pub fn finish(mut self, sink: &mut Sink) {
        let pids: Vec<_> = sink.catalogue.pids().collect();
        standings(pids.iter().copied()).for_each(|note| sink.recorder.note(&note));
        pids.into_iter().for_each(|pid| self.look_at(sink, pid));
        let stolen = stolen_ms()
            .into_iter()
            .zip(self.stolen_at_start)
            .map(|(now, before)| now.saturating_sub(before));
        sink.recorder.note(&Note::Stolen { most_ms: stolen.max().unwrap_or(0) });
    }
}

/// What each thread of these processes is doing now.
pub fn standings(pids: impl IntoIterator<Item = u32>) -> impl Iterator<Item = Note> {
    let tasks = pids.into_iter().filter_map(|pid| Process::new(pid as i32).ok()?.tasks().ok());
    tasks.flatten().flatten().take(MOST_STANDINGS).filter_map(|task| {
        let (pid, tid, state) = (task.pid as u32, task.tid as u32, task.stat().ok()?.state);
        let waits_in = Folder(format!("/proc/{pid}/task/{tid}").into())
            .text("wchan")
            .filter(|name| name != "0");
        Some(Note::Standing(Standing { pid, tid, state, waits_in }))
    })
}

/// Whether a signal or a debugger holds its main thread.
pub fn is_stopped(pid: u32) -> bool {
    let stat = Process::new(pid as i32).and_then(|process| process.stat());
    stat.is_ok_and(|stat| matches!(stat.state, 'T' | 't'))
}

fn stolen_ms() -> Vec<u64> {
    let cpus = KernelStats::current().map(|stats| stats.cpu_time).unwrap_or_default();
    cpus.iter().map(|cpu| cpu.steal_ms().unwrap_or(0)).collect()
}

fn surroundings(pid: u32) -> Option<Surroundings> {
    let process = Process::new(pid as i32).ok()?;
    // That of a process that is ending reads as empty.
    let environment = process.environ().ok().filter(|environment| !environment.is_empty());
    let value = |name: &str| environment.as_ref()?.get(OsStr::new(name));
    let binds = |name| {
        value(name).is_some_and(|value| {
            !["false", "none", "disabled"].iter().any(|off| value.eq_ignore_ascii_case(off))
        })
    };
    process.stat().ok().filter(|stat| stat.vsize > 0)?;
    Some(Surroundings {
        pid,
        launchers: LAUNCHER_VARIABLES
            .iter()
            .filter(|pair| value(pair.0).is_some())
            .map(|pair| pair.1)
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
