//! A stacked bar of α's phases. Each has a texture as well as a colour.

use std::collections::BTreeMap;

use commprobe_report::Phase;
use ratatui::style::{Color, Style};
use ratatui::text::Span;

use super::layout::{BLUE, GREEN, ORANGE, PURPLE, SKY, VERMILION};

fn look(phase: Phase) -> (&'static str, Color) {
    match phase {
        Phase::Pickup => ("░", SKY),
        Phase::Doorbell => ("▒", GREEN),
        Phase::Flight => ("█", BLUE),
        Phase::Poll => ("▓", ORANGE),
        Phase::Flush => ("=", VERMILION),
        Phase::Handoff => ("#", PURPLE),
    }
}

pub fn swatch(phase: Phase, cells: usize) -> Span<'static> {
    let (texture, colour) = look(phase);
    Span::styled(texture.repeat(cells), Style::new().fg(colour))
}

/// Each phase's share of `cells`. It is empty if no phase was seen.
pub fn bar(phases: &BTreeMap<Phase, u64>, cells: usize) -> Vec<Span<'static>> {
    let total: f64 = phases.values().map(|ns| *ns as f64).sum();
    let (mut sum, mut drawn) = (0.0, 0);
    let parts = phases.iter().map(|(phase, ns)| {
        sum += *ns as f64;
        let end = (sum / total.max(1.0) * cells as f64).round() as usize;
        swatch(*phase, end.saturating_sub(std::mem::replace(&mut drawn, end)))
    });
    parts.collect()
}

pub fn legend(is_seen: impl Fn(&Phase) -> bool) -> Vec<Span<'static>> {
    let entry = |phase: Phase| [swatch(phase, 1), format!(" {}  ", phase.name()).into()];
    Phase::ALL.into_iter().filter(is_seen).flat_map(entry).collect()
}
