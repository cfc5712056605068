//! Follows the chain of transfers backwards from a receipt, and finds where it stood still.

use std::collections::BTreeMap;

use commprobe_analysis::impact::NOTICEABLE_NS;
use commprobe_trace::Pid;

use super::clock::hosts::{ClockId, Pairs};
use super::connections::{self, Place};
use super::joining::{Joined, transit};
use super::lane::{Received, Sent};
use super::matching::Matcher;
use super::stalls::{ProcessStalls, Stalled};
use super::store::Store;
use super::traffic::Traced;

/// A thread acts, and a transfer arrives, within this many usual transits.
const USUAL_TIMES: u64 = 4;

pub type NodeId = usize;

/// A process with connections.
pub struct Node<'a> {
    pub trace: usize,
    pub pid: Pid,
    inbound: Vec<usize>,
    outbound: Vec<usize>,
    stalls: ProcessStalls<'a>,
    /// Those on its host, if they pass data on in a way that no trace shows.
    pub siblings: Vec<NodeId>,
}

#[derive(Clone, Copy)]
pub struct Receipt {
    link: usize,
    place: usize,
    pub node: NodeId,
    pub seen: u64,
}

#[derive(Clone, Copy, PartialEq)]
pub enum Stage {
    /// Its input was there, and it did not look.
    Seeing,
    /// It had its last input, and did not post. It may have been computing.
    Acting,
    /// On the link with this number.
    Flying(usize),
}

/// A time for which the chain stood at one place.
#[derive(Clone, Copy)]
pub struct Hold {
    pub node: NodeId,
    pub stage: Stage,
    pub end: u64,
    pub ns: u64,
    pub stalled: Stalled,
    /// Its last input was a sibling's.
    pub came_unseen: bool,
}

/// From one receipt back to the one that it waited for.
#[derive(Default)]
pub struct Leg {
    /// The latest first.
    pub holds: Vec<Hold>,
    pub ns: u64,
    pub earlier: Option<Receipt>,
}

pub struct Graph<'a> {
    pub traces: &'a [Traced],
    pub nodes: Vec<Node<'a>>,
    ids: BTreeMap<(usize, Pid), NodeId>,
    links: &'a [Joined<'a>],
    /// For each link, its sender and its receiver.
    ends: Vec<[NodeId; 2]>,
    matchers: Vec<Matcher<'a>>,
    pairs: &'a Pairs,
}

impl<'a> Graph<'a> {
    pub fn process(&self, node: NodeId) -> (usize, Pid) {
        (self.nodes[node].trace, self.nodes[node].pid)
    }

    pub fn new(
        (traces, clocks): (&'a [Traced], &[ClockId]),
        (links, pairs): (&'a [Joined<'a>], &'a Pairs),
        store: &'a Store,
    ) -> Self {
        let (mut nodes, mut ids) = (Vec::new(), BTreeMap::new());
        let mut node_at = |place: Place| {
            let (trace, pid) = (place.0, connections::endpoint(traces, place).info.pid);
            *ids.entry((trace, pid)).or_insert_with(|| {
                let stalls = traces[trace].stalls.of_process(pid, store);
                let (inbound, outbound, siblings) = Default::default();
                nodes.push(Node { trace, pid, inbound, outbound, stalls, siblings });
                nodes.len() - 1
            })
        };
        let ends = links.iter().map(|it| [it.connection.sender, it.connection.receiver]);
        let ends = Vec::from_iter(ends.map(|ends| ends.map(&mut node_at)));
        let mut hosts: BTreeMap<_, Vec<NodeId>> = BTreeMap::new();
        for (id, node) in nodes.iter().enumerate() {
            hosts.entry(clocks[node.trace]).or_default().push(id);
        }
        for (at, (link, [sender, receiver])) in links.iter().zip(&ends).enumerate() {
            nodes[*receiver].inbound.push(at);
            nodes[*sender].outbound.push(at);
            if link.clocks.0 == link.clocks.1 && sender != receiver {
                hosts.remove(&link.clocks.0);
            }
        }
        for together in hosts.values() {
            for id in together {
                nodes[*id].siblings.extend(together.iter().filter(|other| *other != id).take(64));
            }
        }
        let matchers = links.iter().map(|link| Matcher::new(link.connection, store)).collect();
        Self { traces, nodes, ids, links, ends, matchers, pairs }
    }

    pub fn node(&self, trace: usize, pid: Pid) -> Option<NodeId> {
        self.ids.get(&(trace, pid)).copied()
    }

    /// For each node, a number that it shares with those that paired transfers join it to.
    pub fn groups(&self) -> Vec<usize> {
        let paired = self.links.iter().zip(&self.ends).filter(|(link, _)| !link.runs.is_empty());
        connections::groups(self.nodes.len(), paired.map(|(_, ends)| (ends[0], ends[1])))
    }

    /// The last one that is paired with its post.
    pub fn receipt_before(&mut self, node: NodeId, time: u64) -> Option<Receipt> {
        let each = self.nodes[node].inbound.iter().filter_map(|&link| {
            let (matcher, runs) = (&mut self.matchers[link], &self.links[link].runs);
            let before = matcher.received_before(time);
            let run = runs[..runs.partition_point(|run| run.received < before)].last()?;
            let place = before.min(run.received + run.length).checked_sub(1)?;
            Some(Receipt { link, place, node, seen: matcher.received(place).seen() })
        });
        each.filter(|receipt| receipt.seen < time).max_by_key(|receipt| receipt.seen)
    }

    /// Whether it had received more than it had sent. Absent if its transfers are not numbered.
    pub fn owed_answer(&mut self, node: NodeId, time: u64) -> Option<bool> {
        let Node { inbound, outbound, .. } = &self.nodes[node];
        let [received, sent] = [(inbound, false), (outbound, true)].map(|(links, is_sent)| {
            let counts =
                links.iter().map(|link| self.matchers[*link].carried_before(time, is_sent));
            counts.map(|count| count.map(u128::from)).sum::<Option<u128>>()
        });
        Some(received? > sent?)
    }

    fn transfer(&mut self, Receipt { link, place, .. }: Receipt) -> Option<(Sent, Received)> {
        let (matcher, runs) = (&mut self.matchers[link], &self.links[link].runs);
        let run = runs[..runs.partition_point(|run| run.received <= place)].last()?;
        Some((matcher.sent(run.sent + (place - run.received)), matcher.received(place)))
    }

    fn hold(&mut self, node: NodeId, stage: Stage, (end, ns): (u64, u64), reaction: u64) -> Hold {
        let stalled = self.nodes[node].stalls.leading_to(end.saturating_sub(ns), end, reaction);
        Hold { node, stage, end, ns, stalled, came_unseen: false }
    }

    fn transit(&self, link: usize, (sent, received): (Sent, Received)) -> Option<u64> {
        let link = &self.links[link];
        Some(transit(self.pairs.get(&link.clocks)?, link.direction, sent, received)?.max(0) as u64)
    }

    fn reaction(&self, link: usize) -> u64 {
        let usual = self.links[link].timing.map_or(0, |timing| timing.usual_ns);
        NOTICEABLE_NS.max(usual.saturating_mul(USUAL_TIMES))
    }

    /// If the post waited for the receiver to post the receive or to free a slot, when that was.
    /// Both that and `sent_at` are on the receiver's clock.
    fn cleared_at(&mut self, receipt: Receipt, sent_at: u64) -> Option<u64> {
        let ((sent, received), reaction) = (self.transfer(receipt)?, self.reaction(receipt.link));
        let ([sender, receiver], posted) = (self.ends[receipt.link], sent.posted());
        let idle = posted - self.receipt_before(sender, posted + 1)?.seen;
        if idle < NOTICEABLE_NS || self.is_stalled(sender, (posted, idle), reaction) {
            return None;
        }
        match received.expected() {
            Some(expected) => (sent_at.saturating_sub(expected) < idle / 2).then_some(expected),
            None => self.is_stalled(receiver, (sent_at, idle), reaction).then_some(sent_at),
        }
    }

    /// The time of the last post that is paired, and its receipt.
    fn post_before(&mut self, node: NodeId, time: u64) -> Option<(u64, Receipt)> {
        let each = self.nodes[node].outbound.iter().filter_map(|&link| {
            let (matcher, runs) = (&mut self.matchers[link], &self.links[link].runs);
            let last = matcher.sent_before(time).checked_sub(1)?;
            let run = runs[..runs.partition_point(|run| run.sent <= last)].last()?;
            let place = run.received + last.checked_sub(run.sent).filter(|at| *at < run.length)?;
            let (node, seen) = (self.ends[link][1], matcher.received(place).seen());
            Some((matcher.sent(last).posted(), Receipt { link, place, node, seen }))
        });
        each.filter(|(posted, _)| *posted < time).max_by_key(|(posted, _)| *posted)
    }

    /// A collective is not over until its last post. If a receiver held that up, on this node or a
    /// sibling, the chain goes on at that receiver.
    fn past_a_held_post(
        &mut self,
        leg: &mut Leg,
        (node, time): (NodeId, u64),
        reaction: u64,
    ) -> Option<(NodeId, u64)> {
        let idle = time - self.receipt_before(node, time)?.seen;
        if idle < NOTICEABLE_NS || self.is_stalled(node, (time, idle), reaction) {
            return None;
        }
        let host = Vec::from_iter(self.nodes[node].siblings.iter().copied().chain([node]));
        let input =
            host.iter().filter_map(|it| Some(self.receipt_before(*it, time)?.seen)).max()?;
        let posts = host.iter().filter_map(|it| self.post_before(*it, time));
        let (posted, receipt) = posts.max_by_key(|(posted, _)| *posted)?;
        let is_whole = !self.traces[self.nodes[node].trace].has_gap_between(posted, time);
        (posted.saturating_sub(input) >= NOTICEABLE_NS && is_whole).then_some(())?;
        let transfer = self.transfer(receipt)?;
        let sent_at = receipt.seen.saturating_sub(self.transit(receipt.link, transfer)?);
        let cleared = self.cleared_at(receipt, sent_at)?;
        self.add_idle(leg, node, (time, time - posted), reaction);
        leg.ns = leg.ns.saturating_add(sent_at.saturating_sub(cleared));
        Some((receipt.node, cleared))
    }

    pub fn leg_to(&mut self, receipt: Receipt) -> Leg {
        let mut leg = Leg::default();
        let Some((sent, received)) = self.transfer(receipt) else { return leg };
        let (link, [sender, receiver]) = (&self.links[receipt.link], self.ends[receipt.link]);
        let transit = self.transit(receipt.link, (sent, received));
        let (usual, error) = link.timing.map_or((0, 0), |it| (it.usual_ns, it.one_way.error));
        let reaction = self.reaction(receipt.link);
        let (seen, posted) = (received.seen(), sent.posted());

        let late = transit.map(|ns| ns.saturating_sub(usual));
        let away = received.not_yet().map(|time| seen - time);
        let unseen = late.into_iter().chain(away).min().unwrap_or(0);
        let mut seeing = 0;
        if unseen >= NOTICEABLE_NS {
            let hold = self.hold(receiver, Stage::Seeing, (seen, unseen), reaction);
            // Without both figures, only a stall shows that the data waited.
            let is_sure = late.and(away).is_some() && unseen / 2 >= error;
            seeing = if is_sure { unseen } else { hold.stalled.ns };
            leg.holds.push(Hold { ns: seeing, ..hold });
        }
        let flying = late.unwrap_or(0).saturating_sub(seeing);
        if flying >= reaction.saturating_add(error) {
            // The sender may have lost its CPU inside the post call.
            let span = (posted.saturating_add(flying), flying);
            let hold = self.hold(sender, Stage::Flying(receipt.link), span, reaction);
            leg.holds.push(hold);
        }
        leg.ns = transit.unwrap_or(seeing);

        let cleared = self.cleared_at(receipt, seen.saturating_sub(leg.ns));
        leg.ns = leg.ns.max(cleared.map_or(0, |cleared| seen - cleared));
        let actor = cleared.map_or((sender, posted), |cleared| (receiver, cleared));
        let actor = self.past_a_held_post(&mut leg, actor, reaction).unwrap_or(actor);
        self.follow_actor(&mut leg, actor, reaction);
        leg.holds.retain(|hold| hold.ns >= NOTICEABLE_NS);
        leg
    }

    fn is_stalled(&mut self, node: NodeId, span: (u64, u64), reaction: u64) -> bool {
        self.hold(node, Stage::Acting, span, reaction).stalled.ns > span.1 / 2
    }

    /// Finds the input for which a post at `time` waited.
    fn follow_actor(&mut self, leg: &mut Leg, (node, time): (NodeId, u64), reaction: u64) {
        let own = self.receipt_before(node, time);
        let is_explained = own.is_some_and(|own| {
            let idle = time - own.seen;
            idle < NOTICEABLE_NS || self.is_stalled(node, (time, idle), reaction)
        });
        let siblings = if is_explained { Vec::new() } else { self.nodes[node].siblings.clone() };
        let others = siblings.into_iter().filter_map(|other| self.receipt_before(other, time));
        let input = others.chain(own).max_by_key(|input| input.seen);
        let trace = self.nodes[node].trace;
        leg.earlier = input.filter(|input| !self.traces[trace].has_gap_between(input.seen, time));
        let Some(input) = leg.earlier else { return };
        self.add_idle(leg, node, (time, time - input.seen), reaction);
    }

    fn add_idle(&mut self, leg: &mut Leg, node: NodeId, (time, idle): (u64, u64), reaction: u64) {
        leg.ns = leg.ns.saturating_add(idle);
        if idle >= NOTICEABLE_NS {
            let hold = self.hold(node, Stage::Acting, (time, idle), reaction);
            let came_unseen = !self.nodes[node].siblings.is_empty() && hold.stalled.ns <= idle / 2;
            leg.holds.push(Hold { came_unseen, ..hold });
        }
    }
}
