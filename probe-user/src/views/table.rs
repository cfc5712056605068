//! Aligned columns of inert text.

use std::fmt;

use unicode_width::UnicodeWidthStr;

use super::inert;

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
                (heading.starts_with('<'), inert(heading.strip_prefix('<').unwrap_or(heading)))
            })
            .unzip();
        Self { rows: vec![titles], left_aligned }
    }

    pub fn row(&mut self, cells: impl IntoIterator<Item = String>) {
        self.rows.push(cells.into_iter().map(|cell| inert(&cell)).collect());
    }

    pub fn unless_empty(self) -> Option<Self> {
        (self.rows.len() > 1).then_some(self)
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
        for row in &self.rows {
            let mut line = String::new();
            for ((cell, width), left) in row.iter().zip(&widths).zip(&self.left_aligned) {
                let padding = " ".repeat(width - cell.width());
                line.extend(if *left {
                    [cell, &padding, "  "]
                } else {
                    [&padding, cell.as_str(), "  "]
                });
            }
            writeln!(out, "{}", line.trim_end())?;
        }
        Ok(())
    }
}
