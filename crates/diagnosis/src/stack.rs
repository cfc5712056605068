//! The stacks and NCCL's counts that a finding shows.

use std::collections::BTreeMap;
use std::fmt;

use commprobe_text::units::{count, percent};
use commprobe_trace::{Frame, Operation};
use serde::Serialize;

use crate::wording::{plain, ranks};

const OWN_FRAMES_SHOWN: usize = 3;

#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct StackGroup {
    pub ranks: Vec<u32>,
    /// Of those ranks' samples.
    pub share: f64,
    /// They are the workers of those ranks' data loaders.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub workers: bool,
    /// The collective or the wait that they are in, in a hang.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub inside: Option<String>,
    /// The innermost first.
    pub frames: Vec<StackFrame>,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
pub struct StackFrame {
    pub function: Option<String>,
    pub file: Option<String>,
    pub line: Option<u32>,
    /// It is the user's code, and not a framework's.
    pub own: bool,
}

/// Ranks that have enqueued the same collectives in one of NCCL's communicators.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Counts {
    pub communicator: String,
    pub ranks: Vec<u32>,
    pub enqueued: BTreeMap<Operation, u64>,
}

impl StackFrame {
    pub(crate) fn new(frame: &Frame, own: bool) -> Self {
        let Frame { function, file, line, .. } = frame.clone();
        Self { function, file, line, own }
    }
}

/// Such as "train_step (train.py:88)".
impl fmt::Display for StackFrame {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        out.write_str(&plain(self.function.as_deref().unwrap_or("?")))?;
        let Some(file) = self.file.as_deref().and_then(|path| path.rsplit('/').next()) else {
            return Ok(());
        };
        let line = self.line.map(|line| format!(":{line}")).unwrap_or_default();
        write!(out, " ({}{line})", plain(file))
    }
}

/// The user's innermost frames, what the first of them called, and the very innermost.
impl fmt::Display for StackGroup {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let callee =
            self.frames.iter().position(|it| it.own).unwrap_or(self.frames.len()).checked_sub(1);
        let callee = callee.filter(|at| self.frames[*at].function.is_some());
        let own = self.frames.iter().enumerate().filter(|(_, frame)| frame.own);
        let own = own.map(|(place, _)| place).take(OWN_FRAMES_SHOWN);
        let mut shown = Vec::from_iter([0].into_iter().chain(callee).chain(own));
        shown.dedup();
        let whose = match (self.workers, &self.ranks[..]) {
            (true, _) => "Its workers".to_owned(),
            (_, []) => "A process without a rank".to_owned(),
            (_, numbers) => ranks(numbers),
        };
        match &self.inside {
            Some(inside) => write!(out, "{whose}, in {}:", plain(inside))?,
            None => write!(out, "{whose}, {}:", percent((self.share * 1e4) as u64, 10_000))?,
        }
        let mut next = 0;
        for (place, frame) in shown.into_iter().filter_map(|at| Some((at, self.frames.get(at)?))) {
            let link = if place == 0 {
                ""
            } else if place == next {
                " <"
            } else {
                " < … <"
            };
            write!(out, "{link} {frame}")?;
            next = place + 1;
        }
        Ok(())
    }
}

impl fmt::Display for Counts {
    fn fmt(&self, out: &mut fmt::Formatter) -> fmt::Result {
        let each = self
            .enqueued
            .iter()
            .map(|(operation, number)| format!("{} {operation}", count(*number)));
        let all = each.reduce(|all, one| all + ", " + &one).unwrap_or_else(|| "none".to_owned());
        write!(out, "{} in {}: {all}", ranks(&self.ranks), self.communicator)
    }
}
