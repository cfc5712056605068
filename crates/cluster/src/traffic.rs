//! Analyses one trace, and keeps what joining it with others needs.

use std::collections::BTreeMap;
use std::io::{self, Read};

use commprobe_analysis::calls::Call;
use commprobe_analysis::ledger::Step;
use commprobe_analysis::pairing::{Load, Qp, Transfer};
use commprobe_analysis::{Analyser, Observer, Stall, analyse};
use commprobe_report::{Basis, Party, Report};
use commprobe_trace::{Connection, ConnectionId, PathKind, Pid, Reader, Timestamp};
use rustc_hash::FxHashMap;

use super::calls::MAX_CALLS;
use super::lane::{Lane, Received, Sent};
use super::spans::Spans;
use super::stalls::Stalls;
use super::store::Store;

pub struct Traced {
    pub file: String,
    pub report: Report,
    /// On the host's monotonic clock, as are all times here.
    pub start: u64,
    pub endpoints: Vec<Endpoint>,
    /// Where calls begin or cease to be seen, in order.
    pub gaps: Vec<u64>,
    pub stalls: Stalls,
    pub spans: Spans,
    pub calls: Vec<Call>,
}

/// A queue pair. A connection's transfers are kept by its lead.
#[derive(Default)]
pub struct Endpoint {
    pub info: Connection,
    pub lead: ConnectionId,
    /// In the same trace. The two ends' lanes then have the same transfers in the same places.
    pub peer: Option<ConnectionId>,
    pub is_looped: bool,
    pub sent: Option<Box<Lane>>,
    pub received: Option<Box<Lane>>,
}

impl Traced {
    pub fn host(&self) -> &str {
        &self.report.capture.host
    }

    pub fn end(&self) -> u64 {
        self.start.saturating_add(self.report.capture.duration_ns)
    }

    /// What the wall clock is ahead of the monotonic one.
    pub fn wall_lead(&self) -> Option<i64> {
        i64::try_from(self.report.capture.started_unix_ns?).ok()?.checked_sub_unsigned(self.start)
    }

    /// Each rank's pid.
    pub fn ranks(&self) -> BTreeMap<u32, Pid> {
        let members = self.report.evidence.members.iter();
        members.filter_map(|(pid, member)| Some((member.rank?, *pid))).collect()
    }

    pub fn party(&self, pid: Pid) -> Party {
        let rank = self.report.evidence.members.get(&pid).and_then(|member| member.rank);
        Party { host: self.host().to_owned(), rank, pid }
    }

    pub fn has_gap_between(&self, start: u64, end: u64) -> bool {
        self.gaps.get(self.gaps.partition_point(|gap| *gap < start)).is_some_and(|gap| *gap <= end)
    }
}

struct Collector<'a> {
    store: &'a Store,
    endpoints: Vec<Endpoint>,
    /// For each queue pair that had a gap, the end of its last one.
    blind_until: FxHashMap<usize, Timestamp>,
    gaps: Vec<u64>,
    stalls: Stalls,
    spans: Spans,
    calls: Vec<Call>,
}

pub fn read(file: String, reader: Reader<impl Read + Send>, store: &Store) -> io::Result<Traced> {
    let (endpoints, blind_until, gaps, stalls, spans, calls) = Default::default();
    let mut collector = Collector { store, endpoints, blind_until, gaps, stalls, spans, calls };
    let (report, analyser) = analyse(reader, &mut collector)?;
    Ok(collector.finish(file, report, &analyser))
}

impl Observer for Collector<'_> {
    fn step(&mut self, analyser: &Analyser, step: &Step, transfer: &Transfer) {
        self.make_room(analyser);
        self.take(&analyser.queues().qps, step, transfer);
    }

    fn call(&mut self, call: &Call) {
        if self.calls.len() < MAX_CALLS {
            self.calls.push(*call);
        }
    }

    fn wants_stalls(&self) -> bool {
        true
    }

    fn stall(&mut self, analyser: &Analyser, stall: &Stall) {
        self.stalls.add(stall, analyser.names(), self.store);
    }

    fn gap(&mut self, analyser: &Analyser, Timestamp(time): Timestamp) {
        self.make_room(analyser);
        let (start, qps) = (analyser.start(), analyser.queues().qps.iter().enumerate());
        let mut is_broken = false;
        for (id, qp) in qps.filter(|(_, qp)| qp.blind_until > start) {
            if self.blind_until.insert(id, qp.blind_until) != Some(qp.blind_until) {
                let Endpoint { sent, received, .. } = &mut self.endpoints[id];
                sent.iter_mut().chain(received).for_each(|lane| lane.close(self.store));
                is_broken = true;
            }
        }
        if is_broken && self.gaps.last() < Some(&time) {
            self.gaps.push(time);
        }
    }
}

impl Collector<'_> {
    #[inline]
    fn make_room(&mut self, analyser: &Analyser) {
        self.endpoints.resize_with(analyser.queues().qps.len(), Endpoint::default);
    }

    #[inline]
    fn take(&mut self, qps: &[Qp], step: &Step, transfer: &Transfer) -> Option<()> {
        let (id, store) = (transfer.qp.index(), self.store);
        let qp = qps.get(id).filter(|qp| !qp.is_kernel_tcp())?;
        let new_lane = |id: usize| match qps[id].info.from_start {
            true if !self.blind_until.contains_key(&id) => Lane::from_the_first_transfer().into(),
            _ => Box::default(),
        };
        let number = qp.is_marked().then_some(transfer.wr_id);
        let receiver = match (transfer.basis, qp.peer) {
            (Basis::OneWay, Some(peer)) => {
                transfer.posted.and(transfer.seen).map(|_| Some(peer.index()))?
            }
            (Basis::ReceiverOnly, None) => Some(id),
            (Basis::SenderAck, None) if transfer.notifies => None,
            _ => return None,
        };
        if let Some(posted) = transfer.posted {
            // Behind other requests, a guessed completion may be theirs.
            let is_own = receiver.is_none() && (!transfer.guessed || posted.load == Load::Idle);
            // A socket is done with a message before it has arrived.
            let acknowledged =
                transfer.seen.filter(|_| is_own && qp.info.kind() != PathKind::NcclNet);
            let Sent(stamp) =
                Sent::new(posted.call.start, acknowledged.map(|seen| seen.time), transfer.bytes);
            let requested = if receiver.is_none() { stamp.time } else { 0 };
            let lane = self.endpoints[id].sent.get_or_insert_with(|| new_lane(id));
            lane.add(stamp, requested, number, store);
            self.spans.post(qp.info.pid, step, stamp.time, store);
        }
        let (receiver, seen) = receiver.zip(transfer.seen)?;
        let Received(stamp) = Received::new(seen.time, seen.drained, seen.expected);
        let requested = if receiver == id { seen.expected.0 } else { 0 };
        let lane = self.endpoints[receiver].received.get_or_insert_with(|| new_lane(receiver));
        lane.add(stamp, requested, number, store);
        self.spans.receipt(qps[receiver].info.pid, step, seen.time.0, store);
        Some(())
    }

    fn finish(mut self, file: String, report: Report, analyser: &Analyser) -> Traced {
        self.make_room(analyser);
        let Self { store, mut endpoints, gaps, stalls, mut spans, calls, .. } = self;
        spans.close(analyser.nccl(), store);
        for (endpoint, qp) in endpoints.iter_mut().zip(&analyser.queues().qps) {
            endpoint.info = qp.info.clone();
            (endpoint.lead, endpoint.peer, endpoint.is_looped) = (qp.lead, qp.peer, qp.is_looped());
            endpoint.sent.iter_mut().chain(&mut endpoint.received).for_each(|it| it.close(store));
        }
        Traced { file, report, start: analyser.start().0, endpoints, gaps, stalls, spans, calls }
    }
}
