//! The output of benchmarks, whichever kind its content shows it to be.

mod nccl_tests;
mod nvbandwidth;
mod osu;
mod own;
mod perftest;
pub mod steps;
mod words;

use std::io::Read;
use std::path::Path;

use anyhow::{Context, Result, bail, ensure};
use commprobe_formats::text;
use commprobe_trace::SIGNATURE;
use serde_json::Value;

use crate::run::Run;

const LIMIT_MIB: u64 = 64;
/// Each costs a fit, so this bounds the work on a file.
const MAX_RUNS: usize = 256;
const WANTED: &str = "Give the output of nccl-tests, perftest, OSU's benchmarks, nvbandwidth or `commprobe bench`, or a trace";

pub enum Content {
    Runs(Vec<Run>),
    /// What another of commprobe's commands printed.
    Json(Value),
}

fn name(path: &Path) -> String {
    if path == Path::new("-") { "standard input".into() } else { path.display().to_string() }
}

pub fn read(path: &Path) -> Result<Vec<Run>> {
    match content(path)? {
        Content::Runs(runs) => Ok(runs),
        Content::Json(_) => {
            bail!("cannot read {}: this JSON holds no measured times. {WANTED}", name(path))
        }
    }
}

pub fn content(path: &Path) -> Result<Content> {
    let mut content = by_content(path).with_context(|| format!("cannot read {}", name(path)))?;
    if let Content::Runs(runs) = &mut content {
        runs.iter_mut().for_each(|run| run.files.push(name(path)));
    }
    Ok(content)
}

fn by_content(path: &Path) -> Result<Content> {
    let (mut input, mut start) = (text::open(path)?, Vec::new());
    input.by_ref().take(SIGNATURE.len() as u64).read_to_end(&mut start)?;
    let whole = start.chain(input);
    if start == SIGNATURE {
        return steps::read(whole).map(Content::Runs);
    }
    from_text(&text::decode(&text::read_limited(whole, LIMIT_MIB)?)?)
}

fn from_text(text: &str) -> Result<Content> {
    let (benchmarks, others): (Vec<_>, Vec<_>) =
        own::objects(text)?.into_iter().partition(|json| json["benchmark"] == "commprobe");
    let mut runs = benchmarks.into_iter().map(own::from_json).collect::<Result<Vec<_>>>()?;
    runs.extend(nccl_tests::read_json(text)?.into_iter().chain(perftest::read_json(text)));
    for reader in [own::read, nccl_tests::read, perftest::read, osu::read, nvbandwidth::read] {
        // A reader that finds nothing of its own gives one blank run.
        let is_blank = |run: &Run| {
            run.rows.is_empty()
                && run.cells.is_empty()
                && run.failure.is_none()
                && run.notes.is_empty()
        };
        let mut found = reader(text);
        found.pop_if(|last| is_blank(last));
        runs.extend(found);
    }
    ensure!(runs.len() <= MAX_RUNS, "it holds more than {MAX_RUNS} runs. Split it");
    let (mut measured, empty): (Vec<_>, Vec<_>) =
        runs.into_iter().partition(|run| !run.rows.is_empty() || !run.cells.is_empty());
    let failure = empty.iter().find_map(|run| run.failure.as_ref());
    if let Some(first) = measured.first_mut() {
        first.notes.extend(failure.map(|cause| {
            format!("Another run in the file failed before its first result: {cause}")
        }));
        return Ok(Content::Runs(measured));
    }
    if let Some(json) = others.into_iter().next() {
        return Ok(Content::Json(json));
    }
    if let Some(cause) = failure {
        bail!("the run failed before its first result: {cause}");
    }
    if let Some(note) = empty.iter().find_map(|run| run.notes.last()) {
        bail!("no row can be read. {note} Give the output as the tool printed it");
    }
    bail!("{}. {WANTED}", what_it_is(text))
}

fn what_it_is(text: &str) -> &'static str {
    let others = [
        ("\"nvbandwidth\"", "it is nvbandwidth's JSON, and its plain output is needed"),
        ("busbw", "its table has no rows"),
        ("#bytes", "its table has no rows"),
        ("NCCL INFO", "it is an NCCL log without a table of times"),
        ("<system", "it is a topology, which --from takes"),
    ];
    match others.iter().find(|(mark, _)| text.contains(mark)) {
        Some((_, kind)) => kind,
        None if text.trim().is_empty() => "it is empty",
        None => "it has no table of results, or lacks the table's heading",
    }
}

#[cfg(test)]
mod tests {
    use commprobe_testing::strategies::seeded;
    use proptest::prelude::*;

    use super::*;
    use crate::assessment::{Assessments, Hints};

    const PIECES: [&str; 21] = [
        "# OSU MPI Allreduce Latency Test",
        "# Size Bandwidth (MB/s)",
        "# Size Avg Latency(us) cputime algbw",
        "4096 0.00",
        "MsgSize: 0, MsgRate: 0, t_typical: 0",
        "8 2 float sum -1 2.00 0.00 0.00 0",
        "1000000 250000 float sum -1 100.0 10.00 17.50 0",
        "18446744073709551615 1 half none 1e308 inf NaN N/A",
        "# Rank 4294967295 Group 0 Pid 1 on a device 0 [0x00] A100-SXM4",
        "# nThread 1 all_gather_perf",
        "#bytes #iterations BW peak[Gb/sec] BW average[Gb/sec] MsgRate[Mpps]",
        "#bytes #iterations t_min[usec] t_max[usec] t_typical[usec]",
        "65536 5000 92.42 92.40 0.176230",
        "0 0 0.00 0.00 0.00 0",
        "memcpy CE GPU(row) <- GPU(column) bandwidth (GB/s)",
        "0 1",
        "0 0.00 276.07",
        "all-reduce, tree · 4294967295 ranks on 0 hosts",
        "size (B) count time (µs) algbw (GB/s) busbw (GB/s) wrong",
        "4096 1024 4.10 1.00 1.00 0",
        "{\"schema\": 1,",
    ];

    proptest! {
        #![proptest_config(seeded(500))]

        #[test]
        fn any_mix_of_lines_gives_positive_figures_or_none(
            lines in prop::collection::vec(prop::sample::select(&PIECES[..]), 0..24),
        ) {
            let Ok(Content::Runs(runs)) = from_text(&lines.join("\n")) else { return Ok(()) };
            for it in Assessments::of(runs, &Hints::default()).fits {
                let mut figures = it.fit.alpha_us.into_iter().chain(it.fit.beta_gb_s);
                prop_assert!(figures.all(|figure| figure.is_finite() && figure >= 0.0));
            }
        }
    }
}
