//! The columns of a table, which Parquet and CSV share.

use std::io;

use commprobe_report::Report;

use super::Source;

pub trait Row: Sized + 'static {
    fn columns() -> Vec<Column<Self>>;
    /// Gives each row of one trace to `visit`, and then its report.
    fn each(source: &Source, visit: impl FnMut(&Self) -> io::Result<()>) -> io::Result<Report>;
}

pub struct Column<R> {
    pub name: String,
    pub value: Value<R>,
}

/// How to read a column's value, which is absent where it was not seen.
pub enum Value<R> {
    /// It comes from the job, so a writer must make it inert.
    Text(ReadText<R>),
    Number(Box<ReadNumber<R>>),
    Flag(fn(&R) -> bool),
}

type ReadText<R> = for<'a> fn(&'a Source, &'a R) -> Option<&'a str>;
type ReadNumber<R> = dyn Fn(&Source, &R) -> Option<u64>;

pub fn text<R>(name: &str, read: ReadText<R>) -> Column<R> {
    Column { name: name.to_owned(), value: Value::Text(read) }
}

pub fn number<R>(name: &str, read: impl Fn(&Source, &R) -> Option<u64> + 'static) -> Column<R> {
    Column { name: name.to_owned(), value: Value::Number(Box::new(read)) }
}

pub fn flag<R>(name: &str, read: fn(&R) -> bool) -> Column<R> {
    Column { name: name.to_owned(), value: Value::Flag(read) }
}

/// Those that every table begins with.
pub fn origin<R>() -> Vec<Column<R>> {
    vec![
        text("trace", |source, _| Some(&source.name)),
        text("host", |source, _| Some(source.host.as_str()).filter(|host| !host.is_empty())),
    ]
}
