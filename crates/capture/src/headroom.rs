//! How much more memory a process could take before it, or a neighbour, is killed for it.

use std::path::PathBuf;

use commprobe_host::cgroup::Cgroup;
use commprobe_host::sysfs::Folder;
use procfs::{Current, Meminfo};

/// What a group's limit, its use and the keys of its page cache are called, in each version of cgroups.
const NAMES: [(&str, &str, [&str; 2]); 3] = [
    ("memory.max", "memory.current", ["active_file", "inactive_file"]),
    ("memory.high", "memory.current", ["active_file", "inactive_file"]),
    (
        "memory.limit_in_bytes",
        "memory.usage_in_bytes",
        ["total_active_file", "total_inactive_file"],
    ),
];
/// Version 1 has a number near 2⁶³ for no limit.
const MAX_NO: u64 = 1 << 60;
/// Taken to be left under a limit that cannot be read from here.
const UNKNOWN_BYTES: u64 = 512 << 20;

/// The cgroups that limit a process's memory, unless they are out of sight.
#[derive(Clone, PartialEq, Eq, Hash)]
pub struct MemoryLimits(Option<Vec<PathBuf>>);

fn left_in(folder: Folder) -> Option<u64> {
    let each = NAMES.into_iter().filter_map(|(limit, used, cache)| {
        let limit = folder.number::<u64>(limit).filter(|bytes| *bytes < MAX_NO)?;
        let statistics = folder.text("memory.stat").unwrap_or_default();
        let counts = statistics.lines().filter_map(|line| line.split_once(' '));
        let cached = counts.filter(|it| cache.contains(&it.0)).flat_map(|it| it.1.parse::<u64>());
        Some(limit.saturating_sub(folder.number::<u64>(used)?.saturating_sub(cached.sum())))
    });
    each.min()
}

impl MemoryLimits {
    pub fn of(pid: u32) -> Self {
        Self(Cgroup::of(pid, "memory").map(|group| {
            let folders = group.iter().flat_map(Cgroup::folders);
            folders.filter(|folder| left_in(Folder(folder.clone())).is_some()).collect()
        }))
    }

    pub fn bytes_left(&self) -> u64 {
        let on_host = Meminfo::current().ok().and_then(|memory| memory.mem_available);
        let in_groups =
            self.0.iter().flatten().filter_map(|folder| left_in(Folder(folder.clone())));
        let unseen = self.0.is_none().then_some(UNKNOWN_BYTES);
        in_groups.chain(on_host).chain(unseen).min().unwrap_or(UNKNOWN_BYTES)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_page_cache_counts_as_free_and_the_lower_limit_holds() {
        let folder = tempfile::tempdir().unwrap();
        let left_with = |files: &[(&str, &str)]| {
            files
                .iter()
                .for_each(|(name, text)| std::fs::write(folder.path().join(name), text).unwrap());
            left_in(Folder(folder.path().to_owned()))
        };
        let statistics = ("memory.stat", "anon 500\nfile 300\ninactive_file 150\nactive_file 50\n");
        assert_eq!(
            left_with(&[("memory.max", "max\n"), ("memory.current", "900\n"), statistics]),
            None
        );
        assert_eq!(left_with(&[("memory.max", "1000\n")]), Some(300));
        assert_eq!(left_with(&[("memory.high", "600\n")]), Some(0));
    }
}
