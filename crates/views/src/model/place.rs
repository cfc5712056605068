//! A placement as text.

use std::io::{self, Write};

use commprobe_model::place::{Load, Placement, Routed};
use commprobe_text::escape::escape_control;
use commprobe_text::table::Table;
use commprobe_text::units::{counted, or_absent};

use super::{gb_s, microseconds, size, write_notes};

const MAX_LINKS_SHOWN: usize = 12;

fn name(link: &Load) -> String {
    link.ends.join(" ↔ ")
}

fn flags(routed: &Routed) -> String {
    let list = |group: &Vec<u32>| group.iter().map(u32::to_string).collect::<Vec<_>>().join(",");
    routed
        .groups
        .iter()
        .map(|group| format!("--group {}", list(group)))
        .collect::<Vec<_>>()
        .join(" ")
}

fn totals(routed: &Routed) -> String {
    let busiest = or_absent(routed.busiest_link.as_ref(), |link| {
        let time = link.time_us.map(|time| format!(" in {}", microseconds(time)));
        format!("{}, {}{}", escape_control(&name(link)), size(link.bytes), time.unwrap_or_default())
    });
    format!("byte-hops {} · busiest link {busiest}", size(routed.byte_hops))
}

pub fn write(out: &mut dyn Write, placement: &Placement) -> io::Result<()> {
    let given = &placement.given;
    writeln!(
        out,
        "{} of {} · {}",
        placement.operation.name(),
        size(placement.bytes),
        flags(given)
    )?;
    writeln!(out, "{}\n", totals(given))?;
    let mut table = Table::new(["<link", "<kind", "flows", "both ways", "rate", "time"]);
    for link in given.links.iter().take(MAX_LINKS_SHOWN) {
        let (rate, time) = (or_absent(link.gb_s, gb_s), or_absent(link.time_us, microseconds));
        table.row([
            name(link),
            link.kind.to_owned(),
            link.flows.to_string(),
            size(link.bytes),
            rate,
            time,
        ]);
    }
    write!(out, "{table}")?;
    if let Some(more @ 1..) = given.links.len().checked_sub(MAX_LINKS_SHOWN) {
        writeln!(out, "and {}, which --json lists", counted(more as u64, "more link"))?;
    }
    write_notes(out, &placement.notes)?;
    match &placement.proposal {
        Some(better) => writeln!(out, "\nBetter: {}\n{}", flags(better), totals(better)),
        None if placement.exhaustive => {
            writeln!(out, "\nNo other grouping or order of these GPUs is better.")
        }
        None => writeln!(
            out,
            "\nNo better grouping or order was found. There are too many to try them all."
        ),
    }
}
