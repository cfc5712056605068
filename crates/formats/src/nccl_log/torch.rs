//! What PyTorch and the launchers print when a job fails.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::LazyLock;

use regex_lite::Regex;

use super::alike::Copies;
use super::complaints::{Complaints, Line};
use super::groups::{Call, DEFAULT_GROUP, Group};
use super::{Voice, Writer};
use crate::pattern;

/// A line with one of these is kept for the rules of the diagnosis.
pub const FAILURES: [&str; 25] = [
    "NCCL error in",
    "Test NCCL failure",
    "DistBackendError:",
    "DistNetworkError:",
    "DistStoreError:",
    "OutOfMemoryError:",
    "CUDA error:",
    "HIP error:",
    "gloo/transport",
    "op.preamble.length",
    "connectFullMesh failed",
    "Unable to find address for",
    "Detected mismatch between collectives",
    "failed to pass monitoredBarrier",
    "Watchdog caught",
    "watchdog got stuck",
    "shared memory (shm)",
    "shared memory(shm)",
    "exitcode",
    "srun: error:",
    "exited on signal",
    "terminated with signal",
    "oom-kill event",
    "oom_kill event",
    " DUE TO ",
];
/// What the other lines that are read here have.
pub const MARKS: [&str; 9] = [
    "Root Cause",
    "Error",
    "Exception",
    "Last error:",
    "ast enqueued",
    "local_rank: ",
    "host :",
    "host  ",
    "[Gloo] Rank",
];
/// Other ranks' lines may come between a heading and its text.
const WITHIN_LINES: u64 = 256;
const MAX_RANKS: usize = 1 << 18;
const MAX_GROUPS: usize = 1 << 14;

#[derive(Default)]
pub struct Torch {
    /// Every rank that has shown itself.
    pub ranks: BTreeMap<u32, Writer>,
    /// Those whose next line quotes NCCL, and the line before.
    quoting: BTreeMap<Option<u32>, u64>,
    /// The process that torchrun's summary is at, and whether that is past the other failures.
    listed: Writer,
    is_at_root_cause: bool,
    /// By rank, the first collective that timed out, and the group that the watchdog then named.
    timeouts: BTreeMap<u32, (u64, Call, Option<String>)>,
    groups: BTreeMap<String, Group>,
    /// The ranks within each group.
    places: BTreeMap<String, BTreeSet<u32>>,
}

fn number<T: std::str::FromStr>(line: &str, label: &str) -> Option<T> {
    let rest = line.split_once(label)?.1;
    rest[..rest.find(|c: char| !c.is_ascii_digit()).unwrap_or(rest.len())].parse().ok()
}

/// `[rank3]: text`, which PyTorch puts before its errors.
fn ranked(line: &str) -> (Option<u32>, &str) {
    let tagged = line.rsplit_once("[rank").and_then(|(_, rest)| {
        let (rank, text) = rest.split_once("]:")?;
        Some((Some(rank.parse().ok()?), text.trim_start()))
    });
    tagged.unwrap_or((None, line))
}

impl Torch {
    pub fn wants_any_line(&self) -> bool {
        !self.quoting.is_empty()
    }

    /// Whether the line has something of a job's.
    pub fn read(&mut self, part: &str, line: Line, complaints: &mut Complaints) -> bool {
        static EXCEPTION: LazyLock<Regex> =
            LazyLock::new(|| pattern(r"^(?:\w+\.)*\w*(?:Error|Exception)(?::|$)"));
        let (tag, text) = ranked(&part[..part.floor_char_boundary(4096)]);
        let rank = tag.or_else(|| number(text, "[Rank ")).or_else(|| number(text, "[Gloo] Rank "));
        let mut writer = Writer { rank, ..Writer::default() };
        self.meet(&writer);
        self.quoting.retain(|_, since| line.position.line.abs_diff(*since) < WITHIN_LINES);
        let quote = match text.split_once("Last error:") {
            Some((_, "")) if self.quoting.len() < WITHIN_LINES as usize => {
                self.quoting.insert(tag, line.position.line);
                return true;
            }
            Some((_, quote)) => Some(quote.trim()),
            None => self.quoting.remove(&tag).map(|_| text),
        };
        let is_status = self.follow_watchdog(rank, text).is_some();
        let is_quote = |it: &&str| {
            !it.is_empty()
                && !["Exception raised", "Traceback"].iter().any(|start| it.contains(start))
        };
        let (voice, text) = match quote.filter(is_quote) {
            Some(quote) => (Voice::Nccl, quote),
            None if tag.is_some() && EXCEPTION.is_match(text) => (Voice::Exception, text),
            None if FAILURES.iter().any(|mark| text.contains(mark)) => (Voice::Other, text),
            None => {
                return self.follow_summary(text).is_some()
                    || is_status
                    || text.contains("[Gloo] Rank");
            }
        };
        if text.contains("exitcode :") {
            writer = Writer { pid: number(text, "(pid: "), ..std::mem::take(&mut self.listed) };
            self.meet(&writer);
            // torchrun has killed the others itself.
            if !std::mem::take(&mut self.is_at_root_cause) {
                return true;
            }
        }
        complaints.add(line, voice, writer, None, text);
        true
    }

    fn meet(&mut self, writer: &Writer) {
        if let Some(rank) = writer.rank.filter(|_| self.ranks.len() < MAX_RANKS)
            && (writer.pid.is_some() || !self.ranks.contains_key(&rank))
        {
            self.ranks.insert(rank, writer.clone());
        }
    }

    fn follow_summary(&mut self, text: &str) -> Option<()> {
        self.is_at_root_cause |= text.contains("Root Cause (first observed failure)");
        if let Some((_, host)) = text.split_once("host : ") {
            self.listed.host = Some(format!("{host:.255}"));
            return None;
        }
        self.listed.rank =
            Some(number(text, "rank : ").filter(|_| text.contains("(local_rank: "))?);
        Some(())
    }

    fn follow_watchdog(&mut self, rank: Option<u32>, text: &str) -> Option<()> {
        static GROUP: LazyLock<Regex> =
            LazyLock::new(|| pattern(r"\[PG (?:ID \d+ PG GUID )?(\w{1,64})[^\]]*?Rank (\d+)\]"));
        if let Some((_, work)) = text.split_once("Watchdog caught collective operation timeout") {
            let name = work.split_once("OpType=")?.1.split(',').next()?;
            let shape = number::<u64>(work, "NumelIn=").map(|count| format!("{count} elements"));
            let (call, sequence) = (Call::new(name, shape), number(work, "SeqNum=")?);
            if !call.is_transfer() && self.timeouts.len() < MAX_RANKS {
                self.timeouts.entry(rank?).or_insert((sequence, call, None));
            }
            return Some(());
        }
        let (_, status) = text.split_once("ast enqueued ")?;
        let found = GROUP.captures(text)?;
        let (name, place) = (found[1].to_owned(), found[2].parse().ok()?);
        let rank = rank.unwrap_or(place);
        (self.groups.len() < MAX_GROUPS && self.ranks.len() < MAX_RANKS).then_some(())?;
        self.meet(&Writer { rank: Some(rank), ..Writer::default() });
        if let Some((_, _, group @ None)) = self.timeouts.get_mut(&rank)
            && !text.contains("dump signal")
        {
            *group = Some(name.clone());
        }
        let group = self.groups.entry(name.clone()).or_default();
        let is_taken = !self.places.entry(name).or_default().insert(place);
        group.is_ambiguous |= is_taken && !group.standings.contains_key(&rank);
        // It is -1 before the first.
        let entered = number(status, "work: ").unwrap_or(0);
        group.standings.entry(rank).or_default().entered = Some(entered);
        Some(())
    }

    /// A dump's word stands where there is one.
    pub fn add_to(self, groups: &mut BTreeMap<String, Group>, calls: &mut Copies<Call>) {
        let mut logged = self.groups;
        for (rank, (number, call, name)) in self.timeouts {
            let group = logged.entry(name.unwrap_or_else(|| DEFAULT_GROUP.to_owned())).or_default();
            let standing = group.standings.entry(rank).or_default();
            (standing.waits_in, standing.calls) = (Some(number), [(number, calls.of(call))].into());
            standing.entered = standing.entered.max(Some(number));
        }
        for (name, group) in logged {
            let dumped = groups.entry(name).or_default();
            let has_dumps = !dumped.standings.is_empty();
            dumped.is_ambiguous = group.is_ambiguous && !has_dumps;
            for (rank, mut standing) in group.standings {
                if has_dumps {
                    // The two word a call's size differently.
                    standing.calls.clear();
                }
                let known =
                    dumped.standings.entry(rank).or_insert_with(|| std::mem::take(&mut standing));
                known.waits_in = known.waits_in.or(standing.waits_in);
            }
        }
    }
}
