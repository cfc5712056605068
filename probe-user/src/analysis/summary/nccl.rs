//! NCCL's collectives.

use std::cmp::Reverse;

use crate::analysis::Analyser;
use crate::analysis::nccl::{Origin, STATES};
use crate::analysis::report::{Collective, NcclStep, StateTime};

/// Those with the most α first.
pub fn collectives(analyser: &Analyser) -> Vec<Collective> {
    let entries = analyser.nccl.kinds.iter().map(|kind| {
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

pub fn step(analyser: &Analyser, origin: Origin) -> NcclStep {
    let Origin { kind, sequence, channel, rank, peer, step } = origin;
    let kind = kind.map(|kind| &analyser.nccl.kinds[kind as usize].description);
    let (communicator, function) =
        kind.map(|kind| (kind.communicator.clone(), kind.function.clone())).unzip();
    NcclStep { communicator, function: function.flatten(), sequence, channel, rank, peer, step }
}
