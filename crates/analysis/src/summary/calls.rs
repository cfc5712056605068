//! The calls of each kind, and of each rank.

use std::cmp::Reverse;

use commprobe_trace::{Backend, Probe};

use crate::Analyser;
use crate::calls::Judged;
use crate::report::{CallTotals, Rank};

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

/// The share of a rank's time that the probes on Gloo and MPI took.
pub fn overhead_percent(analyser: &Analyser) -> Option<f64> {
    let probed = analyser.calls.kinds.iter().filter(|(kind, _)| kind.0 != Backend::Nccl);
    let calls = probed.map(|(_, all)| all.calls).reduce(u64::saturating_add)?;
    let spent = calls as f64 * analyser.capture.cost(Probe::Uprobe)?.call_ns as f64;
    let span = analyser.calls.participants.len() as f64 * analyser.capture.duration().max(1) as f64;
    Some((spent / span * 10_000.0).round() / 100.0)
}
