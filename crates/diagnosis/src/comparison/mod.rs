//! Compares two traces. `docs/reference/pin-and-diff.md` gives the method. Nothing here touches the system.

mod estimate;
mod hops;
mod matching;
mod measure;
mod threads;

use commprobe_analysis::series::{MAX_HOPS, Series, Totals};
use commprobe_report::Capture;
use commprobe_trace::{Probe, Source, State};
use serde::Serialize;

use self::estimate::{Batch, Estimate};
pub use self::hops::HopChange;
pub use self::measure::{
    LEAST_NS, LEAST_RATIO, LEAST_RATIO_OF_PROGRESS, LEAST_SHARE, Measure, Unit, Verdict,
};
pub use self::threads::{Place, ThreadChange};

/// That the interval of the job's progress holds, and that all the others hold at once.
const CONFIDENCE: f64 = 0.95;
/// A job that keeps this much of its speed has lost nothing that two traces could tell.
const UNHURT_RATIO: f64 = 0.98;
/// A thread that waits for a CPU for more of its time than this is starved.
const STARVED_SHARE: f64 = 0.2;

#[derive(Serialize)]
pub struct Comparison {
    pub schema: u32,
    pub verdict: Verdict,
    pub confidence: f64,
    pub before: Trace,
    pub after: Trace,
    pub warnings: Vec<String>,
    /// What the verdict rests on. Absent where the job's progress was not seen.
    pub progress: Option<Progress>,
    pub collectives_per_second: Option<Measure>,
    pub steps_per_second: Option<Measure>,
    pub hops: Vec<HopChange>,
    pub threads: Vec<ThreadChange>,
}

#[derive(Clone, Copy, Serialize)]
pub struct Progress {
    pub by: Counted,
    /// The rate after, over the rate before.
    pub ratio: f64,
}

#[derive(Clone, Copy, Serialize, strum::Display)]
#[serde(rename_all = "lowercase")]
#[strum(serialize_all = "lowercase")]
pub enum Counted {
    Collectives,
    Steps,
}

#[derive(Serialize)]
pub struct Trace {
    pub subject: String,
    pub host: String,
    pub duration_ns: u64,
    pub probes: String,
    /// The hops and threads that the other trace lacks.
    pub unmatched: Vec<String>,
}

/// How much a total grew between the two ends of a batch.
fn gain(ends: &[Totals], total: impl Fn(&Totals) -> f64) -> f64 {
    total(&ends[1]) - total(&ends[0])
}

fn all_steps(totals: &Totals) -> f64 {
    totals.hops.iter().map(|hop| hop.steps as f64).sum()
}

/// Per second, from the first batch in which `progress` grows to the last, without those two.
fn rate_during(
    series: &Series,
    progress: fn(&Totals) -> f64,
    total: impl Fn(&Totals) -> f64,
) -> Option<Estimate> {
    let batches: Vec<_> = series.totals.windows(2).collect();
    let is_busy = |ends: &&[Totals]| gain(ends, progress) > 0.0;
    let (first, last) = (batches.iter().position(is_busy)?, batches.iter().rposition(is_busy)?);
    let whole = batches.get(first + 1..last)?.iter().map(|ends| Batch {
        amount: gain(ends, &total),
        of: gain(ends, |totals| totals.elapsed_ns as f64 / 1e9),
    });
    Estimate::of(whole).filter(|_| series.totals.last().is_some_and(|all| total(all) > 0.0))
}

/// Of something that comes with steps. Windows see too few of those to give one.
fn rate(series: &Series, total: impl Fn(&Totals) -> f64) -> Option<Estimate> {
    rate_during(series, all_steps, total).filter(|_| series.report.capture.windows.is_none())
}

fn collective_rate(series: &Series) -> Option<Estimate> {
    let for_each_rank =
        |totals: &Totals| totals.collectives as f64 / series.report.ranks.len().max(1) as f64;
    rate_during(series, |totals| totals.collectives as f64, for_each_rank)
}

fn probes(capture: &Capture) -> String {
    let is_on = |name: &&str| {
        capture.sources.iter().any(|source| source.name == *name && source.state == State::On)
    };
    let names = Probe::ALL.map(Probe::name).into_iter().chain([Source::SCHED]).filter(is_on);
    let windows = capture.windows.as_ref().map(|it| format!(" in {} % windows", it.budget_percent));
    let described = names.map(|name| match &windows {
        Some(windows) if name == Probe::Uprobe.name() => format!("{name}{windows}"),
        _ => name.to_owned(),
    });
    described.collect::<Vec<_>>().join(" + ")
}

fn warnings(traces: [&Series; 2]) -> Vec<String> {
    let [before, after] = traces.map(|series| &series.report.capture);
    let mut warnings = Vec::new();
    if probes(before) != probes(after) {
        warnings.push("The traces were taken with different probes, whose cost is part of α: record both in the same way.".to_owned());
    }
    if before.host != after.host {
        warnings.push("The traces are from different hosts.".to_owned());
    }
    for (which, series) in ["first", "second"].into_iter().zip(traces) {
        let (capture, has_excess) = (&series.report.capture, series.report.hops.len() > MAX_HOPS);
        let flaws = [
            (capture.truncated, "is cut short".to_owned()),
            (capture.has_losses(), "lost events, so its rates may be too low".to_owned()),
            (has_excess, format!("has more hops than the {MAX_HOPS} that are compared")),
        ];
        let found = flaws.into_iter().filter(|flaw| flaw.0);
        warnings.extend(found.map(|flaw| format!("The {which} trace {}.", flaw.1)));
    }
    warnings
}

impl Comparison {
    pub fn of(before: &Series, after: &Series) -> Self {
        let traces = [before, after];
        let (hops, lone_hops) = matching::pair(traces.map(hops::subjects));
        let (threads, lone_threads) =
            matching::pair([threads::subjects(before, after), threads::subjects(after, before)]);
        let trace = |side: usize| {
            let capture = &traces[side].report.capture;
            let lone = lone_hops[side].iter().chain(&lone_threads[side]);
            Trace {
                subject: capture.subject.clone(),
                host: capture.host.clone(),
                duration_ns: capture.duration_ns,
                probes: probes(capture),
                unmatched: lone.map(|subject| subject.name.clone()).collect(),
            }
        };
        let rates = traces.map(|series| rate(series, all_steps).filter(|_| !hops.is_empty()));
        let mut comparison = Self {
            schema: 1,
            verdict: Verdict::TooLittleData,
            confidence: CONFIDENCE,
            before: trace(0),
            after: trace(1),
            warnings: warnings(traces),
            progress: None,
            collectives_per_second: Measure::new(Unit::PerSecond, traces.map(collective_rate)),
            steps_per_second: Measure::new(Unit::PerSecond, rates),
            hops: hops.iter().map(|sides| hops::compare(traces, sides)).collect(),
            threads: threads.iter().map(|sides| threads::compare(traces, sides)).collect(),
        };
        comparison.judge();
        comparison
    }

    /// Only the job's progress gives the verdict. The other measures explain it, and share one risk.
    fn judge(&mut self) {
        let mut parts = Vec::new();
        for hop in &mut self.hops {
            parts.extend(hop.mean_alpha_ns.iter_mut().chain(&mut hop.steps_per_second));
            parts.extend(hop.phases.values_mut().chain(hop.causes.values_mut()));
        }
        for thread in &mut self.threads {
            parts.extend(thread.stalled_share.iter_mut().chain(&mut thread.calls_per_second));
        }
        let risk = (1.0 - CONFIDENCE) / parts.len().max(1) as f64;
        parts.iter_mut().for_each(|measure| measure.judge(risk));
        // Collectives come last, since they count the same work whichever algorithm does it.
        for (by, measure) in [
            (Counted::Steps, &mut self.steps_per_second),
            (Counted::Collectives, &mut self.collectives_per_second),
        ] {
            if let Some(measure) = measure.as_mut().filter(|it| it.before > 0.0) {
                measure.judge_as_progress(1.0 - CONFIDENCE);
                self.progress = Some(Progress { by, ratio: measure.after / measure.before });
                self.verdict = measure.verdict;
            }
        }
    }

    /// Those that explain the verdict.
    fn parts(&self) -> impl Iterator<Item = &Measure> {
        let of_hops =
            self.hops.iter().flat_map(|hop| hop.mean_alpha_ns.iter().chain(&hop.steps_per_second));
        of_hops.chain(
            self.threads.iter().flat_map(|it| it.stalled_share.iter().chain(&it.calls_per_second)),
        )
    }

    /// The job got slower, or where its progress says nothing, a hop or a thread got worse.
    pub fn shows_harm(&self) -> bool {
        match self.verdict {
            Verdict::Better | Verdict::Worse => self.verdict == Verdict::Worse,
            _ => self.parts().any(|measure| measure.verdict == Verdict::Worse),
        }
    }

    /// The job is as fast as before. Where its progress is unseen, something must have got better.
    pub fn shows_no_loss(&self) -> bool {
        // One burst of other work leaves a share without a verdict, however far it fell.
        let is_relieved = |it: &Measure| it.before > STARVED_SHARE && it.after < it.before / 2.0;
        let stalled = || self.threads.iter().filter_map(|thread| thread.stalled_share.as_ref());
        let has_gain = || {
            self.parts().any(|measure| measure.verdict == Verdict::Better)
                || stalled().any(is_relieved)
        };
        !self.shows_harm() && self.progress.map_or_else(has_gain, |it| it.ratio >= UNHURT_RATIO)
    }
}
