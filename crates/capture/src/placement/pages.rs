//! Asks the kernel which NUMA node holds a job's pages. Nothing is moved or faulted in.

use std::collections::BTreeMap;
use std::io;

use commprobe_trace::Region;

/// Of a larger region, this many pages are looked up, evenly spread.
const SAMPLE_PAGES: u64 = 64;

/// The node of each address. Device memory, and a page that is not in memory, has none.
#[allow(unsafe_code)]
pub fn nodes(pid: u32, addresses: &[u64]) -> io::Result<Vec<Option<u32>>> {
    let mut status = vec![-1i32; addresses.len()];
    let no_targets = std::ptr::null::<i32>();
    // SAFETY: both arrays have the length that is passed. Without targets the call only reports.
    let result = unsafe {
        let (count, pages) = (addresses.len(), addresses.as_ptr());
        libc::syscall(libc::SYS_move_pages, pid, count, pages, no_targets, status.as_mut_ptr(), 0)
    };
    if result < 0 {
        return Err(io::Error::last_os_error());
    }
    Ok(status.into_iter().map(|node| node.try_into().ok()).collect())
}

/// The pages to ask about, and whether the range has more.
fn sample(address: u64, bytes: u64, page: u64) -> (Vec<u64>, bool) {
    let first = address / page;
    let pages = address.saturating_add(bytes.saturating_sub(1)) / page - first + 1;
    // An odd stride meets every node of an interleaved range.
    let stride = pages.div_ceil(SAMPLE_PAGES) | 1;
    ((0..pages).step_by(stride as usize).map(|index| (first + index) * page).collect(), stride > 1)
}

/// Fills in where the region's pages are.
pub fn locate(region: &mut Region) -> io::Result<()> {
    let Some(address) = region.address else { return Ok(()) };
    let (addresses, sampled) = sample(address, region.bytes, procfs::page_size());
    let mut counts = BTreeMap::new();
    for node in nodes(region.pid.0, &addresses)?.into_iter().flatten() {
        *counts.entry(node).or_insert(0) += 1;
    }
    (region.pages_asked, region.sampled) = (addresses.len() as u32, sampled);
    region.pages_on_node = counts.into_iter().collect();
    Ok(())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn small_ranges_are_asked_about_whole_and_large_ones_sampled() {
        assert_eq!(sample(4095, 2, 4096), (vec![0, 4096], false));
        let (pages, sampled) = sample(0, 128 * 4096, 4096);
        assert!(sampled && pages[..2] == [0, 3 * 4096] && pages.len() == 43);
        assert!(sample(1 << 63, u64::MAX, 4096).0.len() <= SAMPLE_PAGES as usize);
    }
}
