//! Latencies, rates and ratios as people type them.

use clap::builder::RangedI64ValueParser;
use commprobe_model::healthy::Link;

const MAX_RANKS: i64 = 1 << 24;

/// Of ranks, hosts or rails.
pub fn count() -> RangedI64ValueParser<u32> {
    clap::value_parser!(u32).range(1..=MAX_RANKS)
}

fn number_and_unit(text: &str) -> Option<(f64, &str)> {
    let text = text.trim();
    let (number, unit) =
        text.split_at(text.find(|c: char| c.is_alphabetic() && c != 'e').unwrap_or(text.len()));
    Some((number.trim().parse().ok().filter(|number| (0.0..1e12).contains(number))?, unit))
}

pub fn microseconds(text: &str) -> Result<f64, String> {
    let scaled = number_and_unit(text).and_then(|(number, unit)| match unit {
        "ns" => Some(number / 1e3),
        "us" | "µs" | "μs" | "usec" => Some(number),
        "ms" => Some(number * 1e3),
        "s" => Some(number * 1e6),
        "" if number == 0.0 => Some(0.0),
        _ => None,
    });
    scaled.ok_or("give a time with its unit, such as 1.5us or 800ns".to_owned())
}

/// The case of the B tells bytes from bits, so a unit in lower case alone is refused.
pub fn gb_s(text: &str) -> Result<f64, String> {
    let scaled = number_and_unit(text).and_then(|(number, unit)| {
        let amount =
            ["/sec", "/s", "ps"].iter().find_map(|per_second| unit.strip_suffix(per_second))?;
        let (prefix, bytes) = [("B", 1.0), ("bit", 0.125), ("b", 0.125)]
            .iter()
            .find_map(|(name, bytes)| Some((amount.strip_suffix(name)?, bytes)))?;
        let factor = match prefix {
            "M" => 1e-3,
            "G" => 1.0,
            "T" => 1e3,
            "Mi" => 1.048_576e-3,
            "Gi" => 1.073_741_824,
            _ => return None,
        };
        Some(number * factor * bytes).filter(|rate| *rate >= 1e-9)
    });
    scaled.ok_or(
        "give a rate above zero with its unit: 25GB/s is bytes, and 200Gb/s is bits".to_owned(),
    )
}

pub fn link(text: &str) -> Result<Link, String> {
    Link::named(text).or_else(|| gb_s(text).ok().map(Link::network)).ok_or_else(|| {
        format!(
            "give a NIC's rate, such as 100Gb/s, or one of {}",
            Link::KNOWN.map(|it| it.name).join(", ")
        )
    })
}

/// `2`, `2:1` or `64:32`.
pub fn ratio(text: &str) -> Result<f64, String> {
    let (down, up) = text.split_once(':').unwrap_or((text, "1"));
    let ports =
        |text: &str| text.trim().parse().ok().filter(|ports: &f64| (1e-3..1e6).contains(ports));
    let ratio = ports(down).zip(ports(up)).map(|(down, up)| down / up);
    ratio.ok_or("give a leaf's ports down and up, such as 64:32, or their ratio".to_owned())
}

/// From a percentage such as `50%`.
pub fn share(text: &str) -> Result<f64, String> {
    let percent =
        text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    let percent = percent.filter(|percent| (0.0..=100.0).contains(percent));
    percent.map(|percent| percent / 100.0).ok_or("give a percentage, such as 50%".to_owned())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn bits_and_bytes_are_kept_apart() {
        let same = ["25GB/s", "200Gb/s", "200 Gbps", "200Gbit/s", "25000MB/s", "2.5e1GB/sec"];
        assert_eq!(same.map(|text| gb_s(text).unwrap()), [25.0; 6]);
        assert!(
            ["25", "25gb/s", "25GB", "0GB/s", "-1GB/s", "infGB/s"]
                .iter()
                .all(|text| gb_s(text).is_err())
        );
    }

    #[test]
    fn only_zero_needs_no_unit_of_time() {
        assert_eq!(
            ["0", "1.5us", "1.5 µs", "1500ns"].map(|it| microseconds(it).unwrap()),
            [0.0, 1.5, 1.5, 1.5]
        );
        assert!(["5", "-1us", "us", "NaNus"].iter().all(|text| microseconds(text).is_err()));
    }
}
