//! What a reader of several traces must know before trusting their figures.

use std::collections::{BTreeMap, BTreeSet};

use commprobe_report::{Cluster, Link, Notice, NoticeKind, Report};
use commprobe_text::units::{counted, listed, percent};
use commprobe_topology::cpu_list;

use super::lower_median;

/// A trace that covers less of the others' time is pointed out.
const ENOUGH_OVERLAP: f64 = 0.8;
const LEFT_OUT_SHOWN: usize = 8;

pub fn of_cluster(cluster: &Cluster) -> Vec<Notice> {
    let mut notices = Vec::new();
    let mut add =
        |kind, text: Option<String>| notices.extend(text.map(|text| Notice { kind, text }));
    for left in cluster.left_out.iter().take(LEFT_OUT_SHOWN) {
        add(left.kind, Some(format!("{} is left out: {}.", left.file, left.reason)));
    }
    let more = cluster.left_out.len().saturating_sub(LEFT_OUT_SHOWN) as u64;
    add(
        NoticeKind::LeftOut,
        (more > 0).then(|| format!("So too {}. --json has all.", counted(more, "more file"))),
    );
    add(NoticeKind::MissingHosts, missing(cluster));
    add(NoticeKind::PartialOverlap, partial_overlap(cluster));
    add(NoticeKind::Unpaired, unpaired(&cluster.links));
    add(NoticeKind::UnknownClock, unknown_clocks(cluster));
    notices
}

fn missing(Cluster { missing_addresses, missing_ranks, .. }: &Cluster) -> Option<String> {
    let ranks = match missing_ranks[..] {
        [] => None,
        [rank] => Some(format!("rank {rank}")),
        _ => Some(format!("ranks {}", cpu_list::format(missing_ranks.iter().copied()))),
    };
    let addresses = (!missing_addresses.is_empty())
        .then(|| format!("the job's peers at {}", listed(missing_addresses)));
    let what = ranks.into_iter().chain(addresses).reduce(|one, other| one + ", or " + &other)?;
    Some(format!("No trace has {what}. What happened there is unseen, and may be the cause."))
}

fn partial_overlap(cluster: &Cluster) -> Option<String> {
    let spans = cluster.traces.iter().filter_map(|trace| {
        let start = trace.start_ns?;
        Some((start, start.saturating_add(trace.capture.duration_ns), &trace.file))
    });
    let start = lower_median(spans.clone().map(|span| span.0).collect())?;
    let end = !lower_median(spans.clone().map(|span| !span.1).collect())?;
    let whole = end.saturating_sub(start);
    let short = spans.filter_map(|(from, to, file)| {
        let shared = to.min(end).saturating_sub(from.max(start));
        let is_short = (shared as f64) < whole as f64 * ENOUGH_OVERLAP;
        is_short.then(|| format!("{file} ({})", percent(shared, whole)))
    });
    let short = Some(Vec::from_iter(short)).filter(|short| !short.is_empty())?;
    Some(format!(
        "Only part of the recorded time is covered by {}. The rest is unseen there.",
        listed(&short)
    ))
}

fn unpaired(links: &[Link]) -> Option<String> {
    let lacking = links.iter().filter(|link| link.paired == 0 && link.sent.min(link.received) > 0);
    let count = Some(lacking.count() as u64).filter(|count| *count > 0)?;
    Some(format!(
        "On {}, no transfer could be paired: the two ends saw too few of the same, or their rhythm \
         fits in more than one way. Record for longer, or with a larger --budget.",
        counted(count, "link")
    ))
}

fn unknown_clocks(Cluster { hosts, .. }: &Cluster) -> Option<String> {
    let unknown = Vec::from_iter(hosts.iter().filter(|it| it.clock.is_none()).map(|it| &it.name));
    (hosts.len() > 1 && !unknown.is_empty()).then(|| {
        format!("No traffic bounds the clock of {}, so the wall clock stands in.", listed(&unknown))
    })
}

/// Of the traces' own notices, one of each kind, with the hosts that have it.
pub fn of_traces(reports: &[Report]) -> Vec<Notice> {
    let mut alike: BTreeMap<_, (&Notice, BTreeSet<&str>)> = BTreeMap::new();
    for report in reports {
        for notice in &report.notices {
            let key = (notice.kind, (notice.kind == NoticeKind::Caveat).then_some(&notice.text));
            alike.entry(key).or_insert((notice, BTreeSet::new())).1.insert(&report.capture.host);
        }
    }
    let each = alike.into_values().map(|(Notice { kind, text }, hosts)| Notice {
        kind: *kind,
        text: format!("On {}: {text}", listed(&Vec::from_iter(hosts))),
    });
    each.collect()
}
