//! What a report of NCCL's RAS shows of a job that still runs.

use std::collections::BTreeMap;

use commprobe_formats::nccl_log::ras::{Launched, Report};
use commprobe_text::units::{count, counted};

use super::super::symptom::Symptom;
use super::{ITS_OUTPUT, blame};
use crate::FindingKind::{CallMismatch, NcclWarning, StalledRank};
use crate::Severity::{Critical, Warning};
use crate::When::{AtLaunch, Check};
use crate::wording::plain;

pub fn check(reports: &[Report]) -> Option<Vec<Symptom>> {
    let (last, earlier) = reports.split_last()?;
    missing(last).or_else(|| different_counts(last, earlier.last())).or_else(|| failed(last))
}

fn missing(report: &Report) -> Option<Vec<Symptom>> {
    let is_dead = report.missing.values().copied().max()?;
    let culprits = report.missing.iter().filter(|it| *it.1 == is_dead).map(|it| it.0);
    let evidence = if is_dead {
        "RAS considers it dead."
    } else {
        "it does not answer RAS, so it has died, is stopped or is cut off."
    };
    Some(blame((StalledRank, Critical), culprits, evidence, ITS_OUTPUT))
}

fn failed(report: &Report) -> Option<Vec<Symptom>> {
    let fix = (Check, "those ranks' logs, with `commprobe doctor --log`");
    (!report.failed.is_empty()).then(|| {
        blame(
            (NcclWarning, Critical),
            &report.failed,
            "RAS says that its communicator has failed.",
            fix,
        )
    })
}

/// Such as `all-reduce` for `AllReduce`.
fn spelled(kind: &str) -> String {
    let letters = kind.char_indices().flat_map(|(at, c)| {
        (at > 0 && c.is_uppercase()).then_some('-').into_iter().chain(c.to_lowercase())
    });
    plain(&String::from_iter(letters))
}

/// The side that most ranks are on. Of two as large, the one that is ahead.
fn usual(sides: &[Launched]) -> Option<&Launched> {
    sides.iter().max_by_key(|side| (side.ranks, side.count))
}

fn tally(sides: &[Launched]) -> BTreeMap<u64, usize> {
    sides.iter().map(|side| (side.count, side.ranks)).collect()
}

fn different_counts(report: &Report, before: Option<&Report>) -> Option<Vec<Symptom>> {
    let mut by_communicator = BTreeMap::<_, Vec<_>>::new();
    for (key, sides) in &report.counts {
        // The counts of a running job differ all the time.
        if before
            .is_none_or(|before| before.counts.get(key).is_some_and(|it| tally(it) == tally(sides)))
        {
            let Some(most) = usual(sides) else { continue };
            let odd = sides.iter().filter(|side| side.count != most.count);
            by_communicator.entry(&key.0).or_default().extend(odd.map(|side| (&key.1, side, most)));
        }
    }
    let all = by_communicator.into_values().find(|all| !all.is_empty())?;
    let (kind, side, most) =
        *all.iter().min_by_key(|(_, side, most)| (side.count > most.count, side.count))?;
    let ahead = all.iter().find(|(other, side, most)| *other != kind && side.count > most.count);
    // With two ranks there is no majority, and each is behind in what the other called.
    let crossed = all.iter().find(|(other, own, _)| {
        *other != kind && own.named != side.named && own.ranks == most.ranks
    });
    let (gap, others) = (
        counted(side.count.abs_diff(most.count), &spelled(kind)),
        counted(most.ranks as u64, "other rank"),
    );
    let same_calls = (AtLaunch, "have every rank make the same calls in the same order");
    let (cause, evidence, fix) = match ahead.or(crossed) {
        Some((other, ..)) => (
            CallMismatch,
            format!(
                "the ranks have launched different collectives: some {}, and others {}.",
                spelled(kind),
                spelled(other)
            ),
            same_calls,
        ),
        None if side.count > most.count => {
            (CallMismatch, format!("it has launched {gap} more than {others}."), same_calls)
        }
        None => {
            let evidence =
                format!("it is {gap} behind {others}, with {} launched.", count(side.count));
            (
                StalledRank,
                evidence,
                (Check, "where it stands, with `commprobe trace collective -p` on its host"),
            )
        }
    };
    let (severity, sure) = match before {
        Some(_) => (Critical, "Two reports agree, so the job stands still."),
        None => (
            Warning,
            "A running job can look so for a moment: give two reports, some seconds apart, to be sure.",
        ),
    };
    let culprits = side.named.iter().chain(crossed.into_iter().flat_map(|it| &it.1.named));
    Some(blame((cause, severity), culprits, &format!("{evidence} {sure}"), fix))
}
