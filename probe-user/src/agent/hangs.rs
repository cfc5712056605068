//! Finds the jobs that hang. Only a job's last transfers tell who owes whom, and one look's second
//! no longer has them, so a job that falls silent is looked at again in the flight recorder.

use std::collections::BTreeMap;
use std::io;

use commprobe_analysis::jobs;
use commprobe_analysis::jobs::PeriodReport;
use commprobe_diagnosis::{Finding, diagnose, stands_still};
use commprobe_trace::recent::Recent;
use commprobe_trace::{JobId, Pid, Timestamp};

/// The diagnosis wants half a second of silence, and for a rank on another host, half the trace.
const FIRST_CHECK_NS: u64 = 600_000_000;

struct Silence {
    since: Timestamp,
    checks: usize,
}

/// Each process has a silence of its own, since what counts as one job here may be several.
#[derive(Default)]
struct Silences {
    by_pid: BTreeMap<Pid, Silence>,
    hang: Option<Finding>,
    /// In so many looks in a row, a rank has waited in a collective and none has made progress.
    still_looks: u32,
}

pub struct Hangs {
    checks_after_ns: [u64; 2],
    silences: BTreeMap<JobId, Silences>,
}

impl Hangs {
    pub fn new(kept_ns: u64) -> Self {
        Self { checks_after_ns: [FIRST_CHECK_NS, kept_ns / 5 * 3], silences: BTreeMap::new() }
    }

    pub fn follow(&mut self, looks: &[(JobId, PeriodReport)], recent: &Recent) -> io::Result<()> {
        let (mut before, mut due) = (std::mem::take(&mut self.silences), Vec::new());
        for (id, look) in looks.iter().filter(|(_, look)| look.is_running) {
            let (mut job, members) =
                (before.remove(id).unwrap_or_default(), &look.report.evidence.members);
            let (was_still, is_still) = (job.still_looks > 0, stands_still(&look.report));
            job.still_looks = if is_still { job.still_looks + 1 } else { 0 };
            job.hang.take_if(|hang| match hang.pid {
                _ if was_still => !is_still,
                Some(pid) => look.last_transfers.contains_key(&pid) || !members.contains_key(&pid),
                None => !look.last_transfers.is_empty(),
            });
            job.by_pid.extend(
                look.last_transfers
                    .iter()
                    .map(|(pid, &since)| (*pid, Silence { since, checks: 0 })),
            );
            let mut is_due = job.still_looks > 1 && job.still_looks.is_power_of_two();
            job.by_pid.retain(|_, silence| {
                let silent_ns = recent.now().since(silence.since);
                let checks =
                    self.checks_after_ns.iter().filter(|after| silent_ns >= **after).count();
                is_due |= std::mem::replace(&mut silence.checks, checks) < checks;
                checks < self.checks_after_ns.len()
            });
            if is_due && job.hang.is_none() {
                due.push((id, members.keys().copied()));
            }
            self.silences.insert(id.clone(), job);
        }
        if due.is_empty() {
            return Ok(());
        }
        let mut excerpt = recent.excerpt();
        excerpt
            .closing
            .extend(commprobe_capture::closing_notes(due.iter().flat_map(|job| job.1.clone())));
        for (id, look) in jobs::look_back(&excerpt)? {
            if let Some(silence) = self.silences.get_mut(&id)
                && due.iter().any(|job| *job.0 == id)
            {
                silence.hang = diagnose(look.report).findings.into_iter().find(Finding::is_hang);
            }
        }
        Ok(())
    }

    /// It holds until the job moves again, or the rank has ended.
    pub fn of(&self, job: &JobId) -> Option<&Finding> {
        self.silences.get(job)?.hang.as_ref()
    }
}
