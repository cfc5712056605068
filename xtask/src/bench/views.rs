//! How long the other views of a trace take beside its report.

use std::fs;
use std::time::Instant;

use anyhow::Result;

use super::jobs::{Bench, Endless, JOB_CPU, TRACER_CPU, quietly};
use super::{least, show};

fn seconds(bench: &Bench, words: &str) -> Result<f64> {
    let run = |_| {
        let (start, mut command) =
            (Instant::now(), bench.on_cpu(&format!("{TRACER_CPU},{JOB_CPU}")));
        quietly(command.arg(&bench.commprobe).args(words.split(' ')))?;
        let seconds = start.elapsed().as_secs_f64();
        let _ = fs::remove_file(bench.scratch.join("view"));
        Ok(seconds)
    };
    Ok(least((0..3).map(run).collect::<Result<Vec<_>>>()?))
}

pub fn beside_the_report(bench: &Bench) -> Result<()> {
    let job = Endless::start(bench.with_dormant_tap(), "calls flood --rate 1000000")?;
    bench.trace(&format!("-p {} -d 2", job.pid()), &[])?;
    drop(job);
    let report = seconds(bench, "report bench.trace")?;
    let compare = |name: &str, words: &str| {
        let times = seconds(bench, words)? / report;
        show(name, format!("{times:.1} times the report"), "twice", times <= 2.0);
        Ok(())
    };
    compare("report --html", "report bench.trace --html view")?;
    compare("diff", "diff bench.trace bench.trace")?;
    ["perfetto", "parquet", "csv", "hdr"].into_iter().try_for_each(|format| {
        let words = format!("export bench.trace -o view --format {format}");
        compare(&format!("export: {format}"), &words)
    })
}
