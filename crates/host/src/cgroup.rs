//! Where a process's cgroup is, in either version of cgroups.

use std::path::{Component, Path, PathBuf};

use nix::sys::statfs::{CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC, statfs};

use super::untrusted;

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
        let groups = untrusted::cgroups(pid)?;
        let version_1 =
            groups.iter().find(|group| group.controllers.iter().any(|name| name == controller));
        let Some(group) = version_1.or(groups.iter().find(|group| group.hierarchy == 0)) else {
            return Some(None);
        };
        let as_mounted_by = |process: &str, root: &Path| {
            let mut mounts =
                untrusted::mounts(process)?.into_iter().filter(|mount| match version_1 {
                    Some(_) => {
                        mount.fs_type == "cgroup" && mount.super_options.contains_key(controller)
                    }
                    None => mount.fs_type == "cgroup2",
                });
            mounts.find_map(|mount| {
                let folder = root.join(mount.mount_point.strip_prefix("/").ok()?);
                let kind = statfs(&folder).ok()?.filesystem_type();
                [CGROUP_SUPER_MAGIC, CGROUP2_SUPER_MAGIC].contains(&kind).then_some(())?;
                Self::at(&folder, Path::new(&group.pathname).strip_prefix(&mount.root).ok()?)
            })
        };
        // From inside a container, another's group shows only where that one has mounted it.
        let by_itself = || as_mounted_by(&pid.to_string(), format!("/proc/{pid}/root").as_ref());
        as_mounted_by("self", "/".as_ref()).or_else(by_itself).map(Some)
    }

    /// Its folder, and then those of the groups above it.
    pub fn folders(&self) -> impl Iterator<Item = PathBuf> {
        self.inner.ancestors().map(|group| self.mount.join(group))
    }
}
