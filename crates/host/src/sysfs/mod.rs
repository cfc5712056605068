//! Reads the topology from `/sys` and `/proc`, or from a copy of them. Copies are often trimmed, so
//! any file may be missing.

mod cpus;
mod gpus;
mod nics;
mod pci;

use std::fs::{self, OpenOptions};
use std::io::Read;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};
use std::str::FromStr;

use anyhow::{Result, bail, ensure};
use commprobe_topology::Topology;
use commprobe_topology::cpu_list::CpuSet;

/// Enough for the first processor in `cpuinfo`, and for any attribute.
const MAX_FILE: u64 = 1 << 16;

pub fn read(root: &Path) -> Topology {
    let root = Folder(root.to_owned());
    let mut topology = Topology {
        host: root.text("proc/sys/kernel/hostname"),
        processor: cpus::processor(&root),
        nodes: cpus::nodes(&root),
        ..Topology::default()
    };
    (topology.cores, topology.caches) = cpus::cores_and_caches(&root);
    pci::add_to(&mut topology, &root);
    gpus::add_to(&mut topology, &root);
    nics::add_to(&mut topology, &root);
    topology
}

/// Reads a copy of a host's `/sys` and `/proc`.
pub fn read_copy(root: &Path) -> Result<Topology> {
    ensure!(root.exists(), "{} does not exist", root.display());
    ensure!(
        ["sys/devices", "sys/bus", "sys/class"].iter().any(|inner| root.join(inner).is_dir()),
        "{} is no copy of a host's root: give the folder that holds sys/, unpacked",
        root.display()
    );
    let topology = read(root);
    topology
        .excess()
        .map_or(Ok(topology), |excess| bail!("cannot read {}: {excess}", root.display()))
}

/// A folder of small text files.
#[derive(Clone)]
pub struct Folder(pub PathBuf);

impl Folder {
    pub fn join(&self, name: impl AsRef<Path>) -> Self {
        Self(self.0.join(name))
    }

    pub fn has(&self, name: &str) -> bool {
        self.0.join(name).symlink_metadata().is_ok()
    }

    pub fn bytes(&self, name: &str) -> Option<Vec<u8>> {
        // A copy may hold a pipe, on which a plain open would wait for ever.
        let file =
            OpenOptions::new().read(true).custom_flags(libc::O_NONBLOCK).open(self.0.join(name));
        let mut bytes = Vec::new();
        file.ok()?.take(MAX_FILE).read_to_end(&mut bytes).ok()?;
        Some(bytes)
    }

    /// Trimmed, and absent if that leaves nothing.
    pub fn text(&self, name: &str) -> Option<String> {
        let text = String::from_utf8_lossy(&self.bytes(name)?).into_owned();
        let text = text.trim_matches(|c: char| c.is_whitespace() || c == '\0');
        (!text.is_empty()).then(|| text.to_owned())
    }

    pub fn number<T: FromStr>(&self, name: &str) -> Option<T> {
        self.text(name)?.parse().ok()
    }

    pub fn hexadecimal<T: TryFrom<u32>>(&self, name: &str) -> Option<T> {
        commprobe_topology::hexadecimal(&self.text(name)?)
    }

    /// From the mask, or else from the list, which in some copies still has removed CPUs.
    fn cpus(&self, mask: &str, list: &str) -> Option<CpuSet> {
        let from_list = || CpuSet::from_list(&String::from_utf8_lossy(&self.bytes(list)?));
        self.text(mask).and_then(|mask| CpuSet::from_mask(&mask)).or_else(from_list)
    }

    /// Its entries and their names, with `eth2` before `eth10`.
    pub fn entries(&self) -> Vec<(String, Self)> {
        let entries = fs::read_dir(&self.0).into_iter().flatten().flatten();
        let mut entries: Vec<_> = entries
            .filter_map(|entry| Some((entry.file_name().into_string().ok()?, Self(entry.path()))))
            .collect();
        entries.sort_by_cached_key(|entry| commprobe_topology::natural_order(&entry.0));
        entries
    }

    /// The entries named `prefix` and a number.
    pub fn numbered<T: FromStr>(&self, prefix: &str) -> impl Iterator<Item = (T, Self)> {
        let entries = self.entries().into_iter();
        entries.filter_map(move |(name, folder)| {
            Some((name.strip_prefix(prefix)?.parse().ok()?, folder))
        })
    }
}

/// The value after `key` and a colon, in a file of such lines.
fn field<'a>(text: &'a str, key: &str) -> Option<&'a str> {
    let mut pairs = text.lines().filter_map(|line| line.split_once(':'));
    pairs.find(|pair| pair.0.trim() == key).map(|pair| pair.1.trim())
}
