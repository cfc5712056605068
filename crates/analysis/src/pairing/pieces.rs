//! Puts together a transfer that NCCL split over several queue pairs.
//!
//! Its pieces are posted one after another, on one CQ, with one request id. Separate transfers
//! differ in id, because NCCL reuses one only after polling its completion.

use std::collections::VecDeque;
use std::num::NonZeroU64;

use commprobe_trace::{ConnectionId, Post, Timestamp};
use rustc_hash::FxHashMap;

use super::sizes::Size;
use super::sums::Split;
use super::{Pairing, Transfer};

const MAX_OPEN: usize = 1 << 14;

/// The split transfer that something is a piece of, if any.
pub type PieceOf = Option<NonZeroU64>;

/// The requests being posted on a CQ that look like pieces of one transfer.
#[derive(Clone, Copy)]
pub struct Run {
    whole: NonZeroU64,
    first_qp: ConnectionId,
    wr_id: u64,
    immediate: u32,
    pieces: u64,
    /// It began while calls may have gone unseen. No run outlasts such a time.
    is_blind: bool,
    blind_until: Timestamp,
}

impl Run {
    #[inline]
    fn new(
        first_qp: ConnectionId,
        (wr_id, immediate): (u64, u32),
        time: Timestamp,
        blind_until: Timestamp,
    ) -> Self {
        let (whole, is_blind) = (NonZeroU64::MIN, time < blind_until);
        Self { whole, first_qp, wr_id, immediate, pieces: 0, is_blind, blind_until }
    }
}

struct Whole {
    missing: u32,
    still_posting: bool,
    so_far: Option<(Transfer, Size)>,
}

#[derive(Default)]
pub struct Pieces {
    open: FxHashMap<NonZeroU64, Whole>,
    started: u64,
}

fn merge(one: Transfer, other: Transfer) -> Transfer {
    let end = |transfer: &Transfer| transfer.seen.map_or(Timestamp::FOREVER, |seen| seen.time);
    let mut last = if end(&one) > end(&other) { one } else { other };
    let parts = |transfer: &Transfer| transfer.label.map_or(0, |label| label.parts);
    last.label.iter_mut().for_each(|label| label.parts = parts(&one) | parts(&other));
    last.guessed = one.guessed || other.guessed;
    last.posted = one.posted.zip(other.posted).map(|(one, other)| {
        let mut first = if one.call.start <= other.call.start { one } else { other };
        first.call.end = one.call.end.max(other.call.end);
        first
    });
    last
}

impl Pieces {
    fn extend(
        &mut self,
        (slot, split): (&mut Option<Run>, &mut Split),
        next: Run,
        done: &mut VecDeque<Transfer>,
    ) -> PieceOf {
        let continues = |run: &Run| {
            (run.wr_id, run.immediate) == (next.wr_id, next.immediate)
                && run.first_qp != next.first_qp
                && (next.is_blind || !run.is_blind && run.blind_until == next.blind_until)
        };
        if !slot.as_ref().is_some_and(continues) {
            self.end(slot, done);
            if self.open.len() >= MAX_OPEN {
                self.give_up(done);
            }
            self.started += 1;
            *slot = Some(Run { whole: NonZeroU64::new(self.started)?, ..next });
        }
        let Run { whole, pieces, .. } = slot.as_mut()?;
        let id = *whole;
        *pieces += 1;
        if !next.is_blind {
            split.learn(*pieces);
        }
        let new = Whole { missing: 0, still_posting: true, so_far: None };
        self.open.entry(id).or_insert(new).missing += 1;
        Some(id)
    }

    #[inline]
    fn end(&mut self, slot: &mut Option<Run>, done: &mut VecDeque<Transfer>) {
        if let Some(run) = slot.take()
            && let Some(whole) = self.open.get_mut(&run.whole)
        {
            whole.still_posting = false;
            self.finish_if_whole(run.whole, done);
        }
    }

    #[inline]
    pub fn add(&mut self, of: PieceOf, piece: Transfer, size: Size, done: &mut VecDeque<Transfer>) {
        let Some((id, whole)) = of.and_then(|id| Some((id, self.open.get_mut(&id)?))) else {
            return done.push_back(Transfer { bytes: size.bytes(), ..piece });
        };
        whole.missing = whole.missing.saturating_sub(1);
        whole.so_far = Some(match whole.so_far {
            Some((so_far, earlier_size)) => (merge(so_far, piece), earlier_size.plus(size)),
            None => (piece, size),
        });
        self.finish_if_whole(id, done);
    }

    fn finish_if_whole(&mut self, id: NonZeroU64, done: &mut VecDeque<Transfer>) {
        if self.open.get(&id).is_some_and(|whole| whole.missing == 0 && !whole.still_posting) {
            done.extend(self.open.remove(&id).and_then(Whole::into_transfer));
        }
    }

    pub fn give_up(&mut self, done: &mut VecDeque<Transfer>) {
        done.extend(self.open.drain().filter_map(|(_, whole)| whole.into_transfer()));
    }
}

impl Whole {
    fn into_transfer(self) -> Option<Transfer> {
        self.so_far.map(|(transfer, size)| Transfer { bytes: size.bytes(), ..transfer })
    }
}

impl Pairing {
    #[inline]
    pub(super) fn send_piece(&mut self, cq: usize, post: &Post) -> PieceOf {
        let blind_until = self.queues[post.qp].blind_until;
        let cq = Some(&mut self.queues.cqs[cq]).filter(|cq| cq.has_siblings)?;
        let Post { qp: first_qp, wr_id, immediate, .. } = *post;
        let next = Run::new(first_qp, (wr_id, immediate), post.since, blind_until);
        let whole = self.pieces.extend((&mut cq.send_run, &mut cq.split), next, &mut self.done);
        cq.split.count_send(cq.send_run?.pieces, post.since);
        whole
    }

    #[inline]
    pub(super) fn receive_piece(
        &mut self,
        cq: usize,
        first_qp: ConnectionId,
        wr_id: u64,
        time: Timestamp,
    ) -> PieceOf {
        let blind_until = self.queues[first_qp].blind_until;
        // Receives that are posted ahead of any transfer all have an id of all ones.
        let cq =
            Some(&mut self.queues.cqs[cq]).filter(|cq| cq.has_siblings && wr_id != u64::MAX)?;
        let next = Run::new(first_qp, (wr_id, 0), time, blind_until);
        self.pieces.extend((&mut cq.recv_run, &mut cq.split), next, &mut self.done)
    }

    /// Anything else that happens on a CQ means that the last transfer has been posted in full.
    #[inline(always)]
    pub(super) fn end_runs(&mut self, cq: usize) {
        let cq = &mut self.queues.cqs[cq];
        if cq.has_siblings {
            self.pieces.end(&mut cq.send_run, &mut self.done);
            self.pieces.end(&mut cq.recv_run, &mut self.done);
        }
    }

    #[inline(always)]
    pub(super) fn emit(&mut self, of: PieceOf, transfer: Transfer) {
        if of.is_none() {
            return self.done.push_back(transfer);
        }
        let size = transfer.bytes.map_or(Size::Unknown, Size::Piece);
        self.pieces.add(of, transfer, size, &mut self.done);
    }
}
