//! Holds each complaint against the rules.

use std::collections::{BTreeMap, HashMap};
use std::sync::LazyLock;

use commprobe_formats::nccl_log::{Complaint, Remains, Voice, Writer};
use commprobe_formats::pattern;
use commprobe_text::names::status_name;
use regex_lite::Regex;

use super::super::symptom::Symptom;
use super::rules::{EXCEPTION, RULES, Rule, UNKNOWN, Weight};
use super::subject;
use crate::completion::{self, FLUSHED, RETRIES_RAN_OUT};
use crate::wording::plain;
use crate::{Severity, Subject, When};

static PATTERNS: LazyLock<Vec<Regex>> =
    LazyLock::new(|| RULES.iter().map(|rule| pattern(rule.pattern)).collect());

pub struct Verdict<'a> {
    pub complaint: &'a Complaint,
    pub rule: &'static Rule,
    pub weight: Weight,
    /// Whom it is about, which need not be its writer.
    pub about: Writer,
    captures: BTreeMap<&'static str, &'a str>,
}

pub fn all(remains: &Remains) -> Vec<Verdict<'_>> {
    let by_rank = BTreeMap::from_iter(remains.ranks.keys().filter_map(|it| Some((it.rank?, it))));
    let mut by_pid = BTreeMap::new();
    for writer in remains.ranks.keys() {
        by_pid.entry(writer.pid).and_modify(|it| *it = None).or_insert(Some(writer));
    }
    let mut by_wording = HashMap::new();
    let each = remains.complaints.iter().filter_map(|complaint| {
        let find = || PATTERNS.iter().position(|pattern| pattern.is_match(&complaint.text));
        let place = *by_wording.entry(complaint.wording).or_insert_with(find);
        let mut verdict = Verdict::of(complaint, place)?;
        let own = &complaint.writer;
        let (rank, pid) = (verdict.number("rank"), verdict.number("pid"));
        // Under torchrun, a task of srun's or mpirun's is a whole host.
        let is_task = verdict.captures.contains_key("host") && remains.has_torch;
        let rank =
            rank.filter(|_| !is_task && (complaint.voice != Voice::Nccl || own.rank.is_none()));
        let host = verdict.captures.get("host").map(|host| (*host).to_owned());
        verdict.about = match (rank, pid) {
            (Some(_), _) if complaint.voice == Voice::Nccl => Writer { rank, ..own.clone() },
            (Some(number), _) => {
                by_rank.get(&number).map_or(Writer { rank, host, pid }, |it| (*it).clone())
            }
            (None, Some(_)) if own.rank.is_none() => {
                by_pid.get(&pid).copied().flatten().cloned().unwrap_or(Writer { rank, host, pid })
            }
            _ => Writer { host: own.host.clone().or(host), ..own.clone() },
        };
        Some(verdict)
    });
    each.collect()
}

impl<'a> Verdict<'a> {
    fn of(complaint: &'a Complaint, place: Option<usize>) -> Option<Self> {
        let rule = match (place, complaint.voice) {
            (Some(place), _) => &RULES[place],
            (None, Voice::Exception) => &EXCEPTION,
            (None, Voice::Nccl) => &UNKNOWN,
            (None, Voice::Other) => return None,
        };
        let captures = place.map(|place| &PATTERNS[place]).into_iter().flat_map(|pattern| {
            let found = pattern.captures(&complaint.text);
            let names = pattern.capture_names().flatten();
            names.filter_map(move |name| Some((name, found.as_ref()?.name(name)?.as_str())))
        });
        let mut verdict = Self {
            complaint,
            rule,
            weight: rule.weight,
            about: Writer::default(),
            captures: captures.collect(),
        };
        verdict.weight = match (verdict.number("status"), rule.weight) {
            (_, Weight::Witness | Weight::Exit) if complaint.was_survived => Weight::Noise,
            (_, Weight::Cause | Weight::Suspect) if complaint.was_survived => {
                Weight::Remark(Severity::Warning)
            }
            _ if place.is_none() && complaint.was_survived => Weight::Remark(Severity::Info),
            (Some(FLUSHED), _) => Weight::Witness,
            (Some(RETRIES_RAN_OUT), _) => Weight::Suspect,
            (_, weight) => weight,
        };
        Some(verdict)
    }

    fn number<T: std::str::FromStr>(&self, name: &str) -> Option<T> {
        self.captures.get(name)?.parse().ok()
    }

    pub fn is_unknown_warning(&self) -> bool {
        std::ptr::eq(self.rule, &UNKNOWN) && self.weight == UNKNOWN.weight
    }

    /// The host that it names as the other end.
    pub fn peer_host(&self, remains: &'a Remains) -> Option<&'a str> {
        let peer = *self.captures.get("peer")?;
        let by_name = || {
            let short = peer.split('.').next();
            remains.addresses.values().flatten().find(|(host, _)| Some(&**host) == short)
        };
        remains.addresses.get(peer).map_or_else(by_name, Option::as_ref).map(|(host, _)| &**host)
    }

    pub fn quote(&self) -> String {
        static FOLDERS: LazyLock<Regex> =
            LazyLock::new(|| pattern(r"[\w./+-]*/(\w+\.(?:cc|cpp|hpp|h):\d)"));
        format!(
            "\"{}\"",
            plain(FOLDERS.replace_all(&self.complaint.text, "$1").trim_end_matches('.'))
        )
    }

    pub fn meaning(&self, remains: &Remains) -> String {
        let address = self.captures.get("peer");
        let origin = address.and_then(|address| remains.addresses.get(*address)?.as_ref());
        let peer = |sentence_goes_on: bool| {
            let comma = if sentence_goes_on { "," } else { "" };
            let origin = origin.map(|(host, interface)| {
                format!(", which {} took from {}{comma}", plain(host), plain(interface))
            });
            address.map_or("a peer".to_owned(), |it| plain(it)) + &origin.unwrap_or_default()
        };
        let status = self.number("status").map_or("an unknown status".to_owned(), |status| {
            format!("{}: {}", status_name(status), completion::meaning(status).0)
        });
        let mut parts = self.rule.meaning.split(['{', '}']).peekable();
        let mut sentence = String::new();
        while let Some(words) = parts.next() {
            sentence += words;
            sentence += &match parts.next() {
                Some("peer") => peer(parts.peek().is_some_and(|rest| rest.starts_with(' '))),
                Some("status") => status.clone(),
                name => plain(name.and_then(|name| self.captures.get(name)).unwrap_or(&"")),
            };
        }
        sentence
    }

    pub fn symptom(&self, severity: Severity, evidence: String) -> Symptom {
        let device = self.captures.get("device").map(|name| (*name).to_owned());
        let about = subject(&self.about);
        let about = match self.weight {
            Weight::Remark(_) => Subject {
                host: about.host.clone(),
                device,
                rank: about.rank.filter(|_| about.host.is_none()),
                ..Subject::default()
            },
            _ => Subject { device, ..about },
        };
        let by_status =
            self.number("status").map(|status| (When::AtLaunch, completion::meaning(status).1));
        let steps = self.rule.fix.iter().copied().chain(by_status);
        let symptom = Symptom::new(self.rule.cause, severity, about, evidence);
        let symptom = self.captures.get("port").into_iter().fold(symptom, Symptom::alias);
        steps.fold(symptom, |symptom, (when, words)| symptom.fix(when, words))
    }
}

#[test]
fn every_pattern_compiles_and_captures_what_its_sentence_names() {
    for (rule, pattern) in RULES.iter().zip(&*PATTERNS) {
        for name in rule.meaning.split(['{', '}']).skip(1).step_by(2) {
            assert!(
                pattern.capture_names().any(|it| it == Some(name)),
                "{name} in {}",
                rule.pattern
            );
        }
    }
}
