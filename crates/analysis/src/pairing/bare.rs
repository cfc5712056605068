//! Completions of the extended API, which name only their CQ and their request's id.

use commprobe_trace::{ConnectionId, Timestamp};

use super::{Pairing, Qp, Seen};

/// So many of a CQ's queue pairs are simply searched. The others are found by their requests' ids.
const FEW: usize = 8;
/// Where no such completion comes, stale ids are cleared out each time that they have doubled from here.
const IDS_BEFORE_CLEARING: usize = 1 << 12;

/// Its oldest outstanding send and receive with this id on this CQ, each with whether it is a receive.
fn oldest(qp: &Qp, cq: usize, wr_id: u64) -> impl Iterator<Item = (bool, Timestamp)> {
    let send = qp.sends.oldest_with(wr_id).filter(|_| qp.send_cq == cq);
    let receive = qp.receives.oldest_with(wr_id).filter(|_| qp.recv_cq == cq);
    [send.map(|time| (false, time)), receive.map(|time| (true, time))].into_iter().flatten()
}

impl Pairing {
    #[inline]
    pub(super) fn note_requester(&mut self, cq: usize, qp: ConnectionId, wr_id: u64) {
        if self.queues.cqs[cq].members.get(FEW).is_some_and(|first_of_rest| qp >= *first_of_rest) {
            self.index_request(cq, qp, wr_id);
        }
    }

    #[cold]
    fn index_request(&mut self, cq: usize, qp: ConnectionId, wr_id: u64) {
        let (qps, all) = (&self.queues.qps, &mut self.queues.cqs[cq].requesters);
        if all.len() >= IDS_BEFORE_CLEARING && all.len() == all.capacity() {
            all.retain(|id, known| {
                known.iter().any(|it| oldest(&qps[it.index()], cq, *id).next().is_some())
            });
            all.reserve(all.len());
        }
        let known = all.entry(wr_id).or_default();
        if let Err(place) = known.binary_search(&qp) {
            known.insert(place, qp);
        }
    }

    /// The request is the oldest with its id.
    pub(super) fn bare_completion(&mut self, cq: u32, wr_id: u64, status: u8, seen: Seen) {
        let Some(cq) = self.queues.numbered_cq(cq) else { return };
        let (qps, own) = (&self.queues.qps, &mut self.queues.cqs[cq]);
        let outstanding =
            |id: ConnectionId| oldest(&qps[id.index()], cq, wr_id).map(move |it| (it.0, it.1, id));
        let indexed = own.requesters.get_mut(&wr_id).map_or(&[][..], |known| {
            known.retain(|id| outstanding(*id).next().is_some());
            known
        });
        // Sends come first, since a receive may stay posted for ever.
        match own.members.iter().take(FEW).chain(indexed).flat_map(|id| outstanding(*id)).min() {
            Some((.., qp)) if status != 0 => self.fail(qp, status, seen),
            Some((true, _, qp)) => self.receive(qp, wr_id, None, seen),
            Some((false, _, qp)) => self.acknowledge(qp, wr_id, seen),
            None => {}
        }
    }
}
