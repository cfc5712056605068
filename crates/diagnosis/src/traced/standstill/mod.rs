//! A job that hangs makes no events, so it is judged by where its ranks stand.
//! `docs/internals/stacks.md` gives the rules.

mod causes;
mod counts;
mod parties;

use std::collections::{BTreeMap, BTreeSet};

use commprobe_report::{NoticeKind, Report};
use commprobe_text::units::{counted, time};
use commprobe_trace::Backend;

use self::counts::Standings;
use self::parties::Party;
use super::case::{Case, Cost};
use super::launch::time_out;
use crate::wording::{plain, ranks};
use crate::{Finding, FindingKind, Severity, StackGroup, Subject};

const STILL_NS: u64 = 1_000_000_000;
/// A job whose calls have taken long before must stand still for this many times as long.
const UNUSUAL: u64 = 4;
const MAX_PROFILED: usize = 200;

struct Standstill<'a> {
    job: &'a [Report],
    parties: &'a [Party<'a>],
    standings: Standings<'a>,
    still_ns: u64,
}

/// Whether a rank waited in a call throughout this trace, and none was seen to move.
pub fn stands_still(report: &Report) -> bool {
    let parties = parties::of(std::slice::from_ref(report));
    parties.iter().any(|it| it.inside.is_some()) && !parties.iter().any(|it| it.has_moved)
}

/// Puts its finding first, in the place of those that only follow from it. Or gives a remark.
pub fn judge(job: &[Report], found: &mut Vec<(usize, Finding)>) -> Option<String> {
    let parties = &parties::of(job);
    let still_ns = parties.iter().map(|party| party.still_ns).min()?;
    let standstill = Standstill { job, parties, standings: Standings::of(parties), still_ns };
    let is_certain = |(trace, finding): &&mut (usize, Finding)| {
        let member = finding.pid.and_then(|pid| job[*trace].evidence.members.get(&pid));
        finding.is_hang() && member.is_some_and(|it| it.ending.is_some() || it.is_stopped())
    };
    if let Some((trace, finding)) = found.iter_mut().find(is_certain) {
        let own = parties.iter().filter(|it| (it.trace, Some(it.pid)) == (*trace, finding.pid));
        standstill.illustrate(finding, &Vec::from_iter(own));
        standstill.drop_what_follows(found, |it| it.is_hang());
        return None;
    }
    let longest_ns = job.iter().flat_map(|it| &it.calls).filter_map(|totals| totals.max_ns).max();
    let is_long = still_ns >= STILL_NS.max(longest_ns.unwrap_or(0).saturating_mul(UNUSUAL));
    (is_long && standstill.waiting().next().is_some()).then_some(())?;
    let Some((trace, finding)) = standstill.cause() else { return standstill.remark() };
    if finding.is_hang() {
        found.retain(|(_, it)| it.cause != FindingKind::LateRank && !it.cause.is_standstill());
        standstill.drop_what_follows(found, |_| false);
    }
    if !found.iter().any(|(_, it)| it.is_hang()) {
        found.insert(if finding.is_hang() { 0 } else { found.len() }, (trace, finding));
    }
    None
}

/// Such as "ranks 0 and 2", or "2 processes".
fn named(parties: &[&Party]) -> String {
    let numbers = parties.iter().map(|party| party.rank).collect::<Option<BTreeSet<_>>>();
    match (numbers, parties) {
        (Some(numbers), _) => ranks(&Vec::from_iter(numbers)).to_lowercase(),
        (None, [only]) => format!("pid {}", only.pid),
        (None, _) => counted(parties.len() as u64, "rank"),
    }
}

/// One stack stands for the ranks that agree in their call and in the user's frames.
fn grouped(parties: &[&Party]) -> Vec<StackGroup> {
    let mut alike = BTreeMap::<_, StackGroup>::new();
    for own in parties.iter().map(|party| party.stacks()) {
        let key = |it: &StackGroup| {
            (it.inside.clone(), Vec::from_iter(it.frames.iter().filter(|it| it.own).cloned()))
        };
        let Some(first) = own.first() else { continue };
        let share = own.iter().filter(|other| key(other) == key(first)).map(|it| it.share).sum();
        let group = alike.entry(key(first)).or_insert(StackGroup {
            ranks: Vec::new(),
            share,
            ..first.clone()
        });
        group.ranks.extend(&first.ranks);
        group.share = group.share.min(share);
    }
    let mut all = Vec::from_iter(alike.into_values());
    all.sort_by_key(|group| (group.ranks.len(), group.ranks.first().copied()));
    all
}

impl<'a> Standstill<'a> {
    fn waiting(&self) -> impl Iterator<Item = &'a Party<'a>> + Clone {
        self.parties.iter().filter(|party| party.inside.is_some())
    }

    fn others(&self, culprits: &[&Party]) -> Vec<&'a Party<'a>> {
        self.parties
            .iter()
            .filter(|it| !culprits.iter().any(|one| std::ptr::eq(*one, *it)))
            .collect()
    }

    fn has_all_ranks(&self) -> bool {
        self.parties.iter().filter_map(Party::job_size).max() == Some(self.parties.len() as u32)
    }

    fn has_moved(&self) -> bool {
        self.parties.iter().any(|party| party.has_moved)
    }

    /// Ranks that have spun throughout the trace took CPU time from nothing that matters.
    fn drop_what_follows(
        &self,
        found: &mut Vec<(usize, Finding)>,
        is_kept: impl Fn(&Finding) -> bool,
    ) {
        if !self.has_moved() && self.waiting().next().is_some() {
            found.retain(|(_, it)| {
                is_kept(it) || it.cost_ns.is_none() || it.cause == FindingKind::CompletionError
            });
        }
    }

    fn illustrate(&self, finding: &mut Finding, culprits: &[&Party]) {
        let sides = [culprits, &self.others(culprits)];
        finding.stacks = sides.into_iter().flat_map(grouped).collect();
        finding.profiles = sides.map(|side| {
            let numbers = Vec::from_iter(side.iter().filter_map(|party| party.rank));
            let all = side.iter().flat_map(|party| party.stacks()).take(MAX_PROFILED);
            all.map(|it| StackGroup {
                ranks: numbers.clone(),
                share: it.share / side.len() as f64,
                ..it
            })
            .collect()
        });
        finding.counts = self.standings.counts();
        if let [only] = culprits {
            finding.reason = only.reason();
        }
    }

    /// It names a rank only if there is one culprit.
    fn finding(
        &self,
        (cause, severity): (FindingKind, Severity),
        culprits: &[&Party],
        evidence: String,
        now: &str,
    ) -> (usize, Finding) {
        let only = culprits.first().filter(|_| culprits.len() == 1);
        let trace = culprits.first().map_or(self.parties[0].trace, |first| first.trace);
        let case = Case::among(self.job, trace);
        let host = |party: &Party| Some(self.job[party.trace].capture.host.clone());
        let subject = |party: &&Party| Subject {
            host: host(party),
            rank: party.rank,
            pid: Some(party.pid),
            ..Subject::default()
        };
        let mut finding = Finding {
            rank: only.and_then(|party| party.rank),
            tid: None,
            affected: culprits.iter().map(subject).collect(),
            ..case.finding(cause, severity, only.map(|party| party.pid), evidence)
        };
        finding.host.take_if(|_| only.is_none() && self.job.len() > 1);
        self.illustrate(&mut finding, culprits);
        let victims = self.others(culprits).into_iter().filter(|it| it.inside.is_some());
        finding.price.get_or_insert_default().victims = victims.filter_map(|it| it.rank).collect();
        let lacks_counts = self.waiting().any(|it| {
            it.communicators.is_empty()
                && it.inside.as_ref().is_some_and(|it| it.backend == Backend::Nccl)
        });
        let by_stacks = "NCCL's counts are unknown (its layout is not known for sure, or RAS is off), so this goes by the stacks.";
        let ns =
            if self.has_moved() { self.still_ns.min(case.duration()) } else { case.duration() };
        let finding = finding.say_if(lacks_counts.then(|| by_stacks.to_owned()));
        (trace, finding.priced(Cost::between(0, ns, case.duration())).fixed(now, time_out(&case)))
    }

    /// With its host, if it is one rank.
    fn located(&self, parties: &[&Party]) -> String {
        match parties {
            [only] => {
                format!("{} on {}", named(parties), plain(&self.job[only.trace].capture.host))
            }
            _ => named(parties),
        }
    }

    fn duration(&self) -> String {
        format!("{}{}", if self.has_moved() { "" } else { "at least " }, time(self.still_ns))
    }

    /// A long kernel and a graph's replays look the same as a hang here.
    fn remark(&self) -> Option<String> {
        let is_on_gpu =
            |it: &Party| it.inside.as_ref().is_some_and(|it| it.backend == Backend::Nccl);
        // Probes that are off because the job makes so many calls prove no silence.
        let mut notices = self.job.iter().flat_map(|report| &report.notices);
        let may_be_calling = notices.any(|it| it.kind == NoticeKind::SampledCalls)
            && !self.parties.iter().all(|it| it.is_counted);
        (self.parties.iter().all(is_on_gpu) && !may_be_calling).then_some(())?;
        let stacks =
            grouped(&self.others(&[])).into_iter().take(2).map(|group| format!(" {group}."));
        let counts =
            self.standings.counts().into_iter().take(4).map(|counts| format!(" {counts}."));
        Some(format!(
            "Every traced rank has waited for its GPU for {}, and none was seen to call NCCL. That may be long kernels, \
             a graph's replays, or a wait for a rank or a link that is not seen.{}",
            self.duration(),
            String::from_iter(stacks.chain(counts)),
        ))
    }
}
