//! The patterns that need no ring or tree.

use super::{Lane, Source, Step, part};

/// How many elements of a stream are real data, and checked.
pub const STREAM_SAMPLE: usize = 4096;

/// Each piece goes down the ring from the first rank.
pub fn broadcast(lane: &mut Lane) {
    let from = lane.position.checked_sub(1);
    let to = Some(lane.position + 1).filter(|next| *next < lane.ranks);
    for piece in lane.pieces.clone() {
        let range = lane.whole_piece(piece);
        let source = from.is_none().then_some(Source::Input(range.start));
        lane.steps.push(Step { range, from, source, stores: true, to });
    }
}

/// Block j of each rank goes straight to rank j, which lays them out in the senders' order.
pub fn all_to_all(lane: &mut Lane) {
    let Lane { position, ranks, elements, all_pieces, .. } = *lane;
    let share = part(0..elements, position, ranks).len();
    let outgoing = |to, piece| part(part(0..elements, to, ranks), piece, all_pieces);
    let incoming = |from: usize, piece| part(from * share..(from + 1) * share, piece, all_pieces);
    for window in lane.windows() {
        for to in (1..ranks).map(|distance| (position + distance) % ranks) {
            for range in window.clone().map(|piece| outgoing(to, piece)) {
                let source = Some(Source::Input(range.start));
                lane.steps.push(Step { range, source, to: Some(to), ..Step::default() });
            }
        }
        for from in (0..ranks).map(|distance| (position + ranks - distance) % ranks) {
            for piece in window.clone() {
                let is_own = from == position;
                lane.steps.push(Step {
                    range: incoming(from, piece),
                    from: (!is_own).then_some(from),
                    source: is_own.then(|| Source::Input(outgoing(position, piece).start)),
                    stores: true,
                    to: None,
                });
            }
        }
    }
}

/// Every rank sends all that it has to every other, so no step waits for another.
pub fn all_reduce(lane: &mut Lane) {
    let Lane { position, ranks, .. } = *lane;
    if ranks == 1 {
        return broadcast(lane);
    }
    for window in lane.windows() {
        let pieces: Vec<_> = window.map(|piece| lane.whole_piece(piece)).collect();
        let turns = || {
            (1..ranks)
                .flat_map(|distance| pieces.iter().map(move |range| (distance, range.clone())))
        };
        for (distance, range) in turns() {
            let (source, to) =
                (Some(Source::Input(range.start)), Some((position + distance) % ranks));
            lane.steps.push(Step { range, source, to, ..Step::default() });
        }
        for (distance, range) in turns() {
            let source =
                Some(if distance == 1 { Source::Input(range.start) } else { Source::Output });
            let from = Some((position + ranks - distance) % ranks);
            lane.steps.push(Step { range, from, source, stores: true, to: None });
        }
    }
}

/// The second rank sends the message back once it has all of it.
pub fn ping_pong(lane: &mut Lane) {
    if lane.ranks == 1 {
        return broadcast(lane);
    }
    let (peer, begins) = (Some(1 - lane.position), lane.position == 0);
    for sends in [begins, !begins] {
        for piece in lane.pieces.clone() {
            let range = lane.whole_piece(piece);
            let source = Some(if begins { Source::Input(range.start) } else { Source::Output });
            lane.steps.push(match sends {
                true => Step { range, source, to: peer, ..Step::default() },
                false => Step { range, from: peer, stores: true, ..Step::default() },
            });
        }
    }
}

/// An empty answer tells the sender when all has arrived.
pub fn stream(lane: &mut Lane) {
    let (peer, sends) = (Some(1 - lane.position), lane.position == 0);
    let (from, to) = if sends { (None, peer) } else { (peer, None) };
    for piece in lane.pieces.clone() {
        let mut range = lane.whole_piece(piece);
        if piece == 0 {
            range.start = range.end.min(STREAM_SAMPLE);
            let source = sends.then_some(Source::Input(0));
            lane.steps.push(Step { range: 0..range.start, from, source, stores: !sends, to });
        }
        if !range.is_empty() {
            lane.steps.push(Step { range, from, to, ..Step::default() });
        }
    }
    lane.steps.push(Step { from: to, to: from, ..Step::default() });
}
