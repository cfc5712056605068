//! The terminal report. In full, the answer is followed by hops, threads, placement, steps, sources
//! and findings.

pub mod brief;
pub(super) mod calls;
pub(super) mod cluster;
pub(super) mod collectives;
pub(super) mod devices;
mod histograms;
pub(super) mod hops;
pub(super) mod placement;
pub(super) mod threads;

use std::collections::BTreeSet;
use std::io::{self, Write};

use commprobe_diagnosis::Diagnosed;
use commprobe_report::{Capture, Report, SourceState};
use commprobe_text::escape::escape_control;
use commprobe_text::table::Table;
use commprobe_text::terminal;
use commprobe_text::units::{counted, percent, rate, time};
use commprobe_trace::{Omission, State, placement_source};

const FINDINGS_SHOWN: usize = 10;
const PORTS_SHOWN: usize = 8;

pub fn write(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    writeln!(out, "{}", terminal::fitted(&escape_control(&headline(report))))?;
    for line in [time_division(report), placement::summary(report)].into_iter().flatten() {
        writeln!(out, "{}", terminal::fitted(&escape_control(&line)))?;
    }
    for notice in &report.notices {
        writeln!(out, "\n{}", wrapped(&notice.text))?;
    }
    hops::write(out, report)?;
    collectives::write(out, report)?;
    calls::write(out, report)?;
    threads::write(out, report)?;
    placement::write(out, report)?;
    devices::write(out, &report.placement)?;
    hops::write_slowest_steps(out, report)?;
    write_sources(out, report)?;
    report.cluster.as_ref().map_or(Ok(()), |cluster| cluster::write(out, cluster))
}

/// The answer, every table, and then each finding with its evidence.
pub fn write_diagnosed(out: &mut dyn Write, diagnosed: &Diagnosed) -> io::Result<()> {
    writeln!(out, "{}\n", super::answer::lines(diagnosed, usize::MAX).join("\n"))?;
    write(out, &diagnosed.report)?;
    for remark in &diagnosed.verdict.remarks {
        writeln!(out, "\n{}", wrapped(remark))?;
    }
    if !diagnosed.findings.is_empty() {
        writeln!(out, "\n{}", wrapped(&diagnosed.verdict.outcome.to_string()))?;
    }
    let (shown, others) = diagnosed.findings.split_at(diagnosed.findings.len().min(FINDINGS_SHOWN));
    super::findings::write(out, shown)?;
    if !others.is_empty() {
        let causes: BTreeSet<_> = others.iter().map(|finding| finding.cause.to_string()).collect();
        let causes = Vec::from_iter(causes).join(", ");
        let rest = format!("And {} more, of {causes}. --json has all.", others.len());
        writeln!(out, "\n{}", wrapped(&rest))?;
    }
    Ok(())
}

fn wrapped(text: &str) -> String {
    super::findings::hanging("", text)
}

/// All that the trace lacks, whether it could be counted or not.
pub(super) fn losses(capture: &Capture) -> String {
    let named = capture.unrecorded.iter().map(|what| match what {
        Omission::Pause => "steps missing from a pause",
        Omission::FirstSteps => "first steps missing",
        Omission::Calls => "some calls missing",
        Omission::Processes => "processes missing",
    });
    let named =
        Vec::from_iter(named.chain(capture.truncated.then_some("cut short")).map(str::to_owned));
    let count = (capture.lost_events > 0 || named.is_empty())
        .then(|| counted(capture.lost_events, "event") + " lost");
    Vec::from_iter(count.into_iter().chain(named)).join(", ")
}

pub(super) fn headline(report: &Report) -> String {
    facts(report, true)
}

fn facts(report: &Report, is_in_full: bool) -> String {
    let capture = &report.capture;
    let ranks: BTreeSet<_> = report.threads.iter().filter_map(|thread| thread.rank).collect();
    let sources = capture
        .sources
        .iter()
        .filter(|source| source.state == State::On && !tells_of_placement(source));
    let parts = [
        Some(capture.subject.clone()),
        report.cluster.as_ref().map(|cluster| counted(cluster.hosts.len() as u64, "host")),
        (!ranks.is_empty()).then(|| counted(ranks.len() as u64, "rank")),
        Some(time(capture.duration_ns)),
        is_in_full.then(|| counted(report.steps(), "step")),
        is_in_full
            .then(|| sources.map(|source| source.name.as_str()).collect::<Vec<_>>().join(" + ")),
        capture.overhead_percent.map(|cost| format!("tracer cost {cost:.1} %")),
        Some(losses(capture)),
    ];
    parts.into_iter().flatten().filter(|part| !part.is_empty()).collect::<Vec<_>>().join(" · ")
}

pub(super) fn time_division(report: &Report) -> Option<String> {
    let proxy = report.proxy_time.as_ref()?;
    let whole = proxy.waiting_ns.saturating_add(proxy.bytes_ns).saturating_add(proxy.alpha_ns);
    let [waiting, bytes, alpha] =
        [proxy.waiting_ns, proxy.bytes_ns, proxy.alpha_ns].map(|ns| percent(ns, whole));
    let mut line = format!("proxy time: {waiting} waiting, {bytes} moving bytes, {alpha} α");
    if let Some(stalled) = threads::stalled_share(report) {
        line += &format!(" · without a CPU for {stalled}, with or without work");
    }
    for port in report.ports.iter().take(PORTS_SHOWN) {
        let Some(sent) = port.sent_bytes_per_second else { continue };
        line += &format!(" · {} {}", port.device, rate(sent));
        line.extend(port.nominal_bytes_per_second.map(|full| format!(" of {}", rate(full as f64))));
    }
    Some(line)
}

fn tells_of_placement(source: &SourceState) -> bool {
    placement_source::ALL.contains(&source.name.as_str())
}

/// There are many of these sources, so those in the same state share a sentence.
fn placement_sources(sources: &[&SourceState]) -> Option<String> {
    let mut groups: Vec<(Option<&str>, Vec<&str>)> = Vec::new();
    for source in sources {
        let why_off = (source.state != State::On).then_some(source.detail.as_str());
        match groups.iter_mut().find(|group| group.0 == why_off) {
            Some(group) => group.1.push(&source.name),
            None => groups.push((why_off, vec![&source.name])),
        }
    }
    groups.sort_by_key(|group| group.0.is_some());
    let sentences = groups.iter().map(|(why_off, names)| match why_off {
        None => format!("On: {}.", names.join(", ")),
        Some(why) => format!("Off ({why}): {}.", names.join(", ")),
    });
    sentences.reduce(|all, one| all + " " + &one)
}

fn write_sources(out: &mut dyn Write, report: &Report) -> io::Result<()> {
    let mut table = Table::new(["<source", "<state", "<"]);
    let (brief, in_full): (Vec<_>, Vec<_>) = (report.capture.sources.iter())
        .partition(|source| tells_of_placement(source) && source.state != State::Failed);
    for source in in_full {
        let state = match source.state {
            State::On => "on",
            State::Off => "off",
            State::Failed => "failed",
        };
        table.row([source.name.clone(), state.to_owned(), source.detail.clone()]);
    }
    write!(out, "\n{table}")?;
    if let Some(text) = placement_sources(&brief) {
        writeln!(out, "{}", wrapped(&format!("Placement sources. {text}")))?;
    }
    match report.capture.late_events {
        0 => Ok(()),
        late => writeln!(out, "{} reached the recorder late.", counted(late, "event")),
    }
}
