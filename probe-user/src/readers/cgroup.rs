//! Where a process's cgroup is, in either version of cgroups.

use std::path::{Component, Path, PathBuf};

use procfs::process::Process;

pub struct Cgroup {
    mount: PathBuf,
    inner: PathBuf,
}

impl Cgroup {
    /// Absent for one that lies outside what is mounted here.
    pub fn at(mount: &Path, inner: &Path) -> Option<Self> {
        let is_in_view = inner.components().all(|part| part != Component::ParentDir)
            && mount.join(inner).is_dir();
        is_in_view.then(|| Self { mount: mount.to_owned(), inner: inner.to_owned() })
    }

    /// The process's group in the hierarchy that has this controller. The outer value is absent if
    /// it cannot be read from here, and the inner one if there is no such hierarchy.
    pub fn of(pid: u32, controller: &str) -> Option<Option<Self>> {
        let groups = Process::new(pid as i32).ok()?.cgroups().ok()?.0;
        let version_1 =
            groups.iter().find(|group| group.controllers.iter().any(|name| name == controller));
        let Some(group) = version_1.or(groups.iter().find(|group| group.hierarchy == 0)) else {
            return Some(None);
        };
        let mounts = Process::myself().ok()?.mountinfo().ok()?.into_iter();
        let mut mounts = mounts.filter(|mount| match version_1 {
            Some(_) => mount.fs_type == "cgroup" && mount.super_options.contains_key(controller),
            None => mount.fs_type == "cgroup2",
        });
        let found = mounts.find_map(|mount| {
            Self::at(&mount.mount_point, Path::new(&group.pathname).strip_prefix(&mount.root).ok()?)
        });
        found.map(Some)
    }

    /// Its folder, and then those of the groups above it.
    pub fn folders(&self) -> impl Iterator<Item = PathBuf> {
        self.inner.ancestors().map(|group| self.mount.join(group))
    }
}
