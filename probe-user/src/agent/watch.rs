//! Reads the recording, and turns each second of it into metrics, log lines and dumps.

use std::collections::BTreeMap;
use std::io::{self, Read};
use std::sync::Arc;
use std::time::Instant;

use anyhow::Result;
use commprobe_analysis::jobs::{Jobs, PeriodReport};
use commprobe_diagnosis::{Diagnosed, Finding, FindingKind, Severity, diagnose};
use commprobe_host::process;
use commprobe_trace::recent::{Limits, Recent};
use commprobe_trace::{Block, JobId, Note, Reader, Source, State};

use super::board::{Board, Roll};
use super::dumps::{Dumps, Trigger};
use super::hangs::Hangs;
use super::log::{Entry, Log};
use super::news::{News, Novelty};
use super::{Settings, losses, own_cost};

/// The recorder ends a block each quarter of a second, so a look covers about one.
const LOOK_AFTER_NS: u64 = 850_000_000;
/// 5 to 15 MB.
const MAX_EVENTS: usize = 5_000_000;

pub struct Watch {
    board: Arc<Board>,
    log: Log,
    dumps: Dumps,
    spike_ns: u64,
    recent: Recent,
    jobs: Jobs,
    hangs: Hangs,
    news: News,
    roll: Roll,
    /// By source.
    lost_events: BTreeMap<String, u64>,
    states: BTreeMap<String, State>,
    looked_until_ns: u64,
}

/// A rank has stopped, or a proxy could not run.
fn is_stall(finding: &Finding) -> bool {
    use FindingKind::*;
    finding.severity >= Severity::Warning
        && matches!(
            finding.cause,
            StalledRank
                | CallMismatch
                | CpuContention
                | NarrowBinding
                | CpuThrottling
                | IrqInterference
                | WakeupLatency
                | Migration
        )
}

impl Watch {
    pub fn new(settings: &Settings, board: Arc<Board>, log: Log, dumps: Dumps) -> Self {
        let span_ns = settings.keep.as_nanos() as u64;
        Self {
            board,
            log,
            dumps,
            spike_ns: (settings.spike.as_nanos() as u64).max(1),
            recent: Recent::new(Limits { span_ns, silent_span_ns: span_ns, events: MAX_EVENTS }),
            jobs: Jobs::default(),
            hangs: Hangs::new(span_ns),
            news: News::default(),
            roll: Roll::default(),
            lost_events: BTreeMap::new(),
            states: BTreeMap::new(),
            looked_until_ns: 0,
        }
    }

    /// Returns when the recording ends.
    pub fn follow(mut self, recording: impl Read) -> Result<()> {
        let (mut reader, mut block) = (Reader::open(recording)?, Block::default());
        while reader.next_block(&mut block)? {
            block.notes.iter().for_each(|note| self.note(note));
            self.recent.push(&block)?;
            self.jobs.push(&block);
            self.board.note_progress();
            if self.board.take_dump_request() {
                self.dumps.take(Trigger::Signal, &self.recent);
            }
            if self.recent.elapsed_ns().saturating_sub(self.looked_until_ns) >= LOOK_AFTER_NS {
                self.look()?;
            }
        }
        Ok(())
    }

    fn note(&mut self, note: &Note) {
        match note {
            Note::Progress { source, lost, .. } => {
                self.lost_events.insert(source.clone(), *lost);
                let total = self.lost_events.values().copied().fold(0, u64::saturating_add);
                self.board.metrics().lost_events = total;
            }
            Note::Source(source @ Source { name, state, .. }) => {
                self.board.metrics().sources.insert(name.clone(), *state == State::On);
                let is_amiss =
                    *state == State::Failed || *state == State::Off && name == Source::SCHED;
                if self.states.insert(name.clone(), *state) != Some(*state) && is_amiss {
                    self.log.write(&Entry::Source(source));
                }
            }
            _ => {}
        }
    }

    fn look(&mut self) -> io::Result<()> {
        let (now, elapsed_ns) = (Instant::now(), self.recent.elapsed_ns());
        let passed_ns = elapsed_ns - std::mem::replace(&mut self.looked_until_ns, elapsed_ns);
        let stopped = self.jobs.ranks().into_iter().filter(|pid| process::is_stopped(pid.0));
        let thread_states: Vec<_> = commprobe_capture::thread_states(stopped).collect();
        let (looks, steps) = self.jobs.look(self.recent.now(), &thread_states);
        self.hangs.follow(&looks, &self.recent)?;

        let has_spike = steps.values().any(|steps| steps.longest_alpha_ns >= self.spike_ns);
        let (mut has_stall, mut running) = (false, Vec::new());
        self.news.expire(now);
        for (id, look) in looks {
            running.extend(look.is_running.then(|| id.clone()));
            has_stall |= self.book(&id, look, passed_ns, now);
        }
        let mut metrics = self.board.metrics();
        steps
            .iter()
            .for_each(|(id, steps)| self.roll.active(&mut metrics, id, now).steps.add(steps));
        metrics.jobs.iter_mut().for_each(|(id, job)| job.is_running = running.contains(id));
        self.roll.expire(&mut metrics, now);
        drop(metrics);

        if has_stall || has_spike {
            self.dumps.take(if has_stall { Trigger::Stall } else { Trigger::Spike }, &self.recent);
        }
        own_cost::give_back_memory();
        Ok(())
    }

    /// Counts and logs what one job did, and tells whether a stall has begun.
    fn book(&mut self, id: &JobId, look: PeriodReport, passed_ns: u64, now: Instant) -> bool {
        if !look.is_running && look.report.evidence.members.is_empty() {
            return false;
        }
        let Diagnosed { report, mut findings, .. } = diagnose(look.report);
        if let Some(hang) = self.hangs.of(id) {
            findings.retain(|finding| !finding.cause.is_standstill());
            findings.insert(0, hang.clone());
        }
        let (mut metrics, mut has_stall) = (self.board.metrics(), false);
        let job = self.roll.active(&mut metrics, id, now);
        job.sums.add(&look.sums);
        for rank in &report.ranks {
            rank.late_ns.into_iter().for_each(|ns| job.add_lateness(rank.rank, ns));
        }
        let is_silent = look.last_transfers.is_empty();
        let lost = match self.hangs.of(id) {
            Some(hang) if is_silent => [(hang.cause, passed_ns)].into(),
            _ => losses::by_cause(&findings, passed_ns),
        };
        lost.into_iter().for_each(|(cause, ns)| *job.lost_ns.entry(cause).or_default() += ns);
        for finding in &findings {
            let lasted_ns = match self.news.judge(id, finding, now) {
                Novelty::Known => continue,
                Novelty::Reminder { lasted } => Some(lasted.as_nanos() as u64),
                Novelty::New => {
                    *job.findings.entry((finding.cause, finding.severity)).or_default() += 1;
                    has_stall |= is_stall(finding);
                    None
                }
            };
            self.log.write(&Entry::Finding { job: id, finding, lasted_ns });
        }
        has_stall
    }
}
