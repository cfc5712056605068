//! The hosts, NICs and rails that differ from the others of their kind. A rail is the NICs of one
//! name on all hosts. No measure here depends on two clocks.

use std::collections::BTreeMap;

use commprobe_report::{Basis, Hop, Host, Outlier, OutlierKind, OutlierMeasure, Phase};

use super::lower_median;

const FEWEST_STEPS: u64 = 20;
const LARGE_BYTES: u64 = 64 << 10;
const MILLIONTHS: f64 = 1e6;

type Subject<'a> = (Option<&'a str>, Option<&'a str>);

/// More is worse.
struct Measure {
    name: OutlierMeasure,
    of: fn(&Hop) -> Option<u64>,
    is_outlying: fn(u64, u64) -> bool,
    shown: fn(u64) -> f64,
}

const MEASURES: [Measure; 2] = [
    Measure {
        name: OutlierMeasure::FlightNs,
        of: |hop| {
            let flight = hop.alpha_ns.phase_spread.get(&Phase::Flight)?;
            flight.p50.filter(|_| flight.steps >= FEWEST_STEPS)
        },
        is_outlying: |ns, usual| ns / 2 >= usual && ns - usual >= 2000,
        shown: |ns| ns as f64,
    },
    Measure {
        name: OutlierMeasure::BytesPerSecond,
        of: |hop| {
            let is_large = hop.steps >= FEWEST_STEPS && hop.bytes / hop.steps >= LARGE_BYTES;
            let ns = hop.size_ns.filter(|ns| *ns > 0 && is_large && hop.perturbed_steps == 0)?;
            Some((ns as f64 * 1e9 / hop.bytes as f64) as u64)
        },
        is_outlying: |ns_per_gigabyte, usual| ns_per_gigabyte as f64 * 0.7 > usual as f64,
        shown: |ns_per_gigabyte| 1e18 / ns_per_gigabyte.max(1) as f64,
    },
];

pub fn find(hosts: &[Host], hops: &[Hop]) -> Vec<Outlier> {
    let mut found = stalled_hosts(hosts);
    // Uprobes lengthen a flight, so hops under them are compared only with one another.
    let is_perturbed = |hop: &Hop| hop.perturbed_steps > 0;
    let most_are_perturbed = 2 * hops.iter().filter(|hop| is_perturbed(hop)).count() > hops.len();
    let hops = hops.iter().filter(|hop| {
        let is_on_the_network = hop.basis == Basis::SenderAck && hop.sender.address.is_some();
        is_on_the_network && is_perturbed(hop) == most_are_perturbed
    });
    for measure in &MEASURES {
        let mut own: Vec<Outlier> = Vec::new();
        for kind in [OutlierKind::Host, OutlierKind::Rail, OutlierKind::Nic] {
            let mut values: BTreeMap<Subject, Vec<u64>> = BTreeMap::new();
            for (hop, value) in hops.clone().filter_map(|hop| Some((hop, (measure.of)(hop)?))) {
                for end in [&hop.sender, &hop.receiver].iter().filter(|end| end.host.is_some()) {
                    let host = end.host.as_deref().filter(|_| kind != OutlierKind::Rail);
                    let device = end.device.as_deref().filter(|_| kind != OutlierKind::Host);
                    values.entry((host, device)).or_default().push(value);
                }
            }
            // A slow NIC's neighbour has other hops too, which this median goes by.
            let medians = values.into_iter().filter_map(|(it, all)| Some((it, lower_median(all)?)));
            let mut new = outlying(kind, measure, Vec::from_iter(medians));
            new.retain(|nic| !own.iter().any(|wider| covers(wider, nic)));
            own.extend(new);
        }
        found.extend(own);
    }
    found
}

fn covers(wider: &Outlier, nic: &Outlier) -> bool {
    let is_within = |own: &Option<String>, other| own.is_none() || own == other;
    nic.kind == OutlierKind::Nic
        && is_within(&wider.host, &nic.host)
        && is_within(&wider.device, &nic.device)
}

fn stalled_hosts(hosts: &[Host]) -> Vec<Outlier> {
    let measure = Measure {
        name: OutlierMeasure::StalledShare,
        of: |_| None,
        is_outlying: |millionths, usual| millionths / 4 >= usual && millionths >= 5000,
        shown: |millionths| millionths as f64 / MILLIONTHS,
    };
    let shares = hosts.iter().filter_map(|host| {
        Some(((Some(host.name.as_str()), None), (host.stalled_share? * MILLIONTHS) as u64))
    });
    outlying(OutlierKind::Host, &measure, shares.collect())
}

/// The worst first.
fn outlying(kind: OutlierKind, measure: &Measure, mut all: Vec<(Subject, u64)>) -> Vec<Outlier> {
    let usual = lower_median(all.iter().map(|one| one.1).collect()).unwrap_or(0);
    all.retain(|(_, value)| (measure.is_outlying)(*value, usual));
    all.sort_by_key(|(_, value)| std::cmp::Reverse(*value));
    let each = all.into_iter().map(|((host, device), value)| Outlier {
        kind,
        host: host.map(String::from),
        device: device.map(String::from),
        measure: measure.name,
        value: (measure.shown)(value),
        usual: (measure.shown)(usual),
    });
    each.collect()
}
