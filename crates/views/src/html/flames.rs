//! A flame graph of a finding's ranks, and one of the others.

use std::collections::BTreeMap;

use commprobe_diagnosis::{Finding, StackFrame, StackGroup};
use commprobe_text::units::listed;
use serde_json::{Value, json};

const SMALLEST_SHARE: f64 = 0.004;
const MAX_BARS: usize = 2000;

/// The share of each path from an outermost frame. A path comes just before those that go on from it.
fn paths(profile: &[StackGroup]) -> BTreeMap<Vec<&StackFrame>, f64> {
    let mut all = BTreeMap::new();
    for StackGroup { frames, share, .. } in profile {
        for depth in 1..=frames.len() {
            *all.entry(Vec::from_iter(frames.iter().rev().take(depth))).or_default() += share;
        }
    }
    all
}

pub fn of(finding: &Finding) -> Option<Vec<Value>> {
    let sides = finding.profiles.each_ref().map(|profile| paths(profile));
    let each = (0..2).filter_map(|side| {
        let ranks = Vec::from_iter(finding.profiles[side].first()?.ranks.iter().map(u32::to_string));
        // Where the next bar of each depth begins.
        let mut starts = vec![0.0];
        let wide = sides[side].iter().filter(|(_, share)| **share >= SMALLEST_SHARE);
        let bars = wide.take(MAX_BARS).filter_map(|(path, share)| {
            starts.truncate(path.len());
            let start = *starts.last()?;
            *starts.last_mut()? = start + share;
            starts.push(start);
            let (frame, others) = (path.last()?, sides[1 - side].get(path).copied().unwrap_or(0.0));
            Some(json!({
                "depth": path.len() - 1,
                "start": start,
                "share": share,
                "others": others,
                "name": frame.to_string(),
                "own": frame.own,
            }))
        });
        Some(json!({ "is_blamed": side == 0, "ranks": listed(&ranks), "bars": Vec::from_iter(bars) }))
    });
    Some(Vec::from_iter(each)).filter(|flames| !flames.is_empty())
}
