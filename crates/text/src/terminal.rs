//! The window that a command's result is shown in. Output to a pipe or a file knows no window.

use std::io::{self, IsTerminal};
use std::os::fd::AsFd;
use std::sync::OnceLock;

use unicode_width::UnicodeWidthStr;

/// Longer lines of prose are hard to read, however wide the window.
const PROSE_COLUMNS: usize = 100;
const NARROWEST: usize = 40;

static WINDOW: OnceLock<Option<Window>> = OnceLock::new();

#[derive(Clone, Copy)]
struct Window {
    columns: Option<usize>,
    has_styles: bool,
}

impl Window {
    fn of(stream: impl AsFd + IsTerminal) -> Option<Self> {
        let is_plain = std::env::var_os("NO_COLOR").is_some_and(|value| !value.is_empty());
        stream.is_terminal().then(|| Self {
            columns: terminal_size::terminal_size_of(stream).map(|(width, _)| width.0.into()),
            has_styles: !is_plain && !is_dumb(),
        })
    }

    fn get() -> Option<Self> {
        *WINDOW.get_or_init(|| Self::of(io::stdout()))
    }
}

pub fn is_dumb() -> bool {
    std::env::var_os("TERM").is_some_and(|name| name == "dumb")
}

/// For a command whose standard output belongs to a job. It must come before any output.
pub fn show_on_standard_error() {
    let _ = WINDOW.set(Window::of(io::stderr()));
}

pub fn columns() -> usize {
    Window::get().and_then(|window| window.columns).map_or(usize::MAX, |width| width.max(NARROWEST))
}

pub fn prose_columns() -> usize {
    columns().min(PROSE_COLUMNS)
}

/// A line that is not prose is broken only if the window is too narrow for it, between its parts.
pub fn fitted(line: &str) -> String {
    fitted_within(columns(), line)
}

pub fn fitted_within(columns: usize, line: &str) -> String {
    let mut lines: Vec<String> = Vec::new();
    for part in line.split_inclusive("· ") {
        match lines.last_mut() {
            Some(line) if line.width() + part.trim_end().width() <= columns => line.push_str(part),
            _ => lines.push(part.to_owned()),
        }
    }
    lines.iter().map(|line| line.trim_end()).collect::<Vec<_>>().join("\n")
}

pub fn has_styles() -> bool {
    Window::get().is_some_and(|window| window.has_styles)
}

pub fn bold(text: &str) -> String {
    match has_styles() {
        true => format!("\x1b[1m{text}\x1b[0m"),
        false => text.to_owned(),
    }
}
