//! The hosts, the links, and what is missing.

use std::collections::{BTreeMap, BTreeSet};

use commprobe_report::{Basis, Clock, Host, Link, Role};
use rustc_hash::FxHashMap;

use super::clock::hosts::{ClockId, Offsets};
use super::connections::{self, Place};
use super::joining::Joined;
use super::traffic::Traced;

/// A rank's number comes from a job's environment, and may be anything.
const MAX_MISSING_RANKS: usize = 1 << 16;

/// One for each clock.
pub fn hosts(traces: &[Traced], clocks: &[ClockId], offsets: Option<&Offsets>) -> Vec<Host> {
    let mut by_clock: BTreeMap<_, Vec<&Traced>> = BTreeMap::new();
    clocks.iter().zip(traces).for_each(|(id, trace)| by_clock.entry(*id).or_default().push(trace));
    let each = by_clock.iter().map(|(id, own)| {
        let clock = offsets.and_then(|offsets| {
            let (offset, reference) = (offsets.of[*id]?, by_clock[&offsets.reference][0]);
            let leads = own[0].wall_lead().zip(reference.wall_lead());
            Some(Clock {
                reference: reference.host().to_owned(),
                at_ns: offsets.at,
                offset_ns: offset.ns,
                wall_offset_ns: leads
                    .and_then(|(own, other)| own.checked_sub(other)?.checked_add(offset.ns)),
                error_ns: offset.error_ns,
                drift_ppm: offset.drift.map(|drift| drift.0),
                drift_error_ppm: offset.drift.map(|drift| drift.1),
            })
        });
        let reports = || own.iter().map(|trace| &trace.report);
        let workers = reports().flat_map(|report| {
            let tids = BTreeSet::from_iter(report.evidence.workers.iter().map(|it| it.tid));
            report
                .threads
                .iter()
                .filter(move |it| tids.contains(&it.tid) && it.role != Role::Compute)
        });
        let times = workers.filter_map(|thread| thread.scheduling.as_ref());
        let (stalled, whole) = times.fold((0.0, 0.0), |(stalled, whole), times| {
            (stalled + times.stalled_ns as f64, whole + times.lifetime_ns() as f64)
        });
        let sending =
            reports().flat_map(|it| &it.hops).filter(|hop| hop.basis != Basis::ReceiverOnly);
        Host {
            name: own[0].host().to_owned(),
            ranks: own.iter().flat_map(|trace| trace.ranks().into_keys()).collect(),
            steps: sending.map(|hop| hop.steps).fold(0, u64::saturating_add),
            stalled_share: (whole > 0.0).then(|| stalled / whole),
            clock,
        }
    });
    each.collect()
}

/// When each trace began after the earliest: by the traffic where that tells, else by the wall clock.
pub fn starts(traces: &[Traced], clocks: &[ClockId], hosts: &[Host]) -> Vec<Option<u64>> {
    let ahead = |clock: &ClockId| hosts[*clock].clock.as_ref()?.wall_offset_ns;
    let on_wall = traces.iter().zip(clocks).map(|(trace, clock)| {
        trace
            .report
            .capture
            .started_unix_ns?
            .checked_add_signed(ahead(clock).unwrap_or(0).checked_neg()?)
    });
    let earliest = on_wall.clone().flatten().min().unwrap_or(0);
    on_wall.map(|start| Some(start? - earliest)).collect()
}

pub fn links(traces: &[Traced], joined: &[Joined], held: &BTreeMap<usize, u64>) -> Vec<Link> {
    let between_traces =
        joined.iter().enumerate().filter(|(_, it)| !it.connection.is_in_one_trace());
    let each = between_traces.map(|(at, Joined { connection, runs, timing, .. })| {
        let info = |place: Place| &connections::endpoint(traces, place).info;
        let party = |place: Place| traces[place.0].party(info(place).pid);
        Link {
            sender: party(connection.sender),
            receiver: party(connection.receiver),
            device: info(connection.sender).device.clone(),
            queue_pair: Some(info(connection.sender))
                .filter(|end| end.net.is_none())
                .map(|end| end.number),
            sent: connection.sent.list.len() as u64,
            received: connection.received.list.len() as u64,
            paired: runs.iter().map(|run| run.length as u64).sum(),
            arrived_before_sent: timing.map(|timing| timing.arrived_before_sent),
            one_way_ns: timing.map(|timing| timing.one_way),
            held_ns: held.get(&at).copied().unwrap_or(0),
        }
    });
    each.collect()
}

/// A trace may lack a queue pair at an address that it has: no window saw it in use.
pub fn missing_addresses(traces: &[Traced], peers: &FxHashMap<Place, Place>) -> Vec<String> {
    let ends = traces.iter().flat_map(|trace| &trace.endpoints);
    let known = BTreeSet::from_iter(ends.filter_map(|end| end.info.address.as_ref()));
    let lone = connections::open_ends(traces).filter(|(place, _)| !peers.contains_key(place));
    let wanted = BTreeSet::from_iter(lone.filter_map(|(_, end)| end.info.peer_address.as_ref()));
    wanted.difference(&known).map(|address| (*address).clone()).collect()
}

pub fn missing_ranks(hosts: &[Host]) -> Vec<u32> {
    let seen = BTreeSet::from_iter(hosts.iter().flat_map(|host| host.ranks.iter().copied()));
    let below_highest = 0..seen.last().copied().unwrap_or(0);
    below_highest.filter(|rank| !seen.contains(rank)).take(MAX_MISSING_RANKS).collect()
}
