//! What the probes have seen of each process, for the notes with its stacks.

use commprobe_trace::Timestamp;
use rustc_hash::FxHashMap;

/// In one batch. Their budget allows fewer.
const MAX_COLLECTIONS: usize = 4096;

#[derive(Default)]
struct Seen {
    calls: Option<u64>,
    has_failed: bool,
    collections: Vec<[Timestamp; 2]>,
}

#[derive(Default)]
pub struct Progress {
    by_pid: FxHashMap<u32, Seen>,
    /// The probes on calls are off.
    pub is_paused: bool,
}

impl Progress {
    /// Its calls are seen from now on.
    pub fn watch(&mut self, pid: u32) -> &mut u64 {
        self.by_pid.entry(pid).or_default().calls.get_or_insert(0)
    }

    pub fn count(&mut self, pid: u32) {
        *self.watch(pid) += 1;
    }

    pub fn give_up(&mut self, pid: u32) {
        self.by_pid.entry(pid).or_default().has_failed = true;
    }

    pub fn calls(&self, pid: u32) -> Option<u64> {
        self.by_pid.get(&pid).filter(|seen| !seen.has_failed && !self.is_paused)?.calls
    }

    pub fn collected(&mut self, pid: u32, span: [Timestamp; 2]) {
        let all = &mut self.by_pid.entry(pid).or_default().collections;
        all.extend((all.len() < MAX_COLLECTIONS).then_some(span));
    }

    pub fn take_collections(&mut self, pid: u32) -> Vec<[Timestamp; 2]> {
        self.by_pid.get_mut(&pid).map(|it| std::mem::take(&mut it.collections)).unwrap_or_default()
    }

    pub fn retain(&mut self, is_kept: impl Fn(u32) -> bool) {
        self.by_pid.retain(|pid, _| is_kept(*pid));
    }
}
