//! What one run of a benchmark measured, whichever tool it was.

use std::collections::BTreeMap;

use serde::Serialize;

use super::healthy::Link;
use super::statistics::median;
use super::{Algorithm, Operation};

/// Runs whose times differ by more than this factor measured different things.
const MAX_DISAGREEMENT: f64 = 1.25;

#[derive(Clone, Debug, Default, Serialize)]
pub struct Run {
    pub files: Vec<String>,
    #[serde(flatten)]
    pub subject: Subject,
    /// Why the run failed. Its rows are those from before.
    pub failure: Option<String>,
    pub rows: Vec<Row>,
    pub cells: Vec<Cell>,
    /// The table's busbw over its algbw.
    #[serde(skip)]
    pub bus_factor: Option<f64>,
    /// From a trace: the α of steps of the smallest size.
    #[serde(skip)]
    pub step_alphas_us: Vec<f64>,
    /// From a trace: the size of no step took any time.
    #[serde(skip)]
    pub lacks_size_term: bool,
    #[serde(skip)]
    pub link: Option<Link>,
    #[serde(skip)]
    pub notes: Vec<String>,
}

/// What was measured. What the file does not say is absent.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
pub struct Subject {
    pub tool: &'static str,
    pub kind: Kind,
    pub test: Option<String>,
    pub device: Option<String>,
    pub operation: Option<Operation>,
    pub algorithm: Option<Algorithm>,
    pub ranks: Option<u32>,
    pub hosts: Option<u32>,
}

#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[serde(rename_all = "kebab-case")]
pub enum Kind {
    /// A row is the time of a whole collective.
    #[default]
    Collective,
    /// A row is the time of one transfer.
    Transfer,
    /// A row is the gap between transfers that overlap, which hides their latency.
    Stream,
    /// A cell is a rate in GB/s between two GPUs.
    PeerRates,
    /// A cell is a rate in GB/s of another copy, such as from the host's memory.
    MemoryRates,
    /// A cell is the time in µs of a load from memory.
    LoadLatencies,
}

#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
pub struct Row {
    pub size: u64,
    pub time_us: f64,
    pub busbw_gb_s: Option<f64>,
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Cell {
    pub row: usize,
    pub column: usize,
    pub value: f64,
}

impl Run {
    pub fn of(tool: &'static str, kind: Kind) -> Self {
        Self { subject: Subject { tool, kind, ..Subject::default() }, ..Self::default() }
    }

    pub fn points(&self) -> Vec<(u64, f64)> {
        self.rows.iter().map(|row| (row.size, row.time_us)).collect()
    }

    /// The first failure is the cause of the rest.
    pub fn fail(&mut self, cause: &str) {
        self.failure.get_or_insert_with(|| cause.trim().chars().take(160).collect());
    }

    fn repeats(&self, other: &Self) -> bool {
        let is_sound_sweep = |run: &Self| run.failure.is_none() && run.cells.is_empty();
        if self.subject != other.subject || !is_sound_sweep(self) || !is_sound_sweep(other) {
            return false;
        }
        let times = BTreeMap::from_iter(self.points());
        let gap = |row: &Row| Some((times.get(&row.size)? / row.time_us).ln().abs());
        median(other.rows.iter().filter_map(gap)).is_none_or(|gap| gap < MAX_DISAGREEMENT.ln())
    }
}

/// Joins runs of one subject that agree at the sizes which they share.
pub fn pooled(runs: Vec<Run>) -> Vec<Run> {
    let mut pools: Vec<Run> = Vec::new();
    for run in runs {
        let Some(pool) = pools.iter_mut().find(|pool| pool.repeats(&run)) else {
            pools.push(run);
            continue;
        };
        pool.rows.extend(run.rows);
        pool.lacks_size_term |= run.lacks_size_term;
        pool.step_alphas_us.extend(run.step_alphas_us);
        for (all, more) in [(&mut pool.files, run.files), (&mut pool.notes, run.notes)] {
            let new: Vec<_> = more.into_iter().filter(|text| !all.contains(text)).collect();
            all.extend(new);
        }
    }
    pools
}
