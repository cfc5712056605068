//! Sorts NCCL's records by the process that wrote them.

use std::collections::{BTreeMap, BTreeSet, HashMap};

use anyhow::{Result, ensure};
use commprobe_topology::natural_order;

use super::alike::Alike;
use super::collectives::Collectives;
use super::complaints::{Complaints, Line};
use super::message::{self, Message};
use super::process::Process;
use super::reader::check_memory;
use super::record::{Level, Prefix, Record};
use super::{Log, LoggedHost, UNNAMED, Voice, Writer};

/// Limits that keep memory and time small on any file.
const MAX_PROCESSES: usize = 1 << 17;
const MAX_GPUS_ON_HOST: usize = 4096;
const MAX_GPUS: usize = 1 << 18;
const DETAILED_PROCESSES: usize = 1024;
const MAX_NAMES: usize = 64;
/// A torn name comes up only by accident.
const STRAY_LINES: u64 = 2;
/// Stands for the prefix of all records that have none.
const HEADLESS: Prefix = Prefix { host: UNNAMED, pid: 0, tid: 0, device: Some(0) };

#[derive(Default)]
pub struct Processes {
    all: Vec<Process>,
    pub alike: Alike,
    collectives: Collectives,
    gpus: usize,
    /// Positions in `all`, by pid and then by the host as spelled.
    positions: HashMap<u32, BTreeMap<String, usize>>,
    spellings: usize,
    whole_records: u64,
    headless_records: u64,
    /// An affinity line was torn, so a missing one proves nothing.
    has_lost_affinity: bool,
}

pub fn remember(names: &mut BTreeSet<String>, name: Option<&str>) {
    if names.len() < MAX_NAMES {
        names.extend(name.map(str::to_owned));
    }
}

impl Processes {
    pub fn note(
        &mut self,
        record: &Record,
        line: Line,
        log: &mut Log,
        complaints: &mut Complaints,
    ) -> Result<()> {
        let (text, counts) = (record.message, &mut log.lines);
        let (is_channel, has_gdr) = (text.contains("via NET/"), text.contains("GDRDMA"));
        counts.via_net += u64::from(is_channel);
        counts.gdrdma += u64::from(is_channel && has_gdr);
        counts.stray_gdrdma += u64::from(!is_channel && has_gdr && record.level.is_none());
        counts.info += u64::from(record.level == Some(Level::Info));
        counts.warn += u64::from(record.level == Some(Level::Warn));
        let version = message::version(text).filter(|_| record.level != Some(Level::Warn));
        remember(&mut log.versions, version);
        let is_affinity = text.contains("ffinity for GPU");
        self.has_lost_affinity |= is_affinity && record.prefix.is_none();
        let Some(level) = record.level else {
            counts.torn += u64::from(is_channel || is_affinity);
            return Ok(());
        };
        self.whole_records += u64::from(record.prefix.is_some());
        self.headless_records += u64::from(record.prefix.is_none());
        let prefix = record.prefix.unwrap_or(HEADLESS);
        let position = self.position(prefix)?;
        let process = &mut self.all[position];
        if level == Level::Warn {
            process.warn(text);
            complaints.add(line, Voice::Nccl, Writer::default(), Some(position), text);
            return Ok(());
        }
        // Some failures leave only the trail of their return codes.
        if text.ends_with("[Async thread]") {
            complaints.add(line, Voice::Other, Writer::default(), Some(position), text);
        }
        process.version = version.map(str::to_owned).or(process.version.take());
        self.collectives.note(position, text, &mut self.alike.calls);
        let before = process.gpu_count();
        for message in message::parse(text).into_iter().chain(message::listed_address(text)) {
            if matches!(message, Message::Torn) && record.prefix.is_some() {
                log.lines.torn += 1;
                self.has_lost_affinity |= is_affinity;
            }
            process.note(prefix.device, message, line.position, &mut self.alike);
        }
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
                        && self.all[**position].tids.contains(&prefix.tid)
                };
                let known = with_pid.iter().take(MAX_NAMES).find(is_same).map(|entry| *entry.1);
                let position = known.unwrap_or_else(|| {
                    self.all.push(Process::new(prefix.pid, self.all.len() < DETAILED_PROCESSES));
                    self.all.len() - 1
                });
                with_pid.insert(prefix.host.to_owned(), position);
                position
            }
        };
        let process = &mut self.all[position];
        *process.host_names.entry(prefix.host.to_owned()).or_default() += 1;
        if process.tids.len() < MAX_NAMES {
            process.tids.insert(prefix.tid);
        }
        Ok(position)
    }

    /// The process that truly wrote a few lines under a host name that other output has spoilt.
    fn owner_of_stray(&self, stray: &Process) -> Option<usize> {
        let is_owner = |position: &usize| {
            let owner = &self.all[*position];
            owner.network.is_some()
                && owner.lines() > 2 * STRAY_LINES
                && !owner.tids.is_disjoint(&stray.tids)
        };
        let others = self.positions.get(&stray.pid)?.values().copied();
        others.take(MAX_NAMES).find(is_owner).filter(|_| stray.lines() <= STRAY_LINES)
    }

    pub fn finish(mut self, log: &mut Log) -> Result<()> {
        // Containers on different hosts may well have the same ids, but a true host has more to say.
        let mut lines_of = HashMap::<_, u64>::new();
        self.all.iter().for_each(|it| *lines_of.entry(it.host()).or_default() += it.lines());
        let owners = Vec::from_iter(self.all.iter().enumerate().map(|(position, process)| {
            if process.pid == HEADLESS.pid
                && process.host() == UNNAMED
                && self.headless_records <= self.whole_records
            {
                return None;
            }
            let owner =
                self.owner_of_stray(process).filter(|_| lines_of[process.host()] <= STRAY_LINES);
            owner.or(Some(position))
        }));
        for complaint in &mut log.remains.complaints {
            let Some(process) = complaint.process.and_then(|at| owners[at]).map(|at| &self.all[at])
            else {
                continue;
            };
            complaint.writer = process.writer();
            complaint.was_survived = process
                .was_well_at
                .is_some_and(|at| at.file == complaint.position.file && at > complaint.position);
        }
        if log.lines.torn + self.headless_records == 0 && !log.remains.has_gaps {
            self.collectives
                .add_to(&mut log.remains.groups, |position| self.all[position].writer().rank);
        }
        let releases =
            BTreeSet::from_iter(log.versions.iter().filter_map(|it| message::release(it)));
        let release = releases.first().copied().filter(|_| releases.len() == 1);
        let may_have_lost_affinity = self.has_lost_affinity || log.remains.has_gaps;
        let mut hosts = BTreeMap::new();
        for (position, process) in self.all.into_iter().enumerate() {
            if position.is_multiple_of(256) {
                check_memory()?;
            }
            if owners[position] != Some(position) {
                log.lines.torn += process.lines();
                continue;
            }
            let name = process.host().to_owned();
            log.processes += 1;
            log.nranks = log.nranks.max(process.nranks());
            remember(&mut log.networks, process.network.as_deref());
            log.remains.ranks.insert(process.writer(), process.has_closed);
            if let Some((interface, address)) = process.address.clone() {
                let known = log
                    .remains
                    .addresses
                    .entry(address)
                    .or_insert_with(|| Some((name.clone(), interface)));
                known.take_if(|(host, _)| *host != name);
            }
            let own_release = process.version.as_deref().and_then(message::release).or(release);
            let host = hosts
                .entry(natural_order(&name))
                .or_insert(LoggedHost { name, ..LoggedHost::default() });
            process.add_to(host, own_release, may_have_lost_affinity, &mut self.alike);
            ensure!(
                host.gpus.len() <= MAX_GPUS_ON_HOST,
                "the log has more than {MAX_GPUS_ON_HOST} ranks on {}. Give one job at a time",
                host.name
            );
        }
        hosts.values_mut().for_each(|host| host.gpus.sort_by_key(|gpu| (gpu.gpu, gpu.pid)));
        log.hosts = hosts.into_values().collect();
        Ok(())
    }
}
