//! Finds the jobs that hang. Only a job's last transfers tell who owes whom, and one look's second
//! no longer has them, so a job that falls silent is looked at again in the flight recorder.

use std::collections::BTreeMap;
use std::io;

use super::losses::is_hang;
use crate::analysis::jobs::{self, Look};
use crate::capture;
use crate::diagnosis::{Finding, diagnose};
use crate::trace::JobId;
use crate::trace::recent::Recent;

/// The diagnosis wants half a second of silence, and for a rank on another host, half the trace.
const FIRST_CHECK_NS: u64 = 600_000_000;

#[derive(Default)]
struct Silence {
    since: u64,
    checks: usize,
    hang: Option<Finding>,
}

pub struct Hangs {
    checks_after_ns: [u64; 2],
    silences: BTreeMap<JobId, Silence>,
}

impl Hangs {
    pub fn new(kept_ns: u64) -> Self {
        Self { checks_after_ns: [FIRST_CHECK_NS, kept_ns / 5 * 3], silences: BTreeMap::new() }
    }

    pub fn follow(&mut self, looks: &[(JobId, Look)], recent: &Recent) -> io::Result<()> {
        let (mut before, mut due) = (std::mem::take(&mut self.silences), Vec::new());
        for (id, look) in looks.iter().filter(|(_, look)| look.is_running) {
            let fresh = look.last_transfer.map(|since| Silence { since, ..Silence::default() });
            let Some(mut silence) = fresh.or(before.remove(id)) else { continue };
            let members = &look.report.evidence.members;
            silence.hang.take_if(|hang| hang.pid.is_some_and(|pid| !members.contains_key(&pid)));
            let silent_ns = recent.now().saturating_sub(silence.since);
            let checks = self.checks_after_ns.iter().filter(|after| silent_ns >= **after).count();
            if std::mem::replace(&mut silence.checks, checks) < checks && silence.hang.is_none() {
                due.push((id, members.keys().copied()));
            }
            self.silences.insert(id.clone(), silence);
        }
        if due.is_empty() {
            return Ok(());
        }
        let mut excerpt = recent.excerpt();
        excerpt.closing.extend(capture::standings(due.iter().flat_map(|job| job.1.clone())));
        for (id, look) in jobs::look_back(&excerpt)? {
            if let Some(silence) = self.silences.get_mut(&id)
                && due.iter().any(|job| *job.0 == id)
            {
                silence.hang = diagnose(look.report).findings.into_iter().find(is_hang);
            }
        }
        Ok(())
    }

    /// It holds until the job moves data again, or the rank has ended.
    pub fn of(&self, job: &JobId) -> Option<&Finding> {
        self.silences.get(job)?.hang.as_ref()
    }
}
