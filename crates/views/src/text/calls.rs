//! The report's tables of calls: by function, and by rank.

use std::cmp::Reverse;
use std::io::{self, Write};

use commprobe_report::Report;
use commprobe_text::table::Table;
use commprobe_text::units::{bytes, count, or_absent, time};

const SHOWN: usize = 8;

pub fn write(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    tables(report).iter().try_for_each(|table| write!(out, "\n{table}"))
}

pub fn tables(report: &Report) -> Vec<Table> {
    if report.calls.is_empty() {
        return Vec::new();
    }
    let mut calls = Table::new(["<call", "size", "count", "mean time", "longest"]);
    for totals in report.calls.iter().take(SHOWN) {
        calls.row([
            format!("{} {}", totals.backend, totals.function),
            or_absent(totals.bytes, bytes),
            count(totals.count),
            or_absent(totals.total_ns.and_then(|ns| ns.checked_div(totals.timed)), time),
            or_absent(totals.max_ns, time),
        ]);
    }
    let mut latest = Vec::from_iter(&report.ranks);
    latest.sort_by_key(|rank| Reverse(rank.late_ns));
    latest.truncate(SHOWN);
    latest.sort_by_key(|rank| (rank.rank, rank.pid));
    let title = if latest.len() < report.ranks.len() { "<latest ranks" } else { "<rank" };
    let mut ranks = Table::new([title, "pid", "calls", "iteration", "waited", "kept waiting"]);
    for rank in latest {
        ranks.row([
            or_absent(rank.rank, |rank| rank.to_string()),
            rank.pid.to_string(),
            count(rank.calls),
            or_absent(rank.iteration_ns, time),
            or_absent(rank.waited_ns, time),
            or_absent(rank.late_ns, time),
        ]);
    }
    vec![calls, ranks]
}
