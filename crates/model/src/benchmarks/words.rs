//! Tables read as words, since launchers prefix their lines and pasting ruins their columns.

use std::mem;

use super::MAX_RUNS;
use crate::run::Run;

/// No tool prints a longer line.
const MAX_WORDS: usize = 512;

pub struct Line<'a> {
    pub number: usize,
    pub text: &'a str,
    pub words: Vec<&'a str>,
}

/// A launcher's, such as `[0]` or `[1,0]<stdout>:`, and what follows it.
fn tagged(line: &str) -> Option<(&str, &str)> {
    const STREAM: &str = "<stdout>:";
    if let Some(at) = line.find(STREAM) {
        let (start, end) = (line[..at].rfind('[').unwrap_or(at), at + STREAM.len());
        return Some((&line[start..end], &line[end..]));
    }
    let rank = line.trim_start().strip_prefix('[')?.split_once(']')?.0;
    rank.parse::<u32>().ok().map(|_| line.trim_start().split_at(rank.len() + 2))
}

/// Markdown's marks and a spreadsheet's separators are no part of a word. Nor is a launcher's tag,
/// which stands before each write, and so within a row too.
pub fn lines(text: &str) -> impl Iterator<Item = Line<'_>> {
    text.lines().zip(1..).map(|(line, number)| {
        let (tag, text) = tagged(line).unwrap_or(("\n", line));
        let words = text.split(tag).flat_map(|part| part.split([' ', '|', ';']));
        let words = words.map(|word| word.trim_matches(['*', '`', '"', '\'', ',']));
        Line {
            number,
            text,
            words: words.filter(|word| !word.is_empty()).take(MAX_WORDS).collect(),
        }
    })
}

impl<'a> Line<'a> {
    pub fn after(&self, label: &str) -> Option<&'a str> {
        let mut rest = self.words.iter().skip_while(|word| **word != label).skip(1);
        rest.find(|word| **word != ":").copied()
    }

    pub fn has_any(&self, phrases: &[&str]) -> bool {
        phrases.iter().any(|phrase| self.text.contains(phrase))
    }
}

/// A time or a rate.
pub fn amount(word: &str) -> Option<f64> {
    word.parse().ok().filter(|amount| (0.0..1e15).contains(amount))
}

/// Whether a row's rate in GB/s follows from its size and time, but for rounding. A torn row's does not.
pub fn is_consistent(size: u64, time_us: f64, gb_s: f64) -> bool {
    let expected = size as f64 / time_us / 1e3;
    time_us > 0.0 && (expected - gb_s).abs() <= 0.011 + expected * (0.02 + 0.006 / time_us)
}

/// Lines that look like rows and cannot be read.
#[derive(Default)]
pub struct Torn {
    first: Option<usize>,
    count: usize,
}

impl Torn {
    pub fn add(&mut self, line: &Line) {
        self.first.get_or_insert(line.number);
        self.count += 1;
    }

    pub fn note(&self) -> Option<String> {
        let first = self.first?;
        Some(match self.count {
            1 => format!("The row on line {first} is torn or altered, and is left out."),
            count => {
                format!("{count} rows, from line {first}, are torn or altered, and are left out.")
            }
        })
    }
}

/// One run of a tool, while its lines come in.
pub trait Draft: Default {
    /// Whether the line belongs to a run after this one.
    fn ends_before(&self, line: &Line) -> bool;
    fn take(&mut self, line: &Line);
    fn finish(self) -> Run;

    /// What of this run holds for the next one too.
    fn successor(&self) -> Self {
        Self::default()
    }

    fn read_all(text: &str) -> Vec<Run> {
        let (mut runs, mut draft) = (Vec::new(), Self::default());
        for line in lines(text) {
            if draft.ends_before(&line) {
                let next = draft.successor();
                runs.push(mem::replace(&mut draft, next).finish());
            }
            if runs.len() > MAX_RUNS {
                break;
            }
            draft.take(&line);
        }
        runs.push(draft.finish());
        runs
    }
}
