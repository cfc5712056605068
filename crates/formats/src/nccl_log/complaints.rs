//! The warnings and errors of a job, once for each process and wording.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use regex_lite::Regex;

use crate::pattern;

const MAX_TEXT: usize = 400;
const MAX_WORDINGS: usize = 4096;
/// Beyond this, only the first of each new wording is kept.
const MAX_COMPLAINTS: usize = 1 << 16;

/// A process, as far as the text tells.
#[derive(Clone, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Writer {
    pub rank: Option<u32>,
    pub host: Option<String>,
    pub pid: Option<u32>,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Voice {
    /// A warning of NCCL's, or PyTorch's quote of one.
    Nccl,
    /// An exception that ended a rank.
    Exception,
    /// Any other line that looks like a failure. Only a rule can say that it is one.
    Other,
}

/// Where a line stands.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord)]
pub struct Position {
    pub file: u32,
    pub line: u64,
}

#[derive(Clone, Debug)]
pub struct Complaint {
    pub writer: Writer,
    pub voice: Voice,
    pub text: String,
    /// Complaints that differ only in their long numbers and addresses share it.
    pub wording: usize,
    /// The month, day, hour, minute and second. PyTorch's fractions are of another clock.
    pub time: Option<[u8; 5]>,
    pub position: Position,
    /// Its process went on to set a communicator up, or to end one in order.
    pub was_survived: bool,
    /// The place of its writer among NCCL's processes.
    pub(super) process: Option<usize>,
}

#[derive(Default)]
pub struct Complaints {
    pub all: Vec<Complaint>,
    pub is_cut: bool,
    wordings: HashMap<String, usize>,
    known: HashSet<(usize, Writer, Option<usize>)>,
}

/// A rule may go by a short number, such as a status or a signal.
fn wording(text: &str) -> String {
    let is_kept = |word: &&str| word.len() <= 2 || !word.contains(|c: char| c.is_ascii_digit());
    text.split(|c: char| !c.is_alphanumeric()).filter(is_kept).collect()
}

/// ISO 8601's, NCCL's or glog's.
fn time_in(line: &str) -> Option<[u8; 5]> {
    static TIME: LazyLock<Regex> = LazyLock::new(|| {
        pattern(r"(?:\d{4}-(\d\d)-(\d\d)[ T_]|\b[EWIF](\d\d?)(\d\d) )(\d\d):(\d\d):(\d\d)")
    });
    let found = TIME.captures(line)?;
    let numbers = found.iter().skip(1).flatten().filter_map(|it| it.as_str().parse().ok());
    Vec::from_iter(numbers).try_into().ok()
}

/// A whole line as it stands in its file.
#[derive(Clone, Copy)]
pub struct Line<'a> {
    pub text: &'a str,
    pub position: Position,
}

impl Complaints {
    pub fn add(
        &mut self,
        line: Line,
        voice: Voice,
        writer: Writer,
        process: Option<usize>,
        text: &str,
    ) {
        let text = &text[..text.floor_char_boundary(MAX_TEXT)];
        let (key, count) = (wording(text), self.wordings.len());
        let is_full = match self.wordings.contains_key(&key) {
            true => self.all.len() >= MAX_COMPLAINTS,
            false => count >= MAX_WORDINGS,
        };
        self.is_cut |= is_full;
        if is_full {
            return;
        }
        let wording = *self.wordings.entry(key).or_insert(count);
        if self.known.insert((wording, writer.clone(), process)) {
            let (text, time, position) = (text.to_owned(), time_in(line.text), line.position);
            let was_survived = false;
            self.all.push(Complaint {
                writer,
                voice,
                text,
                wording,
                time,
                position,
                was_survived,
                process,
            });
        }
    }
}
