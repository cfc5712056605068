//! What the user is looking at, and how it fills the terminal.

use commprobe_analysis::live::HopKey;
use commprobe_text::units::{counted, time};
use ratatui::Frame;
use ratatui::style::{Color, Style};
use ratatui::text::{Line, Span};
use unicode_width::UnicodeWidthStr;

use super::findings::{self, History};
use super::layout::{BOLD, Lines, clipped, wrapped};
use super::snapshot::{Order, Snapshot, key};
use super::{help, hop, hops, threads};
use crate::text;

#[derive(Clone, Copy, PartialEq)]
pub enum Origin {
    Live,
    Replay,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Page {
    Overview,
    Hop,
    Findings,
    Threads,
    Help,
}

pub struct Screen {
    origin: Origin,
    has_colour: bool,
    history: History,
    pub(super) snapshot: Option<Snapshot>,
    pub(super) page: Page,
    pub(super) order: Order,
    /// Until one is chosen, the cursor stays on the first row.
    pub(super) chosen: Option<HopKey>,
    /// The first line shown of any other page than the overview.
    pub(super) scroll: usize,
    /// How many hops or lines were last drawn.
    pub(super) page_length: usize,
    pub(super) is_paused: bool,
    /// Stays until the next key.
    pub(super) message: Option<String>,
}

impl Screen {
    pub fn new(origin: Origin, has_colour: bool) -> Self {
        Self {
            origin,
            has_colour,
            history: History::default(),
            snapshot: None,
            page: Page::Overview,
            order: Order::P99,
            chosen: None,
            scroll: 0,
            page_length: 1,
            is_paused: false,
            message: None,
        }
    }

    pub fn is_paused(&self) -> bool {
        self.is_paused
    }

    /// Notes a snapshot's findings, whether or not it will be shown.
    pub fn remember(&mut self, snapshot: &Snapshot) {
        self.history.add(snapshot);
    }

    pub fn show(&mut self, snapshot: Snapshot) {
        self.snapshot = Some(snapshot);
    }

    pub fn tell(&mut self, message: String) {
        self.message = Some(message);
    }

    /// The chosen hop's row, if it has one.
    pub(super) fn cursor(&self) -> Option<usize> {
        let chosen = self.chosen.as_ref()?;
        self.snapshot.as_ref()?.hops(self.order).iter().position(|(_, hop)| key(hop) == *chosen)
    }

    pub fn draw(&mut self, frame: &mut Frame) {
        let (area, buffer) = (frame.area(), frame.buffer_mut());
        let (width, height) = (usize::from(area.width), usize::from(area.height));
        let message = self.message.as_ref().map(|message| wrapped(message, width));
        let footer_height = message.as_ref().map_or(1, Vec::len);
        let room = height.saturating_sub(1 + footer_height);
        let (mut body, goes_on) = self.body(width, room);
        body.resize(room, Line::default());
        let footer = match message {
            Some(lines) => lines.into_iter().map(|line| line.style(BOLD)).collect(),
            None => vec![self.footer(goes_on, width)],
        };
        for (line, row) in [vec![self.header(width)], body, footer].concat().iter().zip(area.rows())
        {
            buffer.set_line(row.x, row.y, line, row.width);
        }
        if !self.has_colour {
            buffer.set_style(area, Style::new().fg(Color::Reset));
        }
    }

    fn header(&self, width: usize) -> Line<'static> {
        let state = match (&self.snapshot, self.origin) {
            _ if self.is_paused => "PAUSED",
            (Some(snapshot), _) if snapshot.is_last => "ENDED",
            (_, Origin::Live) => "live",
            (_, Origin::Replay) => "replay",
        };
        let seconds = self.snapshot.as_ref().map_or(0, |it| it.elapsed_ns) as f64 / 1e9;
        let right = format!(" {state} {seconds:.0} s");
        let parts = self.snapshot.iter().map(Snapshot::report).flat_map(|report| {
            let capture = &report.capture;
            [
                Some(clipped(&capture.subject, width / 4)),
                Some(format!("last {}", time(capture.duration_ns))),
                capture.has_losses().then(|| text::losses(capture)),
                Some(counted(report.hops.iter().map(|hop| hop.steps).sum(), "step")),
                capture.overhead_percent.map(|cost| format!("tracer {cost:.1} %")),
                Some(clipped(&capture.host, width / 4)),
            ]
        });
        let room = width.saturating_sub(right.width());
        let mut left = String::new();
        for part in parts.flatten().filter(|part| !part.is_empty()) {
            let longer = if left.is_empty() { part } else { format!("{left} · {part}") };
            left = if longer.width() <= room { longer } else { left };
        }
        let padding = " ".repeat(room.saturating_sub(left.width()));
        vec![(left + &padding).into(), Span::styled(right, BOLD)].into()
    }

    fn footer(&self, goes_on: bool, width: usize) -> Line<'static> {
        let own: &[_] = match self.page {
            Page::Overview => {
                &[("Enter", "hop"), ("f", "findings"), ("t", "threads"), ("s", "sort")]
            }
            _ if goes_on => &[("Esc", "back"), ("↓", "more")],
            _ => &[("Esc", "back")],
        };
        let pause = ("p", if self.is_paused { "resume" } else { "pause" });
        let mut keys = [own, &[pause, ("w", "save"), ("?", "help"), ("q", "quit")]].concat();
        let cells = |(key, action): &(&str, &str)| key.width() + action.width() + 3;
        while keys.len() > 2 && keys.iter().map(cells).sum::<usize>() > width + 2 {
            keys.remove(keys.len() - 3);
        }
        let spans = |(key, action)| [Span::styled(key, BOLD), format!(" {action}  ").into()];
        keys.into_iter().flat_map(spans).collect()
    }

    /// The lines that fit, and whether more follow.
    fn body(&mut self, width: usize, height: usize) -> (Lines, bool) {
        let all = match (self.page, &self.snapshot) {
            (Page::Help, _) => help::lines(width),
            (_, None) => wrapped("Waiting for the first second of the trace.", width),
            (Page::Overview, Some(snapshot)) => {
                let lines;
                (lines, self.page_length) = self.overview(snapshot, width, height);
                return (lines, false);
            }
            (Page::Hop, Some(snapshot)) => {
                match self.cursor().and_then(|at| snapshot.hops(self.order).get(at).copied()) {
                    Some((row, hop)) => hop::lines(row, hop, width),
                    None => wrapped("This hop had no step in the last seconds.", width),
                }
            }
            (Page::Findings, Some(snapshot)) => findings::page(snapshot, &self.history, width),
            (Page::Threads, Some(it)) => threads::lines(&it.diagnosed, usize::MAX, width),
        };
        let last_start = all.len().saturating_sub(height);
        (self.scroll, self.page_length) = (self.scroll.min(last_start), height);
        (all.into_iter().skip(self.scroll).take(height).collect(), self.scroll < last_start)
    }

    /// Its lines, and how many hops they hold.
    fn overview(&self, snapshot: &Snapshot, width: usize, height: usize) -> (Lines, usize) {
        let mut lines = findings::banner(snapshot, &self.history, width, (height / 3).clamp(1, 10));
        let all = snapshot.hops(self.order);
        // Each table has a gap and headings, and the hops have a legend too.
        let room = height.saturating_sub(lines.len() + 2 + if all.is_empty() { 0 } else { 3 });
        let for_threads = threads::listed(&snapshot.diagnosed).len().min(room / 2);
        let hop_rows = (room - for_threads).max(1).min(all.len());
        if let Some(rows) = std::num::NonZero::new(hop_rows) {
            let cursor = self.cursor().unwrap_or(0);
            let first = (cursor - cursor % rows).min(all.len() - hop_rows);
            lines.push(Line::default());
            lines.extend(hops::lines(
                &all,
                self.order,
                first..first + hop_rows,
                Some(cursor),
                width,
            ));
        }
        lines.push(Line::default());
        lines.extend(threads::lines(&snapshot.diagnosed, room.saturating_sub(hop_rows), width));
        (lines, hop_rows)
    }
}
