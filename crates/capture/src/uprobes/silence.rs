//! Follows up on a process that made few posts in a window, or none. It may be slow, or have failed.

use std::collections::HashMap;
use std::sync::mpsc::{Receiver, SyncSender, channel, sync_channel};
use std::time::Duration;
use std::{io, thread};

use commprobe_abi::queue_pair::QueuePair;
use commprobe_host::heap::ProcessMemory;

use super::peers;

const FEW_POSTS: u32 = 8;
const MAX_QUEUE_PAIRS: usize = 4096;
/// Each question is a command to the NIC's firmware.
const BETWEEN_QUESTIONS: Duration = Duration::from_millis(1);

#[derive(Default)]
struct Watched {
    has_ever_posted: bool,
    /// Since the last window ended.
    posts: u32,
    /// Those that are not known to have failed.
    queue_pairs: Vec<QueuePair>,
}

pub struct Silence {
    processes: HashMap<u32, Watched>,
    questions: SyncSender<Vec<(u32, Vec<QueuePair>)>>,
    answers: Receiver<(u32, QueuePair)>,
}

impl Silence {
    pub fn start() -> io::Result<Self> {
        let ((questions, queue), (results, answers)) = (sync_channel::<Vec<_>>(0), channel());
        thread::Builder::new().spawn(move || {
            for (pid, queue_pairs) in queue.into_iter().flatten() {
                let Some(memory) = ProcessMemory::open(pid) else { continue };
                for queue_pair in queue_pairs {
                    if peers::has_failed(pid, &memory, &queue_pair) {
                        let _ = results.send((pid, queue_pair));
                    }
                    thread::sleep(BETWEEN_QUESTIONS);
                }
            }
        })?;
        Ok(Self { processes: HashMap::new(), questions, answers })
    }

    pub fn add(&mut self, pid: u32, queue_pair: &QueuePair) {
        let known = &mut self.processes.entry(pid).or_default().queue_pairs;
        known.retain(|it| it.address != queue_pair.address);
        known.extend((known.len() < MAX_QUEUE_PAIRS).then_some(queue_pair));
    }

    pub fn forget(&mut self, pid: u32) {
        self.processes.remove(&pid);
    }

    pub fn has_ever_posted(&self, pid: u32) -> bool {
        self.processes.get(&pid).is_some_and(|it| it.has_ever_posted)
    }

    /// Tells whether it is the process's first.
    pub fn note_post(&mut self, pid: u32) -> bool {
        let watched = self.processes.entry(pid).or_default();
        watched.posts = watched.posts.saturating_add(1);
        !std::mem::replace(&mut watched.has_ever_posted, true)
    }

    /// Whether the window was too short for some process's steps.
    pub fn is_any_slow(&self) -> bool {
        self.processes.values().any(|it| (1..FEW_POSTS).contains(&it.posts))
    }

    /// Asks about the queue pairs of those that were silent, and gives those that always have been.
    pub fn end_window(&mut self) -> Vec<u32> {
        let silent = self.processes.iter().filter(|(_, it)| it.posts == 0);
        let _ = self
            .questions
            .try_send(silent.map(|(pid, it)| (*pid, it.queue_pairs.clone())).collect());
        self.processes.values_mut().for_each(|it| it.posts = 0);
        self.processes.iter().filter(|(_, it)| !it.has_ever_posted).map(|(pid, _)| *pid).collect()
    }

    /// Each comes once.
    pub fn next_failure(&mut self) -> Option<(u32, QueuePair)> {
        self.answers.try_iter().find(|(pid, failed)| {
            let known = self.processes.get_mut(pid).map(|it| &mut it.queue_pairs);
            known.is_some_and(|known| known.extract_if(.., |it| it == failed).count() > 0)
        })
    }
}
