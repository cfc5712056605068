//! Which of the job's ranks each process, proxy and member of a communicator is.

use commprobe_trace::{Member, Note, Pid, Tid};
use rustc_hash::{FxHashMap, FxHashSet};

const MAX_ENTRIES: usize = 1 << 18;
/// Pids are used again, so parents can form a loop.
const MAX_ANCESTORS: usize = 64;

/// A communicator's hash, and a rank in it.
pub type Seat = (u64, u32);

#[derive(Default)]
struct Process {
    parent: Option<Pid>,
    /// From its environment.
    number: Option<u32>,
    /// From its communicators.
    job_rank: Option<u32>,
    communicates: bool,
    has_several: bool,
    /// A descendant has another number, or several ranks.
    launches: bool,
}

#[derive(Default)]
pub struct Ranks {
    processes: FxHashMap<Pid, Process>,
    launchers_numbers: FxHashSet<u32>,
    members: FxHashMap<Seat, (Pid, Member)>,
    numbered_as_job: FxHashSet<u64>,
    any_has_several: bool,
    /// Each proxy's rank, and whether a receive showed it.
    proxies: FxHashMap<Tid, (u32, bool)>,
}

impl Ranks {
    pub fn note(&mut self, note: &Note) {
        match note {
            Note::Process(found) if self.processes.len() < MAX_ENTRIES => {
                let process = self.processes.entry(found.pid).or_default();
                (process.parent, process.number) = (found.parent, found.rank);
                process.communicates |= found.has_rdma_device_open;
                self.find_launchers(found.pid);
            }
            Note::Connection(declared) => {
                self.processes.entry(declared.pid).and_modify(|it| it.communicates = true);
            }
            _ => {}
        }
    }

    fn find_launchers(&mut self, pid: Pid) -> Option<()> {
        let Process { number, mut parent, has_several, .. } = *self.processes.get(&pid)?;
        for _ in 0..MAX_ANCESTORS {
            let ancestor = self.processes.get_mut(&parent?)?;
            if ancestor.number? != number? || has_several {
                ancestor.launches = true;
                self.launchers_numbers.extend(ancestor.number);
            }
            parent = ancestor.parent;
        }
        Some(())
    }

    #[inline]
    pub fn add_member(&mut self, communicator: u64, member: Member, pid: Pid) {
        let seat = (communicator, member.rank);
        if self.members.get(&seat) == Some(&(pid, member)) || self.members.len() >= MAX_ENTRIES {
            return;
        }
        self.members.insert(seat, (pid, member));
        match member.numbers_as_job {
            true => self.numbered_as_job.insert(communicator),
            false => self.numbered_as_job.remove(&communicator),
        };
        self.any_has_several |= member.shares_process;
        if let Some(process) = self.processes.get_mut(&pid) {
            (process.communicates, process.job_rank) = (true, member.job_rank);
            process.has_several |= member.shares_process;
            self.find_launchers(pid);
        }
    }

    /// Under PXN a proxy sends for other ranks, but it only ever receives for its own.
    #[inline]
    pub fn add_proxy(&mut self, tid: Tid, seat: Seat, is_send: bool) {
        if self.any_has_several
            && self.proxies.len() < MAX_ENTRIES
            && self.proxies.get(&tid).is_none_or(|(_, is_sure)| !is_sure)
            && let Some(rank) = self.of_seat(seat)
        {
            self.proxies.insert(tid, (rank, !is_send));
        }
    }

    /// A launcher that runs once on each host has that host's number, and so have its helpers.
    /// On the first host, a rank has that number too.
    pub fn of_process(&self, pid: Pid) -> Option<u32> {
        let process = self.processes.get(&pid)?;
        let is_launchers = |number: &u32| {
            self.launchers_numbers.contains(number) && (*number != 0 || process.launches)
        };
        let number = process.number.filter(|number| process.communicates || !is_launchers(number));
        number.or(process.job_rank.filter(|_| !process.has_several))
    }

    pub fn of_thread(&self, tid: Tid, pid: Option<Pid>) -> Option<u32> {
        match self.processes.get(&pid?)?.has_several {
            true => Some(self.proxies.get(&tid)?.0),
            false => self.of_process(pid?),
        }
    }

    pub fn of_seat(&self, (communicator, rank): Seat) -> Option<u32> {
        match self.members.get(&(communicator, rank)) {
            Some((_, member)) if member.shares_process => member.job_rank,
            Some((pid, member)) => self.of_process(*pid).or(member.job_rank),
            None => self.numbered_as_job.contains(&communicator).then_some(rank),
        }
    }

    /// Whether the seat is an untraced rank's, for which the process only sends, as under PXN.
    pub fn acts_for_another(&self, pid: Pid, (communicator, rank): Seat) -> bool {
        !self.members.contains_key(&(communicator, rank))
            && self.members.iter().any(|(seat, member)| seat.0 == communicator && member.0 == pid)
    }
}
