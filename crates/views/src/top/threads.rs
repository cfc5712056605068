//! The table of proxies, or of the busiest threads where there is none.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use commprobe_diagnosis::Diagnosed;
use commprobe_report::{Culprit, Report, Role, Thread};
use commprobe_text::units::{count, or_absent, percent, time};
use commprobe_topology::cpu_list::CpuSet;

use super::layout::{Column, FAULT, Lines, clipped, table_lines};
use crate::text::threads::{culprit_name, migrations, name, worst_taker};

fn is_named(diagnosed: &Diagnosed, thread: &Thread) -> bool {
    diagnosed.findings.iter().any(|finding| match finding.tid {
        Some(tid) => tid == thread.tid,
        None => finding.pid.is_some() && finding.pid == thread.pid,
    })
}

/// Those that a finding names come first, and then those that stalled most.
pub fn listed(diagnosed: &Diagnosed) -> Vec<(&Thread, bool)> {
    let all = &diagnosed.report.threads;
    let has_proxy = all.iter().any(|thread| thread.role == Role::Proxy);
    let is_listed = |thread: &&Thread| {
        !has_proxy
            || thread.role == Role::Proxy
            || diagnosed.findings.iter().any(|finding| finding.tid == Some(thread.tid))
    };
    let mut threads: Vec<_> =
        all.iter().filter(is_listed).map(|thread| (thread, is_named(diagnosed, thread))).collect();
    threads.sort_by_key(|(thread, is_named)| {
        let stalled = thread.scheduling.as_ref().filter(|_| has_proxy);
        Reverse((*is_named, stalled.map(|times| times.stalled_ns)))
    });
    threads
}

fn joined(parts: impl Iterator<Item = String>) -> String {
    or_absent(parts.reduce(|all, one| all + "," + &one), |all| clipped(&all, 14))
}

fn nodes(report: &Report, thread: &Thread) -> String {
    let cpus = thread.cpus.as_deref().and_then(CpuSet::from_list).unwrap_or_default();
    let nodes = report.evidence.nodes.iter().filter(|(_, own)| !own.intersection(&cpus).is_empty());
    joined(nodes.map(|(node, _)| node.to_string()))
}

fn nics(report: &Report, thread: &Thread) -> String {
    let processes = report.placement.processes.iter().filter(|it| Some(it.pid) == thread.pid);
    let placed = processes.flat_map(|process| &process.nics).map(|nic| &nic.name);
    let ends = report.hops.iter().flat_map(|hop| [&hop.sender, &hop.receiver]);
    let used = ends.filter(|end| end.pid == thread.pid).filter_map(|end| end.device.as_ref());
    let names = joined(placed.chain(used).collect::<BTreeSet<_>>().into_iter().cloned());
    let calls = [thread.locality.doorbells.nic, thread.locality.polls.nic];
    let is_remote = calls.into_iter().flatten().any(|share| share.remote > share.of / 2);
    names + if is_remote { " remote" } else { "" }
}

/// The headings, and the first `most` threads.
pub fn lines(diagnosed: &Diagnosed, most: usize, width: usize) -> Lines {
    let (report, all) = (&diagnosed.report, listed(diagnosed));
    let threads = &all[..all.len().min(most)];
    if threads.is_empty() {
        return Lines::new();
    }
    let kind = if all.iter().any(|(it, _)| it.role == Role::Proxy) { "proxy" } else { "thread" };
    let title = match threads.len() < all.len() {
        true => format!("<{kind} ({} of {})", threads.len(), count(all.len() as u64)),
        false => format!("<{kind}"),
    };
    let is_wide = width >= 100;
    let interference = |thread: &Thread| {
        let times = thread.scheduling.as_ref()?;
        let in_full = worst_taker(times)?;
        let is_worst = |culprit: &&Culprit| in_full.starts_with(&culprit_name(culprit));
        let named = times.culprits.first().filter(is_worst).filter(|_| !is_wide);
        Some(named.map_or(in_full, |culprit| culprit.name.clone()))
    };
    let columns = vec![
        Column::of(9, &title, threads, |(thread, is_named)| {
            clipped(&name(thread), width / 5) + if *is_named { " ◀" } else { "" }
        }),
        Column::of(1, "tid", threads, |(thread, _)| thread.tid.to_string()),
        Column::of(6, "CPU", threads, |(it, _)| or_absent(it.cpus.as_ref(), |it| clipped(it, 9))),
        Column::of(3, "node", threads, |(thread, _)| nodes(report, thread)),
        Column::of(5, "<NIC", threads, |(thread, _)| nics(report, thread)),
        match is_wide {
            true => Column::of(4, "migrations", threads, |(thread, _)| migrations(thread)),
            false => Column::of(4, "migr.", threads, |(it, _)| or_absent(it.migrations, count)),
        },
        Column::of(8, "stalled", threads, |(thread, _)| {
            or_absent(thread.scheduling.as_ref(), |it| percent(it.stalled_ns, it.lifetime_ns()))
        }),
        Column::of(0, "longest", threads, |(thread, _)| {
            or_absent(thread.scheduling.as_ref(), |times| time(times.longest_stall_ns))
        }),
        Column::of(7, "<most taken by", threads, |(thread, _)| {
            or_absent(interference(thread), |it| clipped(&it, if is_wide { 40 } else { 16 }))
        }),
    ];
    let mut lines = table_lines(columns, width.saturating_sub(1));
    for (line, _) in lines.iter_mut().skip(1).zip(threads).filter(|(_, thread)| thread.1) {
        line.style = FAULT;
    }
    lines.iter_mut().for_each(|line| line.spans.insert(0, " ".into()));
    lines
}
