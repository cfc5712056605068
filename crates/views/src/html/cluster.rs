//! The page of several traces.

use std::collections::BTreeSet;
use std::io::{self, Read};

use anyhow::Result;
use commprobe_analysis::detail::{self, Detail};
use commprobe_diagnosis::{Diagnosed, Finding};
use commprobe_report::Report;
use commprobe_trace::Reader;
use serde_json::{Value, json};

use super::report::{LINES_SHOWN, as_lines, capture};
use super::{findings, hops, ranks, scenes};
use crate::text;

const MAX_TRACES_READ: usize = 6;

/// Gives the hops and steps of one trace the names that they have in the whole job.
fn name_as_in(job: &Report, own: &mut Report) {
    let names = |id: &str| {
        let on_host = job.hops.iter().filter(|it| {
            [&it.sender, &it.receiver]
                .iter()
                .any(|end| end.host.as_ref() == Some(&own.capture.host))
        });
        on_host.into_iter().find(|it| it.id == id).map(|hop| (hop.from.clone(), hop.to.clone()))
    };
    for hop in &mut own.hops {
        names(&hop.id).into_iter().for_each(|names| (hop.from, hop.to) = names);
    }
    let last = own.evidence.members.values_mut().filter_map(|member| member.last_step.as_mut());
    for step in own.evidence.slow_steps.iter_mut().map(|slow| &mut slow.entry).chain(last) {
        if let Some(hop) = own.hops.iter().find(|hop| hop.id == step.hop) {
            (step.from, step.to) = (hop.from.clone(), hop.to.clone());
        }
    }
}

/// A waterfall for each step that a finding cites, with that finding. Only their traces are read again.
fn waterfalls<R: Read + Send>(
    diagnosed: &Diagnosed,
    open: impl Fn(usize) -> io::Result<Reader<R>>,
) -> Result<Vec<(&Finding, Value)>> {
    let cites = |it: &&Finding| {
        it.is_hang() && it.pid.is_some()
            || it.price.as_ref().is_some_and(|price| !price.steps.is_empty())
    };
    let citing = Vec::from_iter(findings::shown(diagnosed).filter(cites));
    let (mut all, mut read) = (Vec::new(), BTreeSet::new());
    for trace in citing
        .iter()
        .map(|finding| finding.trace)
        .filter(|trace| read.insert(*trace))
        .take(MAX_TRACES_READ)
    {
        let (mut report, layout) = detail::survey(open(trace)?)?;
        name_as_in(&diagnosed.report, &mut report);
        let own = citing.iter().filter(|finding| finding.trace == trace);
        let cited = own.flat_map(|finding| {
            scenes::cited(&report, finding).into_iter().map(|it| (*finding, it))
        });
        let (owners, spotlights): (Vec<_>, Vec<_>) =
            cited.take(scenes::MAX_CITED - all.len()).unzip();
        let detail = detail::gather(open(trace)?, (&report, &layout), &[], &spotlights, |_| ())?;
        let drawn = spotlights
            .iter()
            .zip(&detail.scenes)
            .map(|(it, scene)| scenes::waterfall(&report, it.step, scene));
        all.extend(owners.into_iter().zip(drawn));
    }
    Ok(all)
}

/// `open` gives the trace with this place among the cluster's.
pub fn page<R: Read + Send>(
    diagnosed: &Diagnosed,
    open: impl Fn(usize) -> io::Result<Reader<R>>,
) -> Result<String> {
    let waterfalls = waterfalls(diagnosed, open)?;
    let numbers_for = |finding: &Finding| {
        (0..waterfalls.len()).filter(|at| std::ptr::eq(waterfalls[*at].0, finding)).collect()
    };
    let report = &diagnosed.report;
    let notices = report.notices.iter().take(LINES_SHOWN).map(|notice| &notice.text);
    let (threads, threads_cut) = text::threads::table(report).unzip();
    let subject = Some(&*report.capture.subject).filter(|it| !it.is_empty()).unwrap_or("A job");
    let mut parts = report.cluster.as_deref().map(text::cluster::parts).unwrap_or_default();
    // A terminal is read from its end, and a page from its top.
    parts.reverse();
    super::document(json!({
        "kind": "cluster",
        "title": format!("{subject} on {}", report.capture.host),
        "headline": text::headline(report),
        "summary": Vec::from_iter(text::time_division(report)),
        "notices": notices.collect::<Vec<_>>(),
        "diagnosis": findings::diagnosis(diagnosed, numbers_for),
        "scenes": Vec::from_iter(waterfalls.iter().map(|(_, scene)| scene)),
        "ranks": ranks::of(report),
        "parts": parts,
        "hops": hops::figures(diagnosed, &hops::chosen(diagnosed), &Detail::default()),
        "threads": threads,
        "threads_cut": threads_cut.flatten(),
        "calls": text::calls::tables(report),
        "collectives": as_lines(|out| text::collectives::write(out, report))?,
        "capture": capture(report),
    }))
}
