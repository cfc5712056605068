//! Compares hops: their mean α by phase and cause, and their rate of steps.

use std::collections::BTreeMap;

use commprobe_analysis::series::{HopTotals, Series, Totals};
use commprobe_report::{Cause, End, Hop, Phase};
use serde::Serialize;

use super::estimate::{Batch, Estimate};
use super::matching::{self, Sides, Subject};
use super::measure::{Measure, Unit};
use super::{gain, rate};

#[derive(Serialize)]
pub struct HopChange {
    pub name: String,
    pub mean_alpha_ns: Option<Measure>,
    /// Unlike the mean, these include the tracer's time.
    pub phases: BTreeMap<Phase, Measure>,
    pub causes: BTreeMap<Cause, Measure>,
    pub steps_per_second: Option<Measure>,
}

/// What an end would also be called in another run.
fn lasting_name(end: &End, shown: Option<&str>) -> String {
    match (end.rank.or(end.communicator_rank), shown) {
        (Some(_), Some(rank)) => rank.to_owned(),
        _ => end.process.clone().unwrap_or("peer".to_owned()),
    }
}

fn subject(id: usize, hop: &Hop) -> Subject {
    let (from, to, basis) = (hop.from.as_deref(), hop.to.as_deref(), hop.basis.name());
    let channel = hop.channel.map(|channel| format!(" channel {channel}")).unwrap_or_default();
    let ends = format!("{} → {}", lasting_name(&hop.sender, from), lasting_name(&hop.receiver, to));
    let pooled_name = format!("{ends}{channel}, {basis}");
    let name = format!("{} → {}{channel}, {basis}", from.unwrap_or("?"), to.unwrap_or("?"));
    // Another run may give the same queue pair number to another hop.
    let exact = format!("{name} {} {:?}", hop.id, [hop.sender.pid, hop.receiver.pid]);
    Subject {
        id,
        name,
        keys: [exact, pooled_name.clone(), format!("{ends}, {basis}")],
        pooled_name,
    }
}

fn hop(series: &Series, id: usize) -> Option<&Hop> {
    series.report.hops.get(*series.hops.get(id)?)
}

pub fn subjects(series: &Series) -> Vec<Subject> {
    (0..series.hops.len()).filter_map(|id| Some(subject(id, hop(series, id)?))).collect()
}

fn sum(totals: &Totals, hops: &[Subject], pick: impl Fn(&HopTotals) -> u64) -> f64 {
    hops.iter().filter_map(|hop| totals.hops.get(hop.id)).map(|hop| pick(hop) as f64).sum()
}

fn steps_with_alpha(hop: &HopTotals) -> u64 {
    hop.phase_steps.into_iter().max().unwrap_or(0)
}

/// The timed steps' α, less their share of what the tracer took.
fn own_alpha_ns(hop: &HopTotals) -> u64 {
    let timed_share = hop.timed_steps as f64 / steps_with_alpha(hop).max(1) as f64;
    hop.alpha_ns.saturating_sub((hop.cause_ns[Cause::Tracer as usize] as f64 * timed_share) as u64)
}

pub fn compare(traces: [&Series; 2], sides: &Sides) -> HopChange {
    type Pick<'a> = &'a dyn Fn(&HopTotals) -> u64;
    let mean = |amount: Pick, of: Pick| {
        let estimates = [0, 1].map(|side| {
            Estimate::of(traces[side].totals.windows(2).map(|ends| {
                let gained = |pick| gain(ends, |totals| sum(totals, &sides[side], pick));
                Batch { amount: gained(amount), of: gained(of) }
            }))
        });
        Measure::new(Unit::Nanoseconds, estimates)
    };
    // Which proxy's CPU the recorder borrows is chance, and says nothing about the job.
    let tracer = mean(&|hop| hop.cause_ns[Cause::Tracer as usize], &steps_with_alpha);
    let tracer_ns = tracer.as_ref().map_or(0.0, |it| it.before.max(it.after));
    let alpha = mean(&own_alpha_ns, &|hop| hop.timed_steps);
    let phases = Phase::ALL.into_iter().filter_map(|phase| {
        let at = phase as usize;
        let measure = mean(&|hop| hop.phase_ns[at], &|hop| hop.phase_steps[at])?;
        Some((phase, measure.part_of(alpha.as_ref(), tracer_ns)))
    });
    let has_causes = (0..2).all(|side| {
        let mut hops = sides[side].iter().filter_map(|subject| hop(traces[side], subject.id));
        hops.any(|hop| hop.alpha_ns.causes.is_some())
    });
    let causes = Cause::ALL.into_iter().filter(|it| has_causes && *it != Cause::Tracer).filter_map(
        |cause| {
            let measure = mean(&|hop| hop.cause_ns[cause as usize], &steps_with_alpha)?;
            (measure.before + measure.after > 0.0)
                .then(|| (cause, measure.part_of(alpha.as_ref(), 0.0)))
        },
    );
    let rates =
        [0, 1].map(|side| rate(traces[side], |totals| sum(totals, &sides[side], |hop| hop.steps)));
    HopChange {
        name: matching::name(sides),
        phases: phases.collect(),
        causes: causes.collect(),
        mean_alpha_ns: alpha,
        steps_per_second: Measure::new(Unit::PerSecond, rates),
    }
}
