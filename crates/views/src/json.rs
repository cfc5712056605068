//! A report as one JSON object.

use std::io::{self, Write};

use commprobe_diagnosis::{Diagnosed, Finding};
use commprobe_report::{
    CallTotals, Capture, Cluster, Collective, Hop, Notice, Placement, Port, ProxyTime, Rank,
    StepEntry, Thread,
};
use serde::Serialize;

/// The top level of `docs/reference/json.md`.
#[derive(Serialize)]
pub struct Document<'a> {
    schema: u32,
    capture: &'a Capture,
    notices: &'a [Notice],
    proxy_time: Option<&'a ProxyTime>,
    ports: &'a [Port],
    hops: &'a [Hop],
    collectives: &'a [Collective],
    calls: &'a [CallTotals],
    ranks: &'a [Rank],
    threads: &'a [Thread],
    #[serde(skip_serializing_if = "Option::is_none")]
    placement: Option<&'a Placement>,
    slowest_steps: &'a [StepEntry],
    #[serde(skip_serializing_if = "Option::is_none")]
    cluster: Option<&'a Cluster>,
    findings: &'a [Finding],
    verdict: Verdict<'a>,
}

#[derive(Serialize)]
struct Verdict<'a> {
    healthy: Option<bool>,
    text: String,
    tracer_interference_ns: Option<u64>,
    remarks: &'a [String],
}

impl<'a> From<&'a Diagnosed> for Document<'a> {
    fn from(Diagnosed { report, findings, verdict }: &'a Diagnosed) -> Self {
        Self {
            schema: 1,
            capture: &report.capture,
            notices: &report.notices,
            proxy_time: report.proxy_time.as_ref(),
            ports: &report.ports,
            hops: &report.hops,
            collectives: &report.collectives,
            calls: &report.calls,
            ranks: &report.ranks,
            threads: &report.threads,
            placement: report.cluster.is_none().then_some(&report.placement),
            slowest_steps: &report.slowest_steps,
            cluster: report.cluster.as_deref(),
            findings,
            verdict: Verdict {
                healthy: verdict.outcome.is_healthy(),
                text: verdict.outcome.to_string(),
                tracer_interference_ns: verdict.tracer_interference_ns,
                remarks: &verdict.remarks,
            },
        }
    }
}

pub fn write(out: &mut dyn Write, report: &impl Serialize) -> io::Result<()> {
    serde_json::to_writer_pretty(&mut *out, report)?;
    writeln!(out)
}

/// The report with a further key, `steps`, which is streamed because it has no bound.
pub fn write_with_steps(
    out: &mut dyn Write,
    report: &Diagnosed,
    each_step: impl FnOnce(&mut dyn FnMut(StepEntry) -> io::Result<()>) -> io::Result<()>,
) -> io::Result<()> {
    let object = serde_json::to_string_pretty(&Document::from(report))?;
    write!(out, "{},\n  \"steps\": [", object.strip_suffix("\n}").unwrap_or(&object))?;
    let mut separator = "";
    each_step(&mut |step| {
        write!(out, "{}\n    ", std::mem::replace(&mut separator, ","))?;
        Ok(serde_json::to_writer(&mut *out, &step)?)
    })?;
    writeln!(out, "\n  ]\n}}")
}
