//! A table as text.

use std::borrow::Cow;
use std::io::{self, Write};

use commprobe_report::Report;
use commprobe_text::escape::escape_control;
use csv::ByteRecord;

use super::columns::{Column, Row, Value};
use super::{Exporter, Source};

pub struct Table<'a, R> {
    writer: csv::Writer<&'a mut dyn Write>,
    columns: Vec<Column<R>>,
    row: ByteRecord,
    rows: u64,
}

impl<'a, R: Row> Table<'a, R> {
    pub fn new(out: &'a mut dyn Write) -> io::Result<Self> {
        let (mut writer, columns) = (csv::Writer::from_writer(out), R::columns());
        writer.write_record(columns.iter().map(|column| &column.name)).map_err(unwrapped)?;
        Ok(Self { writer, columns, row: ByteRecord::new(), rows: 0 })
    }

    fn add_row(&mut self, source: &Source, record: &R) -> csv::Result<()> {
        let (row, mut digits) = (&mut self.row, itoa::Buffer::new());
        row.clear();
        for column in &self.columns {
            let cell = match &column.value {
                Value::Text(read) => read(source, record).map(inert),
                Value::Number(read) => read(source, record).map(|it| digits.format(it).into()),
                Value::Flag(read) => Some(if read(record) { "true" } else { "false" }.into()),
            };
            row.push_field(cell.as_deref().unwrap_or_default().as_bytes());
        }
        self.rows += 1;
        self.writer.write_byte_record(row)
    }
}

impl<R: Row> Exporter for Table<'_, R> {
    fn add(&mut self, source: &Source) -> io::Result<Report> {
        R::each(source, |record| self.add_row(source, record).map_err(unwrapped))
    }

    fn finish(mut self) -> io::Result<u64> {
        self.writer.flush().map(|()| self.rows)
    }
}

/// An apostrophe keeps a spreadsheet from running a name as a formula.
fn inert(text: &str) -> Cow<'_, str> {
    if text.trim_start().starts_with(['=', '+', '-', '@']) {
        format!("'{}", escape_control(text)).into()
    } else if text.bytes().fold(true, |all, byte| all & byte.is_ascii_graphic()) {
        text.into()
    } else {
        escape_control(text).into()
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
        let cells = ["=1", "+1", "-1", "@a", " =1", "\tx", "\r=1", "a=1", "7"].map(super::inert);
        assert_eq!(cells, ["'=1", "'+1", "'-1", "'@a", "' =1", "\\tx", "'\\r=1", "a=1", "7"]);
    }
}
