//! What `doctor` prints: what it read, its findings, what it could not check, and the sources.

use std::collections::BTreeSet;
use std::io::{self, Write};

use commprobe_diagnosis::configuration::{Diagnosis, Machine};
use commprobe_diagnosis::{FindingKind, Severity};
use commprobe_formats::nccl_log::Log;
use commprobe_text::units::{count, counted, listed};
use commprobe_trace::{Source, State};
use serde::Serialize;

use super::findings::{self, hanging};

#[derive(Serialize)]
pub struct Examination {
    schema: u32,
    #[serde(flatten)]
    pub diagnosis: Diagnosis,
    /// Empty unless the host is the one that commprobe runs on.
    sources: Vec<Source>,
    host: Option<HostSummary>,
    log: Option<Log>,
}

#[derive(Serialize)]
struct HostSummary {
    name: Option<String>,
    numa_nodes: Option<usize>,
    gpus: Option<usize>,
    nics: Option<usize>,
    /// The processes that were taken for ranks.
    pids: Vec<u32>,
}

impl Examination {
    pub fn new(
        diagnosis: Diagnosis,
        machine: Option<&Machine>,
        log: Option<Log>,
        sources: Vec<Source>,
    ) -> Self {
        let host = machine.map(|Machine { topology, ranks, .. }| {
            let known = |count| topology.unidentified.is_empty().then_some(count);
            HostSummary {
                name: topology.host.clone(),
                numa_nodes: Some(topology.nodes.len()).filter(|nodes| *nodes > 0),
                gpus: known(topology.gpus.len()),
                nics: known(topology.nics.len()),
                pids: ranks.iter().filter_map(|rank| rank.pid).collect(),
            }
        });
        Self { schema: 1, diagnosis, sources, host, log }
    }

    pub fn write_text(&self, out: &mut dyn Write) -> io::Result<()> {
        let headlines = self.host.iter().map(host_line).chain(self.log.iter().flat_map(log_lines));
        for line in headlines.chain([self.verdict()]) {
            writeln!(out, "{}", hanging("", &line))?;
        }
        findings::write(out, &self.diagnosis.findings)?;
        if !self.diagnosis.not_checked.is_empty() {
            writeln!(out, "\nNot checked:")?;
        }
        for entry in &self.diagnosis.not_checked {
            let causes: Vec<_> = entry.causes.iter().map(FindingKind::to_string).collect();
            let how =
                entry.how.as_ref().map(|how| format!(" To check, {how}.")).unwrap_or_default();
            writeln!(
                out,
                "{}",
                hanging("- ", &format!("{}: {}.{how}", causes.join(", "), entry.why))
            )?;
        }
        self.write_sources(out)
    }

    fn verdict(&self) -> String {
        let Diagnosis { findings, ignored, .. } = &self.diagnosis;
        let tallies = [Severity::Critical, Severity::Warning, Severity::Info].map(|severity| {
            let alike = findings.iter().filter(|finding| finding.severity == severity).count();
            (alike > 0).then(|| format!("{alike} {severity}"))
        });
        let verdict = match findings.len() as u64 {
            0 => "No findings".to_owned(),
            all => format!("{}: {}", counted(all, "finding"), joined(tallies, ", ")),
        };
        joined(
            [Some(verdict), (!ignored.is_empty()).then(|| format!("{} ignored", ignored.len()))],
            " · ",
        )
    }

    fn write_sources(&self, out: &mut dyn Write) -> io::Result<()> {
        if !self.sources.is_empty() {
            writeln!(out, "\nSources that a trace would have:")?;
        }
        for alike in self.sources.chunk_by(|a, b| (a.state, &a.detail) == (b.state, &b.detail)) {
            let names: Vec<_> = alike.iter().map(|source| source.name.as_str()).collect();
            let margin = match alike[0].state {
                State::On => "  on      ",
                State::Off => "  off     ",
                State::Failed => "  failed  ",
            };
            writeln!(
                out,
                "{}",
                hanging(margin, &format!("{}: {}", names.join(", "), alike[0].detail))
            )?;
        }
        Ok(())
    }
}

fn joined(parts: impl IntoIterator<Item = Option<String>>, separator: &str) -> String {
    parts.into_iter().flatten().collect::<Vec<_>>().join(separator)
}

fn host_line(host: &HostSummary) -> String {
    let of = |number: Option<usize>, noun| number.map(|number| counted(number as u64, noun));
    let ranks = Some(host.pids.len()).filter(|ranks| *ranks > 0);
    joined(
        [
            host.name.clone(),
            of(host.numa_nodes, "NUMA node"),
            of(host.gpus, "GPU"),
            of(host.nics, "NIC"),
            of(ranks, "rank"),
        ],
        " · ",
    )
}

fn log_lines(log: &Log) -> impl Iterator<Item = String> {
    let named = |label, names: &BTreeSet<String>| {
        (!names.is_empty())
            .then(|| format!("{label} {}", joined(names.iter().cloned().map(Some), ", ")))
    };
    let some = |number: usize, noun| (number > 0).then(|| counted(number as u64, noun));
    let known_ranks = log.remains.ranks.keys().filter(|it| it.rank.is_some()).count();
    let job = [
        named("NCCL", &log.versions),
        some(log.hosts.len(), "host"),
        (log.processes > 0).then(|| {
            format!(
                "{} process{}",
                count(log.processes as u64),
                if log.processes == 1 { "" } else { "es" }
            )
        }),
        some(log.nranks.map_or(known_ranks, |nranks| nranks as usize), "rank"),
        named("network", &log.networks),
        some(log.dumps, "dump"),
        some(log.remains.ras.len(), "RAS report"),
    ];
    let lines = &log.lines;
    let read = format!(
        "{} · {} via NET, {} with GDRDMA · {} WARN · {} torn",
        counted(lines.info, "INFO line"),
        count(lines.via_net),
        count(lines.gdrdma),
        count(lines.warn),
        count(lines.torn)
    );
    let skipped = (!log.skipped_files.is_empty()).then(|| {
        format!("Skipped, as they hold nothing of a job's: {}", listed(&log.skipped_files))
    });
    let all = [Some(joined(job, " · ")), (lines.info + lines.warn > 0).then_some(read), skipped];
    all.into_iter().flatten().filter(|line| !line.is_empty())
}
