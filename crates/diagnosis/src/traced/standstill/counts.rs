//! What NCCL's counts say of who is behind whom.

use std::collections::BTreeMap;

use commprobe_trace::Communicator;

use super::parties::Party;
use crate::Counts;

type Enqueued = [u64; 5];

/// By a communicator's hash, the parties with the same counts.
pub struct Standings<'a>(BTreeMap<u64, BTreeMap<Enqueued, Vec<&'a Party<'a>>>>);

fn is_behind(own: &Enqueued, other: &Enqueued) -> bool {
    own.iter().zip(other).any(|(own, other)| own < other)
}

impl<'a> Standings<'a> {
    pub fn of(parties: &'a [Party<'a>]) -> Self {
        let mut all = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
        for party in parties {
            for it in &party.communicators {
                all.entry(it.hash).or_default().entry(it.enqueued).or_default().push(party);
            }
        }
        Self(all)
    }

    /// Those that have enqueued a collective which it has not.
    pub fn ahead_of(&self, party: &Party) -> impl Iterator<Item = &'a Party<'a>> {
        let each = party.communicators.iter().flat_map(|own| {
            let groups = self.0.get(&own.hash).into_iter().flatten();
            groups
                .filter(|(other, _)| is_behind(&own.enqueued, other))
                .flat_map(|(_, parties)| parties)
        });
        each.copied()
    }

    /// The groups of the first communicator in which two ranks have each made a call that the other has not.
    pub fn mismatch(&self) -> Option<Vec<Vec<&'a Party<'a>>>> {
        let differs = |groups: &&BTreeMap<Enqueued, _>| {
            // Where each is behind only the next, they are in order.
            groups.keys().zip(groups.keys().skip(1)).any(|(lower, higher)| is_behind(higher, lower))
        };
        Some(self.0.values().find(differs)?.values().cloned().collect())
    }

    /// Those that disagree first.
    pub fn counts(&self) -> Vec<Counts> {
        let mut all = Vec::from_iter(&self.0);
        all.sort_by_key(|(_, groups)| groups.len() == 1);
        let each = all.into_iter().flat_map(|(hash, groups)| {
            groups.iter().map(move |(enqueued, parties)| Counts {
                communicator: format!("{hash:#x}"),
                ranks: parties.iter().filter_map(|party| party.rank).collect(),
                enqueued: Communicator::OPERATIONS
                    .into_iter()
                    .zip(*enqueued)
                    .filter(|it| it.1 > 0)
                    .collect(),
            })
        });
        each.collect()
    }
}
