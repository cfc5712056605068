//! What the agent's threads share: the metrics, the recorder's pulse, and a request for a dump.

use std::collections::BTreeMap;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use commprobe_diagnosis::{FindingKind, Severity};
use commprobe_trace::JobId;
use commprobe_trace::recent::MAX_JOBS;
use commprobe_views::metrics::{JobMetrics, Metrics};
use strum::VariantArray;

/// The recorder writes at least once a second.
const MAX_SILENCE: Duration = Duration::from_secs(10);
/// Several scrapes get an ended job's last values.
const ENDED_JOBS_STAY: Duration = Duration::from_secs(300);

pub struct Board {
    metrics: Mutex<Metrics>,
    last_progress: Mutex<Instant>,
    wants_dump: AtomicBool,
}

fn locked<T>(value: &Mutex<T>) -> MutexGuard<'_, T> {
    value.lock().unwrap_or_else(PoisonError::into_inner)
}

impl Board {
    pub fn new() -> Self {
        let last_progress = Instant::now().into();
        Self { metrics: Mutex::default(), last_progress, wants_dump: false.into() }
    }

    pub fn metrics(&self) -> MutexGuard<'_, Metrics> {
        locked(&self.metrics)
    }

    pub fn note_progress(&self) {
        *locked(&self.last_progress) = Instant::now();
    }

    pub fn is_healthy(&self, now: Instant) -> bool {
        now.saturating_duration_since(*locked(&self.last_progress)) < MAX_SILENCE
    }

    pub fn ask_for_dump(&self) {
        self.wants_dump.store(true, Relaxed);
    }

    pub fn take_dump_request(&self) -> bool {
        self.wants_dump.swap(false, Relaxed)
    }
}

/// Decides which jobs have series.
#[derive(Default)]
pub struct Roll {
    last_active: BTreeMap<JobId, Instant>,
}

/// `increase` misses a counter's first value, so these begin at zero.
fn new_job() -> JobMetrics {
    let causes = FindingKind::VARIANTS.iter().copied().filter(|cause| cause.is_traceable());
    let findings = causes
        .clone()
        .flat_map(|cause| Severity::VARIANTS.iter().map(move |severity| ((cause, *severity), 0)));
    let lost_ns = causes.map(|cause| (cause, 0)).collect();
    JobMetrics { lost_ns, findings: findings.collect(), ..JobMetrics::default() }
}

impl Roll {
    pub fn active<'a>(
        &mut self,
        metrics: &'a mut Metrics,
        id: &JobId,
        now: Instant,
    ) -> &'a mut JobMetrics {
        self.last_active.insert(id.clone(), now);
        metrics.jobs.entry(id.clone()).or_insert_with(new_job)
    }

    /// Drops the jobs that ended long ago, and if there are still too many, those that ended first.
    pub fn expire(&mut self, metrics: &mut Metrics, now: Instant) {
        let mut latest_first: Vec<_> = std::mem::take(&mut self.last_active).into_iter().collect();
        latest_first.retain(|(_, active)| now.duration_since(*active) < ENDED_JOBS_STAY);
        latest_first.sort_by_key(|(_, active)| std::cmp::Reverse(*active));
        // The job without a name is beyond the limit on running ones.
        self.last_active = latest_first.into_iter().take(MAX_JOBS + 1).collect();
        metrics.jobs.retain(|id, _| self.last_active.contains_key(id));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const SECOND: Duration = Duration::from_secs(1);

    fn named(slurm_job: u32) -> JobId {
        JobId { slurm_job: Some(slurm_job), pod_uid: None }
    }

    #[test]
    fn an_ended_jobs_series_expire() {
        let (mut roll, mut metrics, start) = (Roll::default(), Metrics::default(), Instant::now());
        roll.active(&mut metrics, &named(1), start);
        for (age, expected) in [(ENDED_JOBS_STAY - SECOND, true), (ENDED_JOBS_STAY, false)] {
            roll.active(&mut metrics, &named(2), start + age).steps.count += 1;
            roll.expire(&mut metrics, start + age);
            let page = commprobe_views::metrics::text(&metrics, None).unwrap();
            assert_eq!(page.contains("slurm_job=\"1\""), expected);
        }
        assert_eq!(metrics.jobs[&named(2)].steps.count, 2);
    }

    #[test]
    fn many_short_jobs_do_not_push_out_a_running_one() {
        let (mut roll, mut metrics, start) = (Roll::default(), Metrics::default(), Instant::now());
        for number in 1..=200 {
            let now = start + SECOND * number;
            roll.active(&mut metrics, &named(0), now).steps.count += 1;
            roll.active(&mut metrics, &named(number), now);
            roll.expire(&mut metrics, now);
        }
        assert_eq!((metrics.jobs.len(), metrics.jobs[&named(0)].steps.count), (MAX_JOBS + 1, 200));
        assert!(metrics.jobs.contains_key(&named(200)) && !metrics.jobs.contains_key(&named(1)));
    }

    #[test]
    fn a_recorder_that_makes_no_progress_is_unhealthy() {
        let (before, board) = (Instant::now(), Board::new());
        assert!(board.is_healthy(before + SECOND));
        assert!(!board.is_healthy(Instant::now() + MAX_SILENCE));
    }
}
