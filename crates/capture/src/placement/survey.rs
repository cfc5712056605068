//! Reads the host's topology and devices before the recording, and watches them until its end.

use std::sync::mpsc::{Receiver, RecvTimeoutError, Sender, channel};
use std::time::{Duration, Instant};
use std::{io, thread};

use commprobe_trace::{Note, Source, State, placement_source as source};

use super::gpus::Gpus;
use super::nic_counters;
use super::worker::{self, Outbox, Reports};

/// NVML takes seconds to wake GPUs that nothing has open.
const MAX_START: Duration = Duration::from_secs(15);
const SAMPLE_GPUS_EVERY: Duration = Duration::from_secs(1);

/// It runs while the eBPF programs load.
pub struct Survey {
    first_notes: Vec<(&'static str, Receiver<Vec<Note>>)>,
    surveyed: Surveyed,
}

pub struct Surveyed {
    pub notes: Vec<Note>,
    pub devices: Watch,
    pub outbox: Outbox,
    pub reports: Reports,
}

/// Dropping it ends the watching.
pub struct Watch(Vec<Sender<()>>);

/// A thread's side of the survey.
struct Watcher {
    first_notes: Sender<Vec<Note>>,
    outbox: Outbox,
    end: Receiver<()>,
}

impl Survey {
    pub fn begin() -> io::Result<Self> {
        let (outbox, reports) = worker::channel();
        let (mut first_notes, mut devices) = (Vec::new(), Watch(Vec::new()));
        for (name, work) in [
            (source::TOPOLOGY, read_topology as fn(Watcher)),
            (source::NIC_COUNTERS, watch_nics),
            (source::NVML, watch_gpus),
        ] {
            let ((sender, receiver), (ender, end)) = (channel(), channel());
            let watcher = Watcher { first_notes: sender, outbox: outbox.clone(), end };
            thread::Builder::new().spawn(move || work(watcher))?;
            first_notes.push((name, receiver));
            devices.0.push(ender);
        }
        Ok(Self { first_notes, surveyed: Surveyed { notes: Vec::new(), devices, outbox, reports } })
    }

    pub fn wait(mut self) -> Surveyed {
        let deadline = Instant::now() + MAX_START;
        for (name, notes) in self.first_notes {
            let notes = notes.recv_timeout(deadline.saturating_duration_since(Instant::now()));
            let silent = |_| vec![Source::note(name, State::Failed, "a driver did not answer")];
            self.surveyed.notes.extend(notes.unwrap_or_else(silent));
        }
        self.surveyed
    }
}

fn read_topology(watcher: Watcher) {
    let state = Source::note(source::TOPOLOGY, State::On, "the host's nodes and devices");
    let _ =
        watcher.first_notes.send(vec![state, Note::Topology(commprobe_host::topology().into())]);
}

fn watch_nics(watcher: Watcher) {
    let read = || nic_counters::read("/sys".as_ref()).into_iter().map(Note::NicCounters);
    let mut notes: Vec<_> = read().collect();
    notes.push(match notes.is_empty() {
        true => Source::note(source::NIC_COUNTERS, State::Off, "no RDMA device"),
        false => Source::note(source::NIC_COUNTERS, State::On, "read at the start and the end"),
    });
    if watcher.first_notes.send(notes).is_ok() {
        let _ = watcher.end.recv();
        read().for_each(|note| watcher.outbox.note(note));
    }
}

fn watch_gpus(watcher: Watcher) {
    let (gpus, state) = Gpus::open();
    let is_awaited = watcher.first_notes.send(vec![state]).is_ok();
    let Some(mut gpus) = gpus.filter(|_| is_awaited) else { return };
    gpus.sample(&watcher.outbox);
    while watcher.end.recv_timeout(SAMPLE_GPUS_EVERY) == Err(RecvTimeoutError::Timeout) {
        gpus.sample(&watcher.outbox);
    }
    gpus.sample(&watcher.outbox);
}
