//! Sizes and times as people type them.

use std::time::Duration;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use commprobe_diagnosis::Severity;
use strum::VariantArray;

const LONGEST: Duration = Duration::from_secs(365 * 24 * 3600);

/// `10s`, `1.5ms` or `2m`. A bare number is seconds.
pub fn duration(text: &str) -> Result<Duration, String> {
    let seconds =
        text.trim().parse().ok().and_then(|seconds| Duration::try_from_secs_f64(seconds).ok());
    let parsed = seconds.or_else(|| humantime::parse_duration(text).ok());
    parsed
        .filter(|length| *length <= LONGEST)
        .ok_or("give a time of up to a year, such as 10s, 500ms or 2m".to_owned())
}

/// As in nccl-tests, K, M and G are powers of 1024. kB, MB and GB are powers of 1000.
pub fn bytes(text: &str) -> Result<u64, String> {
    let text = text.trim().to_ascii_lowercase();
    let (number, unit) = text.split_at(text.find(char::is_alphabetic).unwrap_or(text.len()));
    let factor = match unit {
        "" | "b" => Some(1u64),
        "k" | "kib" => Some(1 << 10),
        "m" | "mib" => Some(1 << 20),
        "g" | "gib" => Some(1 << 30),
        "kb" => Some(1000),
        "mb" => Some(1_000_000),
        "gb" => Some(1_000_000_000),
        _ => None,
    };
    let number = number.trim().parse::<f64>().ok().filter(|number| *number >= 0.0);
    let bytes = number.zip(factor).map(|(number, factor)| (number * factor as f64).round() as u64);
    bytes.ok_or("give a size such as 8, 64K or 1M".to_owned())
}

/// A share of time, from a percentage such as `1%`.
pub fn budget(text: &str) -> Result<f64, String> {
    let percent =
        text.trim().strip_suffix('%').and_then(|number| number.trim().parse::<f64>().ok());
    let percent = percent.filter(|percent| (0.01..=100.0).contains(percent));
    percent
        .map(|percent| percent / 100.0)
        .ok_or("give a percentage from 0.01% to 100%, such as 1%".to_owned())
}

pub fn severity() -> impl TypedValueParser<Value = Severity> {
    let names = Severity::VARIANTS.iter().map(<&str>::from);
    PossibleValuesParser::new(names).try_map(|name| name.parse::<Severity>())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn times_read_with_or_without_a_unit() {
        let read = ["2", "0.5", "1.5s", "50us", "50µs", "2m"]
            .map(|text| duration(text).unwrap().as_micros());
        assert_eq!(read, [2_000_000, 500_000, 1_500_000, 50, 50, 120_000_000]);
        assert!(["", "-1", "soon", "1e30"].iter().all(|text| duration(text).is_err()));
    }

    #[test]
    fn sizes_read_as_in_nccl_tests() {
        let read = ["8", "4K", "1.5 MiB", "1GB"].map(|text| bytes(text).unwrap());
        assert_eq!(read, [8, 4096, 1_572_864, 1_000_000_000]);
        assert!(["", "-4", "4Q", "K"].iter().all(|text| bytes(text).is_err()));
    }
}
