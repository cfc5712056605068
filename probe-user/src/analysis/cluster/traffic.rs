//! Analyses one trace, and keeps what joining it with others needs.

use std::collections::BTreeMap;
use std::io::{self, Read};

use rustc_hash::FxHashMap;

use super::lane::{Lane, Received, Sent};
use super::spans::Spans;
use super::stalls::Stalls;
use super::store::Store;
use crate::analysis::ledger::Step;
use crate::analysis::pairing::{Load, Transfer};
use crate::analysis::report::{Party, Report};
use crate::analysis::threads::LONG_LOSSES_KEPT;
use crate::analysis::{Analyser, Basis, summary};
use crate::trace::{Block, Event, QpId, QueuePair, Reader, What};

/// Few enough for the listed steps to stay in the cache.
const EVENTS_AT_ONCE: usize = 256;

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
}

/// A queue pair. A connection's transfers are kept by its lead.
#[derive(Default)]
pub struct Endpoint {
    pub info: QueuePair,
    pub lead: QpId,
    /// In the same trace. The two ends' lanes then have the same transfers in the same places.
    pub peer: Option<QpId>,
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
    pub fn ranks(&self) -> BTreeMap<u32, u32> {
        let members = self.report.evidence.members.iter();
        members.filter_map(|(pid, member)| Some((member.rank?, *pid))).collect()
    }

    pub fn party(&self, pid: u32) -> Party {
        let rank = self.report.evidence.members.get(&pid).and_then(|member| member.rank);
        Party { host: self.host().to_owned(), rank, pid }
    }

    pub fn has_gap_between(&self, start: u64, end: u64) -> bool {
        self.gaps.get(self.gaps.partition_point(|gap| *gap < start)).is_some_and(|gap| *gap <= end)
    }
}

struct Collector<'a> {
    analyser: Analyser,
    store: &'a Store,
    endpoints: Vec<Endpoint>,
    /// For each queue pair that had a gap, the end of its last one.
    blind_until: FxHashMap<usize, u64>,
    gaps: Vec<u64>,
    stalls: Stalls,
    spans: Spans,
}

pub fn read(file: String, mut reader: Reader<impl Read>, store: &Store) -> io::Result<Traced> {
    let mut collector = Collector {
        analyser: Analyser::listing(),
        store,
        endpoints: Vec::new(),
        blind_until: FxHashMap::default(),
        gaps: Vec::new(),
        stalls: Stalls::default(),
        spans: Spans::default(),
    };
    let mut block = Block::default();
    while reader.next_block(&mut block)? {
        block.notes.iter().for_each(|note| collector.analyser.note(note));
        for events in block.events.chunks(LONG_LOSSES_KEPT) {
            events.chunks(EVENTS_AT_ONCE).for_each(|events| collector.feed(events));
            collector.stalls.take_from(&mut collector.analyser, store);
        }
    }
    Ok(collector.finish(file, reader.damage()))
}

impl Collector<'_> {
    fn feed(&mut self, events: &[Event]) {
        for event in events {
            self.analyser.event(event);
            if matches!(event.what, What::VerbsGap { .. } | What::Window { .. }) {
                self.take_steps();
                self.break_lanes(event.time);
            }
        }
        self.take_steps();
    }

    fn break_lanes(&mut self, time: u64) {
        let start = self.analyser.capture.start.time;
        let qps = self.analyser.pairing.queues().qps.iter().enumerate();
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

    fn take_steps(&mut self) {
        let mut listed = self.analyser.listed.take().unwrap_or_default();
        self.endpoints.resize_with(self.analyser.pairing.queues().qps.len(), Endpoint::default);
        listed.iter().for_each(|(step, transfer)| _ = self.take(step, transfer));
        listed.clear();
        self.analyser.listed = Some(listed);
    }

    #[inline]
    fn take(&mut self, step: &Step, transfer: &Transfer) -> Option<()> {
        let (id, store) = (transfer.qp as usize, self.store);
        let qps = &self.analyser.pairing.queues().qps;
        let qp = &qps[id];
        let new_lane = |id: usize| match qps[id].info.from_start {
            true if !self.blind_until.contains_key(&id) => Lane::from_the_first_transfer().into(),
            _ => Box::default(),
        };
        let number = qp.is_marked().then_some(transfer.wr_id);
        let receiver = match (transfer.basis, qp.peer) {
            (Basis::OneWay, Some(peer)) => {
                transfer.posted.and(transfer.seen).map(|_| Some(peer as usize))?
            }
            (Basis::ReceiverOnly, None) => Some(id),
            (Basis::SenderAck, None) if transfer.notifies => None,
            _ => return None,
        };
        if let Some(posted) = transfer.posted {
            // Behind other requests, a guessed completion may be theirs.
            let is_own = receiver.is_none() && (!transfer.guessed || posted.load == Load::Idle);
            // A socket is done with a message before it has arrived.
            let acknowledged = transfer.seen.filter(|_| is_own && qp.info.net.is_none());
            let Sent(stamp) =
                Sent::new(posted.call.start, acknowledged.map(|seen| seen.time), transfer.bytes);
            let requested = if receiver.is_none() { stamp.time } else { 0 };
            let lane = self.endpoints[id].sent.get_or_insert_with(|| new_lane(id));
            lane.add(stamp, requested, number, store);
            self.spans.post(qp.info.pid, step, stamp.time, store);
        }
        let (receiver, seen) = receiver.zip(transfer.seen)?;
        let Received(stamp) = Received::new(seen.time, seen.drained, seen.expected);
        let requested = if receiver == id { seen.expected } else { 0 };
        let lane = self.endpoints[receiver].received.get_or_insert_with(|| new_lane(receiver));
        lane.add(stamp, requested, number, store);
        self.spans.receipt(qps[receiver].info.pid, step, seen.time, store);
        Some(())
    }

    fn finish(mut self, file: String, damage: Option<&str>) -> Traced {
        self.analyser.close();
        self.take_steps();
        let Self { mut analyser, store, mut endpoints, gaps, mut stalls, mut spans, .. } = self;
        stalls.take_from(&mut analyser, store);
        spans.close(&analyser.nccl, store);
        for (endpoint, qp) in endpoints.iter_mut().zip(&analyser.pairing.queues().qps) {
            endpoint.info = qp.info.clone();
            (endpoint.lead, endpoint.peer, endpoint.is_looped) = (qp.lead, qp.peer, qp.is_looped());
            endpoint.sent.iter_mut().chain(&mut endpoint.received).for_each(|it| it.close(store));
        }
        let (report, start) = (summary::report(&analyser, damage), analyser.capture.start.time);
        Traced { file, report, start, endpoints, gaps, stalls, spans }
    }
}
