//! How α is spread: by percentile, and over time.

use std::collections::BTreeMap;

use serde::{Serialize, Serializer};

use crate::histogram::Latencies;

const COLUMNS: u64 = 100;
const ROWS_PER_DECADE: u32 = 4;
const POINTS_PER_NINE: i32 = 8;

/// Percents, and α at each.
pub type Curve = Vec<(f64, u64)>;

/// The points crowd towards the tail, and end where less than one step would lie beyond them.
pub fn curve(latencies: &Latencies) -> Curve {
    let one_in = (0..).map(|point| 10f64.powf(f64::from(point) / f64::from(POINTS_PER_NINE)));
    let tail = one_in.take_while(|steps| *steps <= latencies.count as f64);
    let mut percents: Vec<_> = tail.map(|steps| (1e10 - 1e10 / steps).round() / 1e8).collect();
    percents.push(50.0);
    percents.sort_by(f64::total_cmp);
    percents.into_iter().filter_map(|at| Some((at, latencies.percentile(at)?))).collect()
}

/// Steps, counted by when they began and by the logarithm of their α.
#[derive(Serialize)]
pub struct TimeMap {
    column_ns: u64,
    rows_per_decade: u32,
    /// Each is a column, a row and a count.
    #[serde(serialize_with = "as_triples")]
    cells: BTreeMap<(u64, u64), u64>,
}

fn as_triples<S: Serializer>(cells: &BTreeMap<(u64, u64), u64>, to: S) -> Result<S::Ok, S::Error> {
    to.collect_seq(cells.iter().map(|(&(column, row), &steps)| [column, row, steps]))
}

impl TimeMap {
    pub fn new(duration_ns: u64) -> Self {
        let column_ns = duration_ns.div_ceil(COLUMNS).max(1);
        Self { column_ns, rows_per_decade: ROWS_PER_DECADE, cells: BTreeMap::new() }
    }

    pub fn add(&mut self, start_ns: u64, alpha_ns: u64) {
        let column = (start_ns / self.column_ns).min(COLUMNS - 1);
        let row = ((alpha_ns.max(1) as f64).log10() * f64::from(ROWS_PER_DECADE)) as u64;
        *self.cells.entry((column, row)).or_default() += 1;
    }
}
