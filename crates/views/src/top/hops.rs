//! The table of hops.

use std::ops::Range;

use commprobe_report::Hop;
use commprobe_text::units::{count, or_absent, percent, rate, time};
use ratatui::style::Style;
use ratatui::text::{Line, Span};
use unicode_width::UnicodeWidthStr;

use super::layout::{BARS, BOLD, Column, FAULT, Lines, clipped, table};
use super::phases;
use super::snapshot::{Order, Row, worst_cause};
use crate::text::placement;

const NARROWEST_BAR: usize = 12;
const WIDEST_BAR: usize = 24;
/// A trend's lowest and highest bars are at least this factor apart, so that noise lies flat.
const LEAST_RANGE: f64 = 30.0;

/// The values that a trend's bars stand for, on a log scale.
pub struct Scale(f64, f64);

impl Scale {
    pub fn of<'a>(trends: impl Iterator<Item = &'a [Option<u64>]>) -> Self {
        let values = trends.flatten().flatten().map(|ns| (*ns).max(1) as f64);
        let (low, high) =
            values.fold((f64::MAX, 1f64), |(low, high), ns| (low.min(ns), high.max(ns)));
        Self(low, high.max(low * LEAST_RANGE))
    }

    pub fn sparkline(&self, trend: &[Option<u64>], cells: usize) -> String {
        let bar = |ns: u64| {
            let height = (ns.max(1) as f64 / self.0).ln() / (self.1 / self.0).ln();
            BARS[((height * BARS.len() as f64) as usize).min(BARS.len() - 1)]
        };
        let bars: String = latest(trend, cells).iter().map(|ns| ns.map_or('·', bar)).collect();
        format!("{bars:>cells$}")
    }
}

fn latest(trend: &[Option<u64>], count: usize) -> &[Option<u64>] {
    &trend[trend.len().saturating_sub(count)..]
}

fn lost_to(hop: &Hop) -> String {
    let share = |ns| percent(ns, hop.alpha_ns.total.unwrap_or(0));
    or_absent(worst_cause(hop), |(cause, ns)| format!("{} {}", cause.name(), share(ns)))
}

fn columns(hops: &[(&Row, &Hop)], order: Order, width: usize) -> Vec<Column> {
    let trend_cells = (width / 10).clamp(8, 30);
    let scale = Scale::of(hops.iter().map(|(row, _)| latest(&row.history.trend, trend_cells)));
    let sortable = |by, need, title: &str, cell: fn(&Hop) -> String| match by == order {
        true => Column::of(8, &format!("{title}▼"), hops, |(_, hop)| cell(hop)),
        false => Column::of(need, title, hops, |(_, hop)| cell(hop)),
    };
    let name = |(row, _): &(&Row, &Hop)| {
        clipped(&row.name, (width * 3 / 10).max(8)) + if row.is_cited { " ◀" } else { "" }
    };
    vec![
        Column::of(9, if order == Order::Rank { "<hop▲" } else { "<hop" }, hops, name),
        Column::of(2, "<path", hops, |(_, hop)| clipped(&placement::path(hop), 20)),
        Column::of(0, "<basis", hops, |(_, hop)| hop.basis.name().to_owned()),
        sortable(Order::Steps, 3, "steps", |hop| count(hop.steps)),
        Column::of(1, "throughput", hops, |(_, hop)| or_absent(hop.bytes_per_second, rate)),
        sortable(Order::P50, 5, "α p50", |hop| or_absent(hop.alpha_ns.p50, time)),
        sortable(Order::P99, 7, "α p99", |hop| or_absent(hop.alpha_ns.p99, time)),
        sortable(Order::Max, 4, "α max", |hop| or_absent(hop.alpha_ns.max, time)),
        Column::of(4, "<α lost to", hops, |(_, hop)| lost_to(hop)),
        Column::of(6, "p99 trend", hops, |(row, _)| {
            scale.sparkline(&row.history.trend, trend_cells)
        }),
    ]
}

/// The headings, the rows in `shown`, and the legend. `chosen` counts among all rows.
pub fn lines(
    all: &[(&Row, &Hop)],
    order: Order,
    shown: Range<usize>,
    chosen: Option<usize>,
    width: usize,
) -> Lines {
    let hops = all.get(shown.clone()).unwrap_or_default();
    let texts = table(columns(hops, order, width), width.saturating_sub(NARROWEST_BAR + 3));
    let Some((headings, texts)) = texts.split_first() else { return Lines::new() };
    let bar_cells = width.saturating_sub(headings.width() + 3).min(WIDEST_BAR);
    let mut lines = vec![Line::styled(format!(" {headings}  α by phase"), BOLD)];
    for ((text, (row, hop)), place) in texts.iter().zip(hops).zip(shown.clone()) {
        let style = if row.is_cited { FAULT } else { Style::new() };
        let (cursor, style) =
            if chosen == Some(place) { ('›', style.reversed()) } else { (' ', style) };
        let start = [Span::styled(format!("{cursor}{text}"), style), "  ".into()];
        lines.push(start.into_iter().chain(phases::bar(&hop.alpha_ns.phases, bar_cells)).collect());
    }
    let place = match hops.len() < all.len() {
        true => format!(" {}–{} of {}  ", shown.start + 1, shown.end, count(all.len() as u64)),
        false => " ".to_owned(),
    };
    let legend =
        phases::legend(|phase| hops.iter().any(|(_, hop)| hop.alpha_ns.phases.contains_key(phase)));
    lines.push([Span::styled(place, BOLD)].into_iter().chain(legend).collect());
    lines
}
