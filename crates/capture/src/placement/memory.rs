//! Decides which of a job's memory to locate, and when to search its heap for more.

use std::io;
use std::sync::mpsc::SyncSender;

use commprobe_abi::verbs::Address;
use commprobe_host::reasons::OrLog;
use commprobe_trace::placement_source::PAGES;
use commprobe_trace::{ConnectionId, Note, Pid, QueueNodes, Region, RegionKind, Source, State};
use rustc_hash::{FxHashMap, FxHashSet};

use super::worker::{self, Finding, Outbox};
use super::{pages, registered};
use crate::catalogue::Declared;
use crate::clock::SECOND;
use crate::recorder::Recorder;
use crate::{clock, host};

/// A job can register memory without end.
const MAX_REGIONS: usize = 1 << 15;
const MAX_CONTEXTS: usize = 32;
const MAX_SEARCHES: u32 = 8;
const SEARCH_AT_MOST_EVERY_NS: u64 = 2 * SECOND;

enum Request {
    /// The addresses of a queue pair and its two completion queues.
    Queues {
        pid: u32,
        qp: ConnectionId,
        addresses: [Address; 3],
    },
    Region(Region),
}

#[derive(Default)]
struct Search {
    contexts: Vec<Address>,
    is_wanted: bool,
    not_before: u64,
    count: u32,
}

/// The ranges that the trace has, so that one that is registered or found again counts once.
#[derive(Default)]
pub struct Regions(FxHashSet<(Pid, RegionKind, u64, u64)>);

impl Regions {
    /// Hands a new region to `take`, which says whether it had room.
    pub fn admit(
        &mut self,
        recorder: &mut Recorder,
        region: Region,
        take: impl FnOnce(&mut Recorder, Region) -> bool,
    ) {
        // DMA-BUFs have no address to tell them apart by, so each gets a key of its own.
        let address = region.address.unwrap_or(!(self.0.len() as u64));
        let key = (region.pid, region.kind, address, region.bytes);
        if region.address.is_some() && self.0.contains(&key) {
            return;
        }
        if self.0.len() < MAX_REGIONS && take(recorder, region) {
            self.0.insert(key);
        } else {
            recorder.caveat("The job registered too many buffers for all of them to be located.");
        }
    }
}

pub struct Memory {
    locator: SyncSender<Request>,
    /// Absent on a host with one node, where a search could find nothing remote.
    searcher: Option<SyncSender<(u32, Vec<Address>)>>,
    sees_registrations: bool,
    pub regions: Regions,
    searches: FxHashMap<u32, Search>,
}

fn unlocated((pid, kind): (u32, RegionKind), address: u64, bytes: u64) -> Region {
    let address = Some(address).filter(|address| *address != 0);
    Region { pid: Pid(pid), kind, address, bytes, ..Region::default() }
}

fn locate(request: Request) -> (Note, io::Result<()>) {
    match request {
        Request::Region(mut region) => {
            let result = pages::locate(&mut region);
            (Note::Region(region), result)
        }
        Request::Queues { pid, qp, addresses } => {
            let nodes = pages::nodes(pid, &addresses);
            let [queue_pair, send_cq, recv_cq] = [0, 1, 2].map(|at| nodes.as_ref().ok()?[at]);
            (Note::QueueNodes(QueueNodes { qp, queue_pair, send_cq, recv_cq }), nodes.map(drop))
        }
    }
}

fn start_locator(outbox: Outbox) -> io::Result<SyncSender<Request>> {
    let mut has_failed = false;
    worker::serve(move |request| {
        let (note, result) = locate(request);
        outbox.note(note);
        // Other errors only mean that the process has ended.
        if let Err(error) = result
            && matches!(error.raw_os_error(), Some(libc::EPERM | libc::EACCES | libc::ENOSYS))
            && !std::mem::replace(&mut has_failed, true)
        {
            outbox.note(Source::note(PAGES, State::Off, format!("move_pages: {error}")));
        }
    })
}

impl Memory {
    pub fn start(
        sees_registrations: bool,
        outbox: Outbox,
        recorder: &mut Recorder,
    ) -> io::Result<Self> {
        recorder.note(&Source::note(PAGES, State::On, "the nodes of queues and buffers"));
        let locator = start_locator(outbox.clone())?;
        let search = move |(pid, contexts): (u32, Vec<Address>)| {
            registered::search(pid, &contexts, |address, bytes| {
                let mut buffer = unlocated((pid, RegionKind::Buffer), address, bytes);
                pages::locate(&mut buffer).or_log(pid, "a buffer is not located");
                outbox.send(Finding::Registered(buffer));
            });
        };
        let has_nodes = host::nodes().len() > 1;
        Ok(Self {
            locator,
            searcher: has_nodes.then(|| worker::serve(search)).transpose()?,
            sees_registrations,
            regions: Regions::default(),
            searches: FxHashMap::default(),
        })
    }

    pub fn locate_queues(&mut self, declared: &Declared) {
        let Declared { id: qp, pid, queue_pair, from_start } = *declared;
        let addresses = [queue_pair.address, queue_pair.send_cq, queue_pair.recv_cq];
        self.locator
            .try_send(Request::Queues { pid, qp, addresses })
            .or_log(pid, "a queue pair is not located");
        if !(from_start && self.sees_registrations) {
            let Search { contexts, is_wanted, .. } = self.searches.entry(pid).or_default();
            *is_wanted = true;
            if contexts.len() < MAX_CONTEXTS && !contexts.contains(&queue_pair.context) {
                contexts.push(queue_pair.context);
            }
        }
    }

    pub fn locate_region(
        &mut self,
        recorder: &mut Recorder,
        owner: (u32, RegionKind),
        address: u64,
        bytes: u64,
    ) {
        let ask = |_: &mut Recorder, region| self.locator.try_send(Request::Region(region)).is_ok();
        self.regions.admit(recorder, unlocated(owner, address, bytes), ask);
    }

    pub fn release(&mut self, pids: &[Pid]) {
        let pids: FxHashSet<_> = pids.iter().collect();
        self.regions.0.retain(|region| !pids.contains(&region.0));
        self.searches.retain(|pid, _| !pids.contains(&Pid(*pid)));
    }

    /// Its threads end once they have done what is due.
    pub fn finish(mut self) -> Regions {
        self.search_due();
        self.regions
    }

    pub fn search_due(&mut self) {
        let (Some(searcher), now) = (&self.searcher, clock::now()) else { return };
        for (pid, search) in &mut self.searches {
            if search.is_wanted && now >= search.not_before && search.count < MAX_SEARCHES {
                search.count += 1;
                search.not_before = now + SEARCH_AT_MOST_EVERY_NS;
                search.is_wanted = searcher.try_send((*pid, search.contexts.clone())).is_err();
            }
        }
    }
}
