//! The CPUs that a process's cgroup allows, in both versions of cgroups.

use commprobe_host::cgroup::Cgroup;
use commprobe_host::sysfs::Folder;
use commprobe_topology::cpu_list::CpuSet;

/// Absent if the process may have a cpuset that cannot be read from here.
pub fn allowed(pid: u32) -> Option<CpuSet> {
    let online = CpuSet::from_list(&Folder("/sys/devices/system/cpu".into()).text("online")?)?;
    Cgroup::of(pid, "cpuset")?.map_or(Some(online.clone()), |group| effective(&group, &online))
}

/// A group without the controller is held by the nearest one above that has it.
fn effective(group: &Cgroup, online: &CpuSet) -> Option<CpuSet> {
    let list = group.folders().map(Folder).find_map(|folder| {
        let names = ["cpuset.cpus.effective", "cpuset.effective_cpus", "effective_cpus"];
        names.into_iter().find_map(|name| folder.text(name))
    });
    list.map_or(Some(online.clone()), |list| Some(CpuSet::from_list(&list)?.intersection(online)))
}

#[cfg(test)]
mod tests {
    use std::path::Path;

    use commprobe_testing::sysroot::Sysroot;

    use super::*;

    #[test]
    fn both_versions_are_read_and_a_group_out_of_view_is_unknown() {
        let root = Sysroot::new(&[]);
        root.write("v2/job/cpuset.cpus.effective", "2-9\n");
        root.write("v2/job/task/cgroup.procs", "");
        root.write("v1/job/cpuset.effective_cpus", "1,3\n");
        let read = |mount, inner| {
            let online = CpuSet::from_list("0-7").unwrap();
            effective(&Cgroup::at(&root.path().join(mount), Path::new(inner))?, &online)
                .map(String::from)
        };
        assert_eq!(read("v2", "job/task").unwrap(), "2-7");
        assert_eq!(read("v1", "job").unwrap(), "1,3");
        assert_eq!(read("v2", "").unwrap(), "0-7");
        assert_eq!([read("v2", "../v1/job"), read("v2", "gone")], [None, None]);
    }
}
