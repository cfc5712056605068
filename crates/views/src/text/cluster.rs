//! The tables that only a report of several traces has.

use std::cmp::Reverse;
use std::io::{self, Write};

use commprobe_report::{
    Cause, Clock, Cluster, Holder, Link, Outlier, OutlierKind, OutlierMeasure, Party,
};
use commprobe_text::table::Table;
use commprobe_text::units::{ABSENT, count, counted, or_absent, percent, rate, time};
use commprobe_topology::cpu_list;
use serde::Serialize;

const ROWS_SHOWN: usize = 8;

#[derive(Serialize)]
pub struct Part {
    id: &'static str,
    title: &'static str,
    table: Table,
    remark: String,
}

/// Those that say most about a slow job come last.
pub fn parts(cluster: &Cluster) -> Vec<Part> {
    let all = [
        ("hosts", "Hosts", hosts(cluster)),
        ("links", "Links", links(cluster)),
        ("outliers", "Outliers", outliers(cluster)),
        ("slow", "Slow collectives", slow_collectives(cluster)),
        ("path", "Critical path", critical_path(cluster)),
    ];
    let filled = all.into_iter().filter_map(|(id, title, (table, remark))| {
        Some(Part { id, title, table: table.unless_empty()?, remark: remark.trim().to_owned() })
    });
    filled.collect()
}

pub fn write(out: &mut dyn Write, cluster: &Cluster) -> io::Result<()> {
    parts(cluster).iter().try_for_each(|Part { table, remark, .. }| {
        write!(out, "\n{table}")?;
        if remark.is_empty() { Ok(()) } else { writeln!(out, "{}", super::wrapped(remark)) }
    })
}

/// Empty if all are shown.
fn cut(all: usize, which: &str) -> String {
    match all {
        ..=ROWS_SHOWN => String::new(),
        _ => format!("These are the {ROWS_SHOWN} of {} {which}. ", count(all as u64)),
    }
}

/// All in their own order, or the worst.
fn worst<T, K: Ord>(all: &[T], badness: impl Fn(&T) -> K) -> Vec<&T> {
    let mut shown = Vec::from_iter(all);
    if all.len() > ROWS_SHOWN {
        shown.sort_by_key(|one| Reverse(badness(one)));
        shown.truncate(ROWS_SHOWN);
    }
    shown
}

fn share(share: f64) -> String {
    percent((share * 1e6) as u64, 1_000_000)
}

fn name(party: &Party) -> String {
    let who =
        party.rank.map_or_else(|| format!("pid {}", party.pid), |rank| format!("rank {rank}"));
    format!("{who} on {}", party.host)
}

fn hosts(cluster: &Cluster) -> (Table, String) {
    let mut table = Table::new(["<host", "<ranks", "steps", "stalled", "wall clock", "drift"]);
    for host in worst(&cluster.hosts, |host| host.stalled_share.map(f64::to_bits)) {
        let (mut ranks, clock) = (host.ranks.clone(), host.clock.as_ref());
        ranks.sort_unstable();
        let offset = |clock: &Clock| match clock.wall_offset_ns? {
            0 if clock.error_ns == 0 => Some("reference".to_owned()),
            ns => {
                let sign = if ns < 0 { '-' } else { '+' };
                Some(format!("{sign}{} ± {}", time(ns.unsigned_abs()), time(clock.error_ns)))
            }
        };
        let drift =
            clock.and_then(|it| it.drift_ppm.zip(it.drift_error_ppm)).filter(|it| it.1 > 0.0);
        table.row([
            host.name.clone(),
            if ranks.is_empty() { ABSENT.to_owned() } else { cpu_list::format(ranks) },
            count(host.steps),
            or_absent(host.stalled_share, share),
            or_absent(clock.and_then(offset), |text| text),
            or_absent(drift, |(ppm, error)| format!("{ppm:+.1} ± {error:.1} ppm")),
        ]);
    }
    let reference = cluster.hosts.iter().find_map(|host| Some(&host.clock.as_ref()?.reference));
    let clocks =
        reference.map(|host| format!("Clocks are against {host}'s, as the traffic shows. "));
    let remark = cut(cluster.hosts.len(), "hosts that stalled most") + &clocks.unwrap_or_default();
    (table, remark + "Report one trace alone for its host's placement and devices.")
}

fn links(Cluster { links, .. }: &Cluster) -> (Table, String) {
    let headings = ["<link", "<path", "paired", "one-way p50", "p99", "max", "clock error"];
    let mut table = Table::new(headings);
    let tail = |link: &Link| link.one_way_ns.map(|times| (times.p99, times.max));
    for link in worst(links, tail) {
        let times = link.one_way_ns;
        let figures = times.map_or([None; 3], |times| [times.p50, times.p99, times.max]);
        let cells = [
            format!("{} → {}", name(&link.sender), name(&link.receiver)),
            or_absent(link.device.clone(), |device| device),
            count(link.paired),
        ];
        let error = or_absent(times, |times| format!("± {}", time(times.error)));
        table.row(cells.into_iter().chain(figures.map(|ns| or_absent(ns, time))).chain([error]));
    }
    let sum = |pick: fn(&Link) -> u64| links.iter().map(pick).fold(0, u64::saturating_add);
    let early = match sum(|link| link.arrived_before_sent.unwrap_or(0)) {
        0 => String::new(),
        early => {
            format!(" The clocks fit badly: by them, {} arrived before being sent.", count(early))
        }
    };
    let remark = format!(
        "{}{} of {} are paired. A one-way time runs from the post to the poll that found it, and is \
         shown only if it is at least twice the clocks' error.{early}",
        cut(links.len(), "links with the highest p99"),
        count(sum(|link| link.paired)),
        counted(sum(|link| link.sent), "transfer"),
    );
    (table, remark)
}

fn outliers(Cluster { outliers, .. }: &Cluster) -> (Table, String) {
    let mut table = Table::new(["<outlier", "<measure", "its own", "the usual"]);
    for Outlier { kind, host, device, measure, value, usual } in outliers.iter().take(ROWS_SHOWN) {
        let (measure, show): (_, fn(f64) -> String) = match *measure {
            OutlierMeasure::StalledShare => ("proxies stalled", share),
            OutlierMeasure::FlightNs => ("flight", |ns| time(ns as u64)),
            OutlierMeasure::BytesPerSecond => ("rate while busy", rate),
        };
        let place = Vec::from_iter(device.iter().chain(host).map(String::as_str)).join(" on ");
        let kind = match kind {
            OutlierKind::Host => "host",
            OutlierKind::Rail => "rail",
            OutlierKind::Nic => "NIC",
        };
        table.row([format!("{kind} {place}"), measure.to_owned(), show(*value), show(*usual)]);
    }
    (table, cut(outliers.len(), "outliers"))
}

fn reason(holder: &Holder) -> String {
    let others = match holder.or_ranks[..] {
        [] => String::new(),
        _ => format!(
            ", or itself waiting over NVLink for one of ranks {}",
            cpu_list::format(holder.or_ranks.clone())
        ),
    };
    match (holder.cause, &holder.culprit) {
        (None, _) => format!("late{others}"),
        (Some(Cause::Running), _) => format!("late though it had a CPU{others}"),
        (Some(cause), None) => cause.name().to_owned(),
        (Some(cause), Some(culprit)) => format!("{} by {culprit}", cause.name()),
    }
}

fn slow_collectives(cluster: &Cluster) -> (Table, String) {
    let headings = ["<slow collective", "took", "usually", "<first late rank", "for", "<why"];
    let mut table = Table::new(headings);
    for slow in cluster.slow_collectives.iter().take(ROWS_SHOWN) {
        let (function, holder) =
            (slow.function.as_deref().unwrap_or("other"), slow.holder.as_ref());
        table.row([
            format!("{function} #{} of {}", slow.sequence, slow.communicator),
            time(slow.duration_ns),
            time(slow.usual_ns),
            holder.map_or("no one rank".to_owned(), |holder| name(&holder.party)),
            or_absent(holder, |holder| time(holder.held_ns)),
            or_absent(holder, reason),
        ]);
    }
    let (slow, all) = (count(cluster.slow_collective_count), cluster.joined_collectives);
    (table, format!("{slow} of {} were slow.", counted(all, "collective")))
}

fn critical_path(Cluster { critical_path, .. }: &Cluster) -> (Table, String) {
    let headings = ["<critical path held by", "for up to", "times", "longest", "at", "<why"];
    let mut table = Table::new(headings);
    for holder in critical_path.iter().take(ROWS_SHOWN) {
        table.row([
            name(&holder.party),
            time(holder.held_ns),
            count(holder.count),
            time(holder.longest_ns),
            format!("{:.6} s", holder.longest_at_ns as f64 / 1e9),
            reason(holder),
        ]);
    }
    (table, cut(critical_path.len(), "ranks that held it longest"))
}
