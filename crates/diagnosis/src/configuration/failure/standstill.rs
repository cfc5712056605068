//! Who held a collective up, by the counts of PyTorch's watchdog and flight recorder.

use std::collections::{BTreeMap, BTreeSet};

use commprobe_formats::nccl_log::{Call, DEFAULT_GROUP, Group, Log, Standing, Writer};

use super::super::symptom::Symptom;
use super::{ITS_OUTPUT, MORE_TO_GO_ON, blame, named};
use crate::FindingKind::{CallMismatch, StalledRank};
use crate::Severity::Critical;
use crate::When::{AtLaunch, Check};
use crate::wording::{plain, ranks};

const SAME_CALLS: &str =
    "have every rank make the same calls in the same order, and with the same sizes";
const FIND_BRANCH: &str = "what that rank did instead. A branch that only some ranks take is the usual cause, and `commprobe trace collective -p` on the hung job shows its stack";

/// A call, and the ranks that made it.
type Side<'a> = (&'a Call, Vec<u32>);

/// A group in which ranks wait.
struct Stuck<'a> {
    name: &'a str,
    group: &'a Group,
    /// The earliest collective that one of them waits in.
    number: u64,
    waiting: Vec<u32>,
}

pub struct Standstills<'a> {
    log: &'a Log,
    stuck: Vec<Stuck<'a>>,
    /// In any group.
    waiting: BTreeSet<u32>,
}

fn lower(numbers: &[u32]) -> String {
    ranks(numbers).to_lowercase()
}

fn place(call: &Call) -> String {
    let Some((function, file, line)) = &call.place else { return String::new() };
    format!(" in {} ({}:{line})", plain(function), plain(file.rsplit('/').next().unwrap_or(file)))
}

impl Stuck<'_> {
    /// Such as "collective 812 (all-reduce), which ranks 0 and 1 waited for in step (train.py:9)".
    fn awaited(&self) -> String {
        let call = self.group.standings.values().find_map(|it| it.calls.get(&self.number));
        let (name, place) =
            call.map(|call| (format!(" ({})", plain(&call.name)), place(call))).unwrap_or_default();
        format!(
            "collective {}{name}{}, which {} waited for{place}",
            self.number,
            of_group(self.name),
            lower(&self.waiting)
        )
    }

    fn behind(&self) -> Vec<u32> {
        let is_behind = |it: &Standing| it.entered.is_some_and(|entered| entered < self.number);
        self.group.standings.iter().filter(|it| is_behind(it.1)).map(|it| *it.0).collect()
    }
}

fn of_group(name: &str) -> String {
    if name == DEFAULT_GROUP { String::new() } else { format!(" of group {}", plain(name)) }
}

/// The first collective on which the ranks disagree, and its sides, the largest last.
fn mismatch(group: &Group) -> Option<(u64, Vec<Side<'_>>)> {
    let mut calls = BTreeMap::<_, BTreeMap<_, Side>>::new();
    for (rank, standing) in &group.standings {
        for (number, call) in standing.calls.iter().filter(|it| !it.1.name.contains("coalesced")) {
            let sides = calls.entry(*number).or_default();
            sides.entry((&call.name, &call.shape)).or_insert((call, Vec::new())).1.push(*rank);
        }
    }
    let (number, sides) = calls.into_iter().find(|it| it.1.len() > 1)?;
    let mut sides = Vec::from_iter(sides.into_values());
    sides.sort_by_key(|side| side.1.len());
    Some((number, sides))
}

impl<'a> Standstills<'a> {
    pub fn new(log: &'a Log) -> Self {
        let stuck = log.remains.groups.iter().filter_map(|(name, group)| {
            let entered = BTreeSet::from_iter(group.standings.values().filter_map(|it| it.entered));
            // Gloo's dump after a timeout has no unfinished call. Those of a running job are further apart.
            let is_one_ahead = |it: &Standing| {
                let before = it.entered.and_then(|number| number.checked_sub(1));
                it.may_have_failed && entered.len() == 2 && before.as_ref() == entered.first()
            };
            let waits = group.standings.iter().filter_map(|(rank, it)| {
                Some((*rank, it.waits_in.or(it.entered.filter(|_| is_one_ahead(it)))?))
            });
            let (waiting, numbers): (_, Vec<_>) = waits.unzip();
            Some(Stuck { name, group, number: numbers.into_iter().min()?, waiting })
        });
        let stuck = Vec::from_iter(stuck);
        let waiting = stuck.iter().flat_map(|it| &it.waiting).copied().collect();
        Self { log, stuck, waiting }
    }

    fn certain(&self) -> impl Iterator<Item = &Stuck<'a>> {
        self.stuck.iter().filter(|it| !it.group.is_ambiguous)
    }

    fn writers(&self, numbers: &[u32]) -> Vec<Writer> {
        let known = BTreeMap::from_iter(self.log.remains.ranks.keys().map(|it| (it.rank, it)));
        let writer = |rank| {
            known.get(&rank).map_or(Writer { rank, ..Writer::default() }, |it| (*it).clone())
        };
        numbers.iter().copied().map(Some).map(writer).collect()
    }

    /// A rank that waits in one group holds others up only because of that.
    fn idle(&self, mut numbers: Vec<u32>) -> Vec<u32> {
        numbers.retain(|rank| !self.waiting.contains(rank));
        numbers
    }

    pub fn by_counts(&self) -> Option<Vec<Symptom>> {
        self.never_entered().or_else(|| self.different_order())
    }

    pub fn different_calls(&self) -> Option<Vec<Symptom>> {
        let mut groups = self.log.remains.groups.iter().filter(|it| !it.1.is_ambiguous);
        let (name, (number, sides)) =
            groups.find_map(|(name, group)| Some((name, mismatch(group)?)))?;
        let [.., (_, second), (_, largest)] = &sides[..] else { return None };
        let odd = &sides[..sides.len() - usize::from(second.len() < largest.len())];
        let culprits = Vec::from_iter(odd.iter().flat_map(|side| &side.1).copied());
        let each = sides.iter().take(4).map(|(call, who)| {
            let shape = call.shape.as_ref().map(|shape| format!(" of {}", plain(shape)));
            format!(
                "{} called {}{}{}",
                lower(who),
                plain(&call.name),
                shape.unwrap_or_default(),
                place(call)
            )
        });
        let evidence = format!(
            "the ranks disagree on collective {number}{}: {}.",
            of_group(name),
            Vec::from_iter(each).join(", and ")
        );
        Some(blame(
            (CallMismatch, Critical),
            &self.writers(&culprits),
            &evidence,
            (AtLaunch, SAME_CALLS),
        ))
    }

    fn never_entered(&self) -> Option<Vec<Symptom>> {
        let (stuck, culprits) =
            self.certain().map(|it| (it, self.idle(it.behind()))).find(|it| !it.1.is_empty())?;
        let evidence = format!(
            "{} never entered {}.",
            if culprits.len() == 1 { "it" } else { "they" },
            stuck.awaited()
        );
        Some(blame(
            (StalledRank, Critical),
            &self.writers(&culprits),
            &evidence,
            (Check, FIND_BRANCH),
        ))
    }

    /// Each of two groups waits for a rank that waits in the other.
    fn different_order(&self) -> Option<Vec<Symptom>> {
        let all = Vec::from_iter(
            self.certain().take(64).map(|it| (it, BTreeSet::from_iter(it.behind()))),
        );
        let awaits = |one: &(_, BTreeSet<u32>), other: &(&Stuck, _)| {
            other.0.waiting.iter().any(|it| one.1.contains(it))
        };
        let mut pairs = all.iter().flat_map(|one| all.iter().map(move |other| (one, other)));
        let ((one, _), (other, _)) =
            pairs.find(|(one, other)| awaits(one, other) && awaits(other, one))?;
        let most = one.waiting.len().max(other.waiting.len());
        let odd = [one, other]
            .into_iter()
            .filter(|it| it.waiting.len() < most || one.waiting.len() == other.waiting.len());
        let culprits = Vec::from_iter(odd.flat_map(|it| &it.waiting).copied());
        let evidence = format!(
            "the ranks call their groups in different orders, and so wait for each other: in {}, and in {}.",
            one.awaited(),
            other.awaited()
        );
        Some(blame(
            (CallMismatch, Critical),
            &self.writers(&culprits),
            &evidence,
            (AtLaunch, SAME_CALLS),
        ))
    }

    fn absent(&self, stuck: &Stuck) -> Vec<u32> {
        let (log, group) = (self.log, stuck.group);
        let highest = log.remains.ranks.last_key_value().and_then(|it| it.0.rank).unwrap_or(0);
        let everyone = 0..log.nranks.unwrap_or(0).max(highest.saturating_add(1)).min(1 << 18);
        let is_default = group.members.is_empty() && stuck.name == DEFAULT_GROUP;
        let members = group.members.iter().copied().chain(everyone.filter(|_| is_default));
        self.idle(members.filter(|rank| !group.standings.contains_key(rank)).collect())
    }

    /// Of several silent ranks, most only lack their files.
    pub fn by_absence(&self) -> Option<Vec<Symptom>> {
        let (stuck, absent) =
            self.certain().map(|it| (it, self.absent(it))).find(|it| it.1.len() == 1)?;
        let is_dumped = stuck.group.standings.values().any(|it| it.is_dumped);
        (is_dumped || !self.log.remains.has_gaps).then_some(())?;
        let left = if is_dumped { "left no dump" } else { "logged no timeout" };
        let evidence = format!(
            "it alone {left}. Unless its file was left out, it died or never entered {}.",
            stuck.awaited()
        );
        Some(blame((StalledRank, Critical), &self.writers(&absent), &evidence, ITS_OUTPUT))
    }

    pub fn unexplained(&self) -> Option<Vec<Symptom>> {
        let stuck = self.stuck.iter().min_by_key(|it| it.behind().len())?;
        let (absent, behind) = (self.absent(stuck), stuck.behind());
        let is_whole = absent.is_empty()
            && (!stuck.group.members.is_empty()
                || self.log.nranks.is_some() && stuck.name == DEFAULT_GROUP);
        let (rest, fix) = match &absent[..] {
            _ if stuck.group.is_ambiguous => {
                ("The log gives several groups that name.".to_owned(), MORE_TO_GO_ON)
            }
            _ if !behind.is_empty() => {
                (format!("{} waited in other groups meanwhile.", ranks(&behind)), MORE_TO_GO_ON)
            }
            [] if is_whole => (
                "All ranks had entered it, so a GPU or the network stood still.".to_owned(),
                "`sudo dmesg` and `commprobe doctor` on each host",
            ),
            [] => ("All the ranks that are here had entered it.".to_owned(), MORE_TO_GO_ON),
            _ => {
                (format!("Nothing here tells of {}.", named(&self.writers(&absent))), MORE_TO_GO_ON)
            }
        };
        let evidence = format!("cannot tell which rank held up {}. {rest}", stuck.awaited());
        Some(blame((StalledRank, Critical), [], &evidence, (Check, fix)))
    }
}
