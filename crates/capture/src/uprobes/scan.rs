//! Finds the queue pairs of a job that is already running, by reading its memory.
//!
//! The job may never call a set-up function again, and may have libraries of its own. But each
//! queue pair is a heap object with a telling shape, and its tables lead to the provider's code.

use std::collections::HashSet;
use std::fs::File;
use std::ops::Range;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::time::Duration;
use std::{io, thread};

use commprobe_abi::queue_pair::{QueuePair, flag};
use commprobe_abi::verbs::{self, Address, Context, Qp};
use commprobe_abi::{Memory, Plain};
use commprobe_host::code::Code;
use commprobe_host::heap::{CpuBudget, ProcessMemory, SMALL_BYTES, chunks, regions, resident};
use commprobe_host::reasons::OrLog;

use super::peers;
use super::sites::{Function, Site};
use super::tables::queue_pair_sites;

const MAX_TIME: Duration = Duration::from_secs(5);
const MAX_REMEMBERED: usize = 1 << 17;

#[derive(Default)]
pub struct Found {
    pub pid: u32,
    pub sites: Vec<Site>,
    pub queue_pairs: Vec<QueuePair>,
    /// The process's scan has ended.
    pub is_last: bool,
}

/// Scans processes in turn, on a thread.
pub struct Scanner {
    pids: Sender<u32>,
    pub found: Receiver<Found>,
}

impl Scanner {
    pub fn start() -> io::Result<Self> {
        let ((pids, queue), (results, found)) = (channel(), channel());
        thread::Builder::new().spawn(move || {
            let mut seen = HashSet::new();
            for pid in queue {
                if seen.len() > MAX_REMEMBERED {
                    seen.clear();
                }
                scan(pid, &mut seen, &results);
                let _ = results.send(Found { pid, is_last: true, ..Found::default() });
            }
        })?;
        Ok(Self { pids, found })
    }

    pub fn scan(&self, pid: u32) {
        let _ = self.pids.send(pid);
    }
}

/// Whether a word could be a queue pair's last: a state past RESET, and a known type.
#[inline]
fn ends_like_a_queue_pair(word: u64) -> bool {
    const UD: u32 = 4;
    const DRIVER: u32 = 0xff;
    (verbs::QPS_INIT..=verbs::QPS_RTS).contains(&(word as u32))
        && matches!((word >> 32) as u32, verbs::QPT_RC | verbs::QPT_UC | UD | DRIVER)
}

fn is_queue_pair(qp: &Qp, memory: &impl Memory, code: &Code) -> bool {
    let is_pointer =
        |address: Address| address > 0xffff && address >> 56 == 0 && address.is_multiple_of(8);
    let children = [qp.pd, qp.send_cq, qp.recv_cq];
    is_pointer(qp.context)
        && children
            .into_iter()
            .all(|child| is_pointer(child) && memory.read(child) == Some(qp.context))
        && memory
            .read::<Context>(qp.context)
            .is_some_and(|context| code.mapping(context.poll_cq).is_some())
}

fn addresses_in(
    chunk: &Range<u64>,
    pagemap: &File,
    memory: &ProcessMemory,
    code: &Code,
) -> Vec<Address> {
    const BEFORE_LAST_WORD: usize = size_of::<Qp>() - 8;
    let mut addresses = Vec::new();
    for stretch in resident(pagemap, chunk) {
        let mut bytes = vec![0; (stretch.end - stretch.start) as usize];
        let words =
            memory.read_into(stretch.start, &mut bytes).map_or(&[][..], |()| bytes.as_chunks().0);
        for (index, _) in words
            .iter()
            .enumerate()
            .filter(|(_, word)| ends_like_a_queue_pair(u64::from_ne_bytes(**word)))
        {
            let address = (stretch.start + index as u64 * 8).wrapping_sub(BEFORE_LAST_WORD as u64);
            let local = (index * 8)
                .checked_sub(BEFORE_LAST_WORD)
                .and_then(|at| Qp::from_bytes(&bytes[at..]));
            if local
                .or_else(|| memory.read(address))
                .is_some_and(|qp| is_queue_pair(&qp, memory, code))
            {
                addresses.push(address);
            }
        }
    }
    addresses
}

fn scan(
    pid: u32,
    seen: &mut HashSet<(Address, u32, [u8; 64])>,
    results: &Sender<Found>,
) -> Option<()> {
    let (memory, code, budget) = (
        ProcessMemory::open(pid)?,
        Code::of(pid).or_log(pid, "its maps cannot be read")?,
        CpuBudget::of(MAX_TIME),
    );
    let pagemap =
        File::open(format!("/proc/{pid}/pagemap")).or_log(pid, "its heap is not scanned")?;
    // This comes first, so that a connection is either seen being made or found in memory.
    let site = Site::in_libibverbs(&code, Function::ModifyQp, "ibv_modify_qp");
    let sites = Vec::from_iter(
        site.or_log(pid, "ibv_modify_qp was not found, so new connections are unseen"),
    );
    results.send(Found { pid, sites, ..Found::default() }).ok()?;
    let mut has_any = false;
    for region in regions(pid).or_log(pid, "its heap cannot be listed")? {
        if region.end - region.start > SMALL_BYTES && (has_any || !code.has_rdma_device_open) {
            log::info!("pid {pid}: regions over {SMALL_BYTES} bytes are not scanned");
            break;
        }
        for chunk in chunks(region).take_while(|_| budget.remains()) {
            let mut found = Found { pid, ..Found::default() };
            for address in addresses_in(&chunk, &pagemap, &memory, &code) {
                has_any = true;
                let mut queue_pair = QueuePair::zeroed();
                // A forked child, such as a data loader, has a copy of its parent's.
                if queue_pair
                    .read_local(&memory, address)
                    .or_log(pid, "a queue pair went away as it was read")
                    .is_some()
                    && seen.insert((address, queue_pair.number, queue_pair.device))
                {
                    if queue_pair.flags & flag::WAS_CONNECTED != 0 {
                        peers::fill_in_peer(pid, &memory, &mut queue_pair);
                    }
                    found
                        .sites
                        .extend(queue_pair_sites(&memory, &code, address).unwrap_or_default());
                    found.queue_pairs.push(queue_pair);
                }
            }
            if !found.queue_pairs.is_empty() {
                results.send(found).ok()?;
            }
        }
    }
    if !budget.remains() {
        log::info!("pid {pid}: the scan of its heap ended at its limit of {MAX_TIME:?}");
    } else if !has_any {
        log::info!("pid {pid}: no queue pair was found in its heap");
    }
    Some(())
}
