//! Algorithms as schedules: what each rank receives, adds, stores and sends, in order.
//!
//! A schedule knows no transport and no device. Ranks go by their position in the collective.

mod contents;
mod direct;
mod ring;
#[cfg(test)]
mod tests;
mod tree;

use std::collections::BTreeSet;
use std::ops::Range;

use commprobe_model::{Algorithm, Operation};
use serde::{Deserialize, Serialize};

pub use self::contents::{Contents, Ramp};
use super::fifo::SLOTS;

/// How many pieces go through a round together. The other slots let the next round begin.
const WINDOW: usize = SLOTS as usize / 2;
/// A further channel is used once each would have this many elements of a block.
const LEAST_FOR_A_CHANNEL: usize = 256;

#[derive(Clone, Copy, Debug, PartialEq, Serialize, Deserialize)]
pub enum Pattern {
    Collective(Operation, Algorithm),
    /// The first rank sends its slots as they are, so that only the link sets the pace.
    Stream,
}

#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
pub struct Schedule {
    pub pattern: Pattern,
    pub ranks: usize,
    /// The ranks in each group of the hierarchical algorithm. It divides `ranks`.
    pub group: usize,
    pub channels: usize,
    pub slot_elements: usize,
}

/// Adds what it receives to its source, and stores the sum, sends it, or both.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct Step {
    /// Its place in the output.
    pub range: Range<usize>,
    pub from: Option<usize>,
    pub source: Option<Source>,
    pub stores: bool,
    pub to: Option<usize>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Source {
    /// The input, from this element on.
    Input(usize),
    /// What an earlier step stored in the same place.
    Output,
}

/// One of the nearly equal parts of `whole`.
fn part(whole: Range<usize>, index: usize, of: usize) -> Range<usize> {
    let edge = |index: usize| whole.start + whole.len() * index / of;
    edge(index)..edge(index + 1)
}

/// One rank's work on one channel. Every block of the buffer is cut into `all_pieces`, of which the
/// channel carries `pieces`.
struct Lane {
    position: usize,
    ranks: usize,
    elements: usize,
    pieces: Range<usize>,
    all_pieces: usize,
    steps: Vec<Step>,
}

impl Lane {
    fn windows(&self) -> impl Iterator<Item = Range<usize>> + use<> {
        let end = self.pieces.end;
        self.pieces.clone().step_by(WINDOW).map(move |start| start..end.min(start + WINDOW))
    }

    fn whole_piece(&self, piece: usize) -> Range<usize> {
        part(0..self.elements, piece, self.all_pieces)
    }
}

impl Schedule {
    /// How many blocks the buffer is divided into before it is cut into pieces.
    fn blocks(&self) -> usize {
        match self.pattern {
            Pattern::Stream
            | Pattern::Collective(Operation::Broadcast | Operation::PingPong, _)
            | Pattern::Collective(_, Algorithm::Tree | Algorithm::Direct) => 1,
            Pattern::Collective(_, Algorithm::Hierarchical) if self.group > 1 => self.group,
            Pattern::Collective(..) => self.ranks,
        }
    }

    /// The largest slot that a collective of this size could fill.
    pub fn block_elements(&self, elements: usize) -> usize {
        elements.div_ceil(self.blocks())
    }

    /// The steps of each channel that this size uses.
    pub fn steps(&self, position: usize, elements: usize) -> Vec<Vec<Step>> {
        let block = self.block_elements(elements);
        let channels = (block / LEAST_FOR_A_CHANNEL).clamp(1, self.channels);
        let each = block.div_ceil(channels * self.slot_elements).max(1);
        let lane = |channel: usize| {
            let (pieces, all_pieces) = (channel * each..(channel + 1) * each, channels * each);
            let mut lane =
                Lane { position, ranks: self.ranks, elements, pieces, all_pieces, steps: vec![] };
            self.write(&mut lane);
            lane.steps
        };
        (0..channels).map(lane).collect()
    }

    fn write(&self, lane: &mut Lane) {
        let Pattern::Collective(operation, algorithm) = self.pattern else {
            return direct::stream(lane);
        };
        match (operation, algorithm) {
            (Operation::AllReduce, Algorithm::Tree) => tree::all_reduce(lane),
            (Operation::AllReduce, Algorithm::Hierarchical) if self.group > 1 => {
                ring::hierarchical(lane, self.group);
            }
            (Operation::AllReduce, Algorithm::Direct) => direct::all_reduce(lane),
            (Operation::AllReduce, _) => ring::all_reduce(lane),
            (Operation::ReduceScatter, _) => ring::reduce_scatter(lane),
            (Operation::AllGather, _) => ring::all_gather(lane),
            (Operation::Broadcast, _) => direct::broadcast(lane),
            (Operation::AllToAll, _) => direct::all_to_all(lane),
            (Operation::PingPong, _) => direct::ping_pong(lane),
        }
    }

    /// Whom a rank sends to, and whom it receives from. Even an empty collective takes every step.
    pub fn peers(&self, position: usize) -> [BTreeSet<usize>; 2] {
        let steps = self.steps(position, 0).concat();
        [
            steps.iter().filter_map(|step| step.to).collect(),
            steps.iter().filter_map(|step| step.from).collect(),
        ]
    }
}
