//! What the notes of a trace's forgotten part still say about the rest.

use std::collections::BTreeMap;

use commprobe_topology::BusId;
use rustc_hash::{FxHashMap, FxHashSet};

use crate::{Connection, ConnectionId, Note, Pid, Released, Start, Tid, Timestamp, Windows};

/// Twice what the recorder names, and four notes for each queue pair.
const MAX_TASKS: usize = 1 << 18;
const MAX_NOTES: usize = 1 << 19;
const MAX_REGIONS: usize = 1 << 16;
const MAX_AHEAD: usize = 1 << 12;
const MAX_SOURCES: usize = 32;

/// What a note is about, in the order in which a reader needs them.
#[derive(PartialEq, Eq, PartialOrd, Ord)]
enum Subject {
    Start,
    /// Numbered as they first came.
    Source(usize),
    Helper,
    Topology,
    Windows,
    Cost(usize),
    Caveat(String),
    Process(Pid),
    LaunchContext(Pid),
    Region(Pid, u64),
    Irq(u32),
    CpuSet(u32),
    CollectiveKind(u32),
    Connection(ConnectionId),
    QueueNodes(ConnectionId),
    Gpu(BusId),
}

/// The running totals at the cut.
#[derive(Clone, Default)]
pub struct Totals {
    losses: BTreeMap<String, (u64, u64)>,
    windows: Windows,
}

impl Totals {
    /// The note, counting from the cut.
    pub fn taken_from(&self, note: &Note) -> Note {
        let mut note = note.clone();
        match &mut note {
            Note::Progress { source, lost, late, .. } => {
                let before = self.losses.get(source).copied().unwrap_or_default();
                (*lost, *late) = (lost.saturating_sub(before.0), late.saturating_sub(before.1));
            }
            Note::Windows(Windows { count, open_ns, charged_ns, staging_calls, .. }) => {
                *staging_calls = staging_calls.saturating_sub(self.windows.staging_calls);
                *count = count.saturating_sub(self.windows.count);
                *open_ns = open_ns.saturating_sub(self.windows.open_ns);
                *charged_ns = charged_ns.saturating_sub(self.windows.charged_ns);
            }
            _ => {}
        }
        note
    }
}

#[derive(Default)]
pub struct EarlierNotes {
    pub totals: Totals,
    latest: BTreeMap<Subject, Note>,
    sources: Vec<String>,
    /// Each task's note, and that note's number.
    tasks: FxHashMap<Tid, (u64, Note)>,
    regions: usize,
    count: u64,
    /// Notes are written ahead of the events, so these may be of a moment after the cut.
    ahead: Vec<Note>,
}

impl EarlierNotes {
    pub fn add(&mut self, note: &Note) {
        self.count += 1;
        match note {
            Note::Task { tid, .. } => self.add_task(*tid, note),
            Note::Progress { source, lost, late, .. } => {
                let losses = &mut self.totals.losses;
                if losses.len() < MAX_SOURCES || losses.contains_key(source) {
                    losses.insert(source.clone(), (*lost, *late));
                }
            }
            Note::ExitStatus(_) | Note::DeviceEvent(_) if self.ahead.len() < MAX_AHEAD => {
                self.ahead.push(note.clone());
            }
            Note::Released(released) => self.release(released),
            Note::Windows(windows) => self.totals.windows = *windows,
            _ => {}
        }
        if let Some(subject) = self.subject(note)
            && (self.latest.len() < MAX_NOTES || self.latest.contains_key(&subject))
        {
            self.latest.insert(subject, note.clone());
        }
    }

    /// Absent for a note that is of its own moment only.
    fn subject(&mut self, note: &Note) -> Option<Subject> {
        Some(match note {
            Note::Start(_) => Subject::Start,
            Note::Source(source) => {
                if !self.sources.contains(&source.name) && self.sources.len() < MAX_SOURCES {
                    self.sources.push(source.name.clone());
                }
                Subject::Source(self.sources.iter().position(|name| *name == source.name)?)
            }
            Note::Helper { .. } => Subject::Helper,
            Note::Topology(_) => Subject::Topology,
            Note::Windows(_) => Subject::Windows,
            Note::Cost { probe, .. } => Subject::Cost(*probe as usize),
            Note::Caveat { text, .. } => Subject::Caveat(text.clone()),
            Note::Process(process) => Subject::Process(process.pid),
            Note::LaunchContext(found) => Subject::LaunchContext(found.pid),
            Note::Region(region) if self.regions < MAX_REGIONS => {
                self.regions += 1;
                Subject::Region(region.pid, self.count)
            }
            Note::Irq { irq, .. } => Subject::Irq(*irq),
            Note::CpuSet { id, .. } => Subject::CpuSet(*id),
            Note::CollectiveKind(kind) => Subject::CollectiveKind(kind.id),
            Note::Connection(queue_pair) => Subject::Connection(queue_pair.id),
            Note::QueueNodes(nodes) => Subject::QueueNodes(nodes.qp),
            Note::GpuSample(sample) => Subject::Gpu(sample.bus_id),
            _ => return None,
        })
    }

    fn add_task(&mut self, tid: Tid, note: &Note) {
        if self.tasks.len() == MAX_TASKS {
            let mut numbers: Vec<_> = self.tasks.values().map(|task| task.0).collect();
            let middle = *numbers.select_nth_unstable(MAX_TASKS / 2).1;
            self.tasks.retain(|_, task| task.0 >= middle);
        }
        self.tasks.insert(tid, (self.count, note.clone()));
    }

    fn release(&mut self, released: &Released) {
        released.tids.iter().for_each(|tid| _ = self.tasks.remove(tid));
        let kinds = released.collective_kinds.iter().map(|id| Subject::CollectiveKind(*id));
        for subject in kinds.chain(released.cpu_sets.iter().map(|id| Subject::CpuSet(*id))) {
            self.latest.remove(&subject);
        }
        for (_, id) in &released.queue_pairs {
            self.latest.remove(&Subject::Connection(*id));
            self.latest.remove(&Subject::QueueNodes(*id));
        }
        let pids: FxHashSet<_> = released.pids.iter().collect();
        let mut queue_pairs = FxHashSet::default();
        // A queue pair comes before its nodes.
        self.latest.retain(|_, note| match note {
            Note::Connection(known) if pids.contains(&known.pid) => !queue_pairs.insert(known.id),
            Note::QueueNodes(nodes) => !queue_pairs.contains(&nodes.qp),
            _ => true,
        });
        released.pids.iter().for_each(|pid| self.forget_process(*pid));
    }

    fn forget_process(&mut self, pid: Pid) {
        let regions = Subject::Region(pid, 0)..=Subject::Region(pid, u64::MAX);
        self.regions -= self.latest.extract_if(regions, |_, _| true).count();
        self.latest.remove(&Subject::Process(pid));
        self.latest.remove(&Subject::LaunchContext(pid));
    }

    pub fn is_traced(&self, tid: Tid) -> bool {
        matches!(self.tasks.get(&tid), Some((_, Note::Task { pid, .. }))
            if self.latest.contains_key(&Subject::Process(*pid)))
    }

    /// Forgets what was over by `cut`.
    pub fn expire(&mut self, cut: Timestamp) {
        let is_over = |note: &mut Note| match note {
            Note::ExitStatus(ending) => ending.time < cut,
            Note::DeviceEvent(event) => event.time < cut,
            _ => true,
        };
        for note in self.ahead.extract_if(.., is_over).collect::<Vec<_>>() {
            if let Note::ExitStatus(ending) = note {
                self.forget_process(ending.pid);
            }
        }
    }

    /// The notes with which a recording that began at `time` would open.
    pub fn restated(&self, time: Timestamp) -> Vec<Note> {
        let latest = self.latest.values().map(|note| match self.totals.taken_from(note) {
            Note::Start(start) => Note::Start(Start { time, ..start }),
            Note::Connection(known) => Note::Connection(Connection { from_start: false, ..known }),
            other => other,
        });
        let tasks = self.tasks.values().map(|task| &task.1);
        latest.chain(tasks.chain(&self.ahead).cloned()).collect()
    }
}
