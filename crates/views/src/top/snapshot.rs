//! What one refresh shows.

use std::cmp::Reverse;

use commprobe_analysis::live::{HopHistory, HopKey};
use commprobe_diagnosis::Diagnosed;
use commprobe_report::{Basis, Cause, Hop, Report};
use rustc_hash::{FxHashMap, FxHashSet};

use crate::hop_names::named;

pub struct Snapshot {
    pub(super) diagnosed: Diagnosed,
    /// In the report's order.
    rows: Vec<Row>,
    pub(super) elapsed_ns: u64,
    pub(super) is_last: bool,
}

pub(super) struct Row {
    place: usize,
    pub name: String,
    pub history: HopHistory,
    /// A finding cites its steps.
    pub is_cited: bool,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Order {
    P99,
    Max,
    P50,
    Steps,
    Rank,
}

impl Order {
    pub fn next(self) -> Self {
        match self {
            Self::P99 => Self::Max,
            Self::Max => Self::P50,
            Self::P50 => Self::Steps,
            Self::Steps => Self::Rank,
            Self::Rank => Self::P99,
        }
    }

    fn figure(self, hop: &Hop) -> Option<u64> {
        match self {
            Self::P99 => hop.alpha_ns.p99,
            Self::Max => hop.alpha_ns.max,
            Self::P50 => hop.alpha_ns.p50,
            Self::Steps => Some(hop.steps),
            Self::Rank => None,
        }
    }
}

pub(super) fn key(hop: &Hop) -> HopKey {
    (hop.id.clone(), hop.basis)
}

/// The cause other than running that took most of the hop's α, and how much.
pub(super) fn worst_cause(hop: &Hop) -> Option<(Cause, u64)> {
    let causes = hop.alpha_ns.causes.iter().flatten().map(|(cause, ns)| (*cause, *ns));
    causes.filter(|(cause, ns)| *cause != Cause::Running && *ns > 0).max_by_key(|pair| pair.1)
}

/// A cut trace's first few steps have a weaker basis, which would double every row.
fn main_hops(report: &Report) -> Vec<(usize, &Hop)> {
    let one_way = report.hops.iter().filter(|hop| hop.basis == Basis::OneWay);
    let steps: FxHashMap<_, _> = one_way.map(|hop| (&hop.id, hop.steps)).collect();
    let is_sliver = |hop: &Hop| steps.get(&hop.id).is_some_and(|all| hop.steps < all / 20);
    report.hops.iter().enumerate().filter(|(_, hop)| !is_sliver(hop)).collect()
}

fn names(hops: &[(usize, &Hop)]) -> Vec<String> {
    let hops = Vec::from_iter(hops.iter().map(|(_, hop)| *hop));
    named(&hops).into_iter().map(|(name, _)| name).collect()
}

impl Snapshot {
    pub fn new(
        diagnosed: Diagnosed,
        mut histories: FxHashMap<HopKey, HopHistory>,
        elapsed_ns: u64,
        is_last: bool,
    ) -> Self {
        let prices = diagnosed.findings.iter().filter_map(|finding| finding.price.as_ref());
        let cited: FxHashSet<_> = prices.flat_map(|it| &it.steps).map(|step| &step.hop).collect();
        let hops = main_hops(&diagnosed.report);
        let rows = hops.iter().zip(names(&hops)).map(|(&(place, hop), name)| Row {
            place,
            name,
            history: histories.remove(&key(hop)).unwrap_or_default(),
            is_cited: cited.contains(&hop.id),
        });
        Self { rows: rows.collect(), diagnosed, elapsed_ns, is_last }
    }

    pub(super) fn report(&self) -> &Report {
        &self.diagnosed.report
    }

    pub(super) fn hops(&self, order: Order) -> Vec<(&Row, &Hop)> {
        let all = &self.report().hops;
        let mut hops: Vec<_> =
            self.rows.iter().filter_map(|row| Some((row, all.get(row.place)?))).collect();
        hops.sort_by_key(|(_, hop)| Reverse(order.figure(hop)));
        hops
    }
}
