//! Records where the job's threads and memory are, and the state of the host's devices.
//!
//! Whatever can block, in a driver or on a job's memory map, runs on a thread of its own.

mod affinity;
mod ethtool;
mod gpus;
mod memory;
mod nic_counters;
mod pages;
mod registered;
mod survey;
mod worker;

use std::io;

use commprobe_abi::kernel::kind;
use commprobe_abi::placement::RegionEvent;
use commprobe_trace::{
    Event, EventKind, Note, RegionKind, Released, State, Tid, Timestamp, placement_source as source,
};

use self::affinity::Affinity;
use self::memory::{Memory, Regions};
pub use self::survey::Survey;
use self::survey::Surveyed;
use self::worker::{Finding, Reports};
use super::recorder::{Recorder, Stream};
use super::sink::Sink;
use crate::kernel::KernelEvent;
use crate::source::EventSource;

pub struct Placement {
    affinity: Affinity,
    memory: Memory,
    devices: survey::Watch,
    reports: Reports,
}

fn is_on(states: &[Note], name: &str) -> bool {
    states
        .iter()
        .any(|note| matches!(note, Note::Source(it) if it.name == name && it.state == State::On))
}

impl Placement {
    pub fn start(
        surveyed: Surveyed,
        kernel_states: &[Note],
        recorder: &mut Recorder,
    ) -> io::Result<Self> {
        let Surveyed { notes, devices, reports, outbox } = surveyed;
        notes.iter().for_each(|note| recorder.note(note));
        Ok(Self {
            affinity: Affinity::start(is_on(kernel_states, source::AFFINITY), recorder),
            memory: Memory::start(is_on(kernel_states, source::REGISTRATION), outbox, recorder)?,
            devices,
            reports,
        })
    }

    fn pinned(&mut self, sink: &mut Sink, event: &RegionEvent) {
        let RegionEvent { time, since, address, bytes, task, cpu, .. } = *event;
        let (is_buffer, failed) = (event.kind == kind::REGISTRATION, event.failed != 0);
        if is_buffer {
            sink.catalogue.task(&mut sink.recorder, task.pid, task.tid, task.name);
            let kind = EventKind::Registration { since: Timestamp(since), bytes, failed };
            sink.recorder.event(
                Stream::Placement,
                Event { time: Timestamp(time), tid: Tid(task.tid), cpu, kind },
            );
        }
        if !failed && bytes > 0 {
            let kind = if is_buffer { RegionKind::Buffer } else { RegionKind::Queue };
            self.memory.locate_region(&mut sink.recorder, (task.pid, kind), address, bytes);
        }
    }
}

impl EventSource for Placement {
    fn cover(&mut self, sink: &mut Sink, pid: u32) {
        self.affinity.read(&mut sink.recorder, pid);
    }

    fn drain(&mut self, sink: &mut Sink) {
        for declared in sink.catalogue.unlocated.drain(..) {
            self.memory.locate_queues(&declared);
            self.affinity.expect_new_threads();
        }
        self.reports.ready().for_each(|finding| record(sink, &mut self.memory.regions, finding));
    }

    fn react(&mut self, sink: &mut Sink, kernel_event: &KernelEvent) {
        match kernel_event {
            KernelEvent::Masked(event) => self.affinity.changed(&mut sink.recorder, event),
            KernelEvent::Pinned(event) => self.pinned(sink, event),
            _ => {}
        }
    }

    fn upkeep(&mut self, sink: &mut Sink) {
        self.affinity.poll(sink);
        self.memory.search_due();
    }

    fn release(&mut self, sink: &Sink, released: &mut Released) {
        self.affinity.release(&sink.catalogue, released);
        self.memory.release(&released.pids);
    }

    fn finish(self: Box<Self>, sink: &mut Sink, _end: u64) {
        // That asks for the devices' last readings.
        drop(self.devices);
        let mut regions = self.memory.finish();
        self.reports.remaining().for_each(|finding| record(sink, &mut regions, finding));
    }
}

fn record(sink: &mut Sink, regions: &mut Regions, finding: Finding) {
    match finding {
        Finding::Note(note) => sink.recorder.note(&note),
        Finding::Uses { pid, gpu } => sink.catalogue.note_gpu(&mut sink.recorder, pid, gpu),
        Finding::Registered(region) => regions.admit(&mut sink.recorder, region, |recorder, it| {
            recorder.note(&Note::Region(it));
            true
        }),
    }
}
