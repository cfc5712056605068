//! Finds the ranks among a job's processes, and what each was started with.

use std::collections::{BTreeMap, BTreeSet};
use std::fs;
use std::path::Path;

use commprobe_abi::launcher;
use commprobe_topology::Topology;
use commprobe_topology::rank::Rank;
use procfs::process::MMapPath;

use super::job::Job;
use super::sysfs::Folder;
use super::{limits, untrusted};
use crate::process::{self, COLLECTIVE_LIBRARIES, Environment};

const WITH_PROXIES: [&str; 2] = ["libnccl", "librccl"];

/// A job that would be started from commprobe's own shell, on the host at `root`.
pub fn from_this_shell(root: &Path, host: &Topology) -> Rank {
    let memlock = limits::memlock(std::process::id()).filter(|_| root == Path::new("/"));
    Rank { memlock, ..of_job(Job::from_this_shell(root), host) }
}

fn of_job(job: Job, host: &Topology) -> Rank {
    let (view, unseen) = match job.view_of(host) {
        Ok(view) => (Some(view).filter(|view| view != host), None),
        Err(error) => (None, Some(format!("{error:#}"))),
    };
    Rank { settings: job.settings, view, unseen, ..Rank::default() }
}

fn running(member: &Member, host: &Topology) -> Option<Rank> {
    let pid = member.pid;
    let mut rank = match Job::running(pid) {
        Ok(job) => of_job(job, host),
        Err(_) => {
            let why = "the job's environment is closed to this user: run doctor as the job's user, or with sudo";
            Rank { unseen: Some(why.to_owned()), ..Rank::default() }
        }
    };
    let ranges = untrusted::status(pid)?.cpus_allowed_list;
    rank.settings.allowed_cpus = ranges.map(|ranges| {
        ranges.into_iter().flat_map(|(first, last)| first as u16..=last as u16).collect()
    });
    Some(Rank {
        pid: Some(pid),
        rank: member.rank.map(|rank| rank.1),
        local_rank: member.local_rank,
        memlock: limits::memlock(pid),
        quota: limits::quota(pid),
        cpuset: limits::cpuset(pid),
        open_nics: open_nics(pid),
        lacks_nccl: member.lacks_nccl,
        ..rank
    })
}

/// The RDMA devices that a process has open.
fn open_nics(pid: u32) -> BTreeSet<String> {
    let files = fs::read_dir(format!("/proc/{pid}/fd")).into_iter().flatten().flatten();
    let nics = files.filter_map(|file| {
        let path = fs::read_link(file.path()).ok()?;
        let device = path.strip_prefix("/dev/infiniband").ok()?;
        Folder("/sys/class/infiniband_verbs".into()).join(device).text("ibdev")
    });
    nics.collect()
}

/// One of a job's processes: a rank, or a launcher, a shell or a data loader.
#[derive(Clone, Debug, Default)]
struct Member {
    pid: u32,
    parent: u32,
    /// The variable that gives it, and its value.
    rank: Option<(&'static str, u32)>,
    local_rank: Option<u32>,
    command: Vec<String>,
    has_library: bool,
    lacks_nccl: bool,
}

impl Member {
    fn read(pid: u32) -> Option<Self> {
        let environment = Environment::of(pid).unwrap_or_default();
        let number = |name: &str| environment.number(name);
        let maps = untrusted::maps(pid);
        let has_any = |libraries: &[&str]| {
            maps.iter().flatten().any(|map| {
                let MMapPath::Path(path) = &map.pathname else { return false };
                let name = path.file_name().unwrap_or_default().to_string_lossy();
                libraries.iter().any(|library| name.starts_with(library))
            })
        };
        Some(Self {
            pid,
            parent: process::parent_of(pid)?,
            rank: launcher::rank(number).map(|(launcher, rank)| (launcher.rank, rank)),
            local_rank: launcher::ALL.iter().find_map(|launcher| number(launcher.local_rank?)),
            command: untrusted::arguments(pid),
            has_library: has_any(&COLLECTIVE_LIBRARIES),
            // A program that uses CUDA may have NCCL linked into it.
            lacks_nccl: maps.is_some() && !has_any(&WITH_PROXIES) && !has_any(&["libcuda.so"]),
        })
    }
}

/// The ranks in `family`, which is `roots` and their descendants, the oldest first.
pub fn read(roots: &[u32], family: &[u32], host: &Topology) -> Vec<Rank> {
    let members: Vec<_> = family.iter().filter_map(|pid| Member::read(*pid)).collect();
    pick(&members, roots).into_iter().filter_map(|member| running(member, host)).collect()
}

fn pick<'a>(members: &'a [Member], roots: &[u32]) -> Vec<&'a Member> {
    let with_library: BTreeMap<_, _> = members
        .iter()
        .filter(|member| member.has_library)
        .map(|member| (member.pid, member))
        .collect();
    // A data loader inherits its rank's libraries and variables.
    let is_worker = |member: &Member| {
        with_library.get(&member.parent).is_some_and(|parent| {
            parent.rank == member.rank
                && (member.rank.is_some() || parent.command == member.command)
        })
    };
    let mut ranks: Vec<_> =
        with_library.values().copied().filter(|member| !is_worker(member)).collect();
    let launchers: BTreeSet<_> = ranks.iter().map(|member| member.parent).collect();
    ranks.retain(|member| !launchers.contains(&member.pid));
    if ranks.is_empty() {
        // The youngest with a number is the program, and the others are its wrappers.
        let numbered = members.iter().filter_map(|member| Some((member.rank?.1, member)));
        ranks.extend(numbered.collect::<BTreeMap<_, _>>().into_values());
    }
    if ranks.is_empty() {
        // A cgroup's processes are all roots, so its helpers must not each count as a rank.
        let is_top =
            |member: &&Member| roots.contains(&member.pid) && !roots.contains(&member.parent);
        ranks.extend(members.iter().filter(is_top));
    }
    ranks
}

#[cfg(test)]
mod tests {
    use super::{Member, pick};

    type Variable = Option<(&'static str, u32)>;

    /// Each is a pid, its parent, its rank and whether it has loaded NCCL.
    fn picked(members: &[(u32, u32, Variable, bool)]) -> Vec<u32> {
        let member = |&(pid, parent, rank, has_library)| Member {
            pid,
            parent,
            rank,
            has_library,
            ..Member::default()
        };
        let members: Vec<_> = members.iter().map(member).collect();
        pick(&members, &[1]).iter().map(|member| member.pid).collect()
    }

    #[test]
    fn launchers_wrappers_and_data_loaders_are_no_ranks() {
        let (task, rank) = (Some(("SLURM_PROCID", 0)), |number| Some(("RANK", number)));
        let torchrun = [
            (1, 0, task, false),
            (2, 1, task, true),
            (3, 2, rank(0), true),
            (4, 2, rank(1), true),
            (5, 3, rank(0), true),
        ];
        assert_eq!(picked(&torchrun), [3, 4]);
        assert_eq!(picked(&[(1, 0, None, true), (2, 1, None, true), (3, 1, None, true)]), [1]);
        assert_eq!(
            picked(&[(1, 0, None, false), (2, 1, rank(0), false), (3, 2, rank(0), false)]),
            [3]
        );
        assert_eq!(picked(&[(1, 0, None, false), (2, 1, None, false)]), [1]);
    }
}
