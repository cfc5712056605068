//! The page of several traces.

use anyhow::Result;
use commprobe_analysis::detail::Detail;
use commprobe_diagnosis::Diagnosed;
use serde_json::json;

use super::report::{LINES_SHOWN, as_lines, capture};
use super::{findings, hops};
use crate::text;

pub fn page(diagnosed: &Diagnosed) -> Result<String> {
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
        "diagnosis": findings::diagnosis(diagnosed, |_| Vec::new()),
        "parts": parts,
        "hops": hops::figures(report, &hops::chosen(report), &Detail::default()),
        "threads": threads,
        "threads_cut": threads_cut.flatten(),
        "calls": text::calls::tables(report),
        "collectives": as_lines(|out| text::collectives::write(out, report))?,
        "capture": capture(report),
    }))
}
