//! The findings as an answer: one problem for each cause, in plain words.

use std::cmp::Reverse;
use std::collections::BTreeSet;

use commprobe_text::units::{counted, percent};

use super::Diagnosed;
use crate::finding::CostBasis;
use crate::wording::{plain, ranks};
use crate::{Finding, FindingKind, Severity};

/// Below this share a slowdown reads better in per cent, and above the second a factor means little.
const FACTOR_SHARES: std::ops::Range<f64> = 0.2..0.95;
const RANKS_NAMED: usize = 8;

/// All findings of one cause.
pub struct Problem<'a> {
    pub worst: &'a Finding,
    pub others: Vec<&'a Finding>,
    /// What a process without a rank is called.
    process: Option<&'a str>,
}

impl Diagnosed {
    /// The gravest first, and then the costliest.
    pub fn problems(&self) -> Vec<Problem<'_>> {
        let mut findings = Vec::from_iter(&self.findings);
        findings.sort_by_key(|finding| Reverse(finding.severity));
        let mut problems: Vec<Problem> = Vec::new();
        for worst in findings {
            match problems.iter_mut().find(|known| known.worst.cause == worst.cause) {
                Some(known) => known.others.push(worst),
                None => {
                    let member = worst.pid.and_then(|pid| self.report.evidence.members.get(&pid));
                    let process =
                        member.map(|member| member.name.as_str()).filter(|name| !name.is_empty());
                    problems.push(Problem { worst, others: Vec::new(), process });
                }
            }
        }
        problems
    }
}

fn share_of(finding: &Finding) -> Option<f64> {
    finding.price.as_ref()?.cost_share
}

fn in_percent(share: f64) -> String {
    percent((share * 1e6) as u64, 1_000_000)
}

impl Problem<'_> {
    /// Who, and how much slower.
    pub fn headline(&self) -> String {
        let (finding, who) = (self.worst, self.who());
        let is_sure = finding.severity > Severity::Info;
        match finding.cause {
            FindingKind::CallMismatch => {
                "The job hangs, because its ranks are in different calls.".to_owned()
            }
            FindingKind::StalledRank if finding.rank.or(finding.pid.map(|pid| pid.0)).is_none() => {
                format!("The job {} still.", if is_sure { "stands" } else { "may stand" })
            }
            FindingKind::StalledRank => format!("{who} holds the whole job up."),
            FindingKind::CompletionError if is_sure => format!("{who} has lost a connection."),
            FindingKind::CompletionError => format!("{who} used a connection that was closed."),
            FindingKind::MemlockLimit => format!("{who} could not register memory with its NIC."),
            FindingKind::PcieErrors => format!("{who} has errors on a PCIe link."),
            _ => format!("{who} {}.", self.slowdown()),
        }
    }

    fn who(&self) -> String {
        let Finding { rank, pid, host, .. } = self.worst;
        let host = host.as_deref().filter(|host| !host.is_empty()).map(plain);
        let name = match (rank, pid) {
            (Some(rank), _) => format!("Rank {rank}"),
            (None, Some(pid)) => format!(
                "Process {pid}{}",
                self.process.map(|name| format!(", {},", plain(name))).unwrap_or_default()
            ),
            (None, None) => {
                return host.map_or("This host".to_owned(), |host| format!("Host {host}"));
            }
        };
        name + &host.map(|host| format!(" on {host}")).unwrap_or_default()
    }

    fn slowdown(&self) -> String {
        let Some(share) = share_of(self.worst) else {
            return "may slow the job down, by an unknown amount".to_owned();
        };
        let sureness = match self.worst.price.as_ref().and_then(|price| price.cost_basis) {
            Some(CostBasis::UpperBound) => "up to ",
            Some(CostBasis::Estimate) => "about ",
            _ => "",
        };
        match share / (1.0 - share) {
            more if more < 0.01 => "slows the job down by under 1 %".to_owned(),
            _ if share >= FACTOR_SHARES.end => {
                format!("takes {sureness}{} of the job's time", in_percent(share))
            }
            more if share < FACTOR_SHARES.start => {
                format!("makes the job {sureness}{} slower", in_percent(more))
            }
            more => format!("makes the job {sureness}{:.1} times slower", 1.0 + more),
        }
    }

    /// Why, who waits for it, and who else has it.
    pub fn explanation(&self) -> String {
        let finding = self.worst;
        let alike = BTreeSet::from_iter(self.others.iter().filter_map(|other| other.rank));
        let victims = finding.price.iter().flat_map(|price| &price.victims);
        let victims = Vec::from_iter(victims.copied().filter(|rank| !alike.contains(rank)));
        let waiting =
            (!victims.is_empty() && !finding.cause.is_standstill()).then(|| match victims.len() {
                1 => format!("{} waits for it.", ranks(&victims)),
                ..=RANKS_NAMED => format!("{} wait for it.", ranks(&victims)),
                many => format!("{} wait for it.", counted(many as u64, "rank")),
            });
        let sentences = [Some(finding.gist.clone()), waiting, self.others_sentence(&alike)];
        Vec::from_iter(sentences.into_iter().flatten()).join(" ")
    }

    fn others_sentence(&self, alike: &BTreeSet<u32>) -> Option<String> {
        let numbers =
            Vec::from_iter(alike.iter().copied().filter(|rank| Some(*rank) != self.worst.rank));
        let whom = match (self.others.len(), &numbers[..]) {
            (0, _) => return None,
            (count, []) => counted(count as u64, "more case"),
            (_, numbers) => ranks(numbers).to_lowercase(),
        };
        let most = self.others.iter().filter_map(|other| share_of(other)).reduce(f64::max);
        let most = most.filter(|_| !self.worst.cause.is_standstill());
        let most = most.map(|share| format!(", for up to {} of the time", in_percent(share)));
        Some(format!("The same cause shows in {whom}{}.", most.unwrap_or_default()))
    }
}
