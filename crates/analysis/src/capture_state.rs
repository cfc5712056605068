//! What the notes say about the recording itself.

use std::collections::{BTreeMap, BTreeSet};

use commprobe_trace::{Cost, Note, Omission, Pid, Probe, Source, Start, State, Timestamp, Windows};

const MAX_REMARKS: usize = 32;

#[derive(Default)]
pub struct CaptureState {
    pub start: Start,
    pub started_unix_ns: Option<u64>,
    pub ended: Option<Timestamp>,
    pub last_event: Timestamp,
    pub sources: Vec<Source>,
    /// Lost and late events, by source.
    pub losses: BTreeMap<String, (u64, u64)>,
    pub caveats: Vec<String>,
    pub omissions: BTreeSet<Omission>,
    pub sees_scheduler: bool,
    pub exited_at_once: bool,
    pub windows: Option<Windows>,
    /// When the present window opened, if one is open.
    pub window_opened: Option<Timestamp>,
    pub saw_calls_between_windows: bool,
    /// The processes whose transfers were at times only summed, and when that last ended.
    pub summed: BTreeSet<Pid>,
    pub summed_until: Timestamp,
    costs: [Option<Cost>; Probe::ALL.len()],
}

impl CaptureState {
    pub fn note(&mut self, note: &Note) {
        match note {
            Note::Start(start) => self.start = start.clone(),
            Note::Windows(windows) => self.windows = Some(*windows),
            Note::ExitedAtOnce => self.exited_at_once = true,
            Note::End { time } => self.ended = Some(*time),
            Note::Clock { time, unix_ns, .. } if self.started_unix_ns.is_none() => {
                self.started_unix_ns = unix_ns.checked_sub(time.since(self.start.time));
            }
            Note::Cost { probe, cost } => self.costs[*probe as usize] = Some(*cost),
            Note::Source(source) => {
                let room = self.sources.len() < MAX_REMARKS;
                match self.sources.iter_mut().find(|known| known.name == source.name) {
                    Some(known) => *known = source.clone(),
                    None if room => self.sources.push(source.clone()),
                    None => {}
                }
                self.sees_scheduler = self.is_on(Source::SCHED);
            }
            Note::Progress { source, lost, late, .. } if self.losses.len() < MAX_REMARKS => {
                self.losses.insert(source.clone(), (*lost, *late));
            }
            Note::Caveat { text, omits } if self.caveats.len() < MAX_REMARKS => {
                self.omissions.extend(*omits);
                self.caveats.push(text.clone());
            }
            _ => {}
        }
    }

    pub fn is_on(&self, name: &str) -> bool {
        self.sources.iter().any(|source| source.name == name && source.state == State::On)
    }

    pub fn has_failed_probe(&self) -> bool {
        let mut failed = self.sources.iter().filter(|source| source.state == State::Failed);
        failed.any(|source| Probe::ALL.iter().any(|probe| source.name == probe.name()))
    }

    /// Whether any verbs call that the job made would have been seen.
    pub fn watched_verbs(&self) -> bool {
        let was_ready = self.sources.iter().any(|source| source.is_standing_by);
        (was_ready || self.is_on(Probe::Uprobe.name()) || self.is_on(Probe::Tap.name()))
            && !self.has_failed_probe()
    }

    #[inline]
    pub fn cost(&self, probe: Probe) -> Option<Cost> {
        self.costs[probe as usize]
    }

    pub fn duration(&self) -> u64 {
        self.end().since(self.start.time)
    }

    pub fn end(&self) -> Timestamp {
        self.ended.unwrap_or(Timestamp::NEVER).max(self.last_event)
    }
}
