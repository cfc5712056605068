//! Finds the other end of each queue pair among the traces, and which traces share a clock.

use commprobe_analysis::pairing::may_reach;
use commprobe_trace::{Connection, ConnectionId, PathKind};
use rustc_hash::FxHashMap;

use super::clock::hosts::ClockId;
use super::lane::Lane;
use super::traffic::{Endpoint, Traced};

/// Within one boot, the wall clock's lead changes only when that clock is set.
const SAME_BOOT_NS: u64 = 1_000_000_000;
/// Of the queue pairs that have the right numbers, this many are looked at.
const CANDIDATES: usize = 1 << 14;

/// A trace's place in the list, and one of its queue pairs.
pub type Place = (usize, ConnectionId);

pub fn endpoint(traces: &[Traced], (trace, qp): Place) -> &Endpoint {
    &traces[trace].endpoints[qp.index()]
}

pub fn shares_clock(one: &Traced, other: &Traced) -> bool {
    let leads = one.wall_lead().zip(other.wall_lead());
    one.host() == other.host() && leads.is_none_or(|(a, b)| a.abs_diff(b) < SAME_BOOT_NS)
}

/// Each trace's clock. Clocks are numbered in the order of their first traces.
pub fn clocks(traces: &[Traced]) -> Vec<ClockId> {
    let mut firsts: Vec<&Traced> = Vec::new();
    let each = traces.iter().map(|trace| {
        firsts.iter().position(|first| shares_clock(first, trace)).unwrap_or_else(|| {
            firsts.push(trace);
            firsts.len() - 1
        })
    });
    each.collect()
}

/// How far apart the middles of two traces are on the wall clock.
pub fn wall_distance(one: &Traced, other: &Traced) -> u64 {
    let middle = |trace: &Traced| {
        let capture = &trace.report.capture;
        capture.started_unix_ns.unwrap_or(0).saturating_add(capture.duration_ns / 2)
    };
    middle(one).abs_diff(middle(other))
}

/// The queue pairs whose peer is not in their own trace.
pub fn open_ends(traces: &[Traced]) -> impl Iterator<Item = (Place, &Endpoint)> {
    let all = traces.iter().enumerate().flat_map(|(at, trace)| {
        trace.endpoints.iter().map(move |endpoint| ((at, endpoint.info.id), endpoint))
    });
    // No other host's trace has their receiving ends.
    let all =
        all.filter(|(_, end)| !matches!(end.info.kind(), PathKind::KernelTcp | PathKind::Fabric));
    all.filter(|(_, end)| end.peer.is_none() && !end.is_looped && end.info.knows_peer())
}

/// What an end is known by, and what its peer is.
fn names(end: &Connection) -> [(Option<&str>, Option<u32>); 2] {
    match &end.net {
        Some(net) => {
            [net.sends, !net.sends].map(|sends| (Some(&*net.connection), Some(sends.into())))
        }
        None => [Some(end.number), end.peer_number].map(|number| (None, number)),
    }
}

/// Each pair is there in both directions. Two runs may use the same addresses and numbers, so the
/// nearest in time is taken.
pub fn peers(traces: &[Traced]) -> FxHashMap<Place, Place> {
    let mut by_names: FxHashMap<_, Vec<Place>> = FxHashMap::default();
    for (place, Endpoint { info, .. }) in open_ends(traces) {
        by_names.entry(names(info)).or_default().push(place);
    }
    let choices = open_ends(traces).filter_map(|(place, Endpoint { info, .. })| {
        let [own, peers] = names(info);
        let alike = by_names.get(&[peers, own])?.iter().take(CANDIDATES);
        let reached = alike.filter(|other| {
            let other_info = &endpoint(traces, **other).info;
            other.0 != place.0 && may_reach(info, other_info) && may_reach(other_info, info)
        });
        Some((
            place,
            *reached.min_by_key(|other| wall_distance(&traces[place.0], &traces[other.0]))?,
        ))
    });
    let choices: FxHashMap<_, _> = choices.collect();
    let mutual = choices.iter().filter(|(own, other)| choices.get(other) == Some(own));
    mutual.map(|(own, other)| (*own, *other)).collect()
}

/// The two lanes of one direction of a connection.
#[derive(Clone, Copy)]
pub struct LanePair<'a> {
    pub sender: Place,
    pub receiver: Place,
    pub sent: &'a Lane,
    pub received: &'a Lane,
}

impl LanePair<'_> {
    pub fn is_in_one_trace(&self) -> bool {
        self.sender.0 == self.receiver.0
    }
}

/// `nothing` stands for the lane of a receiver that got no transfer.
pub fn all<'a>(
    traces: &'a [Traced],
    peers: &FxHashMap<Place, Place>,
    nothing: &'a Lane,
) -> Vec<LanePair<'a>> {
    let each = traces.iter().enumerate().flat_map(|(at, trace)| {
        trace.endpoints.iter().filter_map(move |end| {
            let (sender, sent) = ((at, end.info.id), end.sent.as_deref()?);
            let peer = end.peer.map(|peer| (at, peer)).or_else(|| peers.get(&sender).copied())?;
            // After a late start, the two ends may have met a connection's queue pairs in another order.
            let receiver = match endpoint(traces, peer) {
                Endpoint { received: None, lead, .. } => (peer.0, *lead),
                _ => peer,
            };
            let received = endpoint(traces, receiver).received.as_deref().unwrap_or(nothing);
            Some(LanePair { sender, receiver, sent, received })
        })
    });
    each.collect()
}

/// Numbers the sets of things that `edges` join, each by its lowest member.
pub fn groups(count: usize, edges: impl Iterator<Item = (usize, usize)>) -> Vec<usize> {
    fn root(parents: &mut [usize], mut at: usize) -> usize {
        while parents[at] != at {
            parents[at] = parents[parents[at]];
            at = parents[at];
        }
        at
    }
    let mut parents = Vec::from_iter(0..count);
    for (one, other) in edges {
        let (one, other) = (root(&mut parents, one), root(&mut parents, other));
        parents[one.max(other)] = one.min(other);
    }
    (0..count).map(|at| root(&mut parents, at)).collect()
}
