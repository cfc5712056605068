//! NCCL knows a process by its host and pid, and PyTorch by its rank. This makes them one.

use std::collections::BTreeMap;

use super::{Log, Writer};

/// By each key that only one has.
fn only<'a>(
    all: impl Iterator<Item = &'a Writer>,
    key: fn(&Writer) -> Option<u32>,
) -> BTreeMap<u32, Writer> {
    let mut found = BTreeMap::new();
    for (key, one) in all.filter_map(|one| Some((key(one)?, one))) {
        found.entry(key).and_modify(|it| *it = None).or_insert(Some(one));
    }
    found.into_iter().filter_map(|(key, one)| Some((key, one?.clone()))).collect()
}

pub fn unify(log: &mut Log, mut torch_ranks: BTreeMap<u32, Writer>) {
    let ranks = &mut log.remains.ranks;
    let (mut by_pid, by_rank) = (only(ranks.keys(), |it| it.pid), only(ranks.keys(), |it| it.rank));
    // A process that failed before it said its rank has the one that is left.
    if let Some(count) = log
        .nranks
        .filter(|count| *count as usize == ranks.len() && by_rank.len() + 1 == ranks.len())
        && let Some(rank) = (0..count).find(|rank| !by_rank.contains_key(rank))
        && let Some(process @ Writer { pid: Some(pid), .. }) =
            ranks.keys().find(|it| it.rank.is_none())
        && torch_ranks.get(&rank).is_none_or(|it| it.pid.is_none())
    {
        by_pid.insert(*pid, process.clone());
        torch_ranks.insert(rank, process.clone());
    }
    let mut renamed = BTreeMap::new();
    for (rank, writer) in torch_ranks {
        let process = writer.pid.and_then(|pid| by_pid.get(&pid)).or(by_rank.get(&rank));
        let whole = Writer { rank: Some(rank), ..process.cloned().unwrap_or(writer) };
        let has_closed = process.and_then(|process| ranks.remove(process));
        ranks.insert(whole.clone(), has_closed == Some(true));
        renamed.extend(process.map(|process| (process.clone(), whole.clone())));
        renamed.insert(Writer { rank: Some(rank), ..Writer::default() }, whole);
    }
    for writer in log.remains.complaints.iter_mut().map(|complaint| &mut complaint.writer) {
        let by_its_rank = renamed.get(&Writer { rank: writer.rank, ..Writer::default() });
        let by_its_rank = by_its_rank.filter(|it| it.pid == writer.pid || writer.pid.is_none());
        if let Some(whole) = renamed.get(writer).or(by_its_rank) {
            *writer = whole.clone();
        }
    }
}
