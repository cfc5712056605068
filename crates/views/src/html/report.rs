//! The page of one trace.

use std::io::Read;
use std::time::{Duration, UNIX_EPOCH};

use anyhow::Result;
use commprobe_analysis::detail;
use commprobe_analysis::detail::Layout;
use commprobe_diagnosis::Diagnosed;
use commprobe_model::assessment::{Assessments, Hints};
use commprobe_model::benchmarks::steps::StepsBySize;
use commprobe_report::{Capture, Report};
use commprobe_text::table::Table;
use commprobe_text::units::{count, or_absent, time};
use commprobe_trace::{Reader, State};
use serde_json::{Value, json};

use super::{findings, hops, places, scenes};
use crate::text;

/// Of lists that only a damaged trace makes long.
pub(super) const LINES_SHOWN: usize = 64;

/// `reader` is at the start of the trace that gave the report and the layout.
pub fn page(
    diagnosed: &Diagnosed,
    layout: &Layout,
    reader: Reader<impl Read + Send>,
) -> Result<String> {
    let report = &diagnosed.report;
    let (chosen, spotlights) = (hops::chosen(diagnosed), scenes::spotlights(diagnosed));
    let mut sizes = StepsBySize::default();
    let detail =
        detail::gather(reader, (report, layout), &chosen, &spotlights, |step| sizes.add(step))?;
    let waterfalls = spotlights.iter().zip(&detail.scenes);
    let waterfalls = waterfalls.map(|(it, scene)| scenes::waterfall(report, it.step, scene));
    let summary = [text::time_division(report), text::placement::summary(report)];
    let notices = report.notices.iter().take(LINES_SHOWN).map(|notice| &notice.text);
    let (threads, threads_cut) = text::threads::table(report).unzip();
    let placement = [text::placement::proxies(report), text::placement::processes(report)];
    super::document(json!({
        "kind": "report",
        "title": format!("{} on {}", report.capture.subject, report.capture.host),
        "headline": text::headline(report),
        "summary": summary.iter().flatten().collect::<Vec<_>>(),
        "notices": notices.collect::<Vec<_>>(),
        "duration_ns": report.capture.duration_ns,
        "diagnosis": findings::diagnosis(diagnosed, |it| scenes::numbers_for(report, it, &spotlights)),
        "scenes": waterfalls.collect::<Vec<_>>(),
        "over_time": detail.basis_maps.iter().collect::<Vec<_>>(),
        "hops": hops::figures(diagnosed, &chosen, &detail),
        "threads": threads,
        "threads_cut": threads_cut.flatten(),
        "places": places::of(report, layout.topology.as_deref()),
        "placement": placement.iter().flatten().filter(|_| report.placement.nodes > 1).collect::<Vec<_>>(),
        "kernel_work": text::placement::activity(&report.placement.activity),
        "devices": as_lines(|out| text::devices::write(out, &report.placement))?,
        "calls": text::calls::tables(report),
        "collectives": as_lines(|out| text::collectives::write(out, report))?,
        "fits": fits(&sizes),
        "capture": capture(report),
    }))
}

/// A part of the terminal's report, as it is.
pub(super) fn as_lines(
    write: impl FnOnce(&mut Vec<u8>) -> std::io::Result<()>,
) -> Result<Vec<String>> {
    let mut text = Vec::new();
    write(&mut text)?;
    Ok(String::from_utf8_lossy(&text).trim().lines().take(LINES_SHOWN).map(String::from).collect())
}

/// Those of `model fit` that span several sizes.
fn fits(sizes: &StepsBySize) -> Vec<Value> {
    let mut runs = sizes.runs();
    runs.retain(|run| run.rows.len() > 1);
    let fits = Assessments::of(runs, &Hints::default()).fits.into_iter();
    fits.map(|it| json!({ "name": it.run.subject.test, "rows": it.run.rows, "fit": it.fit }))
        .collect()
}

fn facts(capture: &Capture) -> Vec<(&'static str, String)> {
    let started = or_absent(capture.started_unix_ns, |ns| {
        humantime::format_rfc3339_seconds(UNIX_EPOCH + Duration::from_nanos(ns)).to_string()
    });
    let ending = if capture.truncated { "cut short" } else { "whole" };
    let mut facts = vec![
        ("Host", capture.host.clone()),
        ("Kernel", capture.kernel.clone()),
        ("Started", started),
        ("Length", format!("{}, {ending}", time(capture.duration_ns))),
        ("Tracer cost", or_absent(capture.overhead_percent, |cost| format!("{cost:.1} %"))),
        ("Events lost", count(capture.lost_events)),
        ("Events late", count(capture.late_events)),
    ];
    facts.extend(capture.windows.as_ref().map(|it| {
        (
            "Uprobe windows",
            format!("{}, over {} % of the time", count(it.count), it.coverage_percent),
        )
    }));
    facts.retain(|(_, value)| !value.is_empty());
    facts
}

pub(super) fn capture(report: &Report) -> Value {
    let mut sources = Table::new(["<source", "<state", "<detail"]);
    for source in report.capture.sources.iter().take(LINES_SHOWN) {
        let state = match source.state {
            State::On => "on",
            State::Off => "off",
            State::Failed => "failed",
        };
        sources.row([source.name.clone(), state.to_owned(), source.detail.clone()]);
    }
    json!({
        "facts": facts(&report.capture),
        "estimates": text::hops::remarks(report),
        "sources": sources,
    })
}
