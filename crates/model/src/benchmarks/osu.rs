//! The tables of the OSU micro-benchmarks.

use super::words::{Draft, Line, amount};
use crate::Operation;
use crate::run::{Kind, Row, Run};

const COLLECTIVES: [&str; 8] = [
    "Allreduce",
    "Broadcast",
    "Allgather",
    "All-to-All",
    "Alltoall",
    "Reduce",
    "Gather",
    "Scatter",
];

pub fn read(text: &str) -> Vec<Run> {
    Table::read_all(text)
}

#[derive(Clone, Copy, PartialEq)]
enum Column {
    Microseconds,
    /// Of 10^6 bytes.
    MegabytesPerSecond,
}

#[derive(Default)]
struct Table {
    title: String,
    column: Option<Column>,
    rows: Vec<Row>,
}

fn title<'a>(line: &Line<'a>) -> Option<&'a str> {
    Some(line.text.split_once("OSU ")?.1.split_once(" Test")?.0)
}

fn heading(line: &Line) -> Option<Column> {
    let second = line.after("Size")?;
    let is_time =
        ["Avg", "Latency"].iter().any(|start| second.starts_with(start)) && line.has_any(&["(us)"]);
    let is_rate =
        ["Bandwidth", "Bi-Bandwidth", "MB/s"].contains(&second) && line.has_any(&["MB/s"]);
    is_time.then_some(Column::Microseconds).or(is_rate.then_some(Column::MegabytesPerSecond))
}

impl Draft for Table {
    fn ends_before(&self, line: &Line) -> bool {
        !self.rows.is_empty() && (title(line).is_some() || heading(line).is_some())
    }

    /// A new heading alone is the same test with another type of data.
    fn successor(&self) -> Self {
        Self { title: self.title.clone(), ..Self::default() }
    }

    fn take(&mut self, line: &Line) {
        if let Some(title) = title(line) {
            (self.title, self.column) = (format!("{title:.80}"), None);
        }
        self.column = heading(line).or(self.column);
        // Only a launcher's prefix may stand before a row, and only figures and verdicts after it.
        let is_cell = |word: &&&str| amount(word).is_some() || ["Pass", "Fail"].contains(word);
        let cells = line.words.iter().rev().take_while(is_cell).count();
        let (prefix, [size, value, ..]) = line.words.split_at(line.words.len() - cells) else {
            return;
        };
        let is_row = value.contains('.')
            && prefix.last().is_none_or(|word| word.ends_with([':', ']', '>', 'Z']));
        let Some(((size, value), column)) =
            size.parse().ok().zip(amount(value)).zip(self.column).filter(|_| is_row)
        else {
            return;
        };
        let row = match column {
            Column::Microseconds => Row { size, time_us: value, busbw_gb_s: None },
            Column::MegabytesPerSecond => {
                let one_way =
                    if self.title.contains("Bi-Directional") { value / 2.0 } else { value };
                Row { size, time_us: size as f64 / one_way, busbw_gb_s: Some(one_way / 1e3) }
            }
        };
        self.rows.extend(row.time_us.is_normal().then_some(row));
    }

    fn finish(self) -> Run {
        let collective = COLLECTIVES.into_iter().find(|name| self.title.contains(name));
        let kind = match (self.column, collective) {
            (Some(Column::MegabytesPerSecond), _) => Kind::Stream,
            (_, Some(_)) => Kind::Collective,
            _ => Kind::Transfer,
        };
        let mut run = Run { rows: self.rows, ..Run::of("osu", kind) };
        run.subject.operation = match collective {
            Some("Allreduce") => Some(Operation::AllReduce),
            Some("Broadcast") => Some(Operation::Broadcast),
            _ => None,
        };
        let notes = [
            (
                self.title.contains("Bi-Directional"),
                "The test sums both directions, so its rates are halved here.",
            ),
            (
                collective.is_some() && run.subject.operation.is_none(),
                "OSU's sizes may be those of one rank's part, where the model's are the whole.",
            ),
            (
                self.title.is_empty() && kind == Kind::Transfer,
                "The table has no title, so it is taken for a test between two ranks.",
            ),
        ];
        run.notes = notes
            .iter()
            .filter(|note| note.0 && !run.rows.is_empty())
            .map(|note| note.1.to_owned())
            .collect();
        run.subject.test = Some(self.title).filter(|title| !title.is_empty());
        run
    }
}
