//! Tells a new finding from one that goes on.

use std::collections::BTreeMap;
use std::time::{Duration, Instant};

use commprobe_diagnosis::{Finding, Identity, Severity};
use commprobe_trace::JobId;

/// A finding that comes back within this time is the same one.
const OVER_AFTER: Duration = Duration::from_secs(60);
const REMIND_EVERY: Duration = Duration::from_secs(600);
/// A job can invent culprits without end.
const MAX_OF_A_JOB: usize = 128;

#[derive(Debug, PartialEq)]
pub enum Novelty {
    /// It has begun, or is graver than it has been.
    New,
    Reminder {
        lasted: Duration,
    },
    Known,
}

struct Known {
    severity: Severity,
    began: Instant,
    told: Instant,
    seen: Instant,
}

#[derive(Default)]
pub struct News(BTreeMap<JobId, BTreeMap<Identity, Known>>);

impl News {
    pub fn judge(&mut self, job: &JobId, finding: &Finding, now: Instant) -> Novelty {
        let (identity, severity) = (finding.identity(), finding.severity);
        let of_job = self.0.entry(job.clone()).or_default();
        let Some(known) = of_job.get_mut(&identity) else {
            // Trifles cannot use up the room for graver findings.
            if of_job.values().filter(|known| known.severity >= severity).count() >= MAX_OF_A_JOB {
                return Novelty::Known;
            }
            of_job.insert(identity, Known { severity, began: now, told: now, seen: now });
            return Novelty::New;
        };
        known.seen = now;
        if severity > known.severity {
            (known.severity, known.told) = (severity, now);
            Novelty::New
        } else if now.duration_since(known.told) >= REMIND_EVERY {
            known.told = now;
            Novelty::Reminder { lasted: now.duration_since(known.began) }
        } else {
            Novelty::Known
        }
    }

    pub fn expire(&mut self, now: Instant) {
        self.0.retain(|_, of_job| {
            of_job.retain(|_, known| now.duration_since(known.seen) < OVER_AFTER);
            !of_job.is_empty()
        });
    }
}

#[cfg(test)]
mod tests {
    use commprobe_diagnosis::FindingKind;

    use super::*;

    fn contention(severity: Severity, culprit: &str) -> Finding {
        let finding = Finding::new(FindingKind::CpuContention, severity, String::new());
        Finding { culprit: Some(culprit.to_owned()), ..finding }
    }

    #[test]
    fn a_lasting_finding_is_told_when_it_begins_worsens_and_now_and_then() {
        let (mut news, job, start) = (News::default(), JobId::default(), Instant::now());
        let told = (0..700).chain([800]).filter_map(|second| {
            let now = start + Duration::from_secs(second);
            let severity = if second == 5 { Severity::Critical } else { Severity::Warning };
            news.expire(now);
            let novelty = news.judge(&job, &contention(severity, "hog"), now);
            (novelty != Novelty::Known).then_some((second, novelty))
        });
        let reminder = Novelty::Reminder { lasted: Duration::from_secs(605) };
        assert_eq!(
            Vec::from_iter(told),
            [(0, Novelty::New), (5, Novelty::New), (605, reminder), (800, Novelty::New)]
        );
    }

    #[test]
    fn endless_trifles_hide_no_warning() {
        let (mut news, job, now) = (News::default(), JobId::default(), Instant::now());
        let trifles = (0..1000).map(|number| contention(Severity::Info, &number.to_string()));
        let told = trifles.filter(|trifle| news.judge(&job, trifle, now) == Novelty::New);
        assert_eq!(told.count(), MAX_OF_A_JOB);
        assert_eq!(news.judge(&job, &contention(Severity::Warning, "hog"), now), Novelty::New);
    }
}
