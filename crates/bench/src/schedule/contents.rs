//! What goes into a collective, and what must come out. It follows from the operation's meaning, and
//! not from any schedule.

use std::ops::Range;

use commprobe_model::Operation;

use super::direct::STREAM_SAMPLE;
use super::{Pattern, Schedule, part};

const RISE: u32 = 31;

/// Values that differ in every rank, element and iteration, so that a stale, missing or misplaced
/// piece is noticed.
#[derive(Clone, Debug)]
pub struct Ramp {
    pub range: Range<usize>,
    /// Where in the input its first element began.
    origin: usize,
    /// The sum of the weights of the ranks that it came from.
    weight: u32,
}

impl Ramp {
    /// Its first value, and what each element adds to the one before.
    pub fn line(&self, iteration: u64) -> (u32, u32) {
        let first = (self.origin as u32).wrapping_mul(RISE).wrapping_add(iteration as u32);
        (first.wrapping_mul(self.weight), RISE.wrapping_mul(self.weight))
    }

    pub fn fill(&self, buffer: &mut [u32], iteration: u64) {
        let (mut next, slope) = self.line(iteration);
        for value in &mut buffer[self.range.clone()] {
            *value = next;
            next = next.wrapping_add(slope);
        }
    }

    pub fn count_wrong(&self, buffer: &[u32], iteration: u64) -> u64 {
        let (mut next, slope) = self.line(iteration);
        let mut wrong = 0;
        // Narrow counters let the loop run on vectors.
        for values in buffer[self.range.clone()].chunks(1 << 30) {
            let mut differing = 0u32;
            for value in values {
                differing += u32::from(*value != next);
                next = next.wrapping_add(slope);
            }
            wrong += u64::from(differing);
        }
        wrong
    }
}

#[derive(Clone, Debug, Default)]
pub struct Contents {
    /// Of the input and of the output, in elements.
    pub length: usize,
    pub input: Option<Ramp>,
    pub expected: Vec<Ramp>,
}

fn weight(position: usize) -> u32 {
    (position as u32 + 1).wrapping_mul(0x9e37_79b1) | 1
}

impl Schedule {
    pub fn contents(&self, position: usize, elements: usize) -> Contents {
        let ramp = |range: Range<usize>, weight| Ramp { origin: range.start, range, weight };
        let block = |position| part(0..elements, position, self.ranks);
        let sum = (0..self.ranks).map(weight).fold(0, u32::wrapping_add);
        let (all, own, is_first) = (0..elements, block(position), position == 0);
        let (input, expected) = match self.pattern {
            Pattern::Collective(Operation::AllReduce, _) => {
                (Some(all.clone()), vec![ramp(all, sum)])
            }
            Pattern::Collective(Operation::ReduceScatter, _) => (Some(all), vec![ramp(own, sum)]),
            Pattern::Collective(Operation::AllGather, _) => {
                (Some(own), (0..self.ranks).map(|from| ramp(block(from), weight(from))).collect())
            }
            Pattern::Collective(Operation::Broadcast | Operation::PingPong, _) => {
                (is_first.then(|| all.clone()), vec![ramp(all, weight(0))])
            }
            Pattern::Collective(Operation::AllToAll, _) => {
                let received = |from: usize| Ramp {
                    origin: own.start,
                    ..ramp(from * own.len()..(from + 1) * own.len(), weight(from))
                };
                (Some(all), (0..self.ranks).map(received).collect())
            }
            Pattern::Stream => {
                let steps = self.steps(1, elements);
                let sample = steps.iter().flatten().next().map_or(0..0, |step| step.range.clone());
                let expected = (!is_first).then(|| ramp(sample.clone(), weight(0)));
                (is_first.then_some(sample), expected.into_iter().collect())
            }
        };
        let length = match self.pattern {
            Pattern::Stream => STREAM_SAMPLE,
            // An all-to-all of uneven blocks brings some ranks a little more than they send.
            Pattern::Collective(..) => elements + self.ranks,
        };
        Contents { length, input: input.map(|range| ramp(range, weight(position))), expected }
    }
}
