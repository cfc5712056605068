//! The calls of each kind, and of each rank.

use std::cmp::Reverse;

use commprobe_report::{CallTotals, Rank};
use commprobe_trace::Probe;

use crate::Analyser;
use crate::calls::Judged;

/// Those that took longest first.
pub fn totals(analyser: &Analyser) -> Vec<CallTotals> {
    let each = analyser.calls.kinds.iter().map(|(&(backend, function, bytes), all)| CallTotals {
        backend,
        function,
        bytes,
        count: all.calls,
        timed: all.time.count,
        total_ns: (all.time.count > 0).then_some(all.time.total_ns),
        max_ns: (all.time.count > 0).then_some(all.time.max_ns),
    });
    let mut all = Vec::from_iter(each);
    all.sort_by_key(|totals| Reverse(totals.total_ns));
    all
}

pub fn ranks(analyser: &Analyser, judged: &Judged) -> Vec<Rank> {
    let each = analyser.calls.participants.iter().map(|(caller, participant)| Rank {
        rank: caller.rank,
        host: analyser.capture.start.host.clone(),
        pid: caller.pid,
        calls: participant.calls,
        waited_ns: judged.waits.get(caller).map(|waits| waits.waited_ns),
        late_ns: judged.waits.get(caller).map(|waits| waits.late_ns),
        iteration_ns: participant.repetition.round_ns().filter(|_| !analyser.calls.is_sampled),
        unjudged_ns: participant.unjudged_ns,
    });
    each.collect()
}

/// The share of a rank's time that the probes on its library and on TCP took.
pub fn overhead_percent(analyser: &Analyser) -> Option<f64> {
    let each = [(Probe::Uprobe, analyser.calls.probed), (Probe::Tcp, analyser.pairing.tcp_events)];
    let each = each.into_iter().filter(|(_, count)| *count > 0);
    let spent = each
        .map(|(probe, count)| Some(count as f64 * analyser.capture.cost(probe)?.call_ns as f64));
    let span = analyser.calls.participants.len() as f64 * analyser.capture.duration() as f64;
    let spent = spent.reduce(|sum, more| Some(sum? + more?))?.filter(|_| span > 0.0)?;
    Some((spent / span * 10_000.0).round() / 100.0)
}
