//! Who held up the job's critical path, over the whole of the traces.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use commprobe_analysis::impact::NOTICEABLE_NS;
use commprobe_report::{Cause, Delays, Holder, Party, add};
use rustc_hash::FxHashSet;

use super::path::{Graph, Hold, NodeId, Stage};
use super::stalls::InterferenceId;
use super::timeline::{Chart, Layer};

/// What one process did to the path. Times are on its own clock.
#[derive(Clone, Default)]
pub struct Held {
    pub stalled: Delays,
    interferences: BTreeMap<InterferenceId, u64>,
    /// It had its CPU, and others are known to have waited.
    pub late: Delays,
    /// It had its CPU, and may have been late.
    pub quiet_ns: u64,
    came_unseen: bool,
}

impl Held {
    pub fn add_stalls(&mut self, hold: &Hold) {
        self.stalled.add(hold.end, hold.stalled.ns);
        if let Some(interference) = hold.stalled.interference {
            add(self.interferences.entry(interference).or_default(), hold.stalled.ns);
        }
    }

    /// What stalls leave of the hold.
    pub fn add_lateness(&mut self, hold: &Hold) {
        self.late.add(hold.end, hold.ns.saturating_sub(hold.stalled.ns));
        self.came_unseen |= hold.came_unseen;
    }

    pub fn total_ns(&self) -> u64 {
        self.stalled.total_ns.saturating_add(self.late.total_ns)
    }

    pub fn holder(&self, graph: &Graph, node: NodeId) -> Holder {
        let trace = &graph.traces[graph.nodes[node].trace];
        let is_late = self.late.total_ns > self.stalled.total_ns;
        let most = if is_late { self.late } else { self.stalled };
        let interference =
            self.interferences.iter().max_by_key(|(_, ns)| **ns).filter(|_| !is_late);
        let interference =
            interference.and_then(|(id, _)| trace.stalls.interferences.get(*id as usize));
        let sees_stalls = trace.report.capture.sees_scheduler();
        let siblings = graph.nodes[node].siblings.iter().filter(|_| is_late && self.came_unseen);
        Holder {
            party: party(graph, node),
            held_ns: self.total_ns(),
            count: most.count,
            longest_ns: most.longest_ns,
            longest_at_ns: most.longest_at.saturating_sub(trace.start),
            cause: interference
                .map(|interference| interference.0)
                .or(sees_stalls.then_some(Cause::Running)),
            culprit: interference.and_then(|interference| interference.1.clone()),
            or_ranks: siblings.filter_map(|other| party(graph, *other).rank).collect(),
        }
    }
}

fn party(graph: &Graph, node: NodeId) -> Party {
    graph.traces[graph.nodes[node].trace].party(graph.nodes[node].pid)
}

pub struct Holds {
    /// By node.
    pub nodes: Vec<Held>,
    /// By link.
    pub links: BTreeMap<usize, u64>,
}

impl Holds {
    /// Walks from the last receipt of each set of connected processes to the first.
    pub fn on_whole_path(graph: &mut Graph, chart: &mut Chart) -> Self {
        let mut holds = Self { nodes: vec![Held::default(); graph.nodes.len()], links: [].into() };
        let (mut counted, mut walked) = (FxHashSet::default(), FxHashSet::default());
        for (node, group) in graph.groups().into_iter().enumerate() {
            if graph.receipt_before(node, u64::MAX).is_some() && walked.insert(group) {
                holds.walk(graph, node, &mut counted, chart);
            }
        }
        holds
    }

    fn walk(
        &mut self,
        graph: &mut Graph,
        from: NodeId,
        counted: &mut FxHashSet<(NodeId, u64)>,
        chart: &mut Chart,
    ) {
        // Transfers that were paired wrongly could lead in a circle.
        let mut reached = vec![u64::MAX; graph.nodes.len()];
        let mut next = graph.receipt_before(from, u64::MAX);
        while let Some(receipt) = next {
            reached[receipt.node] = receipt.seen;
            let leg = graph.leg_to(receipt);
            for hold in &leg.holds {
                // From here on it is the path of an earlier walk.
                if !counted.insert((hold.node, hold.end)) {
                    return;
                }
                let before = self.nodes[hold.node].total_ns();
                self.add(graph, hold);
                let held_ns = self.nodes[hold.node].total_ns() - before;
                chart.add(Layer::LateByTransfers, graph.process(hold.node), hold.end, held_ns);
            }
            next = (leg.earlier.filter(|earlier| earlier.seen < reached[earlier.node]))
                .or_else(|| graph.receipt_before(receipt.node, receipt.seen));
        }
    }

    fn add(&mut self, graph: &mut Graph, hold: &Hold) {
        let (held, rest) = (&mut self.nodes[hold.node], hold.ns.saturating_sub(hold.stalled.ns));
        held.add_stalls(hold);
        // At its very end, a burst of posts may have settled the debt.
        let near_end = hold.end.saturating_sub(NOTICEABLE_NS - 1);
        match hold.stage {
            _ if rest < hold.stalled.ns => {}
            Stage::Seeing => held.add_lateness(hold),
            // A rank that owes nothing is computing, as all do between collectives.
            Stage::Acting if graph.owed_answer(hold.node, near_end) == Some(false) => {}
            Stage::Acting => add(&mut held.quiet_ns, rest),
            Stage::Flying(link) => add(self.links.entry(link).or_default(), rest),
        }
    }

    /// The longest holder first.
    pub fn holders(&self, graph: &Graph) -> Vec<Holder> {
        let holding = self.nodes.iter().enumerate().filter(|(_, held)| held.total_ns() > 0);
        let mut holders = Vec::from_iter(holding.map(|(node, held)| held.holder(graph, node)));
        holders.sort_by_key(|holder| Reverse(holder.held_ns));
        holders
    }
}
