//! Joins the ranks' collectives by communicator and sequence number, and explains the slow ones.

use std::cmp::Reverse;
use std::collections::BTreeMap;

use commprobe_analysis::impact::NOTICEABLE_NS;
use commprobe_report::SlowCollective;
use rustc_hash::{FxHashMap, FxHashSet};

use super::holders::{Held, Holds};
use super::path::{Graph, Hold, NodeId, Stage};
use super::spans::Shape;
use super::store::{Stamp, Store};
use super::timeline::{Chart, Layer, Process};

const MAX_COLLECTIVES: usize = 1 << 21;
const LISTED: usize = 20;

/// A communicator and a function, which number their collectives together.
type Series<'a> = (&'a str, Option<&'a str>);

/// One collective, over all its ranks.
struct Whole {
    ranks: u32,
    size_class: u16,
    sum_ns: u64,
    shortest_ns: u32,
    longest_ns: u32,
    /// The rank that spent longest in it, and its last receipt.
    slowest: (NodeId, u64),
}

impl Whole {
    /// A rank that comes late spends the least time in it.
    fn duration_ns(&self) -> u64 {
        (self.sum_ns - u64::from(self.shortest_ns)) / u64::from(self.ranks - 1)
    }
}

#[derive(Default)]
pub struct Collectives {
    pub joined: u64,
    pub slow: u64,
    /// Those that lost most.
    pub listed: Vec<SlowCollective>,
}

/// Adds the ranks that came late to `holds`.
pub fn explain(
    graph: &mut Graph,
    holds: &mut Holds,
    chart: &mut Chart,
    store: &Store,
) -> Collectives {
    let (mut found, mut slow) = (Collectives::default(), FxHashMap::default());
    for ((communicator, function), wholes) in join(graph, store) {
        let usual = usual_durations(&wholes);
        found.joined += wholes.len() as u64;
        for (sequence, whole) in &wholes {
            let (duration_ns, [usual_ns, quickest_ns]) =
                (whole.duration_ns(), usual[&whole.size_class]);
            let exceeds = |ns: u64| duration_ns > ns + (ns / 2).max(NOTICEABLE_NS);
            // If one rank is always late, the usual duration is no measure.
            if !exceeds(quickest_ns) {
                continue;
            }
            let usual_ns = if exceeds(usual_ns) { usual_ns } else { quickest_ns };
            let holder = first_late_rank(graph, whole, usual_ns);
            if holder.is_none() && !exceeds(usual[&whole.size_class][0]) {
                continue;
            }
            if let Some(late) = &holder {
                for hold in late.unanswered() {
                    holds.nodes[hold.node].add_lateness(hold);
                    let ns = hold.ns.saturating_sub(hold.stalled.ns);
                    chart.add(Layer::LateByTransfers, graph.process(hold.node), hold.end, ns);
                }
            }
            let late = holder.as_ref().map(|late| graph.process(late.node));
            slow.insert(((communicator, function), *sequence), (usual_ns, late));
            found.slow += 1;
            found.list(SlowCollective {
                communicator: communicator.to_owned(),
                function: function.map(String::from),
                sequence: *sequence,
                ranks: whole.ranks,
                duration_ns,
                usual_ns,
                transfers_away: holder.as_ref().map(|late| late.transfers_away),
                holder: holder.map(|late| late.held().holder(graph, late.node)),
            });
        }
    }
    draw(graph, &found.listed, &slow, chart, store);
    found
}

/// Each slow collective's usual duration, and its late rank.
type Slow<'a> = FxHashMap<(Series<'a>, u32), (u64, Option<Process>)>;

fn draw(graph: &Graph, listed: &[SlowCollective], slow: &Slow, chart: &mut Chart, store: &Store) {
    let keys = Vec::from_iter(
        listed.iter().map(|it| ((&*it.communicator, it.function.as_deref()), it.sequence)),
    );
    let mut visits = vec![Vec::new(); keys.len()];
    each_span(graph, store, |series, node, _, Stamp { time, extras: [ns, sequence] }| {
        let (key, process, ns) = ((series, sequence), graph.process(node), u64::from(ns));
        let Some(&(usual_ns, late)) = slow.get(&key) else { return };
        if late != Some(process) {
            chart.add(Layer::WaitingByTransfers, process, time, ns.saturating_sub(usual_ns));
        }
        if let Some(at) = keys.iter().position(|listed| *listed == key) {
            visits[at].push((process, [time.saturating_sub(ns), time]));
        }
    });
    for ((it, key), visits) in listed.iter().zip(&keys).zip(visits) {
        let name =
            || format!("{} #{}", it.function.as_deref().unwrap_or("collective"), it.sequence);
        let late = slow.get(key).and_then(|(_, late)| *late);
        chart.offer(it.duration_ns - it.usual_ns, name, late, visits.into_iter());
    }
}

/// Gives `visit` each rank's part in each collective.
fn each_span<'a>(
    graph: &Graph<'a>,
    store: &Store,
    mut visit: impl FnMut(Series<'a>, NodeId, &Shape, Stamp),
) {
    for (at, trace) in graph.traces.iter().enumerate() {
        for (shape, list) in &trace.spans.ended {
            let kind = trace.spans.kinds.get(shape.kind as usize);
            let Some((node, kind)) = graph.node(at, shape.pid).zip(kind) else { continue };
            let (series, mut cursor) =
                ((&*kind.communicator, kind.function.as_deref()), list.cursor(store));
            (0..list.len()).for_each(|at| visit(series, node, shape, cursor.get(at)));
        }
    }
}

impl Collectives {
    fn list(&mut self, slow: SlowCollective) {
        let lost = |slow: &SlowCollective| slow.duration_ns - slow.usual_ns;
        let place = self.listed.partition_point(|other| lost(other) >= lost(&slow));
        self.listed.insert(place, slow);
        self.listed.truncate(LISTED);
    }
}

/// Those with two ranks or more, in the order of their numbers.
fn join<'a>(graph: &Graph<'a>, store: &Store) -> BTreeMap<Series<'a>, Vec<(u32, Whole)>> {
    let (mut all, mut count) = (BTreeMap::<_, FxHashMap<u32, Whole>>::new(), 0);
    each_span(graph, store, |series, node, shape, Stamp { time, extras: [ns, sequence] }| {
        let series = all.entry(series).or_default();
        if count == MAX_COLLECTIVES && !series.contains_key(&sequence) {
            return;
        }
        let whole = series.entry(sequence).or_insert_with(|| {
            count += 1;
            let (shortest_ns, longest_ns, slowest) = (ns, ns, (node, time));
            Whole { ranks: 0, size_class: 0, sum_ns: 0, shortest_ns, longest_ns, slowest }
        });
        whole.ranks += 1;
        whole.size_class = whole.size_class.max(shape.size_class);
        whole.sum_ns += u64::from(ns);
        whole.shortest_ns = whole.shortest_ns.min(ns);
        if ns > whole.longest_ns {
            (whole.longest_ns, whole.slowest) = (ns, (node, time));
        }
    });
    let in_order = all.into_iter().map(|(series, wholes)| {
        let mut wholes = Vec::from_iter(wholes.into_iter().filter(|(_, whole)| whole.ranks > 1));
        wholes.sort_by_key(|(sequence, _)| *sequence);
        (series, wholes)
    });
    in_order.collect()
}

/// For each size, the median duration, and the median of the quickest rank's.
fn usual_durations(wholes: &[(u32, Whole)]) -> BTreeMap<u16, [u64; 2]> {
    let mut by_size: BTreeMap<_, [Vec<u64>; 2]> = BTreeMap::new();
    for (_, whole) in wholes {
        let [durations, shortest] = by_size.entry(whole.size_class).or_default();
        durations.push(whole.duration_ns());
        shortest.push(whole.shortest_ns.into());
    }
    let medians = |lists: [Vec<u64>; 2]| lists.map(|all| super::lower_median(all).unwrap_or(0));
    by_size.into_iter().map(|(size, lists)| (size, medians(lists))).collect()
}

struct Late {
    node: NodeId,
    holds: Vec<Hold>,
    ns: u64,
    transfers_away: u64,
}

impl Late {
    /// The walk over the whole path could not tell these from computing.
    fn unanswered(&self) -> impl Iterator<Item = &Hold> {
        self.holds
            .iter()
            .filter(|hold| hold.stage == Stage::Acting && hold.stalled.ns < hold.ns / 2)
    }

    fn held(&self) -> Held {
        let mut held = Held::default();
        for hold in &self.holds {
            held.add_stalls(hold);
            held.add_lateness(hold);
        }
        held
    }
}

/// Walks back from the end of the rank that waited longest to the moment at which that rank began.
fn first_late_rank(graph: &mut Graph, whole: &Whole, usual_ns: u64) -> Option<Late> {
    let (mut by_node, mut visited) = (BTreeMap::new(), FxHashSet::default());
    let mut next = graph.receipt_before(whole.slowest.0, whole.slowest.1 + 1);
    let (mut left, mut transfers_away) = (u64::from(whole.longest_ns), 0);
    while let Some(receipt) = next.filter(|it| left > 0 && visited.insert((it.node, it.seen))) {
        let leg = graph.leg_to(receipt);
        let mut room = left;
        for hold in leg.holds {
            let (node, ns) = (hold.node, hold.ns.min(room));
            room -= ns;
            let mut hold =
                Hold { ns: ns.min(u64::from(whole.longest_ns).saturating_sub(usual_ns)), ..hold };
            hold.stalled.ns = hold.stalled.ns.min(hold.ns);
            if matches!(hold.stage, Stage::Flying(_)) {
                hold.ns = hold.stalled.ns;
            }
            let late = Late { node, holds: Vec::new(), ns: 0, transfers_away };
            let late = by_node.entry(node).or_insert(late);
            late.ns += hold.ns;
            late.transfers_away = transfers_away + u64::from(node != receipt.node);
            late.holds.push(hold);
        }
        (left, next) = (left.saturating_sub(leg.ns.max(1)), leg.earlier);
        transfers_away += 1;
    }
    let longest =
        by_node.into_values().min_by_key(|late| (Reverse(late.ns), Reverse(late.transfers_away)));
    longest.filter(|late| late.ns >= (whole.duration_ns() - usual_ns) / 2)
}
