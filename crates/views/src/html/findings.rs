//! The verdict and the findings.

use commprobe_diagnosis::{Diagnosed, Finding};
use serde_json::{Value, json};

use super::flames;
use crate::findings::details;

const FINDINGS_SHOWN: usize = 40;

pub fn shown(diagnosed: &Diagnosed) -> impl Iterator<Item = &Finding> {
    diagnosed.findings.iter().take(FINDINGS_SHOWN)
}

/// `scenes` gives the numbers of a finding's waterfalls.
pub fn diagnosis(diagnosed: &Diagnosed, scenes: impl Fn(&Finding) -> Vec<usize>) -> Value {
    let findings = shown(diagnosed).map(|finding| {
        json!({
            "cause": finding.cause,
            "rank": finding.rank,
            "severity": finding.severity,
            "cost_ns": finding.cost_ns,
            "cost_basis": finding.price.as_ref().and_then(|price| price.cost_basis),
            "evidence": finding.evidence,
            "advice": details(finding).collect::<Vec<_>>(),
            "scenes": scenes(finding),
        })
    });
    let answer =
        diagnosed.problems().into_iter().next().map(|it| [it.headline(), it.explanation()]);
    let all = diagnosed.findings.len();
    let cut = (all > FINDINGS_SHOWN)
        .then(|| format!("These are the first {FINDINGS_SHOWN} of {all}. --json has all."));
    json!({
        "healthy": diagnosed.verdict.outcome.is_healthy(),
        "answer": answer,
        "text": diagnosed.verdict.outcome.to_string(),
        "remarks": diagnosed.verdict.remarks.iter().chain(&cut).collect::<Vec<_>>(),
        "flames": shown(diagnosed).find_map(flames::of).unwrap_or_default(),
        "findings": findings.collect::<Vec<_>>(),
    })
}
