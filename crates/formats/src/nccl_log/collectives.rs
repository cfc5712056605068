//! The collectives that NCCL logs under `NCCL_DEBUG_SUBSYS=INIT,COLL`. It does not notice by itself
//! that ranks have called different ones.

use std::collections::{BTreeMap, BTreeSet, HashMap, VecDeque};
use std::rc::Rc;

use super::alike::Copies;
use super::groups::{Call, Group};

const CALLS_KEPT: usize = 64;
const MAX_MEMBERS: usize = 1 << 16;
/// The names of `ncclDataType_t`, in order.
const TYPES: [&str; 10] =
    ["int8", "uint8", "int32", "uint32", "int64", "uint64", "half", "float", "double", "bfloat16"];

/// One process in one communicator.
#[derive(Default)]
struct Member {
    communicator: String,
    count: u64,
    /// The last ones, each with its number and NCCL's own count.
    calls: VecDeque<(u64, u64, Rc<Call>)>,
}

/// By a process's position, and the communicator's address in it.
#[derive(Default)]
pub struct Collectives(HashMap<(usize, u64), Member>);

fn word_after<'a>(text: &'a str, label: &str) -> Option<&'a str> {
    text.split_once(label)?.1.split(' ').next()
}

impl Collectives {
    pub fn note(&mut self, process: usize, text: &str, calls: &mut Copies<Call>) -> Option<()> {
        let hexadecimal = |label| u64::from_str_radix(word_after(text, label)?, 16).ok();
        let key = (process, hexadecimal("comm 0x")?);
        if text.ends_with("Init COMPLETE") {
            self.0.remove(&key);
            let communicator = format!("{:#x}", hexadecimal("commId 0x")?);
            return (self.0.len() < MAX_MEMBERS)
                .then(|| _ = self.0.insert(key, Member { communicator, ..Member::default() }));
        }
        let (member, name) = (self.0.get_mut(&key)?, text.split_once(": opCount ")?.0);
        let count: u64 = word_after(text, " count ")?.parse().ok()?;
        let kind = TYPES
            .get(word_after(text, " datatype ")?.parse::<usize>().ok()?)
            .unwrap_or(&"another type");
        let call = Some(Call::new(name, Some(format!("{count} × {kind}"))))
            .filter(|it| !it.is_transfer())?;
        member.count += 1;
        member.calls.push_back((member.count, hexadecimal("opCount ")?, calls.of(call)));
        member.calls.drain(..member.calls.len().saturating_sub(CALLS_KEPT));
        Some(())
    }

    pub fn add_to(
        self,
        groups: &mut BTreeMap<String, Group>,
        rank_of: impl Fn(usize) -> Option<u32>,
    ) {
        let mut by_communicator = BTreeMap::<_, Vec<_>>::new();
        for ((process, _), member) in self.0.into_iter().filter(|it| it.1.count > 0) {
            by_communicator
                .entry(member.communicator)
                .or_default()
                .extend(rank_of(process).zip(Some(member.calls)));
        }
        for (name, members) in by_communicator {
            // Where lines were cut out, the numbers no longer agree with NCCL's own.
            let first = members.iter().filter_map(|it| Some(it.1.front()?.0)).max();
            let all = members.iter().flat_map(|it| &it.1);
            let counts =
                BTreeSet::from_iter(all.filter(|call| Some(call.0) == first).map(|call| call.1));
            let ranks = BTreeSet::from_iter(members.iter().map(|it| it.0));
            let group = groups.entry(name).or_default();
            group.is_ambiguous = counts.len() > 1 || ranks.len() < members.len();
            for (rank, calls) in members {
                group.standings.entry(rank).or_default().calls =
                    calls.into_iter().map(|it| (it.0, it.2)).collect();
            }
        }
    }
}
