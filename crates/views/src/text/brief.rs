//! The default report: the answer, the worst hops, and what limits it, on one screen.

use std::cmp::Reverse;
use std::io::{self, Write};

use commprobe_diagnosis::{Diagnosed, Outcome};
use commprobe_report::{NoticeKind, Report};
use commprobe_text::escape::escape_control;
use commprobe_text::table::Table;
use commprobe_text::terminal;
use commprobe_text::units::{count, counted, or_absent, time};
use commprobe_trace::{Source, State};
use unicode_width::UnicodeWidthStr;

use super::{histograms, placement};
use crate::findings::hanging;
use crate::hop_names::named;
use crate::{answer, hop_order};

const LINES: usize = 30;
const ROWS: usize = 4;
const NOTE_LINES: usize = 6;

pub fn write(out: &mut dyn Write, diagnosed: &Diagnosed) -> io::Result<()> {
    let table = hops(diagnosed).or_else(|| ranks(&diagnosed.report)).unwrap_or_default();
    let footer = footer(&diagnosed.report);
    let mut parts = [Vec::new(), table, notes(diagnosed), footer];
    let length = |parts: &[Vec<String>]| {
        parts.iter().filter(|it| !it.is_empty()).map(|it| it.len() + 1).sum::<usize>()
    };
    parts[0] = answer::lines(diagnosed, LINES.saturating_sub(length(&parts)));
    // The first problem is never cut, so the table gives way.
    if length(&parts) > LINES + 1 {
        parts[1].clear();
    }
    let parts = parts.iter().filter(|lines| !lines.is_empty()).map(|lines| lines.join("\n"));
    writeln!(out, "{}", Vec::from_iter(parts).join("\n\n"))
}

fn lines_of(table: &Table, caption: &str) -> Vec<String> {
    (table.to_string() + &hanging("", caption)).lines().map(String::from).collect()
}

fn hops(diagnosed: &Diagnosed) -> Option<Vec<String>> {
    let all = &diagnosed.report.hops;
    let timed = hop_order::worst_first(diagnosed).into_iter().map(|place| &all[place]);
    let hops = named(&Vec::from_iter(timed.filter(|hop| hop.steps > 0).take(ROWS)));
    let table_with = |histograms: Option<&(String, Vec<String>)>| {
        let headings = ["<hop", "<path", "steps", "α p50", "α p99", "α max"].map(String::from);
        let mut table =
            Table::new(headings.into_iter().chain(histograms.map(|it| format!("<{}", it.0))));
        for (at, (name, hop)) in hops.iter().enumerate() {
            let tails = [hop.alpha_ns.p50, hop.alpha_ns.p99, hop.alpha_ns.max]
                .map(|ns| or_absent(ns, time));
            let cells =
                [name.clone(), placement::path(hop), count(hop.steps)].into_iter().chain(tails);
            table.row(cells.chain(histograms.map(|it| it.1[at].clone())));
        }
        table.unless_empty()
    };
    let taken = table_with(None)?.to_string().lines().map(str::width).max()? + 2;
    let room = terminal::prose_columns().saturating_sub(taken);
    let table = table_with(histograms::lines(hops.iter().map(|(_, hop)| *hop), room).as_ref())?;
    let of = (hops.len() < all.len())
        .then(|| format!(" Shown: {} of {}.", hops.len(), counted(all.len() as u64, "hop")));
    let terms = "A step is one transfer, and α its delay apart from size and queueing.";
    Some(lines_of(&table, &format!("{terms}{}", of.unwrap_or_default())))
}

/// For a job whose steps are not seen.
fn ranks(report: &Report) -> Option<Vec<String>> {
    let mut ranks = Vec::from_iter(report.ranks.iter().filter(|rank| rank.waited_ns.is_some()));
    ranks.sort_by_key(|rank| Reverse(rank.late_ns));
    let mut table = Table::new(["<rank", "calls", "iteration", "waited", "kept others waiting"]);
    for rank in ranks.iter().take(ROWS) {
        let name = rank.rank.map_or_else(|| format!("pid {}", rank.pid), |rank| rank.to_string());
        let times = [rank.iteration_ns, rank.waited_ns, rank.late_ns].map(|ns| or_absent(ns, time));
        table.row([name, count(rank.calls)].into_iter().chain(times));
    }
    let of = (ranks.len() > ROWS)
        .then(|| format!("Shown: {ROWS} of {}.", counted(ranks.len() as u64, "rank")));
    Some(lines_of(&table.unless_empty()?, &of.unwrap_or_default()))
}

/// Only what could have changed the answer, or limits the figures shown.
fn notes(Diagnosed { report, findings, verdict }: &Diagnosed) -> Vec<String> {
    use NoticeKind::*;
    let cannot_tell = matches!(verdict.outcome, Outcome::CannotTell { .. });
    let matters = |kind: NoticeKind| match kind {
        NoNetworkHop | HiddenCollectives | SampledCalls | Unpaired | UnknownClock => cannot_tell,
        // A finding tells of it.
        CompletionError => false,
        _ => true,
    };
    let is_blind = !findings.is_empty() && !report.capture.sees_scheduler();
    let blind = is_blind.then(|| "The scheduler was not seen, so a rank that only lacked a CPU may look late. Trace as root to tell.".to_owned());
    let lacking = report.capture.sources.iter().filter_map(|source| match source.state {
        State::Failed if !verdict.unseen.is_empty() => Some((source, "failed")),
        State::Off if cannot_tell && source.name == Source::SCHED => Some((source, "was off")),
        _ => None,
    });
    let notices = report
        .notices
        .iter()
        .filter(|notice| matters(notice.kind))
        .map(|notice| notice.text.clone());
    let all =
        (blind.into_iter())
            .chain(lacking.map(|(source, how)| {
                format!("The source {} {how}: {}", source.name, source.detail)
            }))
            .chain(notices)
            .chain(verdict.remarks.iter().cloned());
    let (mut lines, mut left_out) = (Vec::new(), 0);
    for note in all.map(|text| hanging("", &text)) {
        match lines.len() + note.lines().count() < NOTE_LINES {
            true => lines.extend(note.lines().map(String::from)),
            false => left_out += 1,
        }
    }
    lines.extend(
        (left_out > 0).then(|| format!("--details has {}.", counted(left_out, "more note"))),
    );
    lines
}

fn footer(report: &Report) -> Vec<String> {
    let line = escape_control(&super::facts(report, false)) + " · --details for more";
    terminal::fitted_within(terminal::prose_columns(), &line).lines().map(String::from).collect()
}
