//! The recorder's side of one process's rings. Nothing in them is trusted.

mod summing;

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::atomic::Ordering::{Acquire, Relaxed};
use std::time::Duration;

use anyhow::{Result, ensure};
use commprobe_abi::segment::{self as layout, CHUNK_RECORDS, CHUNKS, Header, NO_DEADLINE};
use commprobe_text::units;
use commprobe_trace::{ConnectionId, Omission, Probe};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use rustc_hash::FxHashMap;

use super::lease::{LEASE_NS, Lease};
use super::memory::{self, Mapping, OTHER_VERSION};
use super::memory_budget;
use super::reader::{self, JobClock, Reader};
use super::thread_ids::ThreadIds;
use crate::clock::{CycleClock, MILLISECOND};
use crate::headroom::MemoryLimits;
use crate::recorder::Stream;
use crate::sink::{Caller, Sink};
use crate::{Mode, clock};

/// For the agent to let go of rings that another recorder has asked for.
const HANDOVER_NS: u64 = 500 * MILLISECOND;
const MAX_WAITING_RECORDS: u64 = (CHUNKS * CHUNK_RECORDS) as u64;
/// Chunks are given back in groups of this many.
const GROUP: usize = 64;

pub enum Adoption {
    Done(Box<Segment>),
    /// The job is still setting the memory up.
    TooEarly,
    /// Another recorder has it, or is about to.
    Taken,
}

pub struct Segment {
    pub pid: u32,
    /// The process's descriptor, unless it handed the rings in.
    pub found_at: Option<PathBuf>,
    pub inode: u64,
    pub limits: MemoryLimits,
    /// Known from the first queue pair on.
    probe: Option<Probe>,
    file: File,
    mapping: Arc<Mapping>,
    pub lease: Arc<Lease>,
    clock: JobClock,
    readers: Vec<Reader>,
    thread_ids: ThreadIds,
    last_serial: u64,
    /// For a lasting recorder: each queue pair's slot and serial, and whether it was seen to have gone.
    declared: FxHashMap<ConnectionId, (usize, u64, bool)>,
    members_read: u32,
    /// The job has recorded without a break since this time.
    recording_since: u64,
    /// The most records that one drain has found since memory was last given back.
    most_waiting: u64,
    /// The records that were waiting when they were last counted, and those taken since.
    counted: u64,
    taken: u64,
    deadline: Option<u64>,
    last_look: u64,
}

#[derive(Clone, Copy, PartialEq)]
enum Slots {
    All,
    /// What ended before this recorder came is of no interest.
    Live,
}

fn is_wanted(header: &Header) -> bool {
    let now = clock::now();
    (now..=now + LEASE_NS).contains(&header.wanted_until.load(Relaxed))
}

/// One recorder at a time can read them, and the agent gives way to any other.
fn lock(file: &File, header: &Header, mode: Mode, patience_until: u64) -> bool {
    if mode == Mode::Continuous {
        let is_spoken_for =
            header.is_on_offer.load(Relaxed) != 0 && header.lease.load(Relaxed) != 0;
        return !is_spoken_for && !is_wanted(header) && file.try_lock().is_ok();
    }
    while file.try_lock().is_err() {
        if clock::now() > patience_until {
            return false;
        }
        header.wanted_until.store(clock::now() + HANDOVER_NS, Relaxed);
        std::thread::sleep(Duration::from_millis(1));
    }
    true
}

impl Segment {
    /// Switches recording on. One that has been [`Adoption::Taken`] before is not waited for again.
    pub fn adopt(
        (pid, file): (u32, &File),
        may_wait: bool,
        sink: &mut Sink,
        cycles: &CycleClock,
    ) -> Result<Adoption> {
        let seals = SealFlag::from_bits_truncate(fcntl(file, FcntlArg::F_GET_SEALS)?);
        if !seals.contains(SealFlag::F_SEAL_SHRINK) {
            return Ok(Adoption::TooEarly);
        }
        let mapping = Arc::new(Mapping::of(file, pid)?);
        let header = mapping.header();
        match header.magic.load(Acquire) {
            0 => return Ok(Adoption::TooEarly),
            magic => ensure!(magic == layout::MAGIC, OTHER_VERSION),
        }
        let patience_until = if may_wait { clock::now() + HANDOVER_NS } else { 0 };
        if !lock(file, header, sink.recorder.mode, patience_until) {
            return Ok(Adoption::Taken);
        }
        let rank = Some(header.rank.load(Relaxed)).filter(|rank| *rank != layout::NO_RANK);
        sink.catalogue.process(&mut sink.recorder, pid, rank);
        let counts_cycles = header.counts_cycles.load(Relaxed) != 0;
        let clock = JobClock { counts_cycles, offset_ns: header.clock_offset_ns.load(Relaxed) };
        let mut segment = Self {
            pid,
            found_at: None,
            inode: file.metadata()?.ino(),
            limits: MemoryLimits::of(pid),
            probe: None,
            file: file.try_clone()?,
            clock,
            lease: Lease::new(mapping.clone(), clock),
            mapping,
            readers: Vec::new(),
            thread_ids: ThreadIds::of(pid),
            last_serial: 0,
            declared: FxHashMap::default(),
            members_read: 0,
            recording_since: 0,
            most_waiting: 0,
            counted: 0,
            taken: 0,
            deadline: None,
            last_look: clock::now(),
        };
        segment.switch_on(sink, cycles);
        Ok(Adoption::Done(Box::new(segment)))
    }

    fn switch_on(&mut self, sink: &mut Sink, cycles: &CycleClock) {
        let header = self.mapping.header();
        let created = self.clock.time(header.created.load(Relaxed), cycles);
        let is_new = created >= sink.recorder.start;
        if header.is_on_offer.swap(0, Relaxed) != 0 && is_new {
            return;
        }
        let mut most = MAX_WAITING_RECORDS;
        for cursor in header.rings.claimed().map(|index| &header.cursors[index]) {
            let count = cursor.waiting().min(most);
            reader::skip(&self.mapping, cursor, count);
            cursor.dropped().store(0, Relaxed);
            most -= count;
        }
        header.dropped.store(0, Relaxed);
        header.unrecorded_children.store(0, Relaxed);
        header.in_full_until.store(NO_DEADLINE, Relaxed);
        self.take_sums().for_each(drop);
        self.allow(memory_budget::first(&self.limits));
        self.lease.renew(cycles);
        self.recording_since = clock::now();
        // By the first drain, those that were in use might have been destroyed too.
        self.read_queue_pairs(Slots::Live, sink, cycles);
        let is_injected = self.mapping.header().is_injected.load(Relaxed) != 0;
        if is_new && !is_injected && sink.recorder.mode == Mode::Limited {
            let (pid, late) = (self.pid, units::time(self.recording_since.saturating_sub(created)));
            let text = format!(
                "Pid {pid} was found {late} after it had connected, so any steps before that are missing."
            );
            sink.recorder.omit(Omission::FirstSteps, text);
        }
    }

    /// After an exec, or once its pid has been reused, a process may have other rings.
    pub fn is_still_held(&self) -> bool {
        self.found_at.as_ref().is_none_or(|link| {
            memory::is_named_so(link) && fs::metadata(link).is_ok_and(|it| it.ino() == self.inode)
        })
    }

    /// Whether another recorder asks for it.
    pub fn is_wanted(&self) -> bool {
        is_wanted(self.mapping.header())
    }

    /// Lets go of it, and gives what is needed to take it up again.
    pub fn lend(self) -> Option<File> {
        let file = self.file.try_clone().ok()?;
        drop(self);
        file.unlock().ok().map(|()| file)
    }

    /// The probes that write to these rings.
    pub fn probes(&self) -> impl Iterator<Item = Probe> {
        let has_plugin = self.mapping.header().plugin_version.load(Relaxed) != 0;
        self.probe.into_iter().chain(has_plugin.then_some(Probe::Plugin))
    }

    pub fn read_members(&mut self, sink: &mut Sink) {
        for member in self.mapping.header().new_members(&mut self.members_read) {
            sink.nccl.add_member(member, (self.pid, self.recording_since == 0));
        }
    }

    fn stream(&self) -> Stream {
        Stream::Calls(self.probe.unwrap_or(Probe::Tap))
    }

    pub fn drain(&mut self, sink: &mut Sink, cycles: &CycleClock) {
        self.read_queue_pairs(Slots::All, sink, cycles);
        let mut most = MAX_WAITING_RECORDS;
        for index in Vec::from_iter(self.mapping.header().rings.claimed()) {
            most -= self.drain_ring(index, most, sink, cycles);
        }
        self.most_waiting = self.most_waiting.max(MAX_WAITING_RECORDS - most);
        self.taken += MAX_WAITING_RECORDS - most;
        self.book_sums(sink);
        let header = self.mapping.header();
        if header.dropped.load(Relaxed) != 0 {
            sink.recorder.count_lost(self.stream(), header.dropped.swap(0, Relaxed));
        }
        if header.unrecorded_children.load(Relaxed) != 0 {
            header.unrecorded_children.store(0, Relaxed);
            let text = format!(
                "Children of pid {} made calls before they were found, which are missing.",
                self.pid
            );
            sink.recorder.omit(Omission::FirstSteps, text);
        }
        if header.has_unseen_calls.load(Relaxed) != 0 {
            let text = format!(
                "Pid {} uses more providers than the tap can follow, so some of its calls are missing.",
                self.pid
            );
            sink.recorder.omit(Omission::Calls, text);
        }
        self.renew_lease(sink, cycles);
    }

    fn renew_lease(&mut self, sink: &mut Sink, cycles: &CycleClock) {
        if self.lease.is_due() && self.lease.renew(cycles) {
            let now = clock::now();
            let lapsed =
                self.clock.time(self.mapping.header().lapsed.load(Relaxed), cycles).min(now);
            self.recording_since = now;
            sink.recorder.gap(self.stream(), self.pid, lapsed, now);
            let text =
                "The recorder was held up for seconds, and the job stopped recording meanwhile.";
            sink.recorder.omit(Omission::Pause, text);
        }
    }

    fn read_queue_pairs(&mut self, wanted: Slots, sink: &mut Sink, cycles: &CycleClock) {
        let header = self.mapping.header();
        let newest = header.last_serial.load(Acquire);
        if newest <= self.last_serial {
            return;
        }
        let slots = header.queue_pairs.iter().take_while(|slot| slot.was_ever_used()).enumerate();
        let slots =
            slots.filter(|(_, slot)| wanted == Slots::All || slot.retired.load(Relaxed) == 0);
        let entries = slots.filter_map(|(index, slot)| Some((slot.read(self.last_serial)?, index)));
        let mut entries = Vec::from_iter(entries.filter(|(entry, _)| entry.0 <= newest));
        entries.sort_by_key(|(entry, _)| entry.0);
        self.last_serial = newest;
        for ((serial, stamp, declaration), index) in entries {
            let is_marked = declaration.is_marked();
            let probe = *self.probe.insert(if is_marked { Probe::Marks } else { Probe::Tap });
            let from_start = self.clock.time(stamp, cycles) >= self.recording_since;
            let id = sink.catalogue.declare(
                &mut sink.recorder,
                (self.pid, probe),
                &declaration,
                from_start,
            );
            let is_continuous = sink.recorder.mode == Mode::Continuous;
            self.declared
                .extend(id.filter(|_| is_continuous).map(|id| (id, (index, serial, false))));
        }
    }

    pub fn take_destroyed(&mut self) -> Vec<(u32, ConnectionId)> {
        let slots = &self.mapping.header().queue_pairs;
        let destroyed = self.declared.extract_if(|_, (index, serial, was_gone)| {
            std::mem::replace(was_gone, !slots[*index].is_live_with(*serial))
        });
        destroyed.map(|(id, _)| (self.pid, id)).collect()
    }

    /// Takes at most `most` records, and gives how many.
    fn drain_ring(&mut self, index: usize, most: u64, sink: &mut Sink, cycles: &CycleClock) -> u64 {
        self.readers.resize(self.readers.len().max(index + 1), Reader::default());
        let (mut reader, cursor) = (self.readers[index], &self.mapping.header().cursors[index]);
        let (has_ended, waiting) = (cursor.has_ended(), cursor.waiting());
        let count = if reader.is_damaged { 0 } else { waiting.min(most) };
        // The records may name a queue pair that connected a moment ago.
        if count > 0 {
            self.read_queue_pairs(Slots::All, sink, cycles);
        }
        let header = self.mapping.header();
        let cursor = &header.cursors[index];
        if count > 0 {
            let tid = *reader.tid.get_or_insert_with(|| self.thread_ids.on_host(cursor.owner()));
            sink.catalogue.thread(&mut sink.recorder, self.pid, tid);
            let (from_start, probe) = (self.recording_since == 0, self.probe.unwrap_or(Probe::Tap));
            let caller = Caller { pid: self.pid, tid, probe, from_start };
            reader.take((&self.mapping, cursor), count, (self.clock, cycles), caller, sink);
        }
        reader.count_dropped(cursor, (self.pid, self.stream()), sink);
        if has_ended && count == waiting && !reader.is_damaged {
            header.pool.clear(cursor);
            header.rings.release(index);
            reader = Reader::default();
        }
        self.readers[index] = reader;
        count
    }

    pub fn chunks_touched(&self) -> usize {
        (self.mapping.header().chunks_touched.load(Relaxed) as usize).min(CHUNKS)
    }

    /// Besides one for each thread, which is less than its stack has taken.
    pub fn allow(&self, chunks: u32) {
        let (header, chunks) = (self.mapping.header(), chunks + self.readers.len() as u32);
        if header.chunks_allowed.load(Relaxed) != chunks {
            header.chunks_allowed.store(chunks, Relaxed);
        }
    }

    /// Gives back what a burst took, and the job's rate no longer needs.
    pub fn trim(&mut self) {
        let header = self.mapping.header();
        let needed =
            std::mem::take(&mut self.most_waiting) as usize / CHUNK_RECORDS + self.readers.len();
        let kept = (2 * needed).min(header.chunks_allowed.load(Relaxed) as usize).max(GROUP);
        let groups = (kept.next_multiple_of(GROUP)..self.chunks_touched()).step_by(GROUP);
        for first in groups.rev() {
            let give_back = || {
                self.mapping.give_back(first..first + GROUP);
                let is_last = |touched| (touched as usize <= first + GROUP).then_some(first as u32);
                let _ = header.chunks_touched.fetch_update(Relaxed, Relaxed, is_last);
            };
            header.pool.chunks.while_free(first, give_back);
        }
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        let header = self.mapping.header();
        header.lease.store(0, Relaxed);
        header.chunks_touched.store(0, Relaxed);
        self.mapping.give_back(0..CHUNKS);
    }
}
