//! What changed in each port's counters between their first and their last reading.

use std::collections::BTreeMap;

use commprobe_report::{CounterChange, CounterKind, PortCounters};
use commprobe_trace::NicCounters;

const MAX_PORTS: usize = 64;
const MAX_COUNTERS: usize = 1024;
const MAX_NAME: usize = 128;

/// Drivers name their counters as they like. The first kind with the start of a word of the name applies.
const KINDS: [(CounterKind, &[&str]); 4] = [
    (CounterKind::Pcie, &["pci"]),
    (CounterKind::Pause, &["pause", "pfc"]),
    (
        CounterKind::Error,
        &[
            "err",
            "discard",
            "drop",
            "down",
            "timeout",
            "duplicate",
            "out_of_",
            "nak",
            "rnr",
            "retrans",
        ],
    ),
    (CounterKind::Congestion, &["cnp", "ecn", "cong", "xmit_wait", "slow_restart", "exceeded"]),
];

fn kind_of(name: &str) -> CounterKind {
    let name = format!("_{name}");
    let has = |word: &&str| name.contains(&format!("_{word}"));
    let known = KINDS.iter().find(|(_, words)| words.iter().any(has));
    known.map_or(CounterKind::Traffic, |(kind, _)| *kind)
}

/// The first reading, and the last if there is another.
#[derive(Default)]
pub struct Counters(BTreeMap<(String, u8), (NicCounters, Option<NicCounters>)>);

impl Counters {
    pub fn add(&mut self, reading: &NicCounters) {
        let mut names = reading.values.keys().chain([&reading.device]);
        if reading.values.len() > MAX_COUNTERS || names.any(|name| name.len() > MAX_NAME) {
            return;
        }
        let (port, has_room) = ((reading.device.clone(), reading.port), self.0.len() < MAX_PORTS);
        match self.0.get_mut(&port) {
            Some((_, last)) => *last = Some(reading.clone()),
            None if has_room => _ = self.0.insert(port, (reading.clone(), None)),
            None => {}
        }
    }

    pub fn report(&self) -> Vec<PortCounters> {
        let pairs = self.0.values().filter_map(|(first, last)| Some((first, last.as_ref()?)));
        let ports = pairs.map(|(first, last)| {
            let changed = first.values.iter().filter_map(|(name, &before)| {
                let after = *last.values.get(name).filter(|after| **after != before)?;
                Some(CounterChange { name: name.clone(), kind: kind_of(name), before, after })
            });
            PortCounters {
                device: first.device.clone(),
                port: first.port,
                interval_ns: last.time.since(first.time),
                changed: changed.collect(),
            }
        });
        ports.collect()
    }
}
