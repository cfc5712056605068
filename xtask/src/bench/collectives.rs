//! commprobe's all-reduce beside Open MPI's, and the model on a sweep.

use std::process::Command;

use anyhow::{Context, Result};
use serde_json::Value;

use super::jobs::{Bench, numbers};
use super::{median, note, show};
use crate::shell::Run;

const ROUNDS: usize = 9;
const LARGE: u64 = 16 << 20;

fn ours(bench: &Bench, words: &str) -> Result<Value> {
    let mut command = Command::new("taskset");
    command.args(["-c", "0,1"]).arg(&bench.commprobe);
    command.args(
        "bench all-reduce --ranks 2 --transport shm --json".split(' ').chain(words.split(' ')),
    );
    Ok(serde_json::from_str(&command.text()?)?)
}

fn our_time(bench: &Bench, size: u64, iterations: u64, flags: &str) -> Result<f64> {
    let sweep =
        ours(bench, format!("-b {size} -n {iterations} -w {} {flags}", iterations / 10).trim())?;
    sweep["rows"][0]["time_us"].as_f64().context("no time")
}

fn mpi_time(size: u64, iterations: u64) -> Result<f64> {
    let mut mpirun = Command::new("mpirun");
    mpirun.args("--allow-run-as-root -n 2 --oversubscribe --cpu-list 0,1 --bind-to cpu-list:ordered --mca pml ob1 --mca btl self,vader --mca mpi_yield_when_idle 0".split(' '));
    mpirun.arg(std::env::current_exe()?).args([
        "mpi-rank",
        &size.to_string(),
        &iterations.to_string(),
    ]);
    let times = numbers(&mpirun.text()?);
    Ok(times.iter().sum::<f64>() / times.len() as f64)
}

/// The host moves the virtual CPUs about, so runs alternate, and neighbours are compared.
pub fn beside_mpi(bench: &Bench) -> Result<()> {
    let mut rounds = Vec::new();
    for _ in 0..ROUNDS {
        rounds.push([
            mpi_time(8, 200_000)?,
            our_time(bench, 8, 200_000, "")?,
            our_time(bench, 8, 200_000, "--no-marks")?,
            mpi_time(LARGE, 40)?,
            our_time(bench, LARGE, 40, "")?,
            our_time(bench, 8, 200_000, "--algo direct")?,
        ]);
    }
    let middle = |figure: &dyn Fn(&[f64; 6]) -> f64| median(rounds.iter().map(figure).collect());
    // Open MPI makes one exchange, as `direct` does. A ring of two takes two steps.
    for (algorithm, column) in [("direct", 5), ("ring", 1)] {
        let ratio = middle(&|round| round[column] / round[0]);
        let [own, mpis] = [column, 0].map(|column| middle(&|round| round[column]));
        let times = format!("{ratio:.2}× ({own:.2} against {mpis:.2} µs)");
        show(
            &format!("{algorithm} all-reduce of 8 B, against Open MPI"),
            times,
            "at most 1.5×",
            ratio <= 1.5,
        );
    }
    let share = middle(&|round| round[3] / round[4]) * 100.0;
    let [own, mpis] = [4, 3].map(|column| LARGE as f64 / middle(&|round| round[column]) / 1e3);
    let rates = format!("{share:.0} % ({own:.1} against {mpis:.1} GB/s)");
    show("bandwidth at 16 MiB, against Open MPI", rates, "at least 90 %", share >= 90.0);
    let marks_ns = middle(&|round| (round[1] - round[2]) * 1e3 / 2.0);
    show("marks, for a step", format!("{marks_ns:.0} ns"), "under 100 ns", marks_ns < 100.0);

    let error =
        |_| ours(bench, "-d 2")?["fit"]["holdout_median_error_percent"].as_f64().context("no fit");
    let errors = (0..5).map(error).collect::<Result<Vec<_>>>()?;
    let (worst, usual) = (errors.iter().copied().fold(0.0, f64::max), median(errors));
    show(
        "model's error on sizes that it has not seen",
        format!("{usual:.1} %"),
        "under 15 %",
        usual < 15.0,
    );
    note("  in the worst of five sweeps", format!("{worst:.1} %"));
    Ok(())
}
