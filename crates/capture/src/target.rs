//! Which processes to trace.

use std::ffi::OsString;
use std::fmt;
use std::path::Path;

use anyhow::{Result, bail};
use commprobe_host::code::Code;
use commprobe_host::process::{self, COLLECTIVE_LIBRARIES, is_alive, process_of};
use commprobe_host::untrusted;
use commprobe_trace::JobId;
use procfs::process::{Process, all_processes};

const MAX_POD_UID: usize = 36;

pub enum Target {
    /// One of commprobe's own collectives.
    BuiltIn {
        arguments: Vec<OsString>,
        subject: String,
        is_quiet: bool,
    },
    Command(Vec<OsString>),
    Running {
        pids: Vec<u32>,
        selectors: Vec<Selector>,
    },
}

/// Picks running processes by what they belong to.
#[derive(Clone, Debug)]
pub enum Selector {
    SlurmJob(u32),
    Pod(String),
    Cgroup(String),
    /// Every process that has loaded libibverbs, libfabric, NCCL or RCCL, and every rank with PyTorch or MPI.
    All,
}

impl Selector {
    /// Whether a process in the cgroup at `path` is meant. Both versions of cgroups and both of
    /// Kubernetes' drivers have their own spelling.
    fn matches_cgroup(&self, path: &str) -> bool {
        match self {
            Self::SlurmJob(id) => path.split('/').any(|part| part == format!("job_{id}")),
            Self::Pod(uid) => {
                let wanted = format!("pod{}", uid.to_lowercase().replace('-', "_"));
                let mut parts =
                    path.split('/').map(|part| part.trim_end_matches(".slice").replace('-', "_"));
                parts.any(|part| part.ends_with(&wanted))
            }
            Self::Cgroup(wanted) => {
                let wanted = Path::new(wanted);
                let wanted = wanted.strip_prefix("/sys/fs/cgroup").unwrap_or(wanted);
                Path::new(path).starts_with(Path::new("/").join(wanted))
            }
            Self::All => false,
        }
    }

    fn matches(&self, process: &Process) -> bool {
        let pid = process.pid as u32;
        let is_in_cgroup = || {
            untrusted::cgroups(pid)
                .is_some_and(|all| all.iter().any(|one| self.matches_cgroup(&one.pathname)))
        };
        match self {
            Self::All => Code::of(pid).is_some_and(|code| {
                // Much else loads PyTorch or MPI, and is no rank.
                COLLECTIVE_LIBRARIES.iter().any(|it| code.library(it).is_some())
                    || code.has_calls() && process::rank(pid).is_some()
            }),
            // Not every cluster puts its jobs in cgroups.
            Self::SlurmJob(id) => is_in_cgroup() || process::slurm_job(pid) == Some(*id),
            _ => is_in_cgroup(),
        }
    }
}

impl fmt::Display for Selector {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        match self {
            Self::SlurmJob(id) => write!(out, "Slurm job {id}"),
            Self::Pod(uid) => write!(out, "pod {uid}"),
            Self::Cgroup(path) => write!(out, "cgroup {path}"),
            Self::All => write!(out, "any RDMA, NCCL, Gloo or MPI job"),
        }
    }
}

/// The processes that any selector picks, but for commprobe's own.
pub fn select(selectors: &[Selector]) -> Vec<u32> {
    let all = all_processes().into_iter().flatten().flatten().filter(|_| !selectors.is_empty());
    select_among(all, selectors)
}

pub(super) fn select_among(all: impl Iterator<Item = Process>, selectors: &[Selector]) -> Vec<u32> {
    let own = std::process::id() as i32;
    let picked = all.filter(|process| selectors.iter().any(|selector| selector.matches(process)));
    let others = picked
        .filter(|process| process.pid != own && process.stat().is_ok_and(|stat| stat.ppid != own));
    others.map(|process| process.pid as u32).filter(|pid| is_alive(*pid)).collect()
}

/// Absent once the process has gone.
pub(super) fn job_of(pid: u32) -> Option<JobId> {
    let groups = untrusted::cgroups(pid)?;
    let job = job_of_cgroups(groups.iter().map(|group| group.pathname.as_str()));
    let slurm_job = job.slurm_job.or_else(|| process::slurm_job(pid));
    Some(JobId { slurm_job, ..job })
}

/// The outermost names count, since a job may be free to name the groups inside its own.
fn job_of_cgroups<'a>(paths: impl Iterator<Item = &'a str> + Clone) -> JobId {
    let mut parts = paths.flat_map(|path| path.split('/'));
    let pod_uid = |part: &str| {
        let uid = part.trim_end_matches(".slice").rsplit_once("pod")?.1.replace('_', "-");
        let is_uid = uid.starts_with(|c: char| c.is_ascii_hexdigit())
            && uid.len() <= MAX_POD_UID
            && uid.chars().all(|c| c.is_ascii_hexdigit() || c == '-');
        is_uid.then_some(uid)
    };
    JobId {
        slurm_job: parts.clone().find_map(|part| part.strip_prefix("job_")?.parse().ok()),
        pod_uid: parts.find_map(pod_uid),
    }
}

impl Target {
    /// The running processes that were asked for, without their descendants.
    pub fn roots(&self) -> Result<Vec<u32>> {
        let Self::Running { pids, selectors } = self else { return Ok(Vec::new()) };
        let mut roots = pids.iter().map(|id| process_of(*id)).collect::<Result<Vec<_>>>()?;
        for selector in selectors {
            let picked = select(std::slice::from_ref(selector));
            if picked.is_empty() {
                bail!("no process on this host belongs to {selector}");
            }
            roots.extend(picked);
        }
        Ok(roots)
    }

    pub fn selectors(&self) -> &[Selector] {
        if let Self::Running { selectors, .. } = self { selectors } else { &[] }
    }

    pub fn subject(&self, roots: &[u32]) -> String {
        let name = |pid: &u32| Some(process::stat(*pid)?.comm);
        match (self, roots) {
            (Self::BuiltIn { subject, .. }, _) => subject.clone(),
            (Self::Command(words), _) => {
                let program = words.first().and_then(|word| Path::new(word).file_name());
                program.unwrap_or_default().to_string_lossy().into_owned()
            }
            _ if let [selector] = self.selectors() => selector.to_string(),
            (_, [pid]) => format!("{} (pid {pid})", name(pid).unwrap_or_default()),
            _ => format!("{} processes", roots.len()),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::Selector::{Cgroup, Pod, SlurmJob};

    #[test]
    fn a_job_is_named_by_its_cgroup() {
        for (path, slurm_job, pod_uid) in [
            ("/system.slice/slurmstepd.scope/job_41/step_0/user/job_7", Some(41), None),
            ("/kubepods/burstable/pod0a1b-2c/9f3e", None, Some("0a1b-2c")),
            ("/kubepods.slice/kubepods-pod0a1b_2c.slice/cri-9f.scope", None, Some("0a1b-2c")),
            ("/user.slice/podman-12.scope/job_x/pod\"}", None, None),
        ] {
            let job = super::job_of_cgroups([path].into_iter());
            assert_eq!((job.slurm_job, job.pod_uid.as_deref()), (slurm_job, pod_uid), "{path}");
        }
    }

    #[test]
    fn cgroups_match_in_every_spelling_and_only_whole() {
        let pod = || Pod("0A1b-2c".to_owned());
        for (selector, path, expected) in [
            (SlurmJob(41), "/system.slice/slurmstepd.scope/job_41/step_0/user/task_0", true),
            (SlurmJob(41), "/slurm/uid_1000/job_41/step_batch", true),
            (SlurmJob(41), "/slurm/uid_1000/job_412", false),
            (pod(), "/kubepods/burstable/pod0a1b-2c/9f3e", true),
            (
                pod(),
                "/kubepods.slice/kubepods-burstable-pod0a1b_2c.slice/cri-containerd-9f.scope",
                true,
            ),
            (pod(), "/kubepods/pod0a1b-2cd", false),
            (Cgroup("/sys/fs/cgroup/train/".to_owned()), "/train/worker", true),
            (Cgroup("train".to_owned()), "/train", true),
            (Cgroup("/train".to_owned()), "/training", false),
        ] {
            assert_eq!(selector.matches_cgroup(path), expected, "{selector} in {path}");
        }
    }
}
