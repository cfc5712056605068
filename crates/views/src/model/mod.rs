//! What `model` prints.

pub mod fit;
pub mod place;
pub mod predict;
pub mod record;

use std::io::{self, Write};

use commprobe_text::escape::escape_control;
use commprobe_text::units::counted;

/// Such as `8 ranks on 2 hosts`.
fn ranks_on_hosts(ranks: u32, hosts: Option<u32>) -> String {
    let hosts = hosts
        .filter(|hosts| *hosts > 1)
        .map(|hosts| format!(" on {}", counted(hosts.into(), "host")));
    counted(ranks.into(), "rank") + &hosts.unwrap_or_default()
}

/// Sizes are mostly powers of two here, so those are named as such.
fn size(bytes: u64) -> String {
    let units = [(40, "TiB"), (30, "GiB"), (20, "MiB"), (10, "KiB")];
    let fits =
        |shift: u32| bytes.trailing_zeros() >= shift && (1..10_000).contains(&(bytes >> shift));
    match units.iter().find(|(shift, _)| fits(*shift)) {
        Some((shift, unit)) => {
            format!("{} {unit}", bytes >> shift)
        }
        None => commprobe_text::units::bytes(bytes),
    }
}

fn write_notes(out: &mut dyn Write, notes: &[impl AsRef<str>]) -> io::Result<()> {
    notes.iter().try_for_each(|note| writeln!(out, "Note: {}", escape_control(note.as_ref())))
}

/// Three significant digits, or the whole number.
fn figure(value: f64) -> String {
    let decimals = match value.abs() {
        0.0 => 0,
        ..0.9995 => 3,
        ..9.995 => 2,
        ..99.95 => 1,
        _ => 0,
    };
    if value.is_finite() { format!("{value:.decimals$}") } else { "∞".to_owned() }
}

fn microseconds(us: f64) -> String {
    match us.abs() {
        ..999.5 => format!("{} µs", figure(us)),
        ..999_500.0 => format!("{} ms", figure(us / 1e3)),
        _ => format!("{} s", figure(us / 1e6)),
    }
}

fn gb_s(rate: f64) -> String {
    format!("{} GB/s", figure(rate))
}
