//! The all-reduce of a binary tree: sums go up to the root, and the result comes down.

use super::{Lane, Source, Step};

/// A rank sends this many pieces up, for each level above it, before it awaits the first result.
const LEAD: usize = 2;

/// Each subtree is a run of positions, so few edges lead from one host to another.
fn family(position: usize, ranks: usize) -> (Option<usize>, Vec<usize>, usize) {
    let (mut subtree, mut parent, mut depth) = (0..ranks, None, 0);
    loop {
        let middle = subtree.start + 1 + subtree.len() / 2;
        let halves = [subtree.start + 1..middle, middle..subtree.end];
        match halves.iter().find(|half| half.contains(&position)) {
            Some(half) => (parent, depth, subtree) = (Some(subtree.start), depth + 1, half.clone()),
            None => {
                let children = halves.iter().filter(|half| !half.is_empty());
                return (parent, children.map(|half| half.start).collect(), depth);
            }
        }
    }
}

pub fn all_reduce(lane: &mut Lane) {
    let (parent, children, depth) = family(lane.position, lane.ranks);
    let (pieces, lag) = (lane.pieces.clone(), LEAD * depth);
    for turn in pieces.start..pieces.end + lag {
        if pieces.contains(&turn) {
            let range = lane.whole_piece(turn);
            let mut source = Some(Source::Input(range.start));
            let mut senders = children.iter().copied().rev();
            if children.len() > 1 {
                let from = senders.next();
                lane.steps.push(Step {
                    range: range.clone(),
                    from,
                    source,
                    stores: true,
                    to: None,
                });
                source = Some(Source::Output);
            }
            let (stores, to) = (parent.is_none(), parent.or(children.first().copied()));
            lane.steps.push(Step { range, from: senders.next(), source, stores, to });
        }
        if let Some(piece) = turn.checked_sub(lag).filter(|piece| pieces.contains(piece)) {
            let (range, to) = (lane.whole_piece(piece), children.first().copied());
            if parent.is_some() {
                let range = range.clone();
                lane.steps.push(Step { range, from: parent, source: None, stores: true, to });
            }
            if let Some(second) = children.get(1) {
                let (source, to) = (Some(Source::Output), Some(*second));
                lane.steps.push(Step { range, source, to, ..Step::default() });
            }
        }
    }
}
