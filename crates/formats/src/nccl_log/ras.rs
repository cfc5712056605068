//! The reports of NCCL's RAS, as `ncclras` prints them: text, or JSON from 2.28.7.

use std::collections::BTreeMap;
use std::sync::LazyLock;

use regex_lite::Regex;
use serde::Deserialize;

use super::Writer;
use crate::pattern;

const MAX_LINES: usize = 1 << 16;
/// What its lines have.
pub const MARKS: [&str; 9] = [
    "Job summary",
    ") MISMATCH",
    ") INCOMPLETE",
    ") ERROR",
    "operation",
    " on node ",
    "ommunicator",
    "considered",
    "[process",
];

#[derive(Debug, Default)]
pub struct Report {
    /// By communicator and collective, where its ranks disagree.
    pub counts: BTreeMap<(String, String), Vec<Launched>>,
    /// Processes that did not answer, and whether RAS has given them up.
    pub missing: BTreeMap<Writer, bool>,
    /// Ranks whose communicator has failed.
    pub failed: Vec<Writer>,
}

/// Ranks that have launched equally many.
#[derive(Debug)]
pub struct Launched {
    pub count: u64,
    pub ranks: usize,
    /// The text names only the few.
    pub named: Vec<Writer>,
}

#[derive(Default)]
enum Section {
    #[default]
    Other,
    Counts(String),
    Missing {
        is_dead: bool,
    },
    Failed,
}

#[derive(Default)]
pub struct TextReader {
    pub reports: Vec<Report>,
    communicator: String,
    section: Section,
    lines: usize,
}

fn writer(line: &str) -> Option<Writer> {
    static PROCESS: LazyLock<Regex> =
        LazyLock::new(|| pattern(r"[Pp]rocess (\d+) on node (\S{1,80})"));
    static RANK: LazyLock<Regex> = LazyLock::new(|| pattern(r"\bRank (\d+) .*-- "));
    let (process, rank) = (PROCESS.captures(line), RANK.captures(line));
    let writer = Writer {
        rank: rank.and_then(|found| found[1].parse().ok()),
        host: process.as_ref().map(|found| found[2].to_owned()),
        pid: process.and_then(|found| found[1].parse().ok()),
    };
    Some(writer).filter(|it| *it != Writer::default())
}

impl TextReader {
    /// Whether the line is of a report.
    pub fn read(&mut self, line: &str) -> bool {
        static HEAD: LazyLock<Regex> =
            LazyLock::new(|| pattern(r"#\d+-\d+ \(([0-9a-f]{1,16})\) (MISMATCH|INCOMPLETE|ERROR)"));
        static KIND: LazyLock<Regex> =
            LazyLock::new(|| pattern(r"have different (\w{1,40}) operation counts"));
        static COUNT: LazyLock<Regex> = LazyLock::new(|| {
            pattern(r"(?:(\d+) ranks have|has) (?:launched up to operation (\d+)|not launched any)")
        });
        let head = line.contains('#').then(|| HEAD.captures(line)).flatten();
        let is_start = line.ends_with("Job summary");
        if is_start || self.reports.is_empty() && head.is_some() {
            // The last two tell whether the job moves.
            self.reports.drain(..self.reports.len().saturating_sub(1));
            self.reports.push(Report::default());
            (self.section, self.lines) = (Section::Other, 0);
        }
        let Some(report) = self.reports.last_mut().filter(|_| self.lines < MAX_LINES) else {
            return false;
        };
        self.lines += 1;
        if let Some(head) = head {
            self.communicator = head[1].trim_start_matches('0').to_owned();
            self.section = match &head[2] {
                "INCOMPLETE" => Section::Missing { is_dead: false },
                "ERROR" => Section::Failed,
                _ => Section::Other,
            };
        } else if let Some(kind) = KIND.captures(line) {
            self.section = Section::Counts(kind[1].to_owned());
        } else if line.contains("considered dead") || line.contains("Missing communicator data") {
            self.section = Section::Missing { is_dead: line.contains("dead") };
        } else {
            let named = writer(line);
            match &self.section {
                Section::Other => return is_start,
                Section::Failed => report.failed.extend(named),
                Section::Missing { is_dead } => report.miss(named, *is_dead),
                Section::Counts(kind) => {
                    let all =
                        report.counts.entry((self.communicator.clone(), kind.clone())).or_default();
                    if let Some(found) = COUNT.captures(line) {
                        let number = |at| found.get(at).and_then(|it| it.as_str().parse().ok());
                        let (ranks, count) = (number(1).unwrap_or(1), number(2).unwrap_or(0));
                        all.push(Launched { count, ranks: ranks as usize, named: Vec::new() });
                    }
                    all.last_mut().into_iter().for_each(|last| last.named.extend(named.clone()));
                }
            }
            return false;
        }
        true
    }
}

#[derive(Deserialize)]
pub struct Json {
    pub nccl_version: String,
    communicators: Vec<Communicator>,
}

#[derive(Deserialize)]
struct Communicator {
    hash: String,
    ranks: Vec<Rank>,
    #[serde(default)]
    missing_ranks: Vec<Rank>,
}

#[derive(Deserialize)]
struct Rank {
    rank: u32,
    host: Option<String>,
    pid: Option<i64>,
    #[serde(default)]
    status: Status,
    #[serde(default)]
    collective_counts: BTreeMap<String, u64>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Status {
    init_state: u32,
    async_error: u32,
    considered_dead: bool,
}

impl Rank {
    fn writer(&self) -> Writer {
        let pid = self.pid.and_then(|pid| pid.try_into().ok()).filter(|pid| *pid > 0);
        Writer { rank: Some(self.rank), host: self.host.clone().filter(|_| pid.is_some()), pid }
    }
}

impl Report {
    /// A process is listed once by itself, and once with its rank in each communicator.
    fn miss(&mut self, writer: Option<Writer>, is_dead: bool) {
        let Some(writer) = writer else { return };
        let was_dead = self.missing.remove(&Writer { rank: None, ..writer.clone() });
        *self.missing.entry(writer).or_default() |= is_dead || was_dead == Some(true);
    }
}

impl From<Json> for Report {
    fn from(json: Json) -> Self {
        const IN_PROGRESS: u32 = 7;
        let mut report = Self::default();
        for Communicator { hash, ranks, missing_ranks } in json.communicators {
            let mut by_kind = BTreeMap::<_, BTreeMap<_, Vec<_>>>::new();
            for rank in &ranks {
                for (kind, count) in &rank.collective_counts {
                    by_kind.entry(kind).or_default().entry(*count).or_default().push(rank.writer());
                }
                let Status { init_state, async_error, .. } = rank.status;
                if [init_state, async_error].iter().any(|code| ![0, IN_PROGRESS].contains(code)) {
                    report.failed.push(rank.writer());
                }
            }
            for (kind, all) in by_kind.into_iter().filter(|it| it.1.len() > 1) {
                let each = all.into_iter().map(|(count, named)| Launched {
                    count,
                    ranks: named.len(),
                    named,
                });
                let name = hash.trim_start_matches(['0', 'x']).to_owned();
                report.counts.insert((name, kind.clone()), each.collect());
            }
            missing_ranks
                .iter()
                .for_each(|it| report.miss(Some(it.writer()), it.status.considered_dead));
        }
        report
    }
}
