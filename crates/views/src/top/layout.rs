//! Fits inert text to a width, and holds the colours.

use commprobe_text::escape::escape_control;
use commprobe_text::table::Table;
use ratatui::style::{Color, Style};
use ratatui::text::Line;
use unicode_width::{UnicodeWidthChar, UnicodeWidthStr};

use crate::findings::hanging_within;

pub type Lines = Vec<Line<'static>>;

/// The nearest of a terminal's 256 colours to Okabe and Ito's, which colour-blind readers can tell
/// apart. None of them carries a meaning alone.
pub const ORANGE: Color = Color::Indexed(178);
pub const SKY: Color = Color::Indexed(74);
pub const GREEN: Color = Color::Indexed(36);
pub const BLUE: Color = Color::Indexed(25);
pub const VERMILION: Color = Color::Indexed(166);
pub const PURPLE: Color = Color::Indexed(175);

pub const BOLD: Style = Style::new().bold();
pub const FAULT: Style = BOLD.fg(VERMILION);
pub const BARS: [char; 8] = ['▁', '▂', '▃', '▄', '▅', '▆', '▇', '█'];

/// Where `text` must be split for its first part to fit.
fn end_within(text: &str, width: usize) -> usize {
    let mut used = 0;
    let beyond = text.char_indices().find(|(_, c)| {
        used += c.width().unwrap_or(0);
        used > width
    });
    beyond.map_or(text.len(), |(at, _)| at)
}

pub fn clipped(text: &str, width: usize) -> String {
    let text = escape_control(text);
    match text.width() <= width {
        true => text,
        false => format!("{}…", &text[..end_within(&text, width.saturating_sub(1))]),
    }
}

/// Inert lines, with any that is too long carried over.
pub fn folded(text: &str, width: usize) -> Lines {
    let mut lines = Lines::new();
    for mut rest in text.lines() {
        loop {
            let (line, after) = rest.split_at(end_within(rest, width.max(2)));
            lines.push(line.to_owned().into());
            rest = after;
            if rest.is_empty() {
                break;
            }
        }
    }
    lines
}

pub fn wrapped(text: &str, width: usize) -> Lines {
    folded(&hanging_within(width, "", text), width)
}

/// The first of `lines`, ending in a mark if there were more.
pub fn at_most(count: usize, mut lines: Lines, width: usize) -> Lines {
    if lines.len() > count {
        lines.truncate(count);
        if let Some(last) = lines.last_mut() {
            *last = clipped(&format!("{last} …"), width).into();
        }
    }
    lines
}

pub struct Column {
    heading: String,
    cells: Vec<String>,
    /// Where there is too little room, the columns with the least go first.
    need: u8,
}

impl Column {
    /// A heading that starts with `<` makes it left-aligned.
    pub fn of<T>(need: u8, heading: &str, rows: &[T], cell: impl Fn(&T) -> String) -> Self {
        let cells = rows.iter().map(|row| escape_control(&cell(row))).collect();
        Self { heading: heading.to_owned(), cells, need }
    }

    fn width(&self) -> usize {
        let cells = self.cells.iter().map(String::as_str);
        cells.chain([self.heading.trim_start_matches('<')]).map(str::width).max().unwrap_or(0)
    }
}

/// The headings and then the rows, all of one width, which exceeds `width` only with one column.
pub fn table(mut columns: Vec<Column>, width: usize) -> Vec<String> {
    let needed = |all: &[Column]| all.iter().map(|it| it.width() + 2).sum::<usize>().max(2) - 2;
    while columns.len() > 1
        && needed(&columns) > width
        && let Some(least) = (0..columns.len()).min_by_key(|at| columns[*at].need)
    {
        columns.remove(least);
    }
    let mut table = Table::new(columns.iter().map(|column| &column.heading));
    for row in 0..columns.first().map_or(0, |column| column.cells.len()) {
        table.row(columns.iter().filter_map(|column| column.cells.get(row).cloned()));
    }
    let full = needed(&columns);
    let padded = |line: &str| line.to_owned() + &" ".repeat(full.saturating_sub(line.width()));
    table.to_string().lines().map(padded).collect()
}

/// With the headings in bold.
pub fn table_lines(columns: Vec<Column>, width: usize) -> Lines {
    let styles = [BOLD].into_iter().chain(std::iter::repeat(Style::new()));
    table(columns, width).into_iter().zip(styles).map(|(row, it)| Line::styled(row, it)).collect()
}
