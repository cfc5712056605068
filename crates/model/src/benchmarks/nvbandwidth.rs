//! The matrices of nvbandwidth. Each is a run of its own.

use super::words::{Draft, Line, Torn, amount};
use crate::healthy::Link;
use crate::run::{Cell, Kind, Run};

pub fn read(text: &str) -> Vec<Run> {
    Matrix::read_all(text)
}

#[derive(Default)]
struct Matrix {
    test: Option<String>,
    gpu: Option<String>,
    kind: Option<Kind>,
    /// It sums both directions.
    is_total: bool,
    columns: Option<usize>,
    cells: Vec<Cell>,
    torn: Torn,
}

fn test<'a>(line: &Line<'a>) -> Option<&'a str> {
    line.after("Running").filter(|name| name.contains('_'))?.strip_suffix('.')
}

fn title(line: &Line) -> Option<Kind> {
    if !line.text.contains("(column)") {
        None
    } else if line.text.contains("(ns)") {
        Some(Kind::LoadLatencies)
    } else if line.text.contains("GPU(row)") {
        line.text.contains("(GB/s)").then_some(Kind::PeerRates)
    } else {
        line.text.contains("(GB/s)").then_some(Kind::MemoryRates)
    }
}

/// How many columns the line numbers, if it ends in 0, 1, 2 and so on.
fn heading(words: &[&str]) -> Option<usize> {
    let columns = words.last()?.parse::<usize>().ok()?.checked_add(1)?;
    let numbers = &words[words.len().checked_sub(columns)?..];
    numbers.iter().enumerate().all(|(column, word)| word.parse() == Ok(column)).then_some(columns)
}

/// Every cell has two decimals, so one with fewer is cut. A pair that was not measured gives zero.
fn cell(word: &str) -> Option<f64> {
    match word.split_once('.') {
        Some((_, decimals)) if decimals.len() == 2 => amount(word),
        _ => (word == "N/A").then_some(0.0),
    }
}

impl Draft for Matrix {
    fn ends_before(&self, line: &Line) -> bool {
        self.kind.is_some()
            && (test(line).is_some() || title(line).is_some() || line.words.contains(&"SUM"))
    }

    fn successor(&self) -> Self {
        Self { test: self.test.clone(), gpu: self.gpu.clone(), ..Self::default() }
    }

    fn take(&mut self, line: &Line) {
        if let Some(name) = test(line) {
            self.test = Some(name.to_owned());
        } else if let Some(kind) = title(line) {
            (self.kind, self.is_total) = (Some(kind), line.words.contains(&"Total"));
        } else if let Some((_, device)) = line.text.split_once("Device 0: ") {
            self.gpu =
                device.split(" (").next().map(|model| model.trim().chars().take(60).collect());
        } else if let Some(columns) = self.columns {
            self.take_row(columns, line);
        } else if self.kind.is_some() {
            self.columns = heading(&line.words);
        }
    }

    fn finish(self) -> Run {
        let kind = self.kind.unwrap_or(Kind::MemoryRates);
        let mut run = Run { cells: self.cells, ..Run::of("nvbandwidth", kind) };
        if kind == Kind::PeerRates {
            run.link = self.gpu.as_deref().and_then(Link::between_gpus);
        }
        (run.subject.test, run.subject.device, run.subject.hosts) = (self.test, self.gpu, Some(1));
        if self.is_total {
            run.notes.push("A total sums both directions, so it is halved here.".into());
        }
        run.notes.extend(self.torn.note());
        run
    }
}

impl Matrix {
    fn take_row(&mut self, columns: usize, line: &Line) {
        let is_value = |word: &str| {
            word == "N/A"
                || word.contains(['.', ',']) && word.starts_with(|c: char| c.is_ascii_digit())
        };
        let start = line.words.windows(2).enumerate().rev().find_map(|(at, pair)| {
            Some((pair[0].parse().ok().filter(|_| is_value(pair[1]))?, &line.words[at + 1..]))
        });
        let Some((row, words)) = start else { return };
        let values = words.iter().map(|word| cell(word)).collect::<Option<Vec<_>>>();
        let Some(values) = values.filter(|values| values.len() == columns) else {
            return self.torn.add(line);
        };
        let divisor = match self.kind {
            Some(Kind::LoadLatencies) => 1e3,
            _ if self.is_total => 2.0,
            _ => 1.0,
        };
        let measured = values.into_iter().enumerate().filter(|(_, value)| *value > 0.0);
        self.cells.extend(measured.map(|(column, value)| Cell {
            row,
            column,
            value: value / divisor,
        }));
    }
}
