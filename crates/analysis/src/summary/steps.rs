//! Single steps. A trace may have millions, so an entry is filled in place and its hop is named once.

use commprobe_report::{Basis, CauseTimes, NcclStep, PhaseTimes, StepEntry};
use rustc_hash::FxHashMap;

use super::hops::{ends, id, name};
use crate::Analyser;
use crate::ledger::Step;

struct HopNames {
    id: String,
    from: Option<String>,
    to: Option<String>,
}

/// The names as they were when each was first asked for.
#[derive(Default)]
pub struct StepNames {
    hops: FxHashMap<usize, HopNames>,
    communicators: FxHashMap<u64, String>,
}

/// Keeps the room that the old text had.
fn set(place: &mut Option<String>, text: Option<&String>) {
    match text {
        Some(text) => place.get_or_insert_default().clone_from(text),
        None => *place = None,
    }
}

impl StepNames {
    pub fn fill(&mut self, entry: &mut StepEntry, analyser: &Analyser, step: &Step) {
        let hop = &analyser.hops.all[step.hop];
        let names = self.hops.entry(step.hop).or_insert_with(|| {
            let (sender, receiver) = ends(analyser, hop);
            let id = id(analyser, hop, (&sender, &receiver));
            HopNames { id, from: name(&sender, &receiver), to: name(&receiver, &sender) }
        });
        entry.hop.clone_from(&names.id);
        set(&mut entry.from, names.from.as_ref());
        set(&mut entry.to, names.to.as_ref());
        set(&mut entry.culprit, step.culprit.map(|(id, ..)| &analyser.names.culprit(id).name));
        let sees_transit = step.complete && hop.basis != Basis::ReceiverOnly;
        entry.basis = hop.basis;
        entry.start_ns = step.start.map(|start| start.since(analyser.capture.start.time));
        entry.bytes = step.bytes;
        entry.alpha_ns = step.start.map(|_| step.alpha());
        entry.phases = PhaseTimes(step.phases);
        entry.causes = step.start.and(step.causes).map(CauseTimes);
        entry.size_ns = sees_transit.then_some(step.size_ns);
        entry.queued_ns = sees_transit.then_some(step.queued_ns);
        (entry.estimated, entry.perturbed) = (step.estimated, step.perturbed);
        let Some(origin) = step.origin else { return entry.nccl = None };
        let NcclStep { communicator, function, sequence, channel, rank, peer, step } =
            entry.nccl.get_or_insert_default();
        let hash = Some(origin.communicator).filter(|hash| *hash != 0);
        let known = hash.map(|hash| (hash, self.communicators.entry(hash)));
        set(communicator, known.map(|(hash, text)| &*text.or_insert_with(|| format!("{hash:#x}"))));
        let kind = origin.kind.map(|kind| &analyser.nccl.kinds[kind as usize].description);
        set(function, kind.and_then(|kind| kind.function.as_ref()));
        (*sequence, *channel, *step) = (origin.sequence, origin.channel, origin.step);
        (*rank, *peer) = (origin.rank, origin.peer);
    }

    pub fn entry(&mut self, analyser: &Analyser, step: &Step) -> StepEntry {
        let mut entry = StepEntry::default();
        self.fill(&mut entry, analyser, step);
        entry
    }
}

pub fn step(analyser: &Analyser, step: &Step) -> StepEntry {
    StepNames::default().entry(analyser, step)
}
