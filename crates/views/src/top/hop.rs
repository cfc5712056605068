//! One hop's page: its histogram, its phases and its slowest steps.

use commprobe_report::{BUCKETS_PER_DECADE, Bucket, Cause, Hop, Phase, StepEntry};
use commprobe_text::units::{bytes, count, counted, or_absent, percent, rate, time};
use ratatui::style::Style;
use ratatui::text::{Line, Span};

use super::hops::Scale;
use super::layout::{BARS, BOLD, Column, Lines, SKY, clipped, table_lines, wrapped};
use super::phases;
use super::snapshot::Row;
use crate::text::hops::main_parts;
use crate::text::placement;

const HISTOGRAM_ROWS: usize = 5;
const MARGIN: usize = 11;

fn summary(row: &Row, hop: &Hop) -> [String; 2] {
    let some = |steps, how| (steps > 0).then(|| format!("{} {how}", count(steps)));
    let what = [
        Some(row.name.clone()),
        Some(placement::path(hop)).filter(|path| path != commprobe_text::units::ABSENT),
        Some(hop.basis.name().to_owned()),
        Some(counted(hop.steps, "step")),
        hop.bytes_per_second.map(rate),
    ];
    let [p50, p99, max] =
        [hop.alpha_ns.p50, hop.alpha_ns.p99, hop.alpha_ns.max].map(|ns| or_absent(ns, time));
    let tails = [
        Some(format!("α p50 {p50} · p99 {p99} · max {max}")),
        some(hop.estimated_steps, "estimated"),
        some(hop.perturbed_steps, "perturbed by uprobes"),
        hop.bandwidth_bound.then(|| "bandwidth-bound".to_owned()),
    ];
    [&what[..], &tails].map(|parts| parts.iter().flatten().cloned().collect::<Vec<_>>().join(" · "))
}

/// Both axes are logarithmic, so that one slow step in a million shows.
fn histogram(buckets: &[Bucket], width: usize) -> Option<Lines> {
    let per_decade = BUCKETS_PER_DECADE as usize;
    let column = |it: &Bucket| ((it.from_ns.max(1) as f64).log10() * per_decade as f64) as usize;
    let first = buckets.iter().map(column).min()? / per_decade;
    let decades = buckets.iter().map(column).max()? / per_decade + 1 - first;
    let tallest = buckets.iter().map(|bucket| bucket.steps).max()?;
    let mut eighths = vec![0; decades * per_decade];
    for bucket in buckets {
        let share = (bucket.steps as f64).ln() / (tallest.max(2) as f64).ln();
        let height = 1.0 + share * (HISTOGRAM_ROWS * BARS.len() - 1) as f64;
        eighths[column(bucket) - first * per_decade] = height.round() as usize;
    }
    let stretch = (width.saturating_sub(MARGIN + 1) / eighths.len()).clamp(1, 3);
    let rows = (0..HISTOGRAM_ROWS).rev().map(|row| {
        let label = match row {
            0 => "1".to_owned(),
            _ if row == HISTOGRAM_ROWS - 1 => count(tallest.max(2)),
            _ => String::new(),
        };
        let cell = |height: &usize| match height.saturating_sub(row * BARS.len()) {
            0 => ' ',
            part => BARS[part.min(BARS.len()) - 1],
        };
        let bars: String = eighths.iter().flat_map(|it| vec![cell(it); stretch]).collect();
        Line::from(vec![
            format!("{label:>MARGIN$} ").into(),
            Span::styled(bars, Style::new().fg(SKY)),
        ])
    });
    let tick = |decade: usize| {
        let unit = (decade / 3).min(3);
        let text =
            format!("|{} {}", 10u64.pow((decade - unit * 3) as u32), ["ns", "µs", "ms", "s"][unit]);
        format!("{text:<0$}", per_decade * stretch)
    };
    let axis: String = (first..first + decades).map(tick).collect();
    let title = Line::styled("α histogram: steps, on log scales", BOLD);
    Some([title].into_iter().chain(rows).chain([format!("{:MARGIN$} {axis}", "").into()]).collect())
}

fn splits(hop: &Hop, width: usize) -> Lines {
    let alpha = &hop.alpha_ns;
    let share = |ns| percent(ns, alpha.total.unwrap_or(0));
    let mut lines = vec![Line::styled("by phase ", BOLD)];
    for (phase, ns) in &alpha.phases {
        let text =
            Span::styled(format!(" {} {}  ", phase.name(), share(*ns)), Style::new().not_bold());
        if lines.last().is_some_and(|line| line.width() + text.width() > width) {
            lines.push(" ".repeat("by phase ".len()).into());
        }
        lines
            .last_mut()
            .into_iter()
            .for_each(|line| line.extend([phases::swatch(*phase, 1), text.clone()]));
    }
    let mut causes: Vec<_> = alpha.causes.iter().flatten().filter(|(_, ns)| **ns > 0).collect();
    causes.sort_by_key(|(_, ns)| std::cmp::Reverse(**ns));
    let causes = causes.iter().map(|(cause, ns)| format!("{} {}", cause.name(), share(**ns)));
    if let Some(causes) = causes.reduce(|all, one| all + ", " + &one) {
        let causes = clipped(&causes, width.saturating_sub("by cause ".len()));
        lines.push(vec![Span::styled("by cause ", BOLD), causes.into()].into());
    }
    lines
}

fn slowest(steps: &[StepEntry], width: usize) -> Lines {
    let foremost = |parts: String| parts.split(", ").next().unwrap_or_default().to_owned();
    let parts = |all: String| if width < 110 { foremost(all) } else { all };
    let columns = vec![
        Column::of(5, "slowest", steps, |step| {
            let mark = if step.estimated { "~" } else { "" };
            format!("{mark}{}", or_absent(step.alpha_ns, time))
        }),
        Column::of(1, "at", steps, |step| {
            or_absent(step.start_ns, |ns| format!("{:.6} s", ns as f64 / 1e9))
        }),
        Column::of(0, "size", steps, |step| or_absent(step.bytes, bytes)),
        Column::of(4, "<phases", steps, |step| parts(main_parts(step.phases.iter(), Phase::name))),
        Column::of(3, "<causes", steps, |step| {
            or_absent(step.causes.as_ref(), |causes| parts(main_parts(causes.iter(), Cause::name)))
        }),
        Column::of(2, "<taken by", steps, |step| {
            or_absent(step.culprit.as_ref(), |name| clipped(name, 24))
        }),
    ];
    table_lines(columns, width)
}

pub fn lines(row: &Row, hop: &Hop, width: usize) -> Lines {
    let [what, tails] = summary(row, hop);
    let mut lines = vec![Line::styled(clipped(&what, width), BOLD)];
    lines.extend(wrapped(&tails, width));
    let trend = &row.history.trend;
    if let Some(highest) = trend.iter().flatten().max() {
        let cells = trend.len().min(width.saturating_sub(28));
        let bars = Scale::of([&trend[..]].into_iter()).sparkline(trend, cells);
        let text = format!("{bars} up to {}", time(*highest));
        lines.push(vec![Span::styled("p99 trend ", BOLD), text.into()].into());
    }
    lines.extend(splits(hop, width));
    let unseen = || wrapped("No completion of this hop was seen, so it has no histogram.", width);
    lines.push(Line::default());
    lines.extend(histogram(&hop.alpha_ns.histogram, width).unwrap_or_else(unseen));
    if !row.history.slowest.is_empty() {
        lines.push(Line::default());
        lines.extend(slowest(&row.history.slowest, width));
    }
    lines
}
