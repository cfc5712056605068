//! Why a job failed: which rank did so first, and which only saw that.

mod ras;
mod rules;
mod standstill;
mod verdicts;

use std::collections::{BTreeMap, BTreeSet};

use commprobe_formats::nccl_log::{Complaint, Log, Remains, Voice, Writer};
use commprobe_trace::Pid;

use self::rules::Weight;
use self::verdicts::Verdict;
use super::Checkup;
use super::symptom::Symptom;
use crate::wording::{capitalised, listed, plain, ranks};
use crate::{FindingKind, Severity, Subject, When};

/// Of later failures, and of warnings that no rule knows.
const MAX_LISTED: usize = 8;
const ITS_OUTPUT: (When, &str) =
    (When::Check, "that rank's own output, and `sudo dmesg` on its host");
const MORE_TO_GO_ON: &str = "the output of all ranks and of their launcher. For the next run, `TORCH_NCCL_DUMP_ON_TIMEOUT=1 TORCH_FR_BUFFER_SIZE=2000` keeps each rank's last collectives";

fn subject(writer: &Writer) -> Subject {
    Subject {
        host: writer.host.clone(),
        rank: writer.rank,
        pid: writer.pid.map(Pid),
        ..Subject::default()
    }
}

/// Such as "ranks 0 and 2".
fn named<'a>(writers: impl IntoIterator<Item = &'a Writer>) -> String {
    let writers = BTreeSet::from_iter(writers);
    if let Some(numbers) = writers.iter().map(|it| it.rank).collect::<Option<BTreeSet<_>>>() {
        return ranks(&Vec::from_iter(numbers)).to_lowercase();
    }
    let name = |writer: &Writer| match (writer.rank, writer.pid, &writer.host) {
        (Some(rank), ..) => format!("rank {rank}"),
        (_, Some(pid), Some(host)) => format!("pid {pid} on {host}"),
        (.., Some(host)) => host.clone(),
        _ => "an unnamed rank".to_owned(),
    };
    listed(&Vec::from_iter(writers.into_iter().map(name)))
}

fn located(writer: &Writer) -> String {
    let host = writer.rank.and(writer.host.as_deref()).map(|host| format!(" on {}", plain(host)));
    named([writer]) + &host.unwrap_or_default()
}

/// One symptom for each culprit, which make one finding.
fn blame<'a>(
    (cause, severity): (FindingKind, Severity),
    culprits: impl IntoIterator<Item = &'a Writer>,
    evidence: &str,
    fix: (When, &str),
) -> Vec<Symptom> {
    let subjects = Vec::from_iter(culprits.into_iter().map(subject));
    let evidence = if subjects.is_empty() { capitalised(evidence) } else { evidence.to_owned() };
    let subjects = if subjects.is_empty() { vec![Subject::default()] } else { subjects };
    let symptom = |subject| Symptom::new(cause, severity, subject, &evidence).fix(fix.0, fix.1);
    subjects.into_iter().map(symptom).collect()
}

struct Inquiry<'a> {
    remains: &'a Remains,
    /// The earliest first.
    verdicts: Vec<Verdict<'a>>,
    /// All have a time, or stand in one file.
    is_ordered: bool,
    witnesses: BTreeSet<Writer>,
}

pub fn check(checkup: &mut Checkup, log: &Log) {
    let inquiry = Inquiry::new(&log.remains);
    let groups = standstill::Standstills::new(log);
    let mut has_told_unknown = false;
    let first = (groups.different_calls())
        .or_else(|| inquiry.first(Weight::Cause))
        .or_else(|| groups.by_counts())
        .or_else(|| inquiry.first(Weight::Death))
        .or_else(|| ras::check(&log.remains.ras))
        .or_else(|| inquiry.first(Weight::Suspect))
        .or_else(|| groups.by_absence())
        .or_else(|| inquiry.unknown_cause().inspect(|_| has_told_unknown = true))
        .or_else(|| inquiry.first(Weight::Exit))
        .or_else(|| groups.unexplained())
        .or_else(|| inquiry.by_silence(log.nranks));
    checkup.symptoms.extend(inquiry.remarks(has_told_unknown));
    checkup.symptoms.extend(first.into_iter().flatten().map(Symptom::first_failure));
}

impl<'a> Inquiry<'a> {
    fn new(remains: &'a Remains) -> Self {
        let mut verdicts = verdicts::all(remains);
        let causes =
            || verdicts.iter().filter(|it| it.weight == Weight::Cause).map(|it| it.complaint);
        let has_times = causes().all(|it| it.time.is_some());
        let is_ordered =
            has_times || BTreeSet::from_iter(causes().map(|it| it.position.file)).len() == 1;
        verdicts.sort_by_key(|it| (it.complaint.time.filter(|_| has_times), it.complaint.position));
        let witnesses = verdicts.iter().filter(|it| it.weight == Weight::Witness);
        let witnesses = witnesses.map(|it| it.about.clone()).collect();
        Self { remains, verdicts, is_ordered, witnesses }
    }

    /// What a rank says after it has seen a peer go follows from that.
    fn is_own(&self, verdict: &Verdict) -> bool {
        let is_known = verdict.about != Writer::default();
        let mut earlier = self.verdicts.iter().take_while(|it| !std::ptr::eq(*it, verdict));
        match verdict.weight {
            _ if !is_known || !self.witnesses.contains(&verdict.about) => true,
            Weight::Cause if verdict.rule.cause != FindingKind::RankError => true,
            Weight::Cause | Weight::Suspect => {
                !earlier.any(|it| it.weight == Weight::Witness && it.about == verdict.about)
            }
            _ => false,
        }
    }

    fn first(&self, weight: Weight) -> Option<Vec<Symptom>> {
        let mut seen = BTreeSet::new();
        let failures = self.verdicts.iter().filter(|it| it.weight == weight);
        // A line that names nobody mostly repeats one that does.
        let (named_ones, unnamed): (Vec<_>, Vec<_>) =
            failures.partition(|it| it.about != Writer::default());
        let own = named_ones.into_iter().chain(unnamed).filter(|it| seen.insert(&it.about));
        let own = Vec::from_iter(own.take(1 << 12).filter(|it| self.is_own(it)));
        let first = *own.first()?;
        let is_like_first = |it: &&Verdict| {
            std::ptr::eq(it.rule, first.rule)
                && (it.rule.cause != FindingKind::RankError
                    || it.complaint.wording == first.complaint.wording)
        };
        let (mut alike, later): (Vec<_>, Vec<_>) = own.iter().copied().partition(is_like_first);
        alike.retain(|it| std::ptr::eq(*it, first) || it.about != Writer::default());
        let culprits = BTreeSet::from_iter(alike.iter().map(|it| &it.about));
        let mut evidence =
            format!("{} The log says {}.", first.meaning(self.remains), first.quote());
        let about = |verdict: &Verdict| self.died_of(verdict).unwrap_or(&verdict.about).clone();
        // The rank that notices a mismatch need not be the odd one.
        if first.rule.cause == FindingKind::CallMismatch {
            let mut symptom = first.symptom(Severity::Critical, String::new());
            symptom.evidence = format!("{} {evidence}", capitalised(&located(&about(first))));
            symptom.subject = Subject::default();
            return Some(vec![symptom]);
        }
        if culprits.len() > 1 && self.is_ordered && weight == Weight::Cause {
            evidence += &format!(" The first to say so is {}.", named([&first.about]));
        }
        let others = Vec::from_iter(
            self.witnesses.iter().filter(|it| !culprits.contains(it) && **it != Writer::default()),
        );
        if !others.is_empty() {
            evidence += &format!(
                " {} only saw a peer go away, or waited for it.",
                capitalised(&named(others))
            );
        }
        let each = alike.iter().map(|it| {
            let mut symptom = first.symptom(Severity::Critical, evidence.clone());
            symptom.subject =
                Subject { device: symptom.subject.device.take(), ..subject(&about(it)) };
            if symptom.subject == Subject::default() {
                symptom.evidence = capitalised(&evidence);
            }
            symptom
        });
        let when = if self.is_ordered {
            "Another rank had failed before."
        } else {
            "The files do not show which failure was first."
        };
        let later =
            later.into_iter().filter(|it| it.about != Writer::default()).take(MAX_LISTED).map(
                |it| {
                    it.symptom(
                        Severity::Warning,
                        format!("{} The log says {}. {when}", it.meaning(self.remains), it.quote()),
                    )
                },
            );
        Some(each.chain(later).collect())
    }

    /// A warning that no rule knows, where one rank alone has it and the job then failed.
    fn unknown_cause(&self) -> Option<Vec<Symptom>> {
        let unknown = Vec::from_iter(self.verdicts.iter().filter(|it| it.is_unknown_warning()));
        let first = unknown.first()?;
        let is_alone = unknown.iter().all(|it| it.about == first.about);
        let has_failed =
            self.verdicts.iter().any(|it| matches!(it.weight, Weight::Witness | Weight::Exit));
        let evidence = format!(
            "{} The log says {}. The job then failed, most likely of this.",
            first.meaning(self.remains),
            first.quote()
        );
        let mut symptom = first.symptom(Severity::Critical, evidence);
        symptom.subject = subject(&first.about);
        (is_alone && has_failed).then(|| vec![symptom])
    }

    /// An abort's message has no rank, and the launcher then says whose it was.
    fn died_of(&self, verdict: &Verdict) -> Option<&Writer> {
        (verdict.about == Writer::default()).then_some(())?;
        let mut exits = self.verdicts.iter().filter(|it| {
            it.weight == Weight::Exit
                && it.complaint.position.file == verdict.complaint.position.file
        });
        exits
            .find(|it| it.about.rank.is_some() && !self.witnesses.contains(&it.about))
            .map(|it| &it.about)
    }

    /// All that is left is ranks that saw a peer go.
    fn by_silence(&self, nranks: Option<u32>) -> Option<Vec<Symptom>> {
        let witnesses =
            Vec::from_iter(self.verdicts.iter().filter(|it| it.weight == Weight::Witness));
        let saw = format!(
            "{} saw a peer go away, or waited for one: {}",
            named(&self.witnesses),
            witnesses.first()?.quote()
        );
        let is_nccls = |it: &Complaint| it.voice == Voice::Nccl;
        if self.remains.ranks.values().all(|has_closed| *has_closed)
            && !self.remains.ranks.is_empty()
            && self.remains.complaints.iter().all(is_nccls)
        {
            let evidence = format!(
                "{saw}. All ranks closed their communicators, so that was most likely the job's end."
            );
            return Some(blame(
                (FindingKind::NcclWarning, Severity::Info),
                [],
                &evidence,
                (When::AtLaunch, "a barrier before the end keeps it out of the log"),
            ));
        }
        let spoke = BTreeSet::from_iter(self.remains.complaints.iter().map(|it| &it.writer));
        let all = &self.remains.ranks;
        let silent = all.iter().filter(|(it, has_closed)| !**has_closed && !spoke.contains(it));
        let mut silent = Vec::from_iter(silent.map(|it| it.0));
        let peers =
            BTreeSet::from_iter(witnesses.iter().filter_map(|it| it.peer_host(self.remains)));
        let hosts = BTreeSet::from_iter(self.witnesses.iter().filter_map(|it| it.host.as_deref()));
        let lost = Vec::from_iter(peers.difference(&hosts));
        if let [host] = lost[..] {
            silent.retain(|it| it.host.as_deref() == Some(host));
        }
        let has_all = nranks.is_none_or(|count| all.len() >= count as usize)
            && !self.witnesses.contains(&Writer::default());
        let finding = (FindingKind::StalledRank, Severity::Critical);
        Some(match (&silent[..], &lost[..]) {
            ([only], _) if has_all && !self.remains.has_gaps => {
                let evidence = format!(
                    "it most likely died or hung first: it logged no failure, while {saw}."
                );
                blame(finding, [*only], &evidence, ITS_OUTPUT)
            }
            (_, [host]) => {
                let evidence = format!(
                    "a rank here most likely died first: none logged a failure, while {saw}."
                );
                blame(
                    finding,
                    [&Writer { host: Some((**host).to_owned()), ..Writer::default() }],
                    &evidence,
                    ITS_OUTPUT,
                )
            }
            _ => {
                let quiet = (!silent.is_empty())
                    .then(|| format!(" No failure was logged by {}.", named(silent)));
                let evidence = format!(
                    "cannot tell which rank failed first: {saw}.{}",
                    quiet.unwrap_or_default()
                );
                blame(finding, [], &evidence, (When::Check, MORE_TO_GO_ON))
            }
        })
    }

    fn remarks(&self, has_told_unknown: bool) -> Vec<Symptom> {
        let mut quotes = BTreeMap::new();
        let told = self.verdicts.iter().find(|it| has_told_unknown && it.is_unknown_warning());
        let untold =
            |it: &&Verdict| told.is_none_or(|told| told.complaint.wording != it.complaint.wording);
        let each = self.verdicts.iter().filter(untold).filter_map(|verdict| {
            let Weight::Remark(severity) = verdict.weight else { return None };
            let mut evidence = verdict.meaning(self.remains);
            if verdict.rule.cause == FindingKind::NcclWarning
                || verdict.complaint.was_survived && verdict.rule.weight != verdict.weight
            {
                let wording = verdict.complaint.wording;
                (quotes.len() < MAX_LISTED || quotes.contains_key(&wording)).then_some(())?;
                evidence += &format!(
                    " The log says {}.",
                    quotes.entry(wording).or_insert_with(|| verdict.quote())
                );
                evidence += if verdict.complaint.was_survived { " The job went on." } else { "" };
            }
            Some(verdict.symptom(severity, evidence))
        });
        each.collect()
    }
}
