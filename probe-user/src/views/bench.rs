//! The result of a benchmark, in nccl-tests' terms.

use super::table::Table;
use super::units::counted;
use crate::bench::{Outcome, Plan, Transport};

pub fn render(plan: &Plan, outcome: &Outcome) -> String {
    let ranks = u64::from(plan.ranks);
    let bytes = plan.elements * size_of::<u32>();
    let microseconds = outcome.elapsed.as_secs_f64() * 1e6 / outcome.iterations as f64;
    let algorithm_bandwidth = bytes as f64 / microseconds.max(1e-3) / 1e3;
    let bus_bandwidth = algorithm_bandwidth * (2 * (ranks - 1)) as f64 / ranks as f64;
    let mut table =
        Table::new(["size (B)", "count", "time (µs)", "algbw (GB/s)", "busbw (GB/s)", "wrong"]);
    table.row([
        bytes.to_string(),
        plan.elements.to_string(),
        format!("{microseconds:.2}"),
        format!("{algorithm_bandwidth:.2}"),
        format!("{bus_bandwidth:.2}"),
        outcome.wrong_elements.to_string(),
    ]);
    format!(
        "all-reduce, ring · {} · {} · {} · {}\n{table}",
        counted(ranks, "rank"),
        if plan.transport == Transport::Shm { "shm" } else { "verbs" },
        counted(outcome.iterations, "iteration"),
        counted(outcome.iterations * ranks * 2 * (ranks - 1), "step"),
    )
}
