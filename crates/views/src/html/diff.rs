//! The page that compares two traces.

use anyhow::Result;
use commprobe_diagnosis::Diagnosed;
use commprobe_diagnosis::comparison::{Comparison, ThreadChange};
use serde_json::json;

use super::findings;
use crate::diff as text;

const THREADS_SHOWN: usize = 16;

fn has_changed(thread: &ThreadChange) -> bool {
    thread.stalled_share.iter().chain(&thread.calls_per_second).any(|it| it.verdict.is_clear())
}

pub fn page(comparison: &Comparison, diagnoses: &[Diagnosed; 2]) -> Result<String> {
    let (mut threads, mut remarks) =
        (Vec::from_iter(&comparison.threads), text::remarks(comparison));
    if threads.len() > THREADS_SHOWN {
        remarks.push(format!("--json has all {} threads.", threads.len()));
        threads.sort_by_key(|thread| !has_changed(thread));
        threads.truncate(THREADS_SHOWN);
    }
    let traces =
        text::traces(comparison).map(|(which, it)| format!("{which}: {}", text::facts(it)));
    super::document(json!({
        "kind": "diff",
        "title": format!("{}, before and after", comparison.after.subject),
        "traces": traces,
        "verdict": comparison.verdict,
        "verdict_text": text::verdict(comparison),
        "changes": text::findings(diagnoses),
        "warnings": comparison.warnings,
        "steps_per_second": comparison.steps_per_second,
        "hops": text::shown_hops(comparison),
        "table": text::table(comparison, &threads),
        "threads": threads,
        "remarks": remarks,
        "diagnoses": diagnoses.each_ref().map(|it| findings::diagnosis(it, |_| Vec::new())),
    }))
}
