//! Gathers one or more files of a job into a [`Log`], whichever kind each one's content shows it to be.

use std::io::{Cursor, Read};

use anyhow::{Context, Error, Result, anyhow, ensure};
use memchr::memmem::Finder;
use serde::de::DeserializeOwned;

use super::complaints::{Complaints, Line};
use super::flight_recorder::Dump;
use super::lines::Lines;
use super::processes::{Processes, remember};
use super::torch::{self, Torch};
use super::{Log, Position, Writer, identity, message, ras, record};
use crate::{TOPOLOGY_LIMIT_MIB, json, nccl_graphs, pickle, text};

const START_BYTES: u64 = 4096;
const DUMP_LIMIT_MIB: u64 = 64;
const MAX_MEMORY_MIB: u64 = 320;
const LOOK_AT_MEMORY_EVERY: u64 = 1 << 18;
const NCCL_MARKS: [&str; 4] = ["CCL", "via NET", "GDRDMA", "ffinity for GPU"];
const WANTED: &str = "Give a job's output, best with NCCL_DEBUG=INFO, its flight recorder's dumps, or a report of RAS";

#[derive(Default)]
pub struct Reader {
    log: Log,
    processes: Processes,
    complaints: Complaints,
    torch: Torch,
    ras: ras::TextReader,
    files: u32,
    /// Why the first file that was skipped is of no use.
    refusal: Option<Error>,
}

/// Every object counts, since one may be cut short before any key that would mark it.
fn documents<T: DeserializeOwned>(input: impl Read) -> Result<Vec<T>> {
    let text = text::decode(&text::read_limited(input, DUMP_LIMIT_MIB)?)?;
    let all = json::objects(&text, &["{"]).collect::<Result<Vec<_>>>()?;
    ensure!(!all.is_empty(), "the JSON lacks its beginning. Give the whole file");
    Ok(all)
}

impl Reader {
    /// A file with nothing of a job's is an error only if all are so.
    pub fn read(&mut self, mut input: impl Read + 'static, name: &str) -> Result<()> {
        let mut start = Vec::new();
        input.by_ref().take(START_BYTES).read_to_end(&mut start)?;
        let (is_pickle, opening) = (pickle::is_pickle(&start), text::decode(&start));
        let is_marked_by = |keys: &[&str]| {
            opening.as_ref().is_ok_and(|text| {
                !text.contains("NCCL INFO") && keys.iter().any(|key| text.contains(key))
            })
        };
        let whole = Cursor::new(start).chain(input);
        self.files += 1;
        let refusal = if is_pickle {
            self.add_dump(Dump::unpickle(&text::read_limited(whole, DUMP_LIMIT_MIB)?)?, name)?;
            None
        } else if is_marked_by(&["\"collective_seq_id\":", "\"pg_config\":"]) {
            documents(whole)?.into_iter().try_for_each(|dump| self.add_dump(dump, name))?;
            None
        } else if is_marked_by(&["\"communicators_count\":"]) {
            for json in documents::<ras::Json>(whole)? {
                remember(
                    &mut self.log.versions,
                    message::version(&format!("NCCL version {}", json.nccl_version)),
                );
                self.ras.reports.push(json.into());
            }
            None
        } else if is_marked_by(&["<graphs"]) {
            ensure!(
                self.log.graph_file.is_empty(),
                "it is a second graph file. Give one at a time"
            );
            let text = text::decode(&text::read_limited(whole, TOPOLOGY_LIMIT_MIB)?)?;
            self.log.graph_file = nccl_graphs::read(&text)?;
            None
        } else {
            match opening {
                Ok(opening) => (!self.read_lines(Lines::new(whole))?).then(|| wrong_kind(&opening)),
                Err(refusal) => Some(refusal),
            }
        };
        if let Some(refusal) = refusal {
            self.log.skipped_files.push(name.to_owned());
            self.refusal.get_or_insert_with(|| refusal.context(format!("cannot check {name}")));
        }
        check_memory()
    }

    fn add_dump(&mut self, dump: Dump, path: &str) -> Result<()> {
        let file = path.rsplit('/').next().unwrap_or(path);
        let rank =
            dump.add_to(&mut self.log.remains.groups, &mut self.processes.alike.calls, file)?;
        self.torch.ranks.entry(rank).or_insert(Writer { rank: Some(rank), ..Writer::default() });
        self.log.dumps += 1;
        Ok(())
    }

    /// Whether it had anything of a job's.
    fn read_lines(&mut self, mut lines: Lines) -> Result<bool> {
        let marks = [&NCCL_MARKS[..], &torch::MARKS, &torch::FAILURES, &ras::MARKS].concat();
        let marks = Vec::from_iter(marks.iter().map(Finder::new));
        let (mut has_any, mut looked_at) = (false, 0);
        while let Some((number, bytes)) = lines.next()? {
            if !self.torch.wants_any_line() && marks.iter().all(|mark| mark.find(bytes).is_none()) {
                continue;
            }
            let text = &String::from_utf8_lossy(bytes);
            let line = Line { text, position: Position { file: self.files, line: number } };
            self.log.remains.has_gaps |= text.contains(record::REPEATED);
            for part in record::unwrapped(text) {
                has_any |= self.read_part(&part, line).with_context(|| format!("line {number}"))?;
            }
            if lines.bytes >= looked_at + LOOK_AT_MEMORY_EVERY {
                looked_at = lines.bytes;
                check_memory()?;
            }
        }
        Ok(has_any)
    }

    fn read_part(&mut self, part: &str, line: Line) -> Result<bool> {
        let records = record::records(part);
        for record in &records {
            self.processes.note(record, line, &mut self.log, &mut self.complaints)?;
        }
        Ok(records.len() > 1
            || self.ras.read(part)
            || self.torch.read(part, line, &mut self.complaints))
    }

    pub fn finish(mut self) -> Result<Log> {
        if let Some(refusal) =
            self.refusal.filter(|_| self.log.skipped_files.len() == self.files as usize)
        {
            return Err(refusal);
        }
        let (mut log, torch_ranks) = (self.log, std::mem::take(&mut self.torch.ranks));
        self.torch.add_to(&mut log.remains.groups, &mut self.processes.alike.calls);
        log.remains.complaints = self.complaints.all;
        log.remains.has_gaps |= self.complaints.is_cut;
        log.remains.has_torch = !torch_ranks.is_empty();
        log.remains.ras = self.ras.reports;
        self.processes.finish(&mut log)?;
        identity::unify(&mut log, torch_ranks);
        Ok(log)
    }
}

/// The other limits suffice only for processes that are mostly alike, as those of one job are.
pub(super) fn check_memory() -> Result<()> {
    let pages = procfs::process::Process::myself().and_then(|own| own.statm());
    let bytes =
        pages.map_or(0, |pages| pages.resident.saturating_sub(pages.shared)) * procfs::page_size();
    ensure!(
        bytes <= MAX_MEMORY_MIB << 20,
        "what its processes say is past the limit of {MAX_MEMORY_MIB} MiB. Give one job at a time"
    );
    Ok(())
}

fn wrong_kind(start: &str) -> Error {
    let kinds = [
        ("<system", "NCCL's topology XML, which --from reads"),
        ("CPU Affinity", "nvidia-smi's matrix, which --from reads"),
        ("CCL version", "NCCL's version, and nothing more follows"),
        ("nThread", "the output of nccl-tests without NCCL's own lines"),
    ];
    let line_with = |mark: &str| start.lines().position(|line| line.contains(mark));
    match kinds.iter().find_map(|(mark, kind)| Some((line_with(mark)?, kind))) {
        Some((at, kind)) => anyhow!("line {}: this is {kind}. {WANTED}", at + 1),
        None => match start.lines().position(|line| !line.trim().is_empty()) {
            Some(at) => anyhow!(
                "line {}: neither this line nor a later one is NCCL's, or an error of PyTorch's or a launcher's. {WANTED}",
                at + 1
            ),
            None => anyhow!("it is empty. {WANTED}"),
        },
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_later_document_that_is_cut_short_is_an_error() {
        let text = "$ cat ${F}\n{\"pg_config\": {}}\n{\"version\": \"2.";
        let error = documents::<serde_json::Value>(text.as_bytes()).unwrap_err();
        assert_eq!(error.to_string(), "line 3: the JSON is broken or cut short");
    }
}
