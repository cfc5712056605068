//! A row of text for each step.

use std::fmt::Write as _;
use std::io::{self, Write};

use commprobe_analysis::replay::TimedStep;
use commprobe_report::Report;
use commprobe_text::escape::escape_control;

use super::columns::{self, Column, Value};
use super::{Exporter, Source};

pub struct Table<'a> {
    writer: csv::Writer<&'a mut dyn Write>,
    columns: Vec<Column>,
    cell: String,
    rows: u64,
}

impl<'a> Table<'a> {
    pub fn new(out: &'a mut dyn Write) -> io::Result<Self> {
        let (mut writer, columns) = (csv::Writer::from_writer(out), columns::all());
        writer.write_record(columns.iter().map(|column| &column.name)).map_err(unwrapped)?;
        Ok(Self { writer, columns, cell: String::new(), rows: 0 })
    }

    fn add_row(&mut self, source: &Source, step: &TimedStep) -> csv::Result<()> {
        let cell = &mut self.cell;
        for column in &self.columns {
            cell.clear();
            let _ = match &column.value {
                Value::Text(read) => read(source, step).map(|text| write_text(cell, text)),
                Value::Number(read) => read(source, step).map(|number| write!(cell, "{number}")),
                Value::Flag(read) => Some(write!(cell, "{}", read(step))),
            };
            self.writer.write_field(&*cell)?;
        }
        self.rows += 1;
        self.writer.write_record(None::<&str>)
    }
}

impl Exporter for Table<'_> {
    fn add(&mut self, source: &Source) -> io::Result<Report> {
        source.each_step(|step| self.add_row(source, step).map_err(unwrapped))
    }

    fn finish(mut self) -> io::Result<u64> {
        self.writer.flush().map(|()| self.rows)
    }
}

/// An apostrophe keeps a spreadsheet from running a name as a formula.
fn write_text(cell: &mut String, text: &str) -> std::fmt::Result {
    if text.trim_start().starts_with(['=', '+', '-', '@']) {
        cell.push('\'');
    }
    if text.bytes().all(|byte| byte.is_ascii_graphic()) {
        cell.write_str(text)
    } else {
        cell.write_str(&escape_control(text))
    }
}

/// Keeps the kind of an I/O error, so that a closed pipe is still known as one.
fn unwrapped(error: csv::Error) -> io::Error {
    match error.kind() {
        csv::ErrorKind::Io(cause) => io::Error::new(cause.kind(), error),
        _ => io::Error::other(error),
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn no_name_starts_a_formula() {
        let cells = ["=1", "+1", "-1", "@a", " =1", "\tx", "\r=1", "a=1", "7"].map(|name| {
            let mut cell = String::new();
            super::write_text(&mut cell, name).unwrap();
            cell
        });
        assert_eq!(cells, ["'=1", "'+1", "'-1", "'@a", "' =1", "\\tx", "'\\r=1", "a=1", "7"]);
    }
}
