//! The files that a process has mapped.

use std::path::PathBuf;

use commprobe_abi::TAP_PREFIX;
use commprobe_abi::verbs::Address;
use procfs::process::{MMPermissions, MMapPath, MemoryMap};

use crate::mapped_file::MappedFile;
use crate::reasons::OrLog;
use crate::untrusted;

pub const TORCH: &str = "libtorch_cpu.so";
/// The libraries whose calls show when a rank arrives, by how the names of their files begin.
pub const CALL_LIBRARIES: [&str; 5] =
    [TORCH, "libmpi.so", "libmpich.so", "libnccl.so", "librccl.so"];

pub struct Code {
    pub pid: u32,
    /// The executable mappings of files.
    maps: Vec<MemoryMap>,
    pub has_rdma_device_open: bool,
}

impl Code {
    pub fn of(pid: u32) -> Option<Self> {
        let mut maps = untrusted::maps(pid)?;
        let is_device = |map: &MemoryMap| matches!(&map.pathname, MMapPath::Path(path) if path.starts_with("/dev/infiniband"));
        let has_rdma_device_open = maps.iter().any(is_device);
        maps.retain(|map| map.perms.contains(MMPermissions::EXECUTE) && map.inode != 0);
        Some(Self { pid, maps, has_rdma_device_open })
    }

    /// The code of the file whose name starts with `prefix`.
    pub fn library(&self, prefix: &str) -> Option<&MemoryMap> {
        self.maps.iter().find(|map| match &map.pathname {
            MMapPath::Path(path) => path
                .file_name()
                .is_some_and(|name| name.as_encoded_bytes().starts_with(prefix.as_bytes())),
            _ => false,
        })
    }

    pub fn has_calls(&self) -> bool {
        CALL_LIBRARIES.iter().any(|name| self.library(name).is_some())
    }

    pub fn has_libibverbs(&self) -> bool {
        self.library("libibverbs").is_some()
    }

    /// Whether it was started with the tap, or has had it injected.
    pub fn has_tap(&self) -> bool {
        self.library(TAP_PREFIX).or(self.library(&format!("memfd:{TAP_PREFIX}"))).is_some()
    }

    /// Whether it has the tap, or is commprobe itself.
    pub fn may_have_rings(&self) -> bool {
        self.has_tap() || self.library("commprobe").is_some()
    }

    pub fn maps(&self) -> &[MemoryMap] {
        &self.maps
    }

    pub fn mapping(&self, address: Address) -> Option<&MemoryMap> {
        self.maps.iter().find(|map| (map.address.0..map.address.1).contains(&address))
    }

    /// Where this offset of a file is mapped as code.
    pub fn address_of(&self, inode: u64, offset: u64) -> Option<Address> {
        let mut maps = self.maps.iter().filter(|map| map.inode == inode);
        maps.find_map(|map| {
            map.address
                .0
                .checked_add(offset.checked_sub(map.offset)?)
                .filter(|at| *at < map.address.1)
        })
    }

    /// A path to the mapped file. Another process's may be deleted, or in another mount namespace.
    pub fn path(&self, map: &MemoryMap) -> PathBuf {
        match &map.pathname {
            MMapPath::Path(path) if self.pid == std::process::id() => path.clone(),
            _ => format!("/proc/{}/map_files/{:x}-{:x}", self.pid, map.address.0, map.address.1)
                .into(),
        }
    }

    pub fn open(&self, map: &MemoryMap) -> Option<MappedFile> {
        let opened = MappedFile::open(self.pid, &self.path(map));
        opened.or_log(self.pid, format_args!("{:?} cannot be opened", map.pathname))
    }
}
