//! The hosts that differ.

use std::io::{self, Write};

use commprobe_text::escape::escape_control;
use commprobe_text::table::Table;
use commprobe_text::units;
use commprobe_topology::comparison::Difference;
use serde::Serialize;

#[derive(Serialize)]
pub struct Comparison<'a> {
    pub schema: u32,
    pub hosts: Vec<&'a str>,
    /// The host that is known to be good.
    pub expected: Option<&'a str>,
    pub differences: Vec<Difference>,
}

pub fn write(out: &mut dyn Write, comparison: &Comparison) -> io::Result<()> {
    let hosts = units::counted(comparison.hosts.len() as u64, "host");
    let good = comparison.expected.map(escape_control);
    let by_host: Vec<_> = comparison.differences.chunk_by(|a, b| a.host == b.host).collect();
    if by_host.is_empty() {
        let from = good.map(|good| format!(" from {good}")).unwrap_or_default();
        return writeln!(out, "No difference{from} in {hosts}.");
    }
    let verb = if by_host.len() == 1 { "differs" } else { "differ" };
    writeln!(
        out,
        "{} of {hosts} {verb} from {}.\n",
        by_host.len(),
        good.as_deref().unwrap_or("the rest")
    )?;
    let has_expectation =
        comparison.differences.iter().any(|difference| difference.expected.is_some());
    let headings =
        ["<host", "<what", "<found", if good.is_some() { "<expected" } else { "<most have" }];
    let mut table = Table::new(&headings[..3 + usize::from(has_expectation)]);
    for (position, difference) in by_host.iter().flat_map(|group| group.iter().enumerate()) {
        let host = if position == 0 { difference.host.clone() } else { String::new() };
        let expected = difference.expected.clone().unwrap_or("(no majority)".to_owned());
        table.row([host, difference.subject.clone(), difference.found.clone(), expected]);
    }
    write!(out, "{table}")?;
    if comparison.differences.iter().any(|difference| difference.expected.is_none()) {
        writeln!(out, "\nWhere there is no majority, name a good host with --expect.")?;
    }
    Ok(())
}
