//! What one look's findings cost a job in wall time.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use commprobe_diagnosis::{Finding, FindingKind};

/// Ranks may lose the same moments, so a cause costs what its costliest finding does, and all
/// causes together at most the time that has passed.
pub fn by_cause(findings: &[Finding], mut left_ns: u64) -> BTreeMap<FindingKind, u64> {
    let mut costliest_first: Vec<_> =
        findings.iter().filter(|it| it.cause != FindingKind::StalledRank || it.is_hang()).collect();
    costliest_first.sort_by_key(|finding| Reverse(finding.cost_ns));
    let mut lost = BTreeMap::new();
    for finding in costliest_first {
        lost.entry(finding.cause).or_insert_with(|| {
            let ns = finding.cost_ns.unwrap_or(0).min(left_ns);
            left_ns -= ns;
            ns
        });
    }
    lost
}

#[cfg(test)]
mod tests {
    use commprobe_diagnosis::Severity;

    use super::*;

    #[test]
    fn ranks_and_causes_never_add_up_to_more_than_the_time() {
        let findings = [
            (FindingKind::CpuContention, Severity::Critical, 500),
            (FindingKind::CpuContention, Severity::Critical, 700),
            (FindingKind::LateRank, Severity::Critical, 600),
            (FindingKind::StalledRank, Severity::Info, 900),
        ];
        let findings = findings.map(|(cause, severity, ns)| Finding {
            cost_ns: Some(ns),
            ..Finding::new(cause, severity, String::new())
        });
        let expected = [(FindingKind::CpuContention, 700), (FindingKind::LateRank, 300)];
        assert_eq!(by_cause(&findings, 1000), expected.into());
    }
}
