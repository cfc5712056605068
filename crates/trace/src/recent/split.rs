//! Splits a host's trace into one for each job, since ranks and hangs mean nothing across jobs.

use rustc_hash::FxHashMap;

use super::renumbering::Renumbering;
use crate::{
    Block, Connection, Event, EventKind, ExitStatus, JobId, LaunchContext, Note, Peers, Pid,
    Process, Region, ThreadState, Tid, Timestamp, UNKNOWN_CPU,
};

/// A process can call itself by any job's number. Further jobs count as the one without a name.
pub const MAX_JOBS: usize = 64;

/// Reads one job's trace.
pub trait Lane: Default {
    fn note(&mut self, note: &Note);
    fn event(&mut self, event: &Event);
}

struct Job<L> {
    id: JobId,
    lane: L,
    ids: Renumbering,
}

impl<L: Lane> Job<L> {
    fn note(&mut self, note: &Note) {
        self.ids.note(note).inspect(|note| self.lane.note(note));
    }
}

struct Member {
    job: usize,
    queue_pairs: usize,
    destroyed: usize,
}

impl Member {
    fn live_queue_pairs(&self) -> usize {
        self.queue_pairs.saturating_sub(self.destroyed)
    }
}

#[derive(Default)]
pub struct Split<L> {
    /// The place of one that has ended is empty.
    jobs: Vec<Option<Job<L>>>,
    ended: Vec<(JobId, L)>,
    members: FxHashMap<Pid, Member>,
    pids: FxHashMap<Tid, Pid>,
    /// The notes on the host, for jobs that are yet to come.
    shared: Vec<Note>,
    /// The queue pairs that have ended, of jobs that go on.
    stale_queue_pairs: usize,
    now: Timestamp,
}

impl<L: Lane> Split<L> {
    pub fn opening_with(block: &Block) -> Self {
        let mut split = Self::default();
        split.feed(block);
        split
    }

    pub fn feed(&mut self, block: &Block) {
        block.notes.iter().for_each(|note| self.note(note));
        block.events.iter().for_each(|event| self.event(event));
    }

    pub fn note(&mut self, note: &Note) {
        match *note {
            Note::Process(ref process) => self.admit(process),
            Note::Task { tid, pid, .. } => _ = self.pids.insert(tid, pid),
            Note::Connection(Connection { pid, .. }) => {
                self.members.entry(pid).and_modify(|member| member.queue_pairs += 1);
            }
            Note::Released(ref released) => {
                self.stale_queue_pairs += released.queue_pairs.len();
                for (pid, _) in &released.queue_pairs {
                    self.members.entry(*pid).and_modify(|it| it.destroyed += 1);
                }
                released.pids.iter().for_each(|pid| self.dismiss(*pid));
            }
            _ => {}
        }
        match *note {
            Note::Process(Process { pid, .. })
            | Note::Connection(Connection { pid, .. })
            | Note::Region(Region { pid, .. })
            | Note::LaunchContext(LaunchContext { pid, .. })
            | Note::ExitStatus(ExitStatus { pid, .. })
            | Note::Peers(Peers { pid, .. })
            | Note::ThreadState(ThreadState { pid, .. }) => {
                self.job_of(pid).into_iter().for_each(|job| job.note(note));
            }
            Note::Stacks(ref stacks) => {
                self.job_of(stacks.pid).into_iter().for_each(|job| job.lane.note(note));
            }
            Note::Released(_) => {}
            Note::Clock { .. } | Note::Progress { .. } | Note::QueueNodes(_) => self.tell_all(note),
            _ => {
                self.tell_all(note);
                self.shared.push(note.clone());
            }
        }
    }

    #[inline]
    pub fn event(&mut self, event: &Event) {
        self.now = event.time;
        match event.kind {
            EventKind::Switch { .. }
            | EventKind::SchedGap { .. }
            | EventKind::CallGap { .. }
            | EventKind::CallsWatched { .. }
            | EventKind::TcpWatched { .. }
            | EventKind::Window { .. } => {
                self.jobs.iter_mut().flatten().for_each(|job| job.lane.event(event));
            }
            _ => {
                if let Some(&pid) = self.pids.get(&event.tid)
                    && let Some(job) = self.job_of(pid)
                    && let Some(event) = job.ids.event(*event)
                {
                    job.lane.event(&event);
                }
            }
        }
    }

    fn tell_all(&mut self, note: &Note) {
        self.jobs.iter_mut().flatten().for_each(|job| job.note(note));
    }

    #[inline]
    fn job_of(&mut self, pid: Pid) -> Option<&mut Job<L>> {
        self.jobs.get_mut(self.members.get(&pid)?.job)?.as_mut()
    }

    /// A process is born into its parent's job, and may join another until it connects.
    fn admit(&mut self, process: &Process) {
        if self.members.get(&process.pid).is_some_and(|member| member.queue_pairs > 0) {
            return;
        }
        let job = self.place_of(process.job.clone().unwrap_or_default());
        let before = self.members.insert(process.pid, Member { job, queue_pairs: 0, destroyed: 0 });
        if let Some(left) = before.map(|member| member.job).filter(|left| *left != job) {
            let kind = EventKind::Exit;
            let exit =
                Event { time: self.now, tid: process.pid.main_thread(), cpu: UNKNOWN_CPU, kind };
            self.jobs[left].iter_mut().for_each(|job| job.lane.event(&exit));
            self.end_if_empty(left);
        }
    }

    fn place_of(&mut self, id: JobId) -> usize {
        let is_it = |job: &Option<Job<L>>| job.as_ref().is_some_and(|job| job.id == id);
        if let Some(place) = self.jobs.iter().position(is_it) {
            return place;
        }
        if id != JobId::default() && self.jobs.iter().flatten().count() >= MAX_JOBS {
            return self.place_of(JobId::default());
        }
        let mut job = Job { id, lane: L::default(), ids: Renumbering::default() };
        self.shared.iter().for_each(|note| job.note(note));
        let place = self.jobs.iter().position(Option::is_none).unwrap_or(self.jobs.len());
        self.jobs.resize_with(self.jobs.len().max(place + 1), || None);
        self.jobs[place] = Some(job);
        place
    }

    fn dismiss(&mut self, pid: Pid) {
        if let Some(member) = self.members.remove(&pid)
            && !self.end_if_empty(member.job)
        {
            self.stale_queue_pairs += member.live_queue_pairs();
        }
    }

    fn end_if_empty(&mut self, place: usize) -> bool {
        let is_empty = self.members.values().all(|member| member.job != place);
        self.ended.extend(self.jobs[place].take_if(|_| is_empty).map(|job| (job.id, job.lane)));
        is_empty
    }

    pub fn lanes(&mut self) -> impl Iterator<Item = (&JobId, &mut L)> {
        self.jobs.iter_mut().flatten().map(|job| (&job.id, &mut job.lane))
    }

    /// The jobs that have lost their last process since the last call.
    pub fn take_ended(&mut self) -> Vec<(JobId, L)> {
        std::mem::take(&mut self.ended)
    }

    pub fn into_lanes(self) -> impl Iterator<Item = (JobId, L)> {
        self.jobs.into_iter().flatten().map(|job| (job.id, job.lane))
    }

    /// How many notes on the host it has given to each job.
    pub fn shared_notes(&self) -> usize {
        self.shared.len()
    }

    /// How many queue pairs its jobs hold that have ended, and how many others.
    pub fn queue_pairs(&self) -> (usize, usize) {
        (self.stale_queue_pairs, self.members.values().map(Member::live_queue_pairs).sum())
    }
}
