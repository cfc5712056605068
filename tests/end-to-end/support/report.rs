//! The JSON report, typed as a consumer of it would.

use std::collections::BTreeMap;

use serde::Deserialize;

pub type Split = BTreeMap<String, u64>;

#[derive(Debug, Deserialize)]
pub struct Report {
    pub capture: Capture,
    pub notices: Vec<Notice>,
    pub hops: Vec<Hop>,
    pub threads: Vec<Thread>,
    pub collectives: Vec<Collective>,
    #[serde(default)]
    pub steps: Vec<Step>,
}

#[derive(Debug, Deserialize)]
pub struct Capture {
    pub lost_events: u64,
    pub unrecorded: Vec<String>,
    pub truncated: bool,
    pub overhead_percent: Option<f64>,
    pub sources: Vec<Source>,
    pub windows: Option<Windows>,
}

#[derive(Debug, Deserialize)]
pub struct Windows {
    pub count: u64,
    pub coverage_percent: f64,
}

#[derive(Debug, Deserialize)]
pub struct Collective {
    pub communicator: String,
    pub function: String,
    pub algorithm: Option<String>,
    pub protocol: Option<String>,
    pub calls: u64,
    pub steps: u64,
    pub states: BTreeMap<String, StateTime>,
}

#[derive(Debug, Deserialize)]
pub struct StateTime {
    pub steps: u64,
}

#[derive(Debug, Deserialize)]
pub struct NcclStep {
    pub sequence: Option<u64>,
    pub channel: u64,
    pub step: u64,
}

#[derive(Debug, Deserialize)]
pub struct Source {
    pub name: String,
    pub state: String,
    pub detail: String,
}

#[derive(Debug, Deserialize)]
pub struct Notice {
    pub kind: String,
    pub text: String,
}

#[derive(Debug, Deserialize)]
pub struct Hop {
    pub from: Option<String>,
    pub to: Option<String>,
    pub basis: String,
    pub channel: Option<u64>,
    pub sender: End,
    pub receiver: End,
    pub steps: u64,
    pub summed_steps: u64,
    pub timed_steps: u64,
    pub bytes: u64,
    pub alpha_ns: Alpha,
    pub culprits: Vec<Culprit>,
}

#[derive(Debug, Deserialize)]
pub struct End {
    pub pid: Option<u32>,
    pub device: Option<String>,
}

#[derive(Debug, Deserialize)]
pub struct Alpha {
    pub p50: Option<u64>,
    pub total: Option<u64>,
    pub phases: Split,
    pub causes: Option<Split>,
}

#[derive(Debug, Deserialize)]
pub struct Culprit {
    pub name: String,
    pub cause: String,
}

#[derive(Debug, Deserialize)]
pub struct Thread {
    pub tid: u32,
    pub name: Option<String>,
    pub role: String,
    pub migrations: Option<u64>,
    pub cross_node_migrations: Option<u64>,
    pub scheduling: Option<Scheduling>,
}

#[derive(Debug, Deserialize)]
pub struct Scheduling {
    pub stalled_ns: u64,
    pub lost_ns: Split,
    pub switches: Split,
    pub culprits: Vec<Culprit>,
}

#[derive(Debug, Deserialize)]
pub struct Step {
    pub estimated: bool,
    pub start_ns: Option<u64>,
    pub bytes: Option<u64>,
    pub alpha_ns: Option<u64>,
    pub nccl: Option<NcclStep>,
    pub from: Option<String>,
    pub phases: Split,
    pub causes: Option<Split>,
}

impl Step {
    /// What a phase adds to α, which is nothing where it is absent.
    pub fn phase(&self, name: &str) -> u64 {
        self.phases.get(name).copied().unwrap_or(0)
    }
}

impl Report {
    #[track_caller]
    pub fn source(&self, name: &str) -> &Source {
        self.capture.sources.iter().find(|source| source.name == name).unwrap()
    }

    #[track_caller]
    pub fn thread(&self, tid: u32) -> &Thread {
        self.threads.iter().find(|thread| thread.tid == tid).unwrap()
    }

    pub fn has_notice(&self, kind: &str) -> bool {
        self.notices.iter().any(|notice| notice.kind == kind)
    }

    /// Each hop's basis, steps and bytes.
    pub fn counts(&self) -> Vec<(&str, u64, u64)> {
        self.hops.iter().map(|hop| (hop.basis.as_str(), hop.steps, hop.bytes)).collect()
    }

    /// All steps and bytes, as the workloads print them.
    pub fn totals(&self) -> String {
        let sum = |pick: fn(&Hop) -> u64| self.hops.iter().map(pick).sum::<u64>();
        format!("{} {}\n", sum(|hop| hop.steps), sum(|hop| hop.bytes))
    }

    /// Nothing was lost, and both splits of each hop sum to its α.
    #[track_caller]
    pub fn assert_whole(&self) {
        let Capture { lost_events, unrecorded, truncated, .. } = &self.capture;
        assert!(*lost_events == 0 && unrecorded.is_empty() && !truncated, "{:?}", self.capture);
        for alpha in self.hops.iter().map(|hop| &hop.alpha_ns) {
            for split in alpha.causes.iter().chain([&alpha.phases]) {
                assert_eq!(split.values().sum::<u64>(), alpha.total.unwrap_or(0));
            }
        }
    }
}

/// Medians ignore the machine's noise.
pub fn median(values: impl Iterator<Item = u64>) -> u64 {
    let mut values: Vec<_> = values.collect();
    values.sort_unstable();
    values[values.len() / 2]
}
