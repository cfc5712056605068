//! The report's tables of device events, NIC counters and GPU clocks.

use std::io::{self, Write};

use commprobe_report::{CounterChange, CounterKind, Placement};
use commprobe_text::table::Table;
use commprobe_text::units::{count, counted, or_absent, time};

const ROWS_SHOWN: usize = 16;

fn events(placement: &Placement) -> Option<Table> {
    let mut table = Table::new(["<device event", "<device", "<affects", "count", "first at", "<"]);
    for events in placement.device_events.iter().take(ROWS_SHOWN) {
        let detail = &events.detail;
        table.row([
            events.kind.to_string(),
            events.device.clone(),
            or_absent(Some(&events.affects).filter(|all| !all.is_empty()), |all| all.join(" ")),
            count(events.count),
            format!("{:.6} s", events.first_ns as f64 / 1e9),
            events
                .severity
                .map_or_else(|| detail.clone(), |severity| format!("{severity}: {detail}")),
        ]);
    }
    table.unless_empty()
}

/// A counter that fell was reset, or is a level.
fn change(counter: &CounterChange) -> String {
    match counter.after.checked_sub(counter.before) {
        Some(rise) => format!("+{}", count(rise)),
        None => format!("{} → {}", count(counter.before), count(counter.after)),
    }
}

fn troubles(placement: &Placement) -> impl Iterator<Item = [String; 4]> {
    placement.nic_counters.iter().flat_map(|port| {
        port.changed.iter().filter_map(|counter| {
            let kind = match counter.kind {
                CounterKind::Pcie => "PCIe",
                CounterKind::Pause => "pause",
                CounterKind::Error => "error",
                CounterKind::Congestion => "congestion",
                CounterKind::Traffic => return None,
            };
            let port = format!("{}/{}", port.device, port.port);
            Some([port, counter.name.clone(), kind.to_owned(), change(counter)])
        })
    })
}

fn counters(placement: &Placement) -> Option<Table> {
    let mut table = Table::new(["<NIC port", "<counter", "<kind", "change"]);
    troubles(placement).take(ROWS_SHOWN).for_each(|row| table.row(row));
    table.unless_empty()
}

fn gpus(placement: &Placement) -> Option<Table> {
    let mut table = Table::new(["<GPU", "SM clock", "of", "memory clock", "<held down by (est.)"]);
    let range = |[low, high]: [u32; 2]| match low == high {
        true => format!("{low} MHz"),
        false => format!("{low}-{high} MHz"),
    };
    for gpu in placement.gpus.iter().take(ROWS_SHOWN) {
        let reasons = or_absent(gpu.throttled_ns.as_ref(), |reasons| {
            let each = reasons.iter().map(|(reason, ns)| format!("{reason} {}", time(*ns)));
            each.reduce(|all, one| all + ", " + &one).unwrap_or_else(|| "nothing".to_owned())
        });
        table.row([
            gpu.name.clone().unwrap_or_else(|| gpu.bus_id.to_string()),
            or_absent(gpu.sm_mhz, range),
            or_absent(gpu.max_sm_mhz, |highest| range([highest; 2])),
            or_absent(gpu.memory_mhz, range),
            reasons,
        ]);
    }
    table.unless_empty()
}

pub fn write(out: &mut dyn Write, placement: &Placement) -> io::Result<()> {
    let tables = [
        (events(placement), placement.device_events.len()),
        (counters(placement), troubles(placement).count()),
        (gpus(placement), placement.gpus.len()),
    ];
    for (table, rows) in tables {
        table.iter().try_for_each(|table| write!(out, "\n{table}"))?;
        if rows > ROWS_SHOWN {
            writeln!(out, "These are the first {ROWS_SHOWN} of {rows}. --json has all.")?;
        }
    }
    match placement.unlisted_device_events {
        0 => Ok(()),
        more => writeln!(out, "\nToo many to list: {}.", counted(more, "further device event")),
    }
}
