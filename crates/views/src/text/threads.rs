//! The report's table of threads: the proxies, or the busiest threads where there is none.

use std::cmp::Reverse;
use std::io::{self, Write};

use commprobe_report::{Cause, Culprit, Report, Role, Scheduling, Thread};
use commprobe_text::table::Table;
use commprobe_text::units::{count, or_absent, percent, time};

const THREADS_SHOWN: usize = 16;
const OTHERS_SHOWN: usize = 8;

/// The share of their time in which the proxies were runnable and off the CPU.
pub fn stalled_share(report: &Report) -> Option<String> {
    let proxies = report.threads.iter().filter(|thread| thread.role == Role::Proxy);
    let times = proxies.filter_map(|thread| thread.scheduling.as_ref());
    let sums = times.map(|times| (times.stalled_ns, times.lifetime_ns()));
    let (stalled, whole) =
        sums.reduce(|a, b| (a.0.saturating_add(b.0), a.1.saturating_add(b.1)))?;
    Some(percent(stalled, whole))
}

pub fn culprit_name(culprit: &Culprit) -> String {
    match culprit.pid {
        Some(pid) => format!("{} (pid {pid})", culprit.name),
        None => format!("irq {}", culprit.name),
    }
}

pub fn name(thread: &Thread) -> String {
    let name = thread.name.as_deref().unwrap_or("?");
    let name = thread.rank.map_or_else(|| name.to_owned(), |rank| format!("{rank}: {name}"));
    name + &thread.host.as_ref().map(|host| format!(" on {host}")).unwrap_or_default()
}

pub fn migrations(thread: &Thread) -> String {
    let all = or_absent(thread.migrations, count);
    match thread.cross_node_migrations {
        Some(crossing @ 1..) => format!("{all} ({} cross-node)", count(crossing)),
        _ => all,
    }
}

/// Who took the most time from the thread. A quota is not a task, but can take the most of all.
pub fn worst_taker(times: &Scheduling) -> Option<String> {
    let throttled = times.lost_ns.get(&Cause::Throttled).copied().unwrap_or(0);
    match times.culprits.first().filter(|worst| worst.total_ns > throttled) {
        Some(worst) => Some(format!("{}, {}", culprit_name(worst), time(worst.total_ns))),
        None => (throttled > 0).then(|| format!("its CPU quota, {}", time(throttled))),
    }
}

/// The table, and what it leaves out.
pub fn table(report: &Report) -> Option<(Table, Option<String>)> {
    let mut threads: Vec<_> =
        report.threads.iter().filter(|thread| thread.role == Role::Proxy).collect();
    let (title, all) =
        (if threads.is_empty() { "<busiest threads" } else { "<proxy" }, threads.len());
    if threads.is_empty() {
        threads.extend(report.threads.iter().take(OTHERS_SHOWN));
    } else if all > THREADS_SHOWN {
        threads.sort_by_key(|thread| Reverse(thread.scheduling.as_ref().map(|t| t.stalled_ns)));
        threads.truncate(THREADS_SHOWN);
    }
    if threads.is_empty() {
        return None;
    }
    let mut table = Table::new([
        title,
        "tid",
        "CPUs",
        "migrations",
        "on CPU",
        "asleep",
        "stalled",
        "longest",
        "<most taken by",
    ]);
    for thread in threads {
        let times = thread.scheduling.as_ref();
        let of = |pick: fn(&Scheduling) -> u64| or_absent(times.map(pick), time);
        table.row([
            name(thread),
            thread.tid.to_string(),
            or_absent(thread.cpus.as_ref(), String::clone),
            migrations(thread),
            of(|times| times.on_cpu_ns),
            of(|times| times.asleep_ns),
            of(|times| times.stalled_ns),
            of(|times| times.longest_stall_ns),
            or_absent(times.and_then(worst_taker), |interference| interference),
        ]);
    }
    let remark = (all > THREADS_SHOWN).then(|| {
        format!("These are the {THREADS_SHOWN} of {all} proxies that stalled most. --json has all.")
    });
    Some((table, remark))
}

pub fn write(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    let Some((table, remark)) = table(report) else { return Ok(()) };
    write!(out, "\n{table}")?;
    remark.map_or(Ok(()), |remark| writeln!(out, "{}", super::wrapped(&remark)))
}
