//! What was recorded, and the medians of all that was.

use std::io::{self, Write};

use commprobe_model::Sides;
use commprobe_model::medians::{Medians, Spread};
use commprobe_model::store::Measurement;
use commprobe_text::escape::escape_control;
use commprobe_text::table::Table;
use commprobe_text::units::{counted, or_absent};
use serde::Serialize;

use super::{figure, gb_s, microseconds, write_notes};

#[derive(Serialize)]
pub struct Receipt {
    pub schema: u32,
    pub store: String,
    pub host: String,
    pub recorded: Vec<Measurement>,
    pub skipped: Vec<Skipped>,
}

#[derive(Serialize)]
pub struct Skipped {
    pub run: String,
    pub reason: &'static str,
}

pub fn write_receipt(out: &mut dyn Write, receipt: &Receipt) -> io::Result<()> {
    let count = counted(receipt.recorded.len() as u64, "measurement");
    writeln!(
        out,
        "Recorded {count} of {} in {}",
        escape_control(&receipt.host),
        escape_control(&receipt.store)
    )?;
    let mut table = Table::new(["<file", "<tool", "<steps", "α", "β"]);
    for it in &receipt.recorded {
        let place = match it.steps {
            Sides { inter: 0, .. } => "within a host",
            Sides { intra: 0, .. } => "between hosts",
            _ => "within and between",
        };
        let alpha = or_absent(it.latency_us, |us| microseconds(us / f64::from(it.steps.total())));
        table.row([
            it.files.join(", "),
            it.tool.clone(),
            place.into(),
            alpha,
            or_absent(it.beta_gb_s, gb_s),
        ]);
    }
    if let Some(table) = table.unless_empty() {
        write!(out, "\n{table}")?;
    }
    receipt
        .skipped
        .iter()
        .try_for_each(|it| writeln!(out, "Skipped {}: {}.", escape_control(&it.run), it.reason))
}

pub fn write_medians(out: &mut dyn Write, medians: &Medians) -> io::Result<()> {
    let host = escape_control(medians.host.as_deref().unwrap_or("all hosts"));
    writeln!(out, "{host} · medians of {}\n", counted(medians.measurements as u64, "measurement"))?;
    let spread = |spread: Option<Spread>| {
        or_absent(spread, |Spread { count, min, max }| match count {
            1 => "1 run".to_owned(),
            _ => format!("{count} runs, {} to {}", figure(min), figure(max)),
        })
    };
    let mut table = Table::new(["<", "α (µs)", "<from", "β (GB/s)", "<from"]);
    for (place, side) in
        [("within a host", &medians.sides.intra), ("between hosts, a rail", &medians.sides.inter)]
    {
        table.row([
            place.to_owned(),
            or_absent(side.alpha_us, figure),
            spread(side.alpha_spread),
            or_absent(side.beta_gb_s, figure),
            spread(side.beta_spread),
        ]);
    }
    writeln!(out, "{table}")?;
    write_notes(out, &medians.notes)?;
    writeln!(
        out,
        "To predict from these, save them with --json and give the file to `model predict --fit`."
    )
}
