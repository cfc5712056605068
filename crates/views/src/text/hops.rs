//! The report's tables of hops and steps.

use std::cmp::Reverse;
use std::io::{self, Write};

use commprobe_report::{Cause, Hop, Phase, Report};
use commprobe_text::names::hop_name;
use commprobe_text::table::Table;
use commprobe_text::units::{ABSENT, bytes, count, counted, or_absent, percent, rate, time};

use super::{placement, wrapped};
use crate::hop_names::named;

const HOPS_SHOWN: usize = 16;
const STEPS_SHOWN: usize = 5;

/// The hops to show: all of them, or those with the worst tails.
fn shown(report: &Report) -> Vec<(String, &Hop)> {
    let mut hops: Vec<&Hop> = report.hops.iter().collect();
    if hops.len() > HOPS_SHOWN {
        hops.sort_by_key(|hop| Reverse(hop.alpha_ns.p99));
        hops.truncate(HOPS_SHOWN);
    }
    named(&hops)
}

pub fn write(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    let hops = shown(report);
    if hops.is_empty() {
        return Ok(());
    }
    write!(out, "\n{}", overview(&hops))?;
    if hops.len() < report.hops.len() {
        writeln!(out, "{}", wrapped(&summary_of_the_rest(report)))?;
    }
    for remark in remarks(report) {
        writeln!(out, "{}", wrapped(&remark))?;
    }
    let sides = placement::local_against_remote(&hops);
    for table in [phases(&hops), causes(&hops), sides, histograms(&hops)].into_iter().flatten() {
        write!(out, "\n{table}")?;
    }
    Ok(())
}

fn summary_of_the_rest(report: &Report) -> String {
    let mut tails: Vec<_> = report.hops.iter().filter_map(|hop| hop.alpha_ns.p99).collect();
    tails.sort_by_key(|ns| Reverse(*ns));
    let others = tails.get(HOPS_SHOWN..).and_then(|others| {
        let (highest, middle) = (others.first()?, others.get(others.len() / 2)?);
        Some(format!(
            " The others' is {} at the median, and {} at most.",
            time(*middle),
            time(*highest)
        ))
    });
    let (all, others) = (count(report.hops.len() as u64), others.unwrap_or_default());
    format!(
        "These are the {HOPS_SHOWN} of {all} hops with the highest p99.{others} --json has all."
    )
}

pub fn overview(hops: &[(String, &Hop)]) -> Table {
    let mut table = Table::new([
        "<hop",
        "<path",
        "<basis",
        "steps",
        "bytes",
        "throughput",
        "α p50",
        "α p99",
        "α max",
    ]);
    for (name, hop) in hops {
        let alpha = &hop.alpha_ns;
        let at_least = if hop.unsized_steps > 0 { "≥ " } else { "" };
        let cells = [
            name.clone(),
            placement::path(hop),
            hop.basis.name().to_owned(),
            count(hop.steps),
            format!("{at_least}{}", bytes(hop.bytes)),
            or_absent(hop.bytes_per_second, rate),
        ];
        let tails = [alpha.p50, alpha.p99, alpha.max].map(|ns| or_absent(ns, time));
        table.row(cells.into_iter().chain(tails));
    }
    table
}

pub fn remarks(report: &Report) -> Vec<String> {
    type Count = fn(&Hop) -> u64;
    let kinds: [(Count, &str, &str); 7] = [
        (|hop| hop.retransmits.unwrap_or(0), "TCP segment", "retransmitted."),
        (|hop| hop.perturbed_steps, "step", "perturbed: timed under uprobes, which slow the job."),
        (|hop| hop.estimated_steps, "step", "estimated: the arrival or the flight was inferred."),
        (|hop| hop.empty_steps, "step", "empty, and left out of α."),
        (
            |hop| hop.steps - hop.summed_steps - hop.empty_steps - hop.timed_steps,
            "step",
            "left out of the percentiles: no completion was seen, as with an unsignalled write.",
        ),
        (
            |hop| hop.unsized_steps,
            "step",
            "of a size that the receiver's completion does not give.",
        ),
        (
            |hop| hop.bandwidth_bound.into(),
            "hop",
            "bandwidth-bound: no small transfer found the port idle, so flight is unknown.",
        ),
    ];
    let remarks = kinds.into_iter().filter_map(|(pick, noun, text)| {
        let number: u64 = report.hops.iter().map(pick).sum();
        let verb = if number == 1 { "is" } else { "are" };
        (number > 0).then(|| format!("{} {verb} {text}", counted(number, noun)))
    });
    remarks.collect()
}

pub fn phases(hops: &[(String, &Hop)]) -> Option<Table> {
    let is_seen =
        |phase: &Phase| hops.iter().any(|(_, hop)| hop.alpha_ns.phases.contains_key(phase));
    let seen: Vec<_> = Phase::ALL.into_iter().filter(is_seen).collect();
    let mut table =
        Table::new(["<mean α by phase"].into_iter().chain(seen.iter().map(|p| p.name())));
    for (name, hop) in hops {
        let mean = |phase| {
            let steps = hop.alpha_ns.phase_spread.get(phase)?.steps;
            hop.alpha_ns.phases.get(phase)?.checked_div(steps)
        };
        table.row([name.clone()].into_iter().chain(seen.iter().map(|p| or_absent(mean(p), time))));
    }
    (!seen.is_empty()).then_some(table)
}

pub fn causes(hops: &[(String, &Hop)]) -> Option<Table> {
    let spent = |hop: &Hop, cause| hop.alpha_ns.causes.as_ref()?.get(&cause).copied();
    let occurs = |cause: &Cause| hops.iter().any(|(_, hop)| spent(hop, *cause) > Some(0));
    let seen: Vec<_> = Cause::ALL.into_iter().filter(occurs).collect();
    let titles = seen.iter().map(|cause| cause.name());
    let mut table = Table::new(["<α by cause"].into_iter().chain(titles).chain(["<most taken by"]));
    for (name, hop) in hops {
        let total = hop.alpha_ns.total.unwrap_or(0);
        let shares =
            seen.iter().map(|cause| or_absent(spent(hop, *cause), |ns| percent(ns, total)));
        let culprit = or_absent(hop.culprits.first(), super::threads::culprit_name);
        table.row([name.clone()].into_iter().chain(shares).chain([culprit]));
    }
    (!seen.is_empty()).then_some(table)
}

fn histograms(hops: &[(String, &Hop)]) -> Option<Table> {
    let (axis, lines) = super::histograms::lines(hops.iter().map(|(_, hop)| *hop), usize::MAX)?;
    let mut table = Table::new(["<α histogram, log scales".to_owned(), format!("<{axis}")]);
    hops.iter().zip(lines).for_each(|((name, _), line)| table.row([name.clone(), line]));
    Some(table)
}

/// The parts that make up most of a total, the largest first.
pub fn main_parts<T: Copy>(
    parts: impl Iterator<Item = (T, u64)>,
    name: fn(T) -> &'static str,
) -> String {
    let mut parts = Vec::from_iter(parts);
    let total: u64 = parts.iter().map(|(_, ns)| ns).sum();
    parts.retain(|(_, ns)| *ns > total / 20);
    parts.sort_by_key(|(_, ns)| Reverse(*ns));
    let parts = parts.iter().take(2).map(|(part, ns)| format!("{} {}", name(*part), time(*ns)));
    parts.collect::<Vec<_>>().join(", ")
}

pub fn write_slowest_steps(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    if report.slowest_steps.is_empty() {
        return Ok(());
    }
    let mut table = Table::new(["<slowest steps", "at", "α", "<phases", "<causes", "<taken by"]);
    for step in report.slowest_steps.iter().take(STEPS_SHOWN) {
        let mark = if step.estimated { " (est.)" } else { "" };
        table.row([
            hop_name(step.from.as_deref(), step.to.as_deref()),
            or_absent(step.start_ns, |ns| format!("{:.6} s", ns as f64 / 1e9)),
            or_absent(step.alpha_ns, time),
            main_parts(step.phases.iter(), Phase::name) + mark,
            or_absent(step.causes.as_ref(), |causes| main_parts(causes.iter(), Cause::name)),
            step.culprit.clone().unwrap_or_else(|| ABSENT.to_owned()),
        ]);
    }
    write!(out, "\n{table}")
}
