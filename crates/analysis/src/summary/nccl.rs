//! NCCL's collectives.

use std::cmp::Reverse;

use commprobe_report::{Collective, StateTime};

use crate::Analyser;
use crate::nccl::STATES;

/// Those with the most α first.
pub fn collectives(analyser: &Analyser) -> Vec<Collective> {
    let entries = analyser.nccl.kinds.iter().filter(|kind| !kind.is_broadcast_call()).map(|kind| {
        let states = STATES.iter().zip(kind.states).filter(|(_, time)| time.count > 0);
        let description = kind.description.clone();
        Collective {
            communicator: description.communicator,
            function: description.function,
            algorithm: description.algorithm,
            protocol: description.protocol,
            calls: kind.calls,
            totals: kind.totals,
            receipts: kind.receipts,
            states: states
                .map(|((_, name), time)| {
                    (*name, StateTime { steps: time.count, total_ns: time.total_ns })
                })
                .collect(),
        }
    });
    let mut collectives: Vec<_> = entries.collect();
    collectives.sort_by_key(|collective| Reverse(collective.totals.alpha_ns));
    collectives
}
