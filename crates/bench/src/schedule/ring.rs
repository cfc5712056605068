//! The ring's collectives, and the hierarchical all-reduce, which is made of rings.

use std::ops::Range;

use super::{Lane, Source, Step, part};

/// One window of a ring's work.
struct Ring<'a> {
    /// This rank's place in the ring, which is also the block that it ends up owning.
    index: usize,
    size: usize,
    /// The position of the rank at each place.
    member: &'a dyn Fn(usize) -> usize,
    /// The elements of a piece of a block.
    locate: &'a dyn Fn(usize, usize) -> Range<usize>,
    window: Range<usize>,
    /// An earlier stage has left this rank's own values in the output.
    is_in_place: bool,
}

#[derive(Clone, Copy)]
struct Round {
    /// How many places before this rank the block's owner is.
    behind: usize,
    receives: bool,
    adds_own: bool,
    stores: bool,
    sends: bool,
}

impl Ring<'_> {
    fn round(&self, steps: &mut Vec<Step>, round: Round) {
        let place = |behind: usize| (self.index + self.size - behind) % self.size;
        for piece in self.window.clone() {
            let range = (self.locate)(place(round.behind), piece);
            let own = if self.is_in_place { Source::Output } else { Source::Input(range.start) };
            steps.push(Step {
                range,
                from: round.receives.then(|| (self.member)(place(1))),
                source: round.adds_own.then_some(own),
                stores: round.stores,
                to: round.sends.then(|| (self.member)(place(self.size - 1))),
            });
        }
    }

    /// With `passes_on`, the last round is also the first of an all-gather.
    fn reduce_scatter(&self, steps: &mut Vec<Step>, passes_on: bool) {
        for behind in 1..=self.size {
            let is_last = behind == self.size;
            let sends = !is_last || passes_on && self.size > 1;
            let receives = behind > 1;
            self.round(steps, Round { behind, receives, adds_own: true, stores: is_last, sends });
        }
    }

    fn all_gather(&self, steps: &mut Vec<Step>, first_round: usize) {
        for behind in first_round..self.size {
            let (receives, sends) = (behind > 0, behind + 1 < self.size);
            self.round(steps, Round { behind, receives, adds_own: !receives, stores: true, sends });
        }
    }

    fn all_reduce(&self, steps: &mut Vec<Step>) {
        self.reduce_scatter(steps, true);
        self.all_gather(steps, 1);
    }
}

fn around_all_ranks(lane: &mut Lane, work: impl Fn(&Ring, &mut Vec<Step>)) {
    let Lane { position: index, ranks: size, elements, all_pieces, .. } = *lane;
    let locate = &|block, piece| part(part(0..elements, block, size), piece, all_pieces);
    for window in lane.windows() {
        let ring = Ring { index, size, member: &|place| place, locate, window, is_in_place: false };
        work(&ring, &mut lane.steps);
    }
}

pub fn all_reduce(lane: &mut Lane) {
    around_all_ranks(lane, |ring, steps| ring.all_reduce(steps));
}

pub fn reduce_scatter(lane: &mut Lane) {
    around_all_ranks(lane, |ring, steps| ring.reduce_scatter(steps, false));
}

pub fn all_gather(lane: &mut Lane) {
    around_all_ranks(lane, |ring, steps| ring.all_gather(steps, 0));
}

/// A reduce-scatter in the group, an all-reduce of this rank's block with its like in the other
/// groups, and an all-gather in the group.
pub fn hierarchical(lane: &mut Lane, group: usize) {
    let Lane { position, ranks, elements, all_pieces, .. } = *lane;
    let (index, groups) = (position % group, ranks / group);
    let locate = &|block, piece| part(part(0..elements, block, group), piece, all_pieces);
    for window in lane.windows() {
        let between = Ring {
            index: position / group,
            size: groups,
            member: &|place| place * group + index,
            locate: &|share, piece| part(locate(index, piece), share, groups),
            window: window.clone(),
            is_in_place: true,
        };
        let member = &|place| position - index + place;
        let within = Ring { index, size: group, member, locate, window, is_in_place: false };
        within.reduce_scatter(&mut lane.steps, false);
        between.all_reduce(&mut lane.steps);
        Ring { is_in_place: true, ..within }.all_gather(&mut lane.steps, 0);
    }
}
