//! What `model` prints.

pub mod fit;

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
