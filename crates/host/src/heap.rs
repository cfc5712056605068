//! Reading the parts of a running job's memory where its verbs objects may be.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::time::Duration;

use commprobe_abi::{Memory, Plain};
use procfs::process::{MMPermissions, MMapPath};

use crate::process::cpu_time;
use crate::reasons::OrLog;
use crate::untrusted;

const CHUNK_BYTES: u64 = 1 << 20;
/// malloc's arenas are 64 MiB, and neighbours may merge. Larger mappings mostly hold tensors.
pub const SMALL_BYTES: u64 = 128 << 20;

/// How much of this thread's CPU time a search may take. A busy host only makes it last longer.
pub struct CpuBudget(Duration);

impl CpuBudget {
    pub fn of(length: Duration) -> Self {
        Self(cpu_time() + length)
    }

    pub fn remains(&self) -> bool {
        cpu_time() < self.0
    }
}

pub struct ProcessMemory(File);

impl ProcessMemory {
    pub fn open(pid: u32) -> Option<Self> {
        File::open(format!("/proc/{pid}/mem")).or_log(pid, "its memory cannot be read").map(Self)
    }

    pub fn read_into(&self, address: u64, bytes: &mut [u8]) -> Option<()> {
        self.0.read_exact_at(bytes, address).ok()
    }
}

impl Memory for ProcessMemory {
    fn read<T: Plain>(&self, address: u64) -> Option<T> {
        let mut bytes = vec![0; size_of::<T>()];
        self.read_into(address, &mut bytes)?;
        T::from_bytes(&bytes)
    }
}

/// The places where malloc may have put a small object, the likeliest first.
pub fn regions(pid: u32) -> Option<Vec<Range<u64>>> {
    let wanted = MMPermissions::READ | MMPermissions::WRITE | MMPermissions::PRIVATE;
    let mut maps = untrusted::maps(pid)?;
    maps.retain(|map| map.perms.contains(wanted) && map.inode == 0);
    maps.sort_by_key(|map| (map.pathname != MMapPath::Heap, map.address.1 - map.address.0));
    let regions = maps.iter().flat_map(|map| {
        // A large heap starts with what was allocated while the job set up.
        let (start, end) = map.address;
        let middle =
            if map.pathname == MMapPath::Heap { end.min(start + SMALL_BYTES) } else { end };
        [start..middle, middle..end]
    });
    let mut regions: Vec<_> = regions.filter(|region| !region.is_empty()).collect();
    regions.sort_by_key(|region| region.end - region.start > SMALL_BYTES);
    Some(regions)
}

/// The stretches of `chunk` that are in memory. Reading the others would fault them in.
pub fn resident(pagemap: &File, chunk: &Range<u64>) -> Vec<Range<u64>> {
    let page = procfs::page_size();
    let mut entries = vec![0; ((chunk.end - chunk.start) / page * 8) as usize];
    let _ = pagemap.read_exact_at(&mut entries, chunk.start / page * 8);
    let mut stretches: Vec<Range<u64>> = Vec::new();
    for (entry, start) in entries.chunks(8).zip(chunk.clone().step_by(page as usize)) {
        match stretches.last_mut() {
            _ if u64::from_bytes(entry).is_none_or(|entry| entry >> 63 == 0) => {}
            Some(last) if last.end == start => last.end += page,
            _ => stretches.push(start..start + page),
        }
    }
    stretches
}

pub fn chunks(region: Range<u64>) -> impl Iterator<Item = Range<u64>> {
    let end = region.end;
    region.step_by(CHUNK_BYTES as usize).map(move |start| start..end.min(start + CHUNK_BYTES))
}
