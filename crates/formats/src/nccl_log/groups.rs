//! How far each rank had come in each of PyTorch's process groups, or NCCL's communicators.

use std::collections::{BTreeMap, BTreeSet};
use std::rc::Rc;

/// The group of all ranks.
pub const DEFAULT_GROUP: &str = "0";

#[derive(Debug, Default)]
pub struct Group {
    /// Empty unless a dump lists them.
    pub members: BTreeSet<u32>,
    /// By the job's rank.
    pub standings: BTreeMap<u32, Standing>,
    /// Old logs give several groups one name.
    pub is_ambiguous: bool,
}

#[derive(Debug, Default)]
pub struct Standing {
    /// The number of the last collective that it began.
    pub entered: Option<u64>,
    /// That of the first one that it did not finish.
    pub waits_in: Option<u64>,
    /// The last few, by their numbers.
    pub calls: BTreeMap<u64, Rc<Call>>,
    pub is_dumped: bool,
    /// Nothing says that its last call ended well.
    pub may_have_failed: bool,
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct Call {
    /// Such as `all-reduce`.
    pub name: String,
    /// Its sizes and types in words, where all ranks must give the same.
    pub shape: Option<String>,
    /// The user's function, file and line.
    pub place: Option<(String, String, u32)>,
}

impl Call {
    /// The watchdog and the flight recorder spell a collective differently.
    pub(super) fn new(spelled: &str, shape: Option<String>) -> Self {
        let letters = spelled.to_lowercase().replace('_', "");
        let known = [
            ("allreducebarrier", "barrier"),
            ("allreduce", "all-reduce"),
            ("allgather", "all-gather"),
            ("reducescatter", "reduce-scatter"),
            ("alltoall", "all-to-all"),
        ];
        let name = known.iter().find(|it| letters.starts_with(it.0)).map_or(&*letters, |it| it.1);
        let is_even =
            ["all-reduce", "all-gather", "reduce-scatter", "broadcast", "reduce"].contains(&name);
        Self {
            name: name.chars().take(40).collect(),
            shape: shape.filter(|_| is_even),
            place: None,
        }
    }

    /// Those are numbered apart from the collectives.
    pub(super) fn is_transfer(&self) -> bool {
        self.name.starts_with("send") || self.name.starts_with("recv")
    }
}
