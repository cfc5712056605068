//! The steps of a trace, as times by size.

use std::collections::BTreeMap;
use std::io::Read;

use anyhow::{Result, ensure};
use commprobe_report::{Basis, StepEntry};
use commprobe_trace::Reader;

use crate::run::{Kind, Row, Run};
use crate::statistics::median;

const MAX_KEPT: usize = 4096;

#[derive(Clone, Copy)]
struct Step {
    bytes: u64,
    alpha_us: f64,
    /// With the size term, and without the time queued behind other steps.
    time_us: f64,
}

/// Evenly spaced steps from the whole trace, in bounded memory.
#[derive(Default)]
struct Sample {
    kept: Vec<Step>,
    seen: u64,
    halvings: u32,
}

impl Sample {
    fn add(&mut self, step: Step) {
        if self.seen.trailing_zeros() >= self.halvings {
            self.kept.push(step);
        }
        self.seen += 1;
        if self.kept.len() == MAX_KEPT {
            self.kept = self.kept.iter().step_by(2).copied().collect();
            self.halvings += 1;
        }
    }

    fn row(&self) -> Option<Row> {
        let size = median(self.kept.iter().map(|step| step.bytes as f64))? as u64;
        Some(Row {
            size,
            time_us: median(self.kept.iter().map(|step| step.time_us))?,
            busbw_gb_s: None,
        })
    }
}

/// Steps that were timed in different ways never share a fit.
#[derive(Default)]
pub struct StepsBySize(BTreeMap<(bool, Basis), BTreeMap<u32, Sample>>);

impl StepsBySize {
    pub fn add(&mut self, step: &StepEntry) {
        if let (Some(bytes @ 1..), Some(alpha_ns), Some(size_ns)) =
            (step.bytes, step.alpha_ns, step.size_ns)
        {
            let (alpha_us, size_us) = (alpha_ns as f64 / 1e3, size_ns as f64 / 1e3);
            let sample =
                self.0.entry((step.perturbed, step.basis)).or_default().entry(bytes.ilog2());
            sample.or_default().add(Step { bytes, alpha_us, time_us: alpha_us + size_us });
        }
    }

    pub fn runs(&self) -> Vec<Run> {
        let groups = self.0.iter();
        groups.map(|(&(is_perturbed, basis), sizes)| run(is_perturbed, basis, sizes)).collect()
    }
}

pub fn read(input: impl Read + Send) -> Result<Vec<Run>> {
    let mut steps = StepsBySize::default();
    commprobe_analysis::each_step(Reader::open(input)?, |step| {
        steps.add(&step);
        Ok(())
    })?;
    let runs = steps.runs();
    ensure!(
        !runs.is_empty(),
        "the trace has no step that was timed from its post to its end. `commprobe report` says what it saw"
    );
    Ok(runs)
}

fn run(is_perturbed: bool, basis: Basis, by_octave: &BTreeMap<u32, Sample>) -> Run {
    let mut run = Run::of("trace", Kind::Transfer);
    run.subject.test =
        Some(format!("{}{} steps", if is_perturbed { "perturbed " } else { "" }, basis.name()));
    // A trace is of one host, so a hop with both ends in it stays there.
    run.subject.hosts = (basis == Basis::OneWay).then_some(1);
    run.rows = by_octave.values().filter_map(Sample::row).collect();
    let mut steps = by_octave.values().flat_map(|sample| &sample.kept);
    run.lacks_size_term = steps.all(|step| step.time_us == step.alpha_us);
    let smallest = by_octave.values().take(1).flat_map(|sample| &sample.kept);
    run.step_alphas_us = smallest.map(|step| step.alpha_us).collect();
    run.notes.extend(run.rows.first().map(|row| {
        format!(
            "α is the ledger's median for the smallest steps, of {}.",
            commprobe_text::units::bytes(row.size)
        )
    }));
    if is_perturbed {
        run.notes.push("These steps were timed under uprobes, which lengthen α.".into());
    }
    run
}
