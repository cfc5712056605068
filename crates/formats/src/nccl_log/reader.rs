//! Gathers the records of one or more files into a [`Log`].

use std::collections::{BTreeMap, BTreeSet, HashMap};
use std::io::Read;

use anyhow::{Context, Error, Result, anyhow, bail, ensure};
use commprobe_topology::natural_order;
use memchr::memmem::Finder;

use super::alike::Alike;
use super::lines::Lines;
use super::message::{self, Message};
use super::process::Process;
use super::record::{self, Level, Prefix, Record};
use super::{Log, LoggedHost};

/// Limits that keep memory and time small on any file.
const MAX_PROCESSES: usize = 1 << 17;
const MAX_GPUS_ON_HOST: usize = 4096;
const MAX_GPUS: usize = 1 << 18;
const MAX_NAMES: usize = 64;
const MAX_MEMORY_MIB: u64 = 320;
const LOOK_AT_MEMORY_EVERY: u64 = 1 << 18;
const FIRST_RECORD_WITHIN_MIB: u64 = 256;

const WANTED: &str = "Give the output of a job that ran with NCCL_DEBUG=INFO";

#[derive(Default)]
pub struct Reader {
    log: Log,
    processes: Vec<Process>,
    alike: Alike,
    gpus: usize,
    /// Positions in `processes`, by pid and then by the host as spelled.
    positions: HashMap<u32, BTreeMap<String, usize>>,
    spellings: usize,
    whole_records: u64,
    headless_records: u64,
    /// An affinity line was torn, so a missing one proves nothing.
    has_lost_affinity: bool,
}

impl Reader {
    pub fn read(&mut self, input: impl Read + 'static) -> Result<()> {
        let mut lines = Lines::new(input)?;
        let marks = ["NCCL", "via NET", "GDRDMA", "ffinity for GPU"].map(Finder::new);
        let (whole_before, headless_before) = (self.whole_records, self.headless_records);
        let (mut first_headless, mut first_version, mut looked_at) = (None, None, 0);
        while let Some(line) = lines.next()? {
            if marks.iter().any(|mark| mark.find(line).is_some()) {
                let parts = record::unwrapped(&String::from_utf8_lossy(line));
                let mut records = parts.iter().flat_map(|part| record::records(part));
                records
                    .try_for_each(|record| self.note(&record))
                    .with_context(|| format!("line {}", lines.number))?;
                if lines.bytes >= looked_at + LOOK_AT_MEMORY_EVERY {
                    looked_at = lines.bytes;
                    check_memory()?;
                }
                let here = Some(lines.number);
                first_headless =
                    first_headless.or(here.filter(|_| self.headless_records > headless_before));
                first_version = first_version
                    .or(here.filter(|_| parts.iter().any(|part| message::version(part).is_some())));
            }
            ensure!(
                self.whole_records > whole_before || lines.bytes <= FIRST_RECORD_WITHIN_MIB << 20,
                "its first {FIRST_RECORD_WITHIN_MIB} MiB hold no line of NCCL's. {WANTED}, cut down with `grep -a NCCL`"
            );
        }
        let whole = self.whole_records - whole_before;
        match (first_headless, first_version) {
            (Some(line), _) if self.headless_records - headless_before > whole => bail!(
                "line {line}: this and most of NCCL's lines lack their `host:pid:tid [gpu]` prefix, \
                 so nothing says which rank wrote them. Give the lines whole"
            ),
            _ if whole > 0 => Ok(()),
            (_, Some(line)) => {
                bail!("line {line}: NCCL printed its version and nothing more. {WANTED}")
            }
            _ => Err(wrong_kind(&lines.start)),
        }
    }

    fn note(&mut self, record: &Record) -> Result<()> {
        let (text, counts) = (record.message, &mut self.log.lines);
        let (is_channel, has_gdr) = (text.contains("via NET/"), text.contains("GDRDMA"));
        counts.via_net += u64::from(is_channel);
        counts.gdrdma += u64::from(is_channel && has_gdr);
        counts.stray_gdrdma += u64::from(!is_channel && has_gdr && record.level.is_none());
        counts.info += u64::from(record.level == Some(Level::Info));
        counts.warn += u64::from(record.level == Some(Level::Warn));
        if record.level != Some(Level::Warn) {
            remember(&mut self.log.versions, message::version(text));
        }
        let is_affinity = text.contains("ffinity for GPU");
        let Some(prefix) = record.prefix else {
            self.headless_records += u64::from(record.level.is_some());
            counts.torn += u64::from(record.level.is_some() || is_channel || is_affinity);
            self.has_lost_affinity |= is_affinity;
            return Ok(());
        };
        self.whole_records += 1;
        let position = self.position(prefix)?;
        let process = &mut self.processes[position];
        if record.level == Some(Level::Warn) {
            process.warn(text);
            return Ok(());
        }
        let Some(message) = message::parse(text) else { return Ok(()) };
        match &message {
            Message::Torn => {
                self.log.lines.torn += 1;
                self.has_lost_affinity |= is_affinity;
            }
            Message::Network(name) => remember(&mut self.log.networks, Some(name)),
            Message::Communicator(one) => self.log.nranks = self.log.nranks.max(Some(one.nranks)),
            _ => {}
        }
        let before = process.gpu_count();
        process.note(prefix, message, &mut self.alike);
        self.gpus += process.gpu_count() - before;
        ensure!(
            self.gpus <= MAX_GPUS,
            "it is past the limit of {MAX_GPUS} ranks. Give one job at a time"
        );
        Ok(())
    }

    fn position(&mut self, prefix: Prefix) -> Result<usize> {
        let with_pid = self.positions.entry(prefix.pid).or_default();
        let position = match with_pid.get(prefix.host) {
            Some(position) => *position,
            None => {
                self.spellings += 1;
                ensure!(
                    self.spellings <= MAX_PROCESSES,
                    "it is past the limit of {MAX_PROCESSES} processes. Give one job at a time"
                );
                // A name that has lost its start, or gained another line's end, is the same thread's.
                let is_same = |(name, position): &(&String, &usize)| {
                    (name.ends_with(prefix.host) || prefix.host.ends_with(*name))
                        && self.processes[**position].tids.contains(&prefix.tid)
                };
                let known = with_pid.iter().take(MAX_NAMES).find(is_same).map(|entry| *entry.1);
                let position = known.unwrap_or_else(|| {
                    self.processes.push(Process::new(prefix.pid));
                    self.processes.len() - 1
                });
                with_pid.insert(prefix.host.to_owned(), position);
                position
            }
        };
        let process = &mut self.processes[position];
        *process.host_names.entry(prefix.host.to_owned()).or_default() += 1;
        if process.tids.len() < MAX_NAMES {
            process.tids.insert(prefix.tid);
        }
        Ok(position)
    }

    pub fn finish(mut self) -> Result<Log> {
        let releases: BTreeSet<_> =
            self.log.versions.iter().filter_map(|version| message::release(version)).collect();
        let release = releases.first().copied().filter(|_| releases.len() == 1);
        let processes = self.processes.len();
        let mut hosts = BTreeMap::new();
        for (process, count) in self.processes.into_iter().zip(0u32..) {
            if count.is_multiple_of(256) {
                check_memory()?;
            }
            let name = process.host().to_owned();
            let host = hosts
                .entry(natural_order(&name))
                .or_insert(LoggedHost { name, ..LoggedHost::default() });
            process.add_to(host, release, self.has_lost_affinity, &mut self.alike);
            ensure!(
                host.gpus.len() <= MAX_GPUS_ON_HOST,
                "the log has more than {MAX_GPUS_ON_HOST} ranks on {}. Give one job at a time",
                host.name
            );
        }
        hosts.values_mut().for_each(|host| host.gpus.sort_by_key(|gpu| (gpu.gpu, gpu.pid)));
        Ok(Log { processes, hosts: hosts.into_values().collect(), ..self.log })
    }
}

/// The other limits suffice only for processes that are mostly alike, as those of one job are.
fn check_memory() -> Result<()> {
    let pages = procfs::process::Process::myself().and_then(|own| own.statm());
    let bytes =
        pages.map_or(0, |pages| pages.resident.saturating_sub(pages.shared)) * procfs::page_size();
    ensure!(
        bytes <= MAX_MEMORY_MIB << 20,
        "what its processes say is past the limit of {MAX_MEMORY_MIB} MiB. Give one job at a time"
    );
    Ok(())
}

fn remember(names: &mut BTreeSet<String>, name: Option<&str>) {
    if names.len() < MAX_NAMES {
        names.extend(name.map(str::to_owned));
    }
}

fn wrong_kind(start: &str) -> Error {
    let kinds = [
        ("<system", "NCCL's topology XML, which --from reads"),
        ("<graphs", "an NCCL graph file"),
        ("CPU Affinity", "nvidia-smi's matrix, which --from reads"),
        ("nThread", "the output of nccl-tests without NCCL's own lines"),
    ];
    let line_with = |mark: &str| start.lines().position(|line| line.contains(mark));
    match kinds.iter().find_map(|(mark, kind)| Some((line_with(mark)?, kind))) {
        Some((at, kind)) => anyhow!("line {}: this is {kind}. {WANTED}", at + 1),
        None => match start.lines().position(|line| !line.trim().is_empty()) {
            Some(at) => anyhow!(
                "line {}: neither this line nor a later one has \"NCCL INFO\". {WANTED}",
                at + 1
            ),
            None => anyhow!("it is empty. {WANTED}"),
        },
    }
}
