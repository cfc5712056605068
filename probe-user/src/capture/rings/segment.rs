//! The recorder's side of one process's rings. Nothing in them is trusted.

use std::fs::{self, File};
use std::os::unix::fs::MetadataExt;
use std::path::PathBuf;
use std::sync::atomic::Ordering::{Acquire, Relaxed};

use anyhow::{Result, ensure};
use commprobe_abi::call::{Call, kind};
use commprobe_abi::queue_pair::flag;
use commprobe_abi::segment::{self as layout, RING_RECORDS};
use nix::fcntl::{FcntlArg, SealFlag, fcntl};
use procfs::process::Process;

use super::memory::{self, Mapping, OTHER_VERSION};
use crate::capture::Span;
use crate::capture::clock::{self, CycleClock, SECOND};
use crate::capture::recorder::Stream;
use crate::capture::sink::{Caller, Sink};
use crate::trace::Probe;

/// A recorder that is stopped or killed costs the job nothing after this long.
const LEASE_NS: u64 = 2 * SECOND;
/// Set in the id of a thread that was gone before its id on the host could be looked up.
const UNTRANSLATED: u32 = 1 << 30;
/// A lasting recorder keeps at most this many of a ring's records mapped, which is 768 KiB.
const MAPPED_RECORDS: u64 = 1 << 14;

/// Converts between the job's stamps and the trace's time.
#[derive(Clone, Copy)]
struct JobClock {
    counts_cycles: bool,
    offset_ns: u64,
}

impl JobClock {
    #[inline(always)]
    fn time(self, stamp: u64, cycles: &CycleClock) -> u64 {
        if self.counts_cycles { cycles.time(stamp) } else { stamp.wrapping_sub(self.offset_ns) }
    }

    fn stamp(self, time: u64, cycles: &CycleClock) -> u64 {
        if self.counts_cycles { cycles.cycles(time) } else { time.wrapping_add(self.offset_ns) }
    }
}

#[derive(Clone, Copy, Default)]
struct Reader {
    taken: u64,
    dropped: u64,
    /// The owner's id in the job's namespace, and on the host.
    tid: (u32, u32),
    last_stamp: u64,
    last_time: u64,
    /// It offered a record that was never written. Reading on would make this process allocate
    /// the job's memory.
    is_forged: bool,
}

pub struct Segment {
    pub pid: u32,
    /// The process's descriptor, unless it handed the rings in.
    pub found_at: Option<PathBuf>,
    /// Known from the first queue pair on.
    probe: Option<Probe>,
    file: File,
    mapping: Mapping,
    clock: JobClock,
    readers: Vec<Reader>,
    last_serial: u64,
    members_read: u32,
    ringless_dropped: u64,
    /// The job has recorded without a break since this time.
    recording_since: u64,
    lease_until: u64,
}

impl Segment {
    /// Switches recording on. Gives nothing if the job is still setting the memory up.
    pub fn adopt(
        pid: u32,
        file: File,
        sink: &mut Sink,
        cycles: &CycleClock,
    ) -> Result<Option<Self>> {
        let seals = SealFlag::from_bits_truncate(fcntl(&file, FcntlArg::F_GET_SEALS)?);
        if !seals.contains(SealFlag::F_SEAL_SHRINK) {
            return Ok(None);
        }
        let mapping = Mapping::of(&file)?;
        let header = mapping.header();
        match header.magic.load(Acquire) {
            0 => return Ok(None),
            magic => ensure!(magic == layout::MAGIC, OTHER_VERSION),
        }
        ensure!(file.try_lock().is_ok(), "another commprobe is recording them");

        let rank = Some(header.rank.load(Relaxed)).filter(|rank| *rank != layout::NO_RANK);
        sink.catalogue.process(&mut sink.recorder, pid, rank);
        let counts_cycles = header.counts_cycles.load(Relaxed) != 0;
        let clock = JobClock { counts_cycles, offset_ns: header.clock_offset_ns.load(Relaxed) };
        // Only a job that this recorder launched is recording, with nothing taken so far.
        let is_fresh = header.lease.load(Relaxed) != 0 && header.recorders.load(Relaxed) == 0;
        header.recorders.fetch_add(1, Relaxed);
        let mut readers = Vec::new();
        for cursor in header
            .cursors
            .iter()
            .take(header.rings_used.load(Acquire) as usize)
            .filter(|_| !is_fresh)
        {
            let (taken, dropped) = (cursor.written(), cursor.dropped().load(Relaxed));
            cursor.take_until(taken);
            readers.push(Reader { taken, dropped, ..Reader::default() });
        }
        let ringless_dropped = if is_fresh { 0 } else { header.dropped.load(Relaxed) };
        let now = clock::now();
        let lease_until = now + LEASE_NS;
        header.lease.store(clock.stamp(lease_until, cycles), Relaxed);
        let recording_since = if is_fresh { 0 } else { clock::now() };
        Ok(Some(Self {
            pid,
            found_at: None,
            probe: None,
            file,
            mapping,
            clock,
            readers,
            last_serial: 0,
            members_read: 0,
            ringless_dropped,
            recording_since,
            lease_until,
        }))
    }

    pub fn is(&self, file: &File) -> bool {
        let inode = |file: &File| file.metadata().map(|metadata| metadata.ino()).ok();
        inode(file) == inode(&self.file)
    }

    /// After an exec, or once its pid has been reused, a process may have other rings.
    pub fn is_still_held(&self) -> bool {
        let inode = self.file.metadata().map(|own| own.ino()).ok();
        self.found_at.as_ref().is_none_or(|link| {
            memory::is_named_so(link) && fs::metadata(link).map(|it| it.ino()).ok() == inode
        })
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
        let rings = (self.mapping.header().rings_used.load(Acquire) as usize).min(layout::RINGS);
        self.readers.resize(rings.max(self.readers.len()), Reader::default());
        self.read_queue_pairs(sink, cycles);
        for index in 0..rings {
            self.drain_ring(index, sink, cycles);
        }
        let dropped = self.mapping.header().dropped.load(Relaxed);
        sink.recorder.count_lost(self.stream(), dropped.saturating_sub(self.ringless_dropped));
        self.ringless_dropped = dropped;
        self.renew_lease(sink, cycles);
    }

    /// Seldom, since each renewal takes the lease's cache line from the job's threads.
    fn renew_lease(&mut self, sink: &mut Sink, cycles: &CycleClock) {
        let now = clock::now();
        if now + LEASE_NS * 3 / 4 < self.lease_until {
            return;
        }
        let lapsed_at = std::mem::replace(&mut self.lease_until, now + LEASE_NS);
        if self.mapping.header().lease.swap(self.clock.stamp(self.lease_until, cycles), Relaxed)
            == 0
        {
            self.recording_since = clock::now();
            sink.recorder.gap(self.stream(), self.pid, lapsed_at.min(now), self.recording_since);
            sink.recorder.caveat(
                "The recorder was held up for seconds, and the job stopped recording meanwhile.",
            );
        }
    }

    fn read_queue_pairs(&mut self, sink: &mut Sink, cycles: &CycleClock) {
        let header = self.mapping.header();
        let newest = header.last_serial.load(Acquire);
        if newest <= self.last_serial {
            return;
        }
        let slots = header.queue_pairs.iter().take_while(|slot| slot.was_ever_used());
        // What ended before this recorder came is of no interest.
        let is_history = self.last_serial == 0 && self.recording_since != 0;
        let slots = slots.filter(|slot| !is_history || slot.retired.load(Relaxed) == 0);
        let mut entries: Vec<_> = slots.filter_map(|slot| slot.read(self.last_serial)).collect();
        entries.retain(|entry| entry.0 <= newest);
        entries.sort_by_key(|entry| entry.0);
        self.last_serial = newest;
        for (_, stamp, declaration) in entries {
            let is_marked = declaration.queue_pair.flags & flag::MARKED != 0;
            let probe = *self.probe.insert(if is_marked { Probe::Marks } else { Probe::Tap });
            let from_start = self.clock.time(stamp, cycles) >= self.recording_since;
            sink.catalogue.declare(&mut sink.recorder, (self.pid, probe), &declaration, from_start);
        }
    }

    fn drain_ring(&mut self, index: usize, sink: &mut Sink, cycles: &CycleClock) {
        let written = self.mapping.header().cursors[index].written();
        if written != self.readers[index].taken && !self.readers[index].is_forged {
            // The records may name a queue pair that connected a moment ago.
            self.read_queue_pairs(sink, cycles);
            self.take_records(index, written, sink, cycles);
        }
        let (stream, reader) = (self.stream(), &mut self.readers[index]);
        let dropped = self.mapping.header().cursors[index].dropped().load(Relaxed);
        if dropped != reader.dropped {
            sink.recorder.count_lost(stream, dropped.saturating_sub(reader.dropped));
            sink.recorder.gap(stream, self.pid, reader.last_time + 1, clock::now());
            reader.dropped = dropped;
        }
    }

    fn take_records(&mut self, index: usize, written: u64, sink: &mut Sink, cycles: &CycleClock) {
        let (cursor, ring) = (&self.mapping.header().cursors[index], self.mapping.ring(index));
        let (stream, mut reader) = (self.stream(), self.readers[index]);
        let own_tid = cursor.owner();
        if own_tid != reader.tid.0 {
            reader.tid = (own_tid, host_tid(self.pid, own_tid));
            sink.catalogue.thread(&mut sink.recorder, self.pid, reader.tid.1);
        }
        let caller = Caller {
            pid: self.pid,
            from_start: self.recording_since == 0,
            tid: reader.tid.1,
            probe: self.probe.unwrap_or(Probe::Tap),
        };
        let (waiting, latest) = (written.wrapping_sub(reader.taken), clock::now() + SECOND);
        let mut waiting = waiting.min(RING_RECORDS as u64);
        if !sink.recorder.has_room_for(waiting) {
            sink.recorder.count_lost(stream, std::mem::take(&mut waiting));
            sink.recorder.gap(stream, self.pid, reader.last_time + 1, clock::now());
        }
        for position in 0..waiting {
            let call = ring.load(reader.taken.wrapping_add(position));
            if call.kind == 0 {
                reader.is_forged = true;
                sink.recorder.count_lost(stream, waiting - position);
                sink.recorder.caveat(format!(
                    "Pid {} has damaged one of its rings, which is read no further.",
                    self.pid
                ));
                break;
            }
            if call.time != reader.last_stamp {
                let time = self.clock.time(call.time, cycles);
                if time > latest {
                    sink.recorder.count_lost(stream, 1);
                    continue;
                }
                // A step in the conversion must not reorder a thread's records.
                (reader.last_stamp, reader.last_time) = (call.time, time.max(reader.last_time));
            }
            let is_time =
                call.since != 0 && !matches!(call.kind, kind::PROXY_OP | kind::COLLECTIVE);
            let since = if is_time { self.clock.time(call.since, cycles) } else { call.since };
            sink.call(caller, &Call { time: reader.last_time, since, ..call });
        }
        if sink.recorder.span == Span::Lasting
            && reader.taken / MAPPED_RECORDS != written / MAPPED_RECORDS
        {
            self.mapping.unmap_pages(index);
        }
        reader.taken = written;
        cursor.take_until(written);
        self.readers[index] = reader;
    }
}

impl Drop for Segment {
    fn drop(&mut self) {
        self.mapping.header().lease.store(0, Relaxed);
    }
}

/// The host's id of the thread that knows itself as `own_tid`.
fn host_tid(pid: u32, own_tid: u32) -> u32 {
    let Ok(process) = Process::new(pid as i32) else { return own_tid };
    let innermost = |status: procfs::process::Status| status.nspid?.get(1..)?.last().copied();
    if process.status().ok().and_then(innermost).is_none() {
        return own_tid;
    }
    let mut tasks = process.tasks().into_iter().flatten().flatten();
    let task = tasks.find(|task| task.status().ok().and_then(innermost) == Some(own_tid as i32));
    task.map_or(UNTRANSLATED | pid.wrapping_add(own_tid), |task| task.tid as u32)
}
