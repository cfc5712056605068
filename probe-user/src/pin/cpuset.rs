//! The CPUs that a process's cgroup allows, in both versions of cgroups.

use std::path::{Component, Path};

use procfs::process::Process;

use crate::cpu_list::CpuSet;
use crate::topology::sysfs::Folder;

/// Absent if the process may have a cpuset that cannot be read from here.
pub fn allowed(pid: u32) -> Option<CpuSet> {
    let online = CpuSet::from_list(&Folder("/sys/devices/system/cpu".into()).text("online")?)?;
    let groups = Process::new(pid as i32).ok()?.cgroups().ok()?.0;
    let first_version = groups.iter().find(|it| it.controllers.iter().any(|it| it == "cpuset"));
    let Some(group) = first_version.or(groups.iter().find(|it| it.hierarchy == 0)) else {
        return Some(online);
    };
    let mut mounts =
        Process::myself().ok()?.mountinfo().ok()?.into_iter().filter(|mount| match first_version {
            Some(_) => mount.fs_type == "cgroup" && mount.super_options.contains_key("cpuset"),
            None => mount.fs_type == "cgroup2",
        });
    mounts.find_map(|mount| {
        let inner = Path::new(&group.pathname).strip_prefix(&mount.root).ok()?;
        effective(&mount.mount_point, inner, &online)
    })
}

/// A group without the controller is held by the nearest one above that has it.
fn effective(mount: &Path, inner: &Path, online: &CpuSet) -> Option<CpuSet> {
    if inner.components().any(|part| part == Component::ParentDir) || !mount.join(inner).is_dir() {
        return None;
    }
    let list = inner.ancestors().find_map(|group| {
        let names = ["cpuset.cpus.effective", "cpuset.effective_cpus", "effective_cpus"];
        names.into_iter().find_map(|name| Folder(mount.join(group)).text(name))
    });
    list.map_or(Some(online.clone()), |list| Some(CpuSet::from_list(&list)?.intersection(online)))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::topology::testing::Sysroot;

    #[test]
    fn both_versions_are_read_and_a_group_out_of_view_is_unknown() {
        let root = Sysroot::new(&[]);
        root.write("v2/job/cpuset.cpus.effective", "2-9\n");
        root.write("v2/job/task/cgroup.procs", "");
        root.write("v1/job/cpuset.effective_cpus", "1,3\n");
        let read = |mount, inner| {
            let online = CpuSet::from_list("0-7").unwrap();
            effective(&root.path().join(mount), Path::new(inner), &online).map(String::from)
        };
        assert_eq!(read("v2", "job/task").unwrap(), "2-7");
        assert_eq!(read("v1", "job").unwrap(), "1,3");
        assert_eq!(read("v2", "").unwrap(), "0-7");
        assert_eq!([read("v2", "../v1/job"), read("v2", "gone")], [None, None]);
    }
}
