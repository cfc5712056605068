//! Hops, their ends, their ports and their steps.

use std::collections::BTreeMap;

use commprobe_report::{self as report, Alpha, Basis, End, HopPlacement, Phase, Port, Spread};
use commprobe_trace::{PathKind, Probe, Timestamp};

use super::placement::{self, Localities};
use super::{by_cause, worst_culprits};
use crate::Analyser;
use crate::flight::SMALL_BYTES;
use crate::histogram::Latencies;
use crate::hops::{Hop, Totals};
use crate::pairing::Qp;
use crate::ranks::Seat;

fn traced_end(analyser: &Analyser, qp: &Qp, queue_pairs: Vec<u32>) -> End {
    let process = analyser.names.process(qp.info.pid);
    End {
        host: None,
        rank: analyser
            .ranks
            .of_thread(qp.proxy, Some(qp.info.pid))
            .or(analyser.ranks.of_process(qp.info.pid)),
        communicator_rank: None,
        communicator: None,
        id: Some(qp.info.id),
        pid: Some(qp.info.pid),
        process: process.map(|process| process.name.clone()),
        device: qp.info.device.clone(),
        address: qp.info.address.clone(),
        queue_pairs,
    }
}

/// The end that `qp` is at, and the other, of a connection with these queue pairs.
pub fn both_ends(analyser: &Analyser, qp: &Qp, members: &[&Qp]) -> (End, End) {
    let members = members.iter().filter(|qp| qp.info.net.is_none());
    let near = traced_end(analyser, qp, members.clone().map(|qp| qp.info.number).collect());
    let queue_pairs = members.filter_map(|qp| qp.info.peer_number).collect();
    let far = match qp.peer {
        Some(peer) => traced_end(analyser, &analyser.pairing.queues()[peer], queue_pairs),
        None => End { address: qp.info.peer_address.clone(), queue_pairs, ..End::default() },
    };
    (near, far)
}

/// An end is the rank whose data it carries, which under PXN is not that of its process.
fn seat(analyser: &Analyser, end: &mut End, seat: Seat) {
    let ranks = &analyser.ranks;
    (end.communicator, end.communicator_rank) =
        (Some(seat.0).filter(|hash| *hash != 0), Some(seat.1));
    let own = || end.rank.filter(|_| end.pid.is_none_or(|pid| !ranks.acts_for_another(pid, seat)));
    end.rank = ranks.of_seat(seat).or_else(own);
}

/// The hop's sender and receiver.
pub fn ends(analyser: &Analyser, hop: &Hop) -> (End, End) {
    let queues = analyser.pairing.queues();
    let members: Vec<&Qp> = queues.members(hop.qp, |qp| analyser.hops.has(qp)).collect();
    let (mut near, mut far) = both_ends(analyser, &queues[hop.qp], &members);
    if let Some(origin) = hop.totals.origin {
        seat(analyser, &mut far, (origin.communicator, origin.peer));
        if !hop.totals.has_many_origins {
            seat(analyser, &mut near, (origin.communicator, origin.rank));
        }
    }
    if hop.basis == Basis::ReceiverOnly { (far, near) } else { (near, far) }
}

/// By its rank in the job. Where only its communicator's is known, the name says so, as `2@1f3a`.
pub fn name(end: &End, other: &End) -> Option<String> {
    let is_known =
        end.rank.is_some() && (end.rank != other.rank || end.communicator_rank.is_none());
    match (end.communicator_rank, &end.process, end.pid) {
        _ if is_known => end.rank.map(|rank| rank.to_string()),
        (Some(rank), ..) => Some(match end.communicator.filter(|_| end.rank != other.rank) {
            Some(hash) => format!("{rank}@{:04x}", hash as u16),
            None => rank.to_string(),
        }),
        (_, process, Some(pid)) => Some(format!("{}[{pid}]", process.as_deref().unwrap_or("pid"))),
        _ => end.address.clone(),
    }
}

/// The same in the traces of both hosts, where both know the addresses.
pub fn id(analyser: &Analyser, hop: &Hop, (sender, receiver): (&End, &End)) -> String {
    if let Some(end) = &analyser.pairing.queues()[hop.qp].info.net {
        return end.connection.clone();
    }
    let side = |end: &End| {
        let place = end.address.as_ref().or(end.device.as_ref()).map_or("?", String::as_str);
        format!("{place}/{}", end.queue_pairs.first().map_or("?".to_owned(), u32::to_string))
    };
    format!("{}>{}", side(sender), side(receiver))
}

fn rate(bytes: u64, first: Option<Timestamp>, last: Timestamp) -> Option<f64> {
    let ns = Some(last.since(first?)).filter(|ns| *ns > 0)?;
    Some(bytes as f64 * 1e9 / ns as f64)
}

/// Whether only its steps inside windows were seen.
fn is_sampled(analyser: &Analyser, hop: &Hop) -> bool {
    match analyser.pairing.queues()[hop.qp].info.probe {
        Probe::Uprobe => analyser.capture.windows.is_some(),
        probe => probe == Probe::Tcp && analyser.pairing.is_tcp_sampled,
    }
}

fn spread(all: &Latencies) -> Spread {
    Spread { steps: all.count, p50: all.percentile(50.0), p99: all.percentile(99.0), max: all.max }
}

fn place(analyser: &Analyser, hop: &Hop, localities: &Localities) -> HopPlacement {
    let members = analyser.pairing.queues().members(hop.qp, |qp| analyser.hops.has(qp));
    let (near, far): (Vec<_>, Vec<_>) = members.map(|qp| (qp.info.id, qp.peer)).unzip();
    let far: Vec<_> = far.into_iter().flatten().collect();
    let (sending, receiving) =
        if hop.basis == Basis::ReceiverOnly { (far, near) } else { (near, far) };
    let side = |index: usize| hop.totals.sides.both().map(|both| spread(&both[index]));
    HopPlacement {
        sender: placement::end(analyser, localities, &sending, false),
        receiver: placement::end(analyser, localities, &receiving, true),
        local_alpha_ns: side(0),
        remote_alpha_ns: side(1),
    }
}

fn alpha(totals: &Totals) -> Alpha {
    let seen = || Phase::ALL.into_iter().zip(&totals.phases).filter(|(_, all)| all.count > 0);
    Alpha {
        p50: totals.alpha.percentile(50.0),
        p99: totals.alpha.percentile(99.0),
        max: (totals.alpha.count > 0).then_some(totals.alpha.max),
        total: seen().map(|(_, all)| all.total).reduce(u64::saturating_add),
        phases: seen().map(|(phase, all)| (phase, all.total)).collect(),
        causes: totals.causes.map(by_cause),
        phase_spread: seen().map(|(phase, all)| (phase, spread(all))).collect(),
        histogram: totals.alpha.buckets(),
    }
}

fn entry(
    analyser: &Analyser,
    (number, hop): (usize, &Hop),
    localities: &Localities,
) -> report::Hop {
    let (totals, (sender, receiver)) = (&hop.totals, ends(analyser, hop));
    let sees_transit = hop.basis != Basis::ReceiverOnly && totals.alpha.count > 0;
    // A large message has a flight only where a stall fell into it.
    let qp = &analyser.pairing.queues()[hop.qp];
    let is_net = qp.info.kind() == PathKind::NcclNet;
    let has_flight = totals.phases[Phase::Flight as usize].count
        > if is_net { totals.alpha.count / 2 } else { 0 };
    report::Hop {
        number,
        path: qp.info.kind(),
        retransmits: qp.is_kernel_tcp().then_some(qp.stream.retransmits),
        id: id(analyser, hop, (&sender, &receiver)),
        from: name(&sender, &receiver),
        to: name(&receiver, &sender),
        basis: hop.basis,
        communicator: totals
            .origin
            .map(|origin| origin.communicator)
            .filter(|hash| *hash != 0)
            .map(|hash| format!("{hash:#x}")),
        channel: totals.origin.map(|origin| origin.channel),
        sender,
        receiver,
        steps: totals.steps,
        bytes: totals.bytes,
        bytes_per_second: rate(totals.bytes, totals.first, totals.last)
            .filter(|_| totals.unsized_steps == 0 && !is_sampled(analyser, hop)),
        empty_steps: totals.empty_steps,
        unsized_steps: totals.unsized_steps,
        summed_steps: totals.summed_steps,
        timed_steps: totals.alpha.count,
        estimated_steps: totals.estimated_steps,
        perturbed_steps: totals.perturbed_steps,
        bandwidth_bound: match qp.is_kernel_tcp() {
            true => totals.phases[Phase::Doorbell as usize].count == 0,
            false => {
                sees_transit && !has_flight && totals.bytes / totals.steps.max(1) > SMALL_BYTES
            }
        },
        size_ns: sees_transit.then_some(totals.size_ns),
        queued_ns: sees_transit.then_some(totals.queued_ns),
        alpha_ns: alpha(totals),
        placement: place(analyser, hop, localities),
        culprits: worst_culprits(analyser, &totals.culprits),
    }
}

pub fn all(analyser: &Analyser, localities: &Localities) -> Vec<report::Hop> {
    let mut hops: Vec<_> =
        analyser.hops.all.iter().enumerate().map(|hop| entry(analyser, hop, localities)).collect();
    hops.sort_by_cached_key(|hop| {
        let end = |end: &End| {
            (
                end.rank,
                end.communicator_rank,
                end.pid,
                hop.channel,
                end.queue_pairs.first().copied(),
            )
        };
        (end(&hop.sender), end(&hop.receiver), hop.basis)
    });
    hops
}

pub fn ports(analyser: &Analyser) -> Vec<Port> {
    let mut ports = BTreeMap::new();
    for hop in analyser
        .hops
        .all
        .iter()
        .filter(|hop| hop.basis != Basis::ReceiverOnly && !is_sampled(analyser, hop))
    {
        let info = &analyser.pairing.queues()[hop.qp].info;
        if let Some(device) = info.device.as_ref().filter(|_| !info.in_memory) {
            let (bytes, first, last, _) = ports.entry((device, info.port)).or_insert((
                0u64,
                Timestamp::FOREVER,
                Timestamp::NEVER,
                info.bytes_per_second,
            ));
            *bytes = bytes.saturating_add(hop.totals.bytes);
            *first = hop.totals.first.unwrap_or(Timestamp::FOREVER).min(*first);
            *last = hop.totals.last.max(*last);
        }
    }
    let entries = ports.into_iter().map(|((device, _), (bytes, first, last, nominal))| Port {
        device: device.clone(),
        sent_bytes_per_second: rate(bytes, Some(first), last),
        nominal_bytes_per_second: nominal,
    });
    entries.collect()
}
