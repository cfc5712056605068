//! A process's CPU quota and cpuset, in both versions of cgroups, and its limit on locked memory.

use commprobe_topology::cpu_list::CpuSet;
use commprobe_topology::limits::{Cpuset, Quota};
use commprobe_topology::rank::Memlock;
use procfs::process::{LimitValue, Process};

use crate::cgroup::Cgroup;
use crate::sysfs::Folder;
use crate::untrusted;

const CAP_IPC_LOCK: u32 = 14;

pub fn online_cpus() -> Option<CpuSet> {
    CpuSet::from_list(&Folder("/sys/devices/system/cpu".into()).text("online")?)
}

pub fn quota(pid: u32) -> Option<Quota> {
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
        Some(Quota { file: folder.0.join(file).display().to_string(), quota_us, period_us })
    });
    quotas.min_by(|one, other| one.cpus().total_cmp(&other.cpus()))
}

/// Absent if the process may have a cpuset that cannot be read from here.
pub fn cpuset(pid: u32) -> Option<Cpuset> {
    let online = online_cpus()?;
    match Cgroup::of(pid, "cpuset")? {
        Some(group) => cpuset_of(&group, &online),
        None => Some(Cpuset { cpus: online, file: None }),
    }
}

/// A group without the controller is held by the nearest one above that has it.
fn cpuset_of(group: &Cgroup, online: &CpuSet) -> Option<Cpuset> {
    let list = group.folders().map(Folder).find_map(|folder| {
        let names = ["cpuset.cpus.effective", "cpuset.effective_cpus", "effective_cpus"];
        names.into_iter().find_map(|name| folder.text(name))
    });
    let cpus = list.map_or(Some(online.clone()), |list| CpuSet::from_list(&list))?;
    let narrows = |folder: &Folder| {
        let asked = folder.text("cpuset.cpus").and_then(|list| CpuSet::from_list(&list));
        asked.is_some_and(|asked| !asked.is_empty() && !online.is_subset(&asked))
    };
    let file = group.folders().map(Folder).find(narrows).map(|it| it.0.join("cpuset.cpus"));
    Some(Cpuset { cpus: cpus.intersection(online), file: file.map(|it| it.display().to_string()) })
}

pub fn memlock(pid: u32) -> Option<Memlock> {
    let (status, limits) = (untrusted::status(pid)?, Process::new(pid as i32).ok()?.limits().ok()?);
    let limit_bytes = match limits.max_locked_memory.soft_limit {
        LimitValue::Value(bytes) if status.capeff >> CAP_IPC_LOCK & 1 == 0 => Some(bytes),
        _ => None,
    };
    Some(Memlock { limit_bytes, pinned_bytes: status.vmpin.unwrap_or(0).saturating_mul(1024) })
}

#[cfg(test)]
mod tests {
    use std::fs;
    use std::path::Path;

    use super::*;

    #[test]
    fn both_versions_are_read_and_a_group_out_of_view_is_unknown() {
        let root = tempfile::tempdir().unwrap();
        for (file, text) in [
            ("v2/job/cpuset.cpus.effective", "2-9\n"),
            ("v2/job/cpuset.cpus", "2-9\n"),
            ("v2/job/task/cpuset.cpus", "\n"),
            ("v1/job/cpuset.effective_cpus", "1,3\n"),
        ] {
            let path = root.path().join(file);
            fs::create_dir_all(path.parent().unwrap()).unwrap();
            fs::write(path, text).unwrap();
        }
        let read = |mount, inner| {
            let online = CpuSet::from_list("0-7").unwrap();
            cpuset_of(&Cgroup::at(&root.path().join(mount), Path::new(inner))?, &online)
        };
        let (task, top) = (read("v2", "job/task").unwrap(), read("v2", "").unwrap());
        assert_eq!(task.cpus.to_string(), "2-7");
        assert!(task.file.unwrap().ends_with("v2/job/cpuset.cpus"));
        assert_eq!(read("v1", "job").unwrap().cpus.to_string(), "1,3");
        assert_eq!((top.cpus.to_string(), top.file), ("0-7".to_owned(), None));
        assert_eq!([read("v2", "../v1/job"), read("v2", "gone")], [None, None]);
    }
}
