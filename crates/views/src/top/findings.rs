//! The verdict at the top of the screen, and the page of all findings.

use commprobe_diagnosis::{Finding, Outcome, Problem, Severity};
use commprobe_report::{NoticeKind, Report};
use commprobe_text::units::{counted, time};
use commprobe_trace::State;
use ratatui::style::Color;
use ratatui::text::{Line, Span};

use super::layout::{BOLD, Lines, ORANGE, SKY, VERMILION, at_most, clipped, folded, wrapped};
use super::snapshot::Snapshot;
use crate::{findings, text};

const SILENT_NS: u64 = 1_000_000_000;
const MAX_EARLIER: usize = 16;

/// When each finding was last seen, so that one that has passed is not missed.
#[derive(Default)]
pub struct History(Vec<(Finding, u64)>);

impl History {
    pub fn add(&mut self, snapshot: &Snapshot) {
        let current = snapshot.diagnosed.findings.iter().filter(|it| it.severity > Severity::Info);
        self.0.retain(|(old, _)| !current.clone().any(|new| old.identity() == new.identity()));
        self.0.splice(..0, current.map(|finding| (finding.clone(), snapshot.elapsed_ns)));
        self.0.truncate(MAX_EARLIER);
    }

    /// Those that the snapshot no longer has, and how long before it they were seen.
    fn passed(&self, snapshot: &Snapshot) -> impl Iterator<Item = (&Finding, String)> {
        let current = &snapshot.diagnosed.findings;
        let gone = self
            .0
            .iter()
            .filter(|(old, _)| !current.iter().any(|new| old.identity() == new.identity()));
        // Until then, the snapshot has seen all that the earlier ones did, and knows better.
        let has_moved_on = snapshot.elapsed_ns > snapshot.report().capture.duration_ns;
        gone.filter(move |_| has_moved_on)
            .filter_map(|(old, at)| Some((old, time(snapshot.elapsed_ns.checked_sub(*at)?))))
    }
}

fn headed(label: &str, colour: Color, text: &str, width: usize) -> Line<'static> {
    let label = Span::styled(format!(" {label} "), BOLD.fg(colour).reversed());
    let text = clipped(&format!(" {text}"), width.saturating_sub(label.width()));
    vec![label, Span::styled(text, BOLD)].into()
}

fn headline(problem: &Problem, width: usize) -> Line<'static> {
    let colour = match problem.worst.severity {
        Severity::Critical => VERMILION,
        Severity::Warning => ORANGE,
        Severity::Info => SKY,
    };
    headed(&problem.worst.cause.to_string(), colour, &problem.headline(), width)
}

/// For how long no transfer has been seen. Between uprobe windows, none can be.
pub fn silence(report: &Report) -> Option<String> {
    let last = report.evidence.members.values().filter_map(|member| member.last_transfer).max()?;
    let ns = report.capture.duration_ns.saturating_sub(last);
    (ns >= SILENT_NS && report.capture.windows.is_none())
        .then(|| format!("No transfer for {}. The hops' figures are from before.", time(ns)))
}

/// What limits the figures, the weightiest first.
pub fn limits(report: &Report) -> impl Iterator<Item = String> {
    let failed = report.capture.sources.iter().filter(|source| source.state == State::Failed);
    // Every cut hides the collectives that were under way.
    let notices =
        report.notices.iter().filter(|notice| notice.kind != NoticeKind::HiddenCollectives);
    (notices.map(|notice| notice.text.clone()))
        .chain(failed.map(|source| format!("{} failed: {}", source.name, source.detail)))
}

fn others_line(others: &[Problem], width: usize) -> Option<Line<'static>> {
    let names = others.iter().map(|Problem { worst, .. }| match worst.rank {
        Some(rank) => format!("{} (rank {rank})", worst.cause),
        None => worst.cause.to_string(),
    });
    let text = format!("Also: {}", names.reduce(|all, one| all + ", " + &one)?);
    Some(Line::styled(clipped(&text, width), BOLD))
}

/// The worst finding and its fix, or the verdict, in up to `height` lines.
pub fn banner(snapshot: &Snapshot, history: &History, width: usize, height: usize) -> Lines {
    let (diagnosed, report) = (&snapshot.diagnosed, snapshot.report());
    let mut silence = silence(report);
    let is_explained = diagnosed.findings.iter().any(|it| it.cause.is_standstill());
    let unexplained = silence.take_if(|_| !is_explained);
    let mut lines = Vec::from_iter(unexplained.map(|text| headed("SILENT", ORANGE, &text, width)));
    match (diagnosed.problems().split_first(), &diagnosed.verdict.outcome) {
        (Some((first, others)), _) => {
            let steps = first.worst.fix.0.iter().take(1);
            let fix = Vec::from_iter(steps.flat_map(|step| findings::step_lines(width, "", step)));
            let fix = at_most(2, folded(&fix.join("\n"), width), width);
            let others = Vec::from_iter(others_line(others, width));
            let room = height.saturating_sub(lines.len() + 2 + fix.len() + others.len()).max(1);
            let evidence = at_most(room, wrapped(&first.explanation(), width), width);
            lines.extend([vec![headline(first, width)], evidence, fix, others].concat());
        }
        _ if !lines.is_empty() => {}
        (None, Outcome::Healthy { why }) => lines.push(headed("HEALTHY", SKY, why, width)),
        (None, _) => {
            let all = wrapped(&diagnosed.verdict.outcome.to_string(), width);
            lines.extend(all.into_iter().map(|line| line.style(BOLD)));
        }
    }
    let earlier = history.passed(snapshot).next().map(|(Finding { cause, severity, .. }, ago)| {
        format!("Earlier: {cause} ({severity}), last seen {ago} ago. f shows it.")
    });
    let remarks = diagnosed.verdict.remarks.iter().cloned();
    let asides = silence.into_iter().chain(earlier).chain(limits(report)).chain(remarks);
    let asides = asides.flat_map(|text| wrapped(&text, width)).collect();
    lines.extend(at_most(height.saturating_sub(lines.len()), asides, width));
    lines.truncate(height);
    lines
}

fn in_full(all: &[Finding], width: usize) -> Lines {
    let each = findings::each_within(width, all).flat_map(|(head, rest)| {
        let head = folded(&head, width).into_iter().map(|line| line.style(BOLD));
        [Line::default()].into_iter().chain(head).chain(folded(&rest.join("\n"), width))
    });
    each.collect()
}

pub fn page(snapshot: &Snapshot, history: &History, width: usize) -> Lines {
    let (diagnosed, report) = (&snapshot.diagnosed, snapshot.report());
    let mut lines = wrapped(&diagnosed.verdict.outcome.to_string(), width);
    lines.extend(in_full(&diagnosed.findings, width));
    let paragraph = |text: String| [Line::default()].into_iter().chain(wrapped(&text, width));
    let passed: Vec<_> = history.passed(snapshot).collect();
    if !passed.is_empty() {
        let title = format!("{} that passed:", counted(passed.len() as u64, "finding"));
        lines.extend([Line::default(), Line::styled(title, BOLD)]);
    }
    for (old, ago) in passed {
        let text = format!("{ago} ago, {} ({}): {}", old.cause, old.severity, old.evidence);
        lines.extend(paragraph(text));
    }
    let about = [Some(text::headline(report)), text::time_division(report)];
    let remarks = diagnosed.verdict.remarks.iter().cloned();
    let notes = silence(report).into_iter().chain(remarks).chain(limits(report));
    lines.extend(notes.chain(about.into_iter().flatten()).flat_map(paragraph));
    lines.extend([Line::default(), Line::styled("Sources that are off", BOLD)]);
    for source in report.capture.sources.iter().filter(|source| source.state == State::Off) {
        lines.extend(wrapped(&format!("{}: {}", source.name, source.detail), width));
    }
    lines
}
