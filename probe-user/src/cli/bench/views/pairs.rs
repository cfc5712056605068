//! The tests of every NIC between each pair of hosts.

use commprobe_bench::Pairs;
use commprobe_bench::pairs::{Endpoint, Test};
use commprobe_text::escape::escape_control;
use commprobe_text::table::Table;
use commprobe_text::units;
use commprobe_text::units::{counted, or_absent};

const MAX_TESTS_SHOWN: usize = 32;

fn name(end: &Endpoint) -> String {
    format!("{} {}", end.host, end.nic)
}

fn rate(gb_s: f64) -> String {
    units::rate(gb_s * 1e9)
}

pub fn render(pairs: &Pairs) -> String {
    let mut worst_first: Vec<&Test> = pairs.tests.iter().collect();
    worst_first.sort_by(|one, other| one.gb_s.unwrap_or(0.0).total_cmp(&other.gb_s.unwrap_or(0.0)));
    let mut table = Table::new(["<from", "<to", "latency", "bandwidth", "<"]);
    for test in worst_first.iter().take(MAX_TESTS_SHOWN) {
        let remark = test.error.as_ref().map(|error| format!("failed: {error}"));
        table.row([
            name(&test.from),
            name(&test.to),
            or_absent(test.latency_us, |us| units::time((us * 1e3) as u64)),
            or_absent(test.gb_s, rate),
            remark.unwrap_or(if test.is_slow { "slow" } else { "" }.to_owned()),
        ]);
    }
    let mut lines = vec![format!(
        "pairs · {} · {} · {} of {} · median {}\n\n{table}",
        counted(pairs.hosts as u64, "host"),
        or_absent(pairs.transport, |transport| transport.name().to_owned()),
        counted(pairs.tests.len() as u64, "test"),
        units::bytes(pairs.size),
        or_absent(pairs.usual_gb_s, rate),
    )];
    let others = pairs.tests.len().saturating_sub(MAX_TESTS_SHOWN);
    lines.extend(
        (others > 0).then(|| format!("The other {others} tests were faster; --json lists them.")),
    );
    lines.extend(verdict(pairs).iter().map(|line| escape_control(line)));
    lines.join("\n") + "\n"
}

fn verdict(pairs: &Pairs) -> Vec<String> {
    let short = pairs.short_of_nics.iter().map(|(host, count)| {
        format!(
            "{host} has only {}, fewer than other hosts.",
            counted(*count as u64, "working NIC")
        )
    });
    let suspects = pairs.suspects.iter().take(MAX_TESTS_SHOWN).map(|nics| {
        match nics.iter().map(name).collect::<Vec<_>>().as_slice() {
            [only] => format!("{only} is slow or fails with every partner."),
            both => format!("The link between {} is slow or fails.", both.join(" and ")),
        }
    });
    let mut lines: Vec<_> = short.chain(suspects).collect();
    lines.push(match pairs.threshold_gb_s {
        _ if !lines.is_empty() => {
            "Run `commprobe doctor` on those hosts, and check their cables and switch ports."
                .to_owned()
        }
        _ if !pairs.is_complete => "Not every pair was tested.".to_owned(),
        Some(threshold) => format!("Every test reached {}.", rate(threshold)),
        None => {
            "No NIC is slower than the others. --min-bandwidth holds them to a figure.".to_owned()
        }
    });
    lines
}
