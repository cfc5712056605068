//! Tells each trace's report what the other traces know: who its far ends are, and what they did.

use std::collections::{BTreeMap, BTreeSet};

use commprobe_analysis::summary::end_name;
use commprobe_report::{Basis, Delays, End, Phase, Report, StepEntry};
use commprobe_trace::{ConnectionId, Pid};
use rustc_hash::FxHashMap;

use super::clock::hosts::Pairs;
use super::connections::{self, Place};
use super::holders::Holds;
use super::joining::{Joined, offset};
use super::matching::Matcher;
use super::path::Graph;
use super::store::Store;
use super::traffic::Traced;

/// A transfer that was posted this long before the receiver's trace ended was not merely under way.
const UNCLAIMED_NS: u64 = 100_000_000;

/// By a hop's id, the names of its sender and its receiver.
pub type HopNames = FxHashMap<String, [Option<String>; 2]>;

/// What one trace lacks.
#[derive(Default)]
pub struct RemoteInfo {
    far_ends: FxHashMap<ConnectionId, End>,
    /// For a receiving end, how many of its steps the sender's trace has sizes of, and their sum.
    sizes: FxHashMap<ConnectionId, (u64, u64)>,
    members: BTreeMap<Pid, OfMember>,
}

#[derive(Default)]
struct OfMember {
    peers: BTreeSet<(usize, Pid)>,
    has_untraced_peer: bool,
    has_polling_peer: bool,
    unclaimed: u64,
    /// Its lateness on the critical path, and the time there that may have been lateness.
    on_path: Option<(Delays, u64)>,
}

pub fn of_peers(traces: &[Traced], peers: &FxHashMap<Place, Place>) -> Vec<RemoteInfo> {
    let mut all = Vec::from_iter(traces.iter().map(|_| RemoteInfo::default()));
    let hops = traces
        .iter()
        .enumerate()
        .flat_map(|(at, it)| it.report.hops.iter().map(move |hop| (at, hop)));
    let ends = hops.flat_map(|(at, hop)| [&hop.sender, &hop.receiver].map(|end| (at, end)));
    let ranks: FxHashMap<Place, _> =
        ends.filter_map(|(at, end)| Some(((at, end.id?), end.rank))).collect();
    for (place, near) in connections::open_ends(traces) {
        let remote_info = &mut all[place.0];
        let member = remote_info.members.entry(near.info.pid).or_default();
        let Some(&peer) = peers.get(&place) else {
            member.has_untraced_peer = true;
            continue;
        };
        let (far, other) = (&connections::endpoint(traces, peer).info, &traces[peer.0]);
        let known = other.report.evidence.members.get(&far.pid);
        member.peers.insert((peer.0, far.pid));
        member.has_polling_peer |= other.report.evidence.is_polling(far.pid);
        let end = End {
            host: Some(other.host().to_owned()),
            rank: ranks.get(&peer).copied().unwrap_or(known.and_then(|member| member.rank)),
            pid: Some(far.pid),
            process: known.map(|member| member.name.clone()),
            device: far.device.clone(),
            ..End::default()
        };
        remote_info.far_ends.insert(place.1, end);
    }
    all
}

pub fn add_unclaimed(
    all: &mut [RemoteInfo],
    traces: &[Traced],
    link: &Joined,
    pairs: &Pairs,
    store: &Store,
) -> Option<()> {
    let (connection, last) = (link.connection, link.runs.last()?);
    let got_all = last.received + last.length == connection.received.list.len();
    let (first, receiver) = (last.sent + last.length, &traces[connection.receiver.0]);
    let waiting = connection.sent.list.len().checked_sub(first).filter(|n| *n > 0 && got_all)?;
    let posted = Matcher::new(connection, store).sent(first).posted();
    let ahead = offset(pairs.get(&link.clocks)?, link.direction, posted).high?;
    let posted = posted.saturating_add_signed(ahead);
    let is_watched = !receiver.has_gap_between(posted, receiver.end());
    (posted.saturating_add(UNCLAIMED_NS) < receiver.end() && is_watched).then_some(())?;
    let pid = connections::endpoint(traces, connection.receiver).info.pid;
    all[connection.receiver.0].members.get_mut(&pid)?.unclaimed += waiting as u64;
    Some(())
}

/// Under adaptive routing a receiver may not know its sizes, and its sender always does.
pub fn add_sizes(all: &mut [RemoteInfo], traces: &[Traced], link: &Joined, store: &Store) {
    let (trace, end) = link.connection.receiver;
    let mut hops = traces[trace].report.hops.iter();
    if hops.any(|hop| hop.receiver.id == Some(end) && hop.unsized_steps > 0) {
        let (mut matcher, sum) =
            (Matcher::new(link.connection, store), all[trace].sizes.entry(end).or_default());
        for run in &link.runs {
            for bytes in matcher.transfers(*run).filter_map(|(sent, _)| sent.bytes()) {
                *sum = (sum.0 + 1, sum.1.saturating_add(bytes));
            }
        }
    }
}

pub fn add_path(all: &mut [RemoteInfo], graph: &mut Graph, holds: &Holds) {
    for (id, held) in holds.nodes.iter().enumerate() {
        let is_on_a_path = graph.receipt_before(id, u64::MAX).is_some();
        let (trace, pid) = (graph.nodes[id].trace, graph.nodes[id].pid);
        if let Some(member) = all[trace].members.get_mut(&pid).filter(|_| is_on_a_path) {
            let longest_at = held.late.longest_at.saturating_sub(graph.traces[trace].start);
            member.on_path = Some((Delays { longest_at, ..held.late }, held.quiet_ns));
        }
    }
}

/// The median flight of the hops between hosts, with uprobes or without.
pub fn usual_flights(traces: &[Traced]) -> [Option<u64>; 2] {
    [false, true].map(|is_perturbed| {
        let hops = traces.iter().flat_map(|trace| &trace.report.hops).filter(|hop| {
            hop.basis == Basis::SenderAck
                && !hop.is_outside_verbs()
                && (hop.perturbed_steps > 0) == is_perturbed
        });
        let flights = hops.filter_map(|hop| hop.alpha_ns.phase_spread.get(&Phase::Flight)?.p50);
        super::lower_median(flights.collect())
    })
}

impl RemoteInfo {
    pub fn apply(self, report: &mut Report) -> HopNames {
        let (host, mut names) = (Some(report.capture.host.clone()), HopNames::default());
        let complete = |near: &mut End, far: &mut End| {
            near.host = host.clone();
            match near.id.and_then(|id| self.far_ends.get(&id)).cloned() {
                Some(known) => {
                    let End { host, rank, pid, process, device, .. } = known;
                    *far = End {
                        host,
                        rank: rank.or(far.rank),
                        pid,
                        process,
                        device,
                        ..std::mem::take(far)
                    };
                }
                None => far.host = host.clone().filter(|_| far.pid.is_some()),
            }
        };
        for hop in &mut report.hops {
            match hop.basis {
                Basis::ReceiverOnly => complete(&mut hop.receiver, &mut hop.sender),
                _ => complete(&mut hop.sender, &mut hop.receiver),
            }
            let told = hop
                .receiver
                .id
                .and_then(|id| self.sizes.get(&id))
                .filter(|_| hop.basis == Basis::ReceiverOnly);
            if let Some((steps, bytes)) = told
                && let Some(left) =
                    hop.steps.checked_sub(*steps).filter(|left| *left < hop.unsized_steps)
            {
                (hop.unsized_steps, hop.bytes) = (left, *bytes);
            }
            hop.from = end_name(&hop.sender, &hop.receiver);
            hop.to = end_name(&hop.receiver, &hop.sender);
            names.insert(hop.id.clone(), [hop.from.clone(), hop.to.clone()]);
        }
        report.threads.iter_mut().for_each(|thread| thread.host = host.clone());
        let evidence = &mut report.evidence;
        evidence.failures.iter_mut().for_each(|it| complete(&mut it.near, &mut it.far));
        let slow = evidence.slow_steps.iter_mut().map(|step| &mut step.entry);
        let last = evidence.members.values_mut().filter_map(|member| member.last_step.as_mut());
        for step in report.slowest_steps.iter_mut().chain(slow).chain(last) {
            name_step(step, &report.capture.host, &names);
        }
        for (pid, remote_info) in self.members {
            let Some(member) = evidence.members.get_mut(&pid) else { continue };
            member.remote_peers = remote_info.peers;
            member.has_untraced_peer = remote_info.has_untraced_peer;
            member.has_polling_remote_peer = remote_info.has_polling_peer;
            member.unclaimed += remote_info.unclaimed;
            // A rank that answered late off the critical path kept nobody waiting.
            if let Some((late, quiet_ns)) = remote_info.on_path {
                member.late.total_ns = member.late.total_ns.min(quiet_ns);
                member.late =
                    if late.total_ns >= member.late.total_ns { late } else { member.late };
                member.is_on_a_path = true;
            }
        }
        names
    }
}

/// Gives a step the names that its hop has in the whole job.
pub fn name_step(step: &mut StepEntry, host: &str, names: &HopNames) {
    step.host = Some(host.to_owned());
    if let Some(known) = names.get(&step.hop) {
        [step.from, step.to] = known.clone();
    }
}
