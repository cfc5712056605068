//! The confusion matrices and the scores, as Markdown.

use std::collections::{BTreeMap, BTreeSet};

use super::plan::{Probe, Site};
use super::trial::Outcome;

/// Prints them, and gives whether every target was met.
pub fn print(outcomes: &[Outcome]) -> bool {
    let of = |probe: Option<Probe>, faults: usize| -> Vec<_> {
        outcomes
            .iter()
            .filter(|outcome| {
                probe.is_none_or(|probe| probe == outcome.probe) && outcome.faults.len() == faults
            })
            .collect()
    };
    for (probe, title) in [(Probe::Tap, "With the tap"), (Probe::Attach, "With eBPF alone")] {
        print_matrix(title, &of(Some(probe), 1));
    }
    println!("\n| Runs | Right | Target |\n|---|---|---|");
    let scores = [
        ("One fault, with the tap", of(Some(Probe::Tap), 1), 95),
        ("One fault, with eBPF alone", of(Some(Probe::Attach), 1), 90),
        ("Two faults, both among the first three findings", of(None, 2), 90),
        ("No fault, and no warning that the scheduler does not bear out", of(None, 0), 98),
    ];
    let met = scores.iter().filter(|score| !score.1.is_empty()).map(|(title, runs, target)| {
        let (right, all) = (runs.iter().filter(|run| run.is_right).count(), runs.len());
        let is_met = right * 100 >= all * target;
        println!(
            "| {title} | {right} of {all} ({:.1} %) | {target} %{} |",
            right as f64 * 100.0 / all as f64,
            if is_met { "" } else { " (missed)" }
        );
        is_met
    });
    met.filter(|is_met| !is_met).count() == 0
}

/// A row for each cause that was injected. Most columns would be empty, so only those that are not appear.
fn print_matrix(title: &str, runs: &[&Outcome]) {
    let mut rows: BTreeMap<_, BTreeMap<&str, usize>> = BTreeMap::new();
    for run in runs {
        let cause = run.faults[0].cause();
        let column = match run.found.as_deref() {
            _ if run.is_right => "",
            Some(found) if found == cause => "wrong rank or culprit",
            found => found.unwrap_or("not found"),
        };
        *rows.entry((run.site == Site::Lab, cause)).or_default().entry(column).or_default() += 1;
    }
    if rows.is_empty() {
        return;
    }
    let columns: BTreeSet<_> =
        rows.values().flat_map(|row| row.keys().copied()).chain([""]).collect();
    let headings: Vec<_> =
        columns.iter().map(|column| if column.is_empty() { "right" } else { column }).collect();
    println!(
        "\n| {title}: injected | runs | {} |\n|---|---|{}",
        headings.join(" | "),
        "---|".repeat(columns.len())
    );
    for ((in_lab, cause), row) in &rows {
        let cells: Vec<_> = columns
            .iter()
            .map(|column| row.get(column).map(usize::to_string).unwrap_or_default())
            .collect();
        println!(
            "| `{cause}`{} | {} | {} |",
            if *in_lab { " (lab)" } else { "" },
            row.values().sum::<usize>(),
            cells.join(" | ")
        );
    }
}
