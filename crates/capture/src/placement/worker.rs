//! How the threads that may block hand in what they find.

use std::sync::mpsc::{Receiver, SyncSender, sync_channel};
use std::time::{Duration, Instant};
use std::{io, iter, thread};

use commprobe_topology::BusId;
use commprobe_trace::{Note, Region};

const QUEUE_LENGTH: usize = 4096;
/// A driver that hangs must not keep the trace from ending.
const PATIENCE: Duration = Duration::from_secs(3);

pub enum Finding {
    Note(Box<Note>),
    /// `gpu` is absent for a process that uses several.
    Uses {
        pid: u32,
        gpu: Option<BusId>,
    },
    /// A buffer that a search found and located. It may be known already.
    Registered(Region),
}

#[derive(Clone)]
pub struct Outbox(SyncSender<Finding>);

pub struct Reports(Receiver<Finding>);

pub fn channel() -> (Outbox, Reports) {
    let (sender, receiver) = sync_channel(QUEUE_LENGTH);
    (Outbox(sender), Reports(receiver))
}

impl Outbox {
    pub fn send(&self, finding: Finding) {
        let _ = self.0.send(finding);
    }

    pub fn note(&self, note: Note) {
        self.send(Finding::Note(note.into()));
    }
}

impl Reports {
    pub fn ready(&self) -> impl Iterator<Item = Finding> {
        self.0.try_iter().take(QUEUE_LENGTH)
    }

    /// All that comes until every thread has ended.
    pub fn remaining(&self) -> impl Iterator<Item = Finding> {
        let deadline = Instant::now() + PATIENCE;
        iter::from_fn(move || {
            self.0.recv_timeout(deadline.checked_duration_since(Instant::now())?).ok()
        })
    }
}

/// Starts a thread that serves requests in turn, until the sender is dropped.
pub fn serve<T: Send + 'static>(
    handle: impl FnMut(T) + Send + 'static,
) -> io::Result<SyncSender<T>> {
    let (sender, requests) = sync_channel(QUEUE_LENGTH);
    thread::Builder::new().spawn(move || requests.into_iter().for_each(handle))?;
    Ok(sender)
}
