//! Aligned columns of inert text.

use std::fmt;

use unicode_width::UnicodeWidthStr;

use super::terminal;
use crate::escape::escape_control;

const GAP: &str = "  ";

#[derive(serde::Serialize)]
pub struct Table {
    /// The first row is the headings.
    rows: Vec<Vec<String>>,
    left_aligned: Vec<bool>,
}

impl Table {
    /// A heading that starts with `<` makes its column left-aligned.
    pub fn new(headings: impl IntoIterator<Item = impl AsRef<str>>) -> Self {
        let (left_aligned, titles) = headings
            .into_iter()
            .map(|heading| {
                let heading = heading.as_ref();
                (
                    heading.starts_with('<'),
                    escape_control(heading.strip_prefix('<').unwrap_or(heading)),
                )
            })
            .unzip();
        Self { rows: vec![titles], left_aligned }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().map(|cell| escape_control(&cell)).collect());
    }

    pub fn unless_empty(self) -> Option<Self> {
        (self.rows.len() > 1).then_some(self)
    }

    /// Columns that do not fit the window go to further tables, each led by the first column.
    fn parts(widths: &[usize], window: usize) -> Vec<Vec<usize>> {
        let mut parts = vec![vec![0]];
        for column in 1..widths.len() {
            let needed =
                |part: &[usize]| part.iter().map(|at| widths[*at] + GAP.len()).sum::<usize>();
            match parts.last_mut() {
                Some(part) if part.len() == 1 || needed(part) + widths[column] <= window => {
                    part.push(column)
                }
                _ => parts.push(vec![0, column]),
            }
        }
        parts
    }
}

impl fmt::Display for Table {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let widest = |column| {
            self.rows
                .iter()
                .filter_map(|row| row.get(column))
                .map(|cell: &String| cell.width())
                .max()
        };
        let widths: Vec<_> = (0..self.left_aligned.len()).filter_map(widest).collect();
        for (index, part) in Self::parts(&widths, terminal::columns()).into_iter().enumerate() {
            if index > 0 {
                writeln!(out)?;
            }
            for row in &self.rows {
                let mut line = String::new();
                for (column, cell) in
                    part.iter().filter_map(|column| Some((*column, row.get(*column)?)))
                {
                    let padding = " ".repeat(widths[column] - cell.width());
                    line.extend(if self.left_aligned[column] {
                        [cell, &padding, GAP]
                    } else {
                        [&padding, cell.as_str(), GAP]
                    });
                }
                writeln!(out, "{}", line.trim_end())?;
            }
        }
        Ok(())
    }
}
