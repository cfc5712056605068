//! The report's part on NUMA placement.

use std::cmp::Reverse;
use std::io::{self, Write};

use commprobe_report::{
    Activity, Hop, Memory, PageMigrations, PlacedDevice, Remoteness, Report, Role, Share, Spread,
    Thread,
};
use commprobe_text::table::Table;
use commprobe_text::units::{ABSENT, bytes, count, counted, or_absent, percent, time};

use super::wrapped;

const ROWS_SHOWN: usize = 16;

fn share(share: Option<Share>) -> String {
    or_absent(share, |share| percent(share.remote, share.of))
}

/// For the line under the headline.
pub fn summary(report: &Report) -> Option<String> {
    let placement = Some(&report.placement).filter(|placement| placement.nodes > 1)?;
    let remote = |calls: Remoteness, noun| Some(format!("{} of {noun}", share(Some(calls.nic?))));
    let locality = placement.locality;
    let remote = [remote(locality.doorbells, "doorbells"), remote(locality.polls, "polls")];
    let remote = remote.into_iter().flatten().collect::<Vec<_>>().join(" and ");
    let parts = [
        (!remote.is_empty()).then(|| format!("{remote} remote to the NIC")),
        placement.cross_node_migrations.map(|moves| counted(moves, "cross-node migration")),
    ];
    let parts: Vec<_> = parts.into_iter().flatten().collect();
    (!parts.is_empty()).then(|| format!("placement: {}", parts.join(" · ")))
}

/// The hop's NIC, and its class of path to the GPU where that is known.
pub fn path(hop: &Hop) -> String {
    let ends = [(&hop.sender, &hop.placement.sender), (&hop.receiver, &hop.placement.receiver)];
    let named = ends.into_iter().find_map(|(end, place)| Some((end.device.as_ref()?, place)));
    or_absent(named, |(device, place)| match place.as_ref().and_then(|place| place.path) {
        Some(class) => format!("{device} {class}"),
        None => device.clone(),
    })
}

pub fn local_against_remote(hops: &[(String, &Hop)]) -> Option<Table> {
    let mut table =
        Table::new(["<α by CPU's node", "local steps", "p50", "p99", "remote steps", "p50", "p99"]);
    let cells =
        |side: &Spread| [count(side.steps), or_absent(side.p50, time), or_absent(side.p99, time)];
    for (name, Hop { placement, .. }) in hops {
        if let Some((local, remote)) =
            placement.local_alpha_ns.as_ref().zip(placement.remote_alpha_ns.as_ref())
        {
            table.row([name.clone()].into_iter().chain(cells(local)).chain(cells(remote)));
        }
    }
    table.unless_empty()
}

fn allowed(thread: &Thread) -> String {
    or_absent(thread.allowed_cpus.last(), |last| match thread.allowed_cpu_changes {
        Some(changes @ 1..) => format!("{} ({})", last.cpus, counted(changes, "change")),
        _ => last.cpus.to_string(),
    })
}

/// Those with the most remote calls first.
pub fn proxies(report: &Report) -> Option<Table> {
    let mut table = Table::new([
        "<remote to:",
        "tid",
        "<allowed CPUs",
        "doorbells: NIC",
        "queue",
        "buffers",
        "polls: NIC",
        "queue",
        "buffers",
    ]);
    let mut proxies: Vec<_> = report.threads.iter().filter(|it| it.role == Role::Proxy).collect();
    if proxies.len() > ROWS_SHOWN {
        proxies.sort_by_key(|thread| Reverse(thread.remote_posts));
    }
    for thread in proxies.into_iter().take(ROWS_SHOWN) {
        let calls = [thread.locality.doorbells, thread.locality.polls];
        let shares = calls.map(|calls| [calls.nic, calls.queue, calls.buffers]).concat();
        if shares.iter().any(Option::is_some) || !thread.allowed_cpus.is_empty() {
            let names = [super::threads::name(thread), thread.tid.to_string(), allowed(thread)];
            table.row(names.into_iter().chain(shares.into_iter().map(share)));
        }
    }
    table.unless_empty()
}

fn device(device: &PlacedDevice) -> String {
    format!("{} on node {}", device.name, device.numa_node.map_or("?".into(), |it| it.to_string()))
}

fn memory(memory: &Memory) -> String {
    let about = if memory.estimated { "~" } else { "" };
    let nodes = memory.bytes_by_node.iter();
    let mut parts: Vec<_> =
        nodes.map(|(node, size)| format!("{about}{} on node {node}", bytes(*size))).collect();
    let located = memory.bytes_by_node.values().copied().fold(0, u64::saturating_add);
    // Less than that is rounding.
    let unlocated =
        Some(memory.bytes.saturating_sub(located)).filter(|it| *it > memory.bytes / 1000);
    parts.extend(unlocated.map(|size| format!("{} not located", bytes(size))));
    parts.join(", ")
}

pub fn processes(report: &Report) -> Option<Table> {
    let mut table =
        Table::new(["<process", "<GPU", "<NIC", "<registered buffers", "<pinned queues"]);
    for process in report.placement.processes.iter().take(ROWS_SHOWN) {
        let name = format!("{}[{}]", process.name.as_deref().unwrap_or("pid"), process.pid);
        let nics = process.nics.iter().map(device).reduce(|all, one| all + ", " + &one);
        table.row([
            process.rank.map_or(name.clone(), |rank| format!("{rank}: {name}")),
            or_absent(process.gpu.as_ref(), device),
            nics.unwrap_or_else(|| ABSENT.to_owned()),
            or_absent(process.buffers.as_ref(), memory),
            or_absent(process.queues.as_ref(), memory),
        ]);
    }
    table.unless_empty()
}

/// A sentence for each kind of work that the kernel did in the job's threads.
pub fn activity(activity: &Activity) -> Vec<String> {
    let migrated = |all: Option<PageMigrations>| {
        let all = all.filter(|all| all.pages > 0)?;
        Some(format!("{} migrated in {}", counted(all.pages, "page"), time(all.total_ns)))
    };
    let faults = activity.local_hint_faults.zip(activity.remote_hint_faults);
    let balancing = [
        activity.numa_scans.filter(|scans| scans.count > 0).map(|scans| {
            let (total, longest) = (time(scans.total_ns), time(scans.max_ns));
            format!("{} in {total} (longest {longest})", counted(scans.count, "scan"))
        }),
        faults.filter(|faults| *faults != (0, 0)).map(|(local, remote)| {
            let all = counted(local.saturating_add(remote), "hint fault");
            format!("{all} ({} remote)", count(remote))
        }),
        activity.numa_moves.filter(|moves| *moves > 0).map(|moves| counted(moves, "task move")),
        migrated(activity.balancing_migrations),
    ];
    let registered = activity.registrations.filter(|all| all.calls.count > 0).map(|all| {
        let (total, longest) = (time(all.calls.total_ns), time(all.calls.max_ns));
        let failed =
            if all.failed > 0 { format!(", {} failed", count(all.failed)) } else { String::new() };
        let calls = counted(all.calls.count, "call");
        format!("{calls} for {} in {total} (longest {longest}){failed}", bytes(all.bytes))
    });
    let mappings =
        [(activity.iommu_maps, "map"), (activity.iommu_unmaps, "unmap")].map(|(all, noun)| {
            let all = all.filter(|all| all.count > 0)?;
            Some(format!("{} of {}", counted(all.count, noun), bytes(all.bytes)))
        });
    let topics: [(&str, &[Option<String>]); 4] = [
        ("NUMA balancing", &balancing),
        ("Other page migration", &[migrated(activity.other_migrations)]),
        ("Memory registration", &[registered]),
        ("IOMMU", &mappings),
    ];
    let sentences = topics.into_iter().filter_map(|(topic, parts)| {
        let parts: Vec<_> = parts.iter().flatten().map(String::as_str).collect();
        (!parts.is_empty()).then(|| format!("{topic}: {}.", parts.join(", ")))
    });
    sentences.collect()
}

pub fn write(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    // With one node, nothing can be remote.
    if report.placement.nodes > 1 {
        for table in [proxies(report), processes(report)].into_iter().flatten() {
            write!(out, "\n{table}")?;
        }
    }
    let sentences = activity(&report.placement.activity);
    if !sentences.is_empty() {
        writeln!(out)?;
    }
    sentences.iter().try_for_each(|sentence| writeln!(out, "{}", wrapped(sentence)))
}
