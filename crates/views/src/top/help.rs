//! The help page.

use ratatui::text::Line;

use super::layout::{BOLD, Lines, folded};
use crate::findings::hanging_within;

const KEYS: [(&str, &str); 9] = [
    ("↑ ↓ j k", "Choose a hop, or scroll. PgUp, PgDn, Home and End go further"),
    ("Enter", "Open the hop's histogram and slowest steps"),
    ("f", "All findings with their fixes, and what was not seen"),
    ("t", "All proxy threads"),
    ("s", "Sort the hops by p99, maximum, p50, steps or rank"),
    ("p, space", "Pause the view. The job and the recording go on"),
    ("w", "Save the seconds on the screen as a trace, for commprobe report"),
    ("Esc", "Back to the overview"),
    ("q, Ctrl-C", "Quit"),
];

const TERMS: [(&str, &str); 7] = [
    ("α", "A step's latency, less waiting, the time for its bytes and queueing"),
    ("α lost to", "The cause other than running that took most of the hop's α"),
    ("p99 trend", "A bar for each refresh, on one log scale. · is one without a step"),
    ("α by phase", "Each phase's share of the hop's α"),
    ("stalled", "The share of time in which the thread was runnable and off the CPU"),
    ("◀", "A finding names this hop's steps, or this thread"),
    ("- and ~", "Not seen, and estimated"),
];

pub fn lines(width: usize) -> Lines {
    let section = |title: &'static str, entries: &[(&str, &str)]| -> Lines {
        let entry = |(name, meaning): &(&str, &str)| {
            folded(&hanging_within(width, &format!("{name:12}"), meaning), width)
        };
        [Line::styled(title, BOLD)].into_iter().chain(entries.iter().flat_map(entry)).collect()
    };
    [section("Keys", &KEYS), vec![Line::default()], section("Terms", &TERMS)].concat()
}
