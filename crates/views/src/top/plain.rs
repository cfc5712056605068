//! A refresh as plain lines, for a pipe or a log.

use std::io::{self, Write};

use commprobe_text::escape::escape_control;

use super::snapshot::{Order, Snapshot};
use super::{findings, hops, threads};
use crate::findings::hanging;
use crate::{answer, text};

/// Enough for every column.
const COLUMNS: usize = 200;
const ROWS_SHOWN: usize = 8;

pub fn write(out: &mut dyn Write, snapshot: &Snapshot) -> io::Result<()> {
    let (diagnosed, report) = (&snapshot.diagnosed, snapshot.report());
    let seconds = snapshot.elapsed_ns as f64 / 1e9;
    writeln!(out, "[{seconds:.1} s] {}", escape_control(&text::headline(report)))?;
    writeln!(out, "{}", answer::lines(diagnosed, usize::MAX).join("\n"))?;
    let notes = findings::silence(report).into_iter().chain(findings::limits(report));
    for note in notes.chain(diagnosed.verdict.remarks.iter().cloned()) {
        writeln!(out, "{}", hanging("", &note))?;
    }
    let all = snapshot.hops(Order::P99);
    let shown = 0..all.len().min(ROWS_SHOWN);
    let hops = (!all.is_empty()).then(|| hops::lines(&all, Order::P99, shown, None, COLUMNS));
    for line in hops.into_iter().flatten().chain(threads::lines(diagnosed, ROWS_SHOWN, COLUMNS)) {
        writeln!(out, "{}", line.to_string().trim_end())?;
    }
    writeln!(out)
}
