//! Findings from a trace. `docs/reference/findings.md` gives the rules.

mod answer;
mod case;
mod cluster;
mod failures;
mod frames;
mod hangs;
mod lateness;
mod lateness_reason;
mod launch;
mod links;
mod numa;
mod placement_fixes;
mod room;
mod stalls;
mod standstill;
#[cfg(test)]
mod tests;
mod throttling;
mod verdict;
mod victims;

use std::cmp::Reverse;

use commprobe_report::Report;

pub use self::answer::Problem;
use self::case::Case;
pub use self::cluster::diagnose_cluster;
pub use self::standstill::stands_still;
pub use self::verdict::{Outcome, Verdict};
use super::{Finding, Severity};

/// A report with its diagnosis, which every view renders.
#[derive(Debug)]
pub struct Diagnosed {
    pub report: Report,
    /// The costliest first, and then those without a price.
    pub findings: Vec<Finding>,
    pub verdict: Verdict,
}

pub fn diagnose(report: Report) -> Diagnosed {
    let case = Case::new(&report);
    let mut found = Vec::from_iter(find(&case).into_iter().map(|finding| (0, finding)));
    found.sort_by_key(|(_, finding)| by_cost(finding));
    let remark = standstill::judge(case.job, &mut found);
    victims::name(std::slice::from_ref(&report), &mut found);
    let findings = Vec::from_iter(found.into_iter().map(|(_, finding)| finding));
    let mut verdict = Verdict::of(&case, &findings);
    verdict.remarks.extend(remark);
    Diagnosed { report, findings, verdict }
}

fn find(case: &Case) -> Vec<Finding> {
    let hangs = hangs::find(case);
    // The wait for a rank that never comes back is no lateness.
    let late = if hangs.is_empty() { lateness::find(case) } else { None };
    let all = [
        hangs,
        late.into_iter().collect(),
        failures::find(case),
        stalls::find(case),
        throttling::find(case),
        numa::find(case),
        links::find(case),
    ];
    placement_fixes::add(case, all.concat())
}

fn by_cost(finding: &Finding) -> impl Ord + use<> {
    (Reverse((finding.cost_ns, finding.severity)), finding.rank, finding.tid)
}

impl Diagnosed {
    /// For a view that leads with one finding: a warning without a price goes before a priced trifle.
    pub fn gravest_first(mut self) -> Self {
        self.findings.sort_by_key(|finding| Reverse(finding.severity));
        if let Outcome::Findings { is_by_severity, .. } = &mut self.verdict.outcome {
            *is_by_severity = true;
        }
        self
    }

    pub fn reaches(&self, severity: Severity) -> bool {
        self.findings.iter().any(|finding| finding.severity >= severity)
    }
}
