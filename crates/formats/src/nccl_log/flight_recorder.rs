//! The dumps of PyTorch's flight recorder, of which each rank writes one, pickled or as JSON.

use std::collections::{BTreeMap, BTreeSet};

use anyhow::{Context, Result, ensure};
use serde::Deserialize;
use serde_json::Value;

use super::alike::Copies;
use super::groups::{Call, DEFAULT_GROUP, Group};
use crate::pickle::Pickle;

const MAX_ENTRIES: usize = 1 << 16;
const MAX_FRAMES: usize = 24;
const ENTRY_BYTES: usize = 1 << 14;
const GROUPS_BYTES: usize = 1 << 24;
/// Of each rank and group, around the first call that did not finish.
const CALLS_BEFORE: u64 = 32;
const CALLS_KEPT: usize = 64;
const OTHER_KIND: &str = "it is no dump of PyTorch's flight recorder";

#[derive(Deserialize)]
pub struct Dump {
    #[serde(default)]
    entries: Vec<Entry>,
    pg_config: BTreeMap<String, Members>,
}

#[derive(Deserialize)]
struct Members {
    /// A JSON list, as text.
    ranks: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Entry {
    /// Its name and its description.
    process_group: Vec<String>,
    #[serde(alias = "seq_id")]
    collective_seq_id: u64,
    is_p2p: bool,
    /// Such as `nccl:all_reduce`.
    profiling_name: String,
    input_sizes: Vec<Vec<i64>>,
    input_dtypes: Vec<String>,
    state: String,
    retired: bool,
    frames: Vec<Frame>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Frame {
    name: String,
    filename: String,
    line: i64,
}

impl Entry {
    /// Gloo has no events to watch. It retires what has ended, well or by a timeout.
    fn has_ended(&self) -> bool {
        self.state == "completed" || self.retired && self.profiling_name.starts_with("gloo")
    }

    fn call(&self) -> Call {
        let name = self.profiling_name.rsplit(':').next().unwrap_or_default();
        let elements = |sizes: &Vec<i64>| sizes.iter().copied().fold(1, i64::saturating_mul);
        let count = self.input_sizes.iter().map(elements).fold(0, i64::saturating_add);
        let shape = self.input_dtypes.first().map(|kind| format!("{count} × {kind:.20}"));
        let is_own = |frame: &&Frame| {
            frame.filename.ends_with(".py")
                && !["/torch/", "-packages/"].iter().any(|it| frame.filename.contains(it))
        };
        let place = self.frames.iter().find(is_own).map(|Frame { name, filename, line }| {
            (format!("{name:.100}"), format!("{filename:.300}"), *line as u32)
        });
        Call { place, ..Call::new(name, shape) }
    }
}

impl Dump {
    pub fn unpickle(bytes: &[u8]) -> Result<Self> {
        let pickle = Pickle::read(bytes)?;
        let groups = pickle.get(pickle.root, "pg_config").context(OTHER_KIND)?;
        let entries = pickle.get(pickle.root, "entries").map_or(&[][..], |list| pickle.items(list));
        let entry = |id: &usize| Entry::deserialize(pickle.json(*id, MAX_FRAMES, ENTRY_BYTES));
        let latest = &entries[entries.len().saturating_sub(MAX_ENTRIES)..];
        Ok(Self {
            entries: latest.iter().map(entry).collect::<Result<_, _>>().context(OTHER_KIND)?,
            pg_config: serde_json::from_value::<_>(pickle.json(groups, 0, GROUPS_BYTES))
                .context(OTHER_KIND)?,
        })
    }

    /// Only the file's name says whose it is.
    pub fn add_to(
        self,
        groups: &mut BTreeMap<String, Group>,
        calls: &mut Copies<Call>,
        file: &str,
    ) -> Result<u32> {
        let digits = file.rsplit(|c: char| !c.is_ascii_digit()).find(|digits| !digits.is_empty());
        let rank: u32 = digits.and_then(|digits| digits.parse().ok()).context(
            "a dump does not say which rank wrote it. Give it in a file whose name ends with that rank, such as trace_3",
        )?;
        let mut by_group = BTreeMap::<&str, Vec<(u64, &Entry)>>::new();
        for entry in self.entries.iter().filter(|entry| !entry.is_p2p) {
            let Some(name) = entry.process_group.first() else { continue };
            by_group.entry(name).or_default().push((entry.collective_seq_id, entry));
        }
        for (name, Members { ranks }) in &self.pg_config {
            let members =
                serde_json::from_str::<Value>(ranks).and_then(BTreeSet::<u32>::deserialize);
            let members = members.unwrap_or_default();
            // Gloo lists only its latest group, and without a name.
            let is_alone = by_group.keys().all(|name| *name == DEFAULT_GROUP);
            let name = if name.is_empty() && is_alone { DEFAULT_GROUP } else { name };
            if members.contains(&rank) && !name.is_empty() {
                by_group.entry(name).or_default();
                groups.entry(name.to_owned()).or_default().members = members;
            }
        }
        for (name, entries) in by_group {
            let standing =
                groups.entry(name.to_owned()).or_default().standings.entry(rank).or_default();
            ensure!(
                !standing.is_dumped,
                "it is a second dump of rank {rank}. Give those of one run"
            );
            let entered = entries.iter().map(|it| it.0).max();
            // The parts of a coalesced call never finish by themselves, and share their number with its end.
            let last_of_each = BTreeMap::from_iter(entries);
            let waits_in =
                last_of_each.iter().rev().take_while(|it| !it.1.has_ended()).last().map(|it| *it.0);
            let from = waits_in.or(entered).unwrap_or(0).saturating_sub(CALLS_BEFORE);
            let kept = last_of_each.range(from..).take(CALLS_KEPT);
            standing.calls =
                kept.map(|(number, entry)| (*number, calls.of(entry.call()))).collect();
            standing.may_have_failed =
                last_of_each.last_key_value().is_some_and(|it| it.1.state != "completed");
            // A full buffer may have lost all calls of a quiet group.
            standing.entered = entered.or(standing.entered);
            (standing.waits_in, standing.is_dumped) = (standing.waits_in.or(waits_in), true);
        }
        Ok(rank)
    }
}
