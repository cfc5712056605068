//! The trace's queue pairs, their completion queues and ports, and which is whose peer.

use std::ops::{Index, IndexMut};

use commprobe_trace::{Connection, ConnectionId, NetEnd, PathKind, Probe, Tid, Timestamp};
use rustc_hash::FxHashMap;

use super::Label;
use super::join::Join;
use super::messages::Messages;
use super::pieces::Run;
use super::receives::{Flushing, Inbox, Receives};
use super::sends::Sends;
use super::sizes::SizeReader;
use super::sums::Split;
use super::tcp::Stream;

/// Formats 1 and 2 can have this many.
const MAX_QUEUE_PAIRS: usize = 1 << 17;

#[derive(Default)]
pub struct Qp {
    pub info: Connection,
    pub peer: Option<ConnectionId>,
    /// The first queue pair that may belong to the same connection.
    pub lead: ConnectionId,
    /// The others whose lead it is.
    followers: Vec<ConnectionId>,
    pub port: usize,
    /// The thread that last sent or received data on it, or 0.
    pub proxy: Tid,
    pub failure: Option<Failure>,
    pub left_over: LeftOver,
    pub(super) send_cq: usize,
    pub(super) recv_cq: usize,
    /// Calls before this may have gone unseen.
    pub blind_until: Timestamp,
    /// For its next data post or receive.
    pub(super) label: Option<Label>,
    /// Its latest step's protocol is LL or LL128.
    pub is_low_latency: bool,
    pub(super) messages: Messages,
    pub stream: Stream,
    pub(super) sends: Sends,
    pub(super) receives: Receives,
    pub(super) join: Join,
}

/// A queue pair's first failed completion, and how many failed.
#[derive(Clone, Copy)]
pub struct Failure {
    /// Its status and who polled it, unless only the queue pair's state showed it.
    pub poll: Option<(u8, Tid)>,
    pub time: Timestamp,
    pub count: u64,
}

/// The transfers that were under way when the trace ended.
#[derive(Clone, Copy, Default)]
pub struct LeftOver {
    pub unacknowledged: u64,
    /// By a traced receiver.
    pub unreceived: u64,
}

impl Qp {
    /// NCCL's clear-to-sends go out on queue pairs that never do.
    #[inline]
    pub fn carries_data(&self) -> bool {
        self.sends.has_posted
    }

    /// NCCL flushes a GPU's memory by reading it through such a queue pair.
    pub fn is_looped(&self) -> bool {
        let Connection { number, peer_number, address, peer_address, .. } = &self.info;
        *peer_number == Some(*number)
            && address.as_ref().zip(peer_address.as_ref()).is_none_or(|(own, peers)| own == peers)
    }

    /// EFA's datagrams take many paths, and libfabric promises no order.
    pub(super) fn completes_in_any_order(&self) -> bool {
        let is_efa = |name: &String| name.starts_with("efa") || name.starts_with("rdmap");
        self.info.peer_number.is_none() && self.info.device.as_ref().is_some_and(is_efa)
            || self.info.kind() == PathKind::Fabric
    }

    pub fn is_kernel_tcp(&self) -> bool {
        self.info.kind() == PathKind::KernelTcp
    }

    pub fn is_marked(&self) -> bool {
        self.info.probe == Probe::Marks
    }
}

#[derive(Default)]
pub(super) struct Cq {
    pub members: Vec<ConnectionId>,
    /// By request id, those beyond the first few members that may have such a request outstanding.
    pub requesters: FxHashMap<u64, Vec<ConnectionId>>,
    /// Several members may belong to one connection.
    pub has_siblings: bool,
    pub flushing: Flushing,
    /// Another device carries a part of each of its transfers.
    pub is_merged: bool,
    pub takes_receives: bool,
    /// Its receives have no buffer: they only wait for a write with immediate, as NCCL's do.
    pub takes_notifications: bool,
    pub sends_credits: bool,
    /// Where the latest receive was posted.
    pub last_receiver: Option<ConnectionId>,
    pub inbox: Inbox,
    pub sizes: SizeReader,
    pub send_run: Option<Run>,
    pub recv_run: Option<Run>,
    pub split: Split,
}

/// What has been posted on a port and is not yet known to have left it.
#[derive(Default)]
pub(super) struct Port {
    pub transfers: u64,
    pub bytes: u64,
    pub silent_transfers: u64,
}

#[derive(Default)]
pub struct Queues {
    pub qps: Vec<Qp>,
    pub(super) cqs: Vec<Cq>,
    pub(super) ports: Vec<Port>,
    cq_ids: FxHashMap<Result<u32, ConnectionId>, usize>,
    port_ids: FxHashMap<(Option<String>, Option<u8>), usize>,
    /// Queue pairs without a peer so far, by their own number and their peer's.
    unmatched: FxHashMap<(u32, u32), Vec<ConnectionId>>,
    unmatched_net_ends: FxHashMap<NetEnd, ConnectionId>,
}

/// Hosts that are alike number their queue pairs alike, so numbers alone prove nothing.
pub fn may_reach(from: &Connection, to: &Connection) -> bool {
    match (&from.peer_address, &to.address) {
        (Some(wanted), Some(found)) => wanted == found,
        (Some(_), None) if !to.pairs_by_number => false,
        _ => from.device == to.device,
    }
}

impl Queues {
    /// Adds a queue pair, or completes one whose peer was not known.
    pub(super) fn declare(&mut self, info: &Connection, trace_start: Timestamp) {
        let id = info.id;
        if id.index() == self.qps.len() && self.qps.len() < MAX_QUEUE_PAIRS {
            self.qps.push(Qp { blind_until: trace_start, ..Qp::default() });
        } else if self.qps.get(id.index()).is_none_or(|known| known.info.knows_peer()) {
            return;
        }
        let (send_cq, recv_cq) = (self.cq(info.send_cq, id), self.cq(info.recv_cq, id));
        let port = *self.port_ids.entry((info.device.clone(), info.port)).or_insert_with(|| {
            self.ports.push(Port::default());
            self.ports.len() - 1
        });
        let qp = &mut self[id];
        (qp.info, qp.lead, qp.port, qp.send_cq, qp.recv_cq) =
            (info.clone(), id, port, send_cq, recv_cq);
        qp.sends.in_step = info.from_start;
        if qp.is_looped() {
            self.cqs[send_cq].flushing = Flushing::Possible;
        } else if let Some(sibling) = self.sibling_of(&self[id]) {
            let lead = self[sibling].lead;
            self[id].lead = lead;
            self[lead].followers.extend(Some(id).filter(|_| id != lead));
            self.cqs[send_cq].has_siblings = true;
        }
        self.match_peer(id);
    }

    fn cq(&mut self, number: Option<u32>, member: ConnectionId) -> usize {
        let cq = *self.cq_ids.entry(number.ok_or(member)).or_insert_with(|| {
            self.cqs.push(Cq::default());
            self.cqs.len() - 1
        });
        if let Err(place) = self.cqs[cq].members.binary_search(&member) {
            self.cqs[cq].members.insert(place, member);
        }
        cq
    }

    /// Those whose calls show a proxy at work.
    pub fn of_proxies(&self) -> impl Iterator<Item = &Qp> {
        self.qps.iter().filter(|qp| !qp.is_kernel_tcp())
    }

    #[inline]
    pub fn stays_in_process(&self, qp: &Qp) -> bool {
        qp.peer.is_some_and(|peer| self[peer].info.pid == qp.info.pid)
    }

    /// NCCL posts receives only for the collective at hand, so a lone one is the first of a new one.
    #[inline]
    pub fn begins_a_collective(&self, qp: &Qp) -> bool {
        self.cqs[qp.recv_cq].takes_notifications && qp.receives.outstanding() == 1
    }

    /// What its port has yet to send. Without completions, that is not known.
    pub fn outstanding_bytes(&self, qp: &Qp) -> u64 {
        let port =
            self.ports.get(qp.port).filter(|port| port.silent_transfers == 0 && !qp.info.in_memory);
        port.map_or(0, |port| port.bytes)
    }

    pub(super) fn numbered_cq(&self, number: u32) -> Option<usize> {
        self.cq_ids.get(&Ok(number)).copied()
    }

    /// NCCL gives each connection one CQ for each device, for all its queue pairs and both queues.
    fn sibling_of(&self, qp: &Qp) -> Option<ConnectionId> {
        let earlier = self.cqs[qp.send_cq].members.iter().filter(|id| **id != qp.info.id).take(2);
        earlier.copied().find(|id| {
            let other = &self[*id];
            qp.send_cq == qp.recv_cq
                && other.info.peer_number.is_some()
                && !other.is_looped()
                && other.info.number != qp.info.number
                && other.info.peer_address == qp.info.peer_address
        })
    }

    fn match_peer(&mut self, id: ConnectionId) {
        let info = &self.qps[id.index()].info;
        if let Some(end) = info.net.clone() {
            match self.unmatched_net_ends.remove(&end.other()) {
                Some(peer) => (self[id].peer, self[peer].peer) = (Some(peer), Some(id)),
                None => _ = self.unmatched_net_ends.insert(end, id),
            }
            return;
        }
        let Some(peer_number) = info.peer_number.filter(|_| !self[id].is_looped()) else { return };
        let waiting = self.unmatched.entry((peer_number, info.number)).or_default();
        let found = waiting.iter().rposition(|other| {
            let other = &self.qps[other.index()].info;
            may_reach(info, other) && may_reach(other, info)
        });
        match found.map(|at| waiting.remove(at)) {
            Some(peer) => {
                let in_step = info.from_start && self[peer].info.from_start;
                for (one, other) in [(id, peer), (peer, id)] {
                    self[one].peer = Some(other);
                    self[one].join.in_step = in_step;
                }
            }
            None => self.unmatched.entry((info.number, peer_number)).or_default().push(id),
        }
    }

    /// The queue pair that stands for `id`'s connection, if its traffic has NCCL's pattern.
    #[inline]
    pub(super) fn connection(&self, id: ConnectionId, is_nccl_like: bool) -> ConnectionId {
        let lead = self[id].lead;
        let peer_cq = |id: ConnectionId| self[id].peer.map(|peer| self[peer].recv_cq);
        if lead != id && is_nccl_like && peer_cq(id) == peer_cq(lead) { lead } else { id }
    }

    /// The queue pairs of the connection that `lead` stands for.
    pub fn members(
        &self,
        lead: ConnectionId,
        hops: impl Fn(ConnectionId) -> bool,
    ) -> impl Iterator<Item = &Qp> {
        let followers =
            self[lead].followers.iter().filter(move |id| self[**id].lead == lead && !hops(**id));
        std::iter::once(&self[lead]).chain(followers.map(|id| &self[*id]))
    }
}

impl Index<ConnectionId> for Queues {
    type Output = Qp;

    #[inline]
    fn index(&self, id: ConnectionId) -> &Qp {
        &self.qps[id.index()]
    }
}

impl IndexMut<ConnectionId> for Queues {
    #[inline]
    fn index_mut(&mut self, id: ConnectionId) -> &mut Qp {
        &mut self.qps[id.index()]
    }
}
