//! The ranks of several traces: against time, and each by itself.

use std::cmp::Reverse;

use commprobe_report::{Hop, Report, TimelineRow};
use commprobe_text::names::hop_name;
use rustc_hash::FxHashMap;
use serde_json::{Value, json};

/// More would not fit on a page. Those that kept others waiting longest are kept.
const MAX_RANKS: usize = 2048;
const HOPS_OF_A_RANK: usize = 6;

pub fn of(report: &Report) -> Option<Value> {
    let timeline = &report.cluster.as_ref()?.timeline;
    let total = |columns: &[u64]| columns.iter().copied().fold(0, u64::saturating_add);
    let mut kept = Vec::from_iter(0..timeline.rows.len());
    kept.sort_by_cached_key(|row| Reverse(total(&timeline.rows[*row].late_ns)));
    kept.truncate(MAX_RANKS);
    kept.sort_unstable();
    let mut hops = FxHashMap::<_, Vec<&Hop>>::default();
    for hop in &report.hops {
        let ends = [&hop.sender, &hop.receiver].map(|end| end.host.as_ref().zip(end.pid));
        let distinct = &ends[..if ends[0] == ends[1] { 1 } else { 2 }];
        distinct.iter().flatten().for_each(|end| hops.entry(*end).or_default().push(hop));
    }
    // A share that is not zero must not look so.
    let in_percent = |columns: &[u64]| {
        Vec::from_iter(columns.iter().map(|ns| ns.saturating_mul(100).div_ceil(timeline.column_ns)))
    };
    let rows = kept.iter().map(|row| {
        let TimelineRow { party, late_ns, waited_ns } = &timeline.rows[*row];
        let mut own = hops.remove(&(&party.host, party.pid)).unwrap_or_default();
        own.sort_by_key(|hop| Reverse(hop.alpha_ns.max));
        let shown = own.iter().take(HOPS_OF_A_RANK).map(|hop| {
            let name = hop_name(hop.from.as_deref(), hop.to.as_deref());
            json!([
                name,
                hop.basis.name(),
                hop.steps,
                hop.alpha_ns.p50,
                hop.alpha_ns.p99,
                hop.alpha_ns.max
            ])
        });
        json!({
            "rank": party.rank,
            "host": party.host,
            "pid": party.pid,
            "late_ns": total(late_ns),
            "waited_ns": total(waited_ns),
            "late": in_percent(late_ns),
            "waited": in_percent(waited_ns),
            "hops": Vec::from_iter(shown),
            "hop_count": own.len(),
        })
    });
    let place = |row: usize| kept.binary_search(&row).ok();
    let episodes = timeline.episodes.iter().filter_map(|episode| {
        let start_ns = episode.visits.iter().map(|(_, span)| span[0]).min()?;
        let visits = episode.visits.iter().filter_map(|(row, [from, to])| {
            Some((place(*row)?, from - start_ns, to.saturating_sub(start_ns)))
        });
        Some(json!({
            "name": episode.name,
            "start_ns": start_ns,
            "lost_ns": episode.lost_ns,
            "late": episode.late.and_then(place),
            "visits": Vec::from_iter(visits),
        }))
    });
    (!kept.is_empty()).then(|| {
        json!({
            "column_ns": timeline.column_ns,
            "rows": Vec::from_iter(rows),
            "episodes": Vec::from_iter(episodes),
            "left_out": timeline.rows.len() - kept.len(),
        })
    })
}
