//! NCCL's collectives.

use std::cmp::Reverse;

use commprobe_report::{Collective, NcclStep, StateTime};

use crate::Analyser;
use crate::nccl::{Origin, STATES};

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

pub fn step(analyser: &Analyser, origin: Origin) -> NcclStep {
    let Origin { kind, sequence, communicator, channel, rank, peer, step } = origin;
    let communicator = (communicator != 0).then(|| format!("{communicator:#x}"));
    let function =
        kind.and_then(|kind| analyser.nccl.kinds[kind as usize].description.function.clone());
    NcclStep { communicator, function, sequence, channel, rank, peer, step }
}
