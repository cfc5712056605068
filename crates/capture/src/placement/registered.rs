//! Finds the buffers that a job registered unseen, by the shape of their `ibv_mr` in its heap.

use std::fs::File;
use std::ops::Range;
use std::time::Duration;

use commprobe_abi::Memory;
use commprobe_abi::verbs::{Address, Mr};
use commprobe_host::heap;
use commprobe_host::heap::{CpuBudget, ProcessMemory, SMALL_BYTES};
use commprobe_host::reasons::OrLog;
use commprobe_host::untrusted;

const MAX_TIME: Duration = Duration::from_secs(2);

/// The address space, with neighbouring mappings joined.
fn mapped(pid: u32) -> Option<Vec<Range<u64>>> {
    let mut ranges: Vec<Range<u64>> = Vec::new();
    for (start, end) in untrusted::maps(pid)?.iter().map(|map| map.address) {
        match ranges.last_mut() {
            Some(last) if last.end == start => last.end = end,
            _ => ranges.push(start..end),
        }
    }
    Some(ranges)
}

/// Other objects also start with a context and a pointer, but do not go on with a mapped range.
fn is_region(mr: &Mr, memory: &impl Memory, mapped: &[Range<u64>]) -> bool {
    let Some(end) = mr.addr.checked_add(mr.length) else { return false };
    let around = mapped.get(mapped.partition_point(|range| range.end <= mr.addr));
    mr.length > 0
        && around.is_some_and(|range| range.start <= mr.addr && end <= range.end)
        && memory.read(mr.pd) == Some(mr.context)
}

/// Gives `found` the address and length of each region of these device contexts.
pub fn search(pid: u32, contexts: &[Address], mut found: impl FnMut(u64, u64)) -> Option<()> {
    let (memory, mapped, budget) =
        (ProcessMemory::open(pid)?, mapped(pid)?, CpuBudget::of(MAX_TIME));
    let pagemap =
        File::open(format!("/proc/{pid}/pagemap")).or_log(pid, "its buffers are not located")?;
    let arenas = heap::regions(pid)?.into_iter().filter(|at| at.end - at.start <= SMALL_BYTES);
    for chunk in arenas.flat_map(heap::chunks).take_while(|_| budget.remains()) {
        for stretch in heap::resident(&pagemap, &chunk) {
            let mut bytes = vec![0; (stretch.end - stretch.start) as usize];
            let _ = memory.read_into(stretch.start, &mut bytes);
            for (word, address) in bytes.as_chunks().0.iter().zip(stretch.step_by(8)) {
                if contexts.contains(&u64::from_ne_bytes(*word))
                    && let Some(mr) =
                        memory.read(address).filter(|mr| is_region(mr, &memory, &mapped))
                {
                    found(mr.addr, mr.length);
                }
            }
        }
    }
    budget.remains().then_some(()).or_log(pid, "the search for its buffers ran out of time")
}

#[cfg(test)]
mod tests {
    use std::hint::black_box;

    use commprobe_abi::Plain;

    use super::*;

    #[test]
    fn a_region_is_told_from_objects_that_start_like_one() {
        let (device, buffer) = (Box::new(0u64), vec![1u8; 5000]);
        let context = &raw const *device as u64;
        let (domain, stranger) = (Box::new(context), Box::new(0u64));
        let (pd, addr) = (&raw const *domain as u64, buffer.as_ptr() as u64);
        let region = Mr { context, pd, addr, length: 5000, ..Plain::zeroed() };
        let objects = black_box(vec![
            region,
            Mr { length: addr, ..region },
            Mr { length: 100, pd: &raw const *stranger as u64, ..region },
            Mr { addr: 16, length: 200, ..region },
        ]);
        let mut found = Vec::new();
        search(std::process::id(), &[context], |address, bytes| found.push((address, bytes)));
        // The stack has copies.
        found.dedup();
        assert_eq!(found, [(addr, 5000)]);
        black_box((objects, domain));
    }
}
